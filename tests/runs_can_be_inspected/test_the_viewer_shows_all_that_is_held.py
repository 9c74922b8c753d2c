"""A user's entries in every state, a search of all text, dates, order and choices. From Tokyo."""

import json
import random
import shutil
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect
from support import CHECKOUT, cli, column, configure
from support.browser import cells, viewer, visit
from support.media import pdf, png
from support.server import call, fail
from support.ways_in import WAYS, Planting, raising, tool_that

import agentdb
from agentdb.custody import attached_texts, holdings
from agentdb.langgraph import Store
from agentdb.observe import listings
from agentdb.web import search_routes
from agentdb.web.request import ApiCall

pytestmark = pytest.mark.untraced

USERS = ("ada", "Bo & <b>Co</b>", "\u5c71\u7530")
MARCH = datetime(2026, 3, 1, tzinfo=UTC)


@pytest.fixture
def db(open_db, server, clock):
    clock.now = MARCH
    return open_db(server.entry(), clock=clock)


@pytest.fixture
def show(page):
    """Gives a function that opens a screen of that file."""

    @contextmanager
    def viewing(db):
        with viewer(db.path) as url:
            yield lambda view, **query: visit(page, url, f"{view}?{urlencode(query)}")

    return viewing


def run(db, server, *replies, task="Go", **options):
    server.script(*replies)
    return db.run(task, **{"memory": False} | options)


def deeds(db, server, word):
    """Each leaves the word in an entry of that kind and state."""
    text, memory = f"It is about {word}", db.memory.long_term

    def remembered():
        return db.remember(text, key=word[::-1])

    def indexed():
        db.add_documents([{"id": word[::-1], "text": text}])

    def said(content=text, **more):
        db.add_messages("talk", [{"content": content, **more}])
        return db.memory.messages("talk")[-1].id

    def retract(id):
        db.invalidate(id, by="ops", reason="Wrong")

    paper = agentdb.Attachment(pdf(text), "application/pdf", name="paper.pdf")
    return {
        ("memory", "current"): lambda: (remembered(), Store(db).put(("a",), word, {"n": 1})),
        ("memory", "deleted"): lambda: (remembered(), memory.delete(word[::-1])),
        ("memory", "superseded"): lambda: (remembered(), memory.set(word[::-1], "Newer")),
        ("memory", "expired"): lambda: memory.set(word[::-1], text, ttl="1h"),
        ("memory", "retracted"): lambda: retract(remembered().id),
        ("document", "deleted"): lambda: (indexed(), db.remove_documents(word[::-1])),
        ("document", "superseded"): lambda: (
            indexed(),
            db.add_documents([{"id": word[::-1], "text": "Newer"}]),
        ),
        ("message", "current"): lambda: said("See this", attachments=[paper]),
        ("message", "retracted"): lambda: retract(said()),
        ("message", "partly erased"): lambda: (
            said(f"{text} and secret{word}"),
            db.forget(matching=f"secret{word}"),
        ),
        ("decision", "current"): lambda: db.decisions.record("Pick", "One", alternatives=[text]),
        ("graph", "current"): lambda: db.graph.add_edge("shop", "sells", word),
        ("tool", "recorded"): lambda: run(
            db, server, call("look_up"), "Done", tools=[tool_that(lambda: text)]
        ),
        ("outcome", "recorded"): lambda: run(db, server, fail(400, text)),
        ("score", "current"): lambda: db.feedback(run(db, server, "Done").id, 0.5, comment=text),
    }


def generate(db, server, seed):
    """Returns each word with its user, kind and state. Every user does most deeds, in any order."""
    chance, planted = random.Random(seed), {}
    every = list(deeds(db, server, ""))
    turns = [(user, deed) for user in (None, *USERS) for deed in chance.sample(every, 12)]
    for user, deed in chance.sample(turns, len(turns)):
        word = "".join(chance.choices("ghjklmnpqrstvwxz", k=10))
        deeds(db.for_user(user) if user else db, server, word)[deed]()
        planted[word] = (user, *deed)
    return planted


def listed_entries(page):
    """With their kinds and states, from every page."""
    found = []
    while True:
        kinds = [text.split()[0] for text in cells(page, "Kind")]
        seqs = [int(text[1:]) for text in cells(page, "Entry")]
        found += zip(seqs, kinds, cells(page, "State"), strict=True)
        if not (older := page.get_by_role("link", name="Older")).count():
            return found
        older.click()
        expect(page.locator(".pager")).to_contain_text(f"{len(found) + 1} to ")


def test_the_screens_account_for_each_entry_of_each_user(db, server, clock, page, show, open_db):
    planted = generate(db, server, seed=32)
    clock.advance(days=1)
    assert {deed[1:] for deed in planted.values()} == set(deeds(db, server, ""))
    with_text, listed = "SELECT seq FROM payloads", {}
    with show(db) as screen:
        for user in USERS:
            screen("holdings").get_by_role("link", name=user).click()
            expect(page.locator("main")).to_contain_text("forget --user")
            figures = page.locator(".holding-counts .pill").all_inner_texts()
            listed[user] = listed_entries(page)
            counts = Counter((kind, state) for _, kind, state in listed[user])
            assert sorted(figures) == sorted(f"{n} {state}" for (_, state), n in counts.items())
        for word, (user, kind, state) in planted.items():
            if user == USERS[1] or state in ("deleted", "expired"):
                screen("search", matching=word.upper(), user=user or "")
                found = listed_entries(page)
                assert (kind, state) in [each[1:] for each in found], word
                assert not user or set(found) <= set(listed[user])
    for word, (user, kind, state) in planted.items():
        for other in USERS:
            found = search_routes.holdings(ApiCall(db, {"matching": word, "user": other}))
            assert ((kind, state) in [(e["kind"], e["state"]) for e in found["entries"]]) == (
                other == user
            )
    for number, user in enumerate(USERS):
        db.for_user(user).snapshot(f"{number}.db")
        with show(open_db(path=f"{number}.db", readonly=True)) as screen:
            screen("holdings", user=user)
            assert Counter(e[1] for e in listed_entries(page)) == Counter(
                e[1] for e in listed[user]
            )
        before = set(column(db, with_text))
        db.forget(user=user)
        erased = before - set(column(db, with_text))
        assert [seq for seq, *_ in listed[user]] == sorted(erased, reverse=True)


def test_a_list_of_what_is_current_leads_to_the_rest(db, server, page, show):
    ada = db.for_user("ada")
    for deed in (("memory", "deleted"), ("document", "deleted"), ("message", "retracted")):
        deeds(ada, server, "walrus")[deed]()
    image = agentdb.Attachment(png(), "image/png", name="me.png")
    ada.add_messages("photos", [{"content": "Me", "attachments": [image]}])
    ada.forget(ada.remember("Gone for good").id)
    with show(db) as screen:
        for view, state in (
            ("memory", "deleted"),
            ("documents", "deleted"),
            ("messages", "retracted"),
        ):
            for query in ({"user": "ada"}, {"matching": "walrus"}):
                screen(view, **query).locator(".past-holdings a").click()
                expect(page.locator("td[data-title=State]")).to_have_text([state])
                assert "It is about walrus" in cells(page, "Text")[0]
        screen("runs", user="ada").get_by_role("link", name="All that the file holds").click()
        expect(page.locator("main")).to_contain_text(
            "The text of 1 other entry of theirs was erased"
        )
        page.get_by_role("link", name="with attachments").click()
        expect(page.locator("tbody tr")).to_have_count(1)
        expect(page.get_by_alt_text("me.png")).to_be_visible()


def test_a_search_finds_errors_results_alternatives_and_ids(db, server, page, show):
    failed = run(db, server, fail(400, "The quota is spent"), correlation_id="request-17")
    used = run(db, server, call("look_up"), "Done", tools=[tool_that(lambda: "Stra\u00dfe 5")])
    run(db, server, call("look_up"), "Done", tools=[tool_that(raising(ValueError("No plums")))])
    escaped = json.dumps({"city": "Z\u00fcrich"})
    run(db, server, call("look_up"), "Done", tools=[tool_that(lambda: escaped)])
    db.decisions.record("Pick a store", "SQLite", alternatives=["Cassandra"])
    gone = db.remember("Old news", key="news")
    db.memory.long_term.delete("news")
    sql = "SELECT body ->> '$.input.id' FROM entries JOIN payloads USING (seq) WHERE kind = 'tool'"
    with show(db) as screen:
        for words, kind, headings in (
            ("quota SPENT", "outcome", ["Runs: 1"]),
            ("request-17", "run", ["Runs: 1"]),
            (failed.id[:8], "outcome", ["Runs: 1"]),
            ("STRASSE", "tool", []),
            ("plums", "tool", []),
            ("z\u00fcrich", "tool", []),
            (column(db, sql)[0], "tool", []),
            ("cassandra", "decision", ["Decisions: 1"]),
            (gone.id, "memory", []),
        ):
            main = screen("search", matching=words)
            assert kind in [each[1] for each in listed_entries(page)], words
            shown = main.locator("h2").all_text_contents()
            assert set(headings) <= set(shown) and not any(h.endswith(": 0") for h in shown)
        screen("runs", matching="strasse").get_by_role("link", name="Search all").click()
        expect(page.locator(".found")).to_have_text(["Stra\u00dfe"])
        assert cells(page, "Run")[0].startswith(used.id[:8])
        for words in ("recorded_at", "fingerprint", "%"):  # of the file's own syntax, or of SQL's
            expect(screen("search", matching=words)).to_contain_text("kind and state: 0")
        expect(screen("search", matching="a " * 101)).to_contain_text("100 words")


def test_a_search_finds_a_word_whichever_way_it_came_in(db, server):
    for number, way in enumerate(WAYS.values()):
        word, topic = f"Zq{number}wxv", f"topic{number}"
        way.plant(Planting(db, server, word, topic, f"{topic} has {word} in it."))
    for number, name in enumerate(WAYS):
        word = f"zq{number}wxv"
        found = search_routes.search(ApiCall(db, {"matching": word, "size": "999"}))["holdings"]
        holders = "SELECT seq FROM payloads WHERE instr(lower(body), ?) ORDER BY seq DESC"
        assert [e["entry"] for e in found["entries"]] == column(db, holders, word) != [], name
        assert {e["excerpt"][1].lower() for e in found["entries"]} == {word}, name


def test_personal_data_is_found_whether_or_not_it_was_redacted(open_db):
    open_db().remember("Write to ada@example.com")
    db = open_db(observability={"redaction": {"enabled": True}})
    db.remember("Or call ada@example.com")
    found = search_routes.search(ApiCall(db, {"matching": "ada@example.com"}))
    assert found["holdings"]["total"] == found["memory"]["total"] == 2
    assert "REDACTED" in found["memory"]["memories"][0]["content"]


def test_the_pages_of_a_common_word_leave_nothing_out(db, monkeypatch):
    monkeypatch.setattr(listings, "_COUNTED_UP_TO", 4)
    monkeypatch.setattr(listings, "_MOST_CANDIDATES", 3)
    monkeypatch.setattr(holdings, "_SLICE", 3)
    for n in range(11):
        db.for_user("ada").remember(f"Shelf {n}")
    for query in ({}, {"user": "ada"}):
        query, seqs, more = query | {"matching": "shelf", "size": "3"}, [], True
        while more:
            found = search_routes.search(ApiCall(db, query))["holdings"]
            seqs += [entry["entry"] for entry in found["entries"]]
            query["before"], more = str(seqs[-1]), found["more"]
        assert seqs == column(db, "SELECT entry FROM memories ORDER BY entry DESC")
        assert (found["total"], found["is_total_exact"]) == (4, False)


def test_a_filter_goes_by_the_day_that_is_shown(db, open_db, server, clock, page, show):
    times = ("2020-05-04T14:59:00Z", "2020-05-04T15:00:00Z", "2020-05-05T15:00:00Z")
    db.add_messages("talk", [{"content": f"At {time}", "at": time} for time in times])
    other = open_db(server.entry(), path="other.db", clock=lambda: MARCH - timedelta(days=9))
    run(other, server, "Done", task="From elsewhere")
    db.merge("other.db")
    with show(db) as screen:
        for view, title in (("messages", "Said"), ("holdings", "Time")):
            screen(view, since="2020-05-05", until="2020-05-05")
            assert cells(page, title) == ["2020-05-05 00:00:00"]
        for view, title in (("runs", "Started"), ("decisions", "Recorded")):
            screen(view, since="2026-02-20", until="2026-02-20")
            assert cells(page, title) == ["2026-02-20 09:00:00"]
        for view in ("messages", "runs", "decisions"):
            expect(screen(view, since="2026-03-01").locator("tbody tr")).to_have_count(0)


def test_a_bare_date_in_as_of_means_what_it_does_to_the_command(db, clock, page, show):
    configure()
    for hours in (
        -12,
        -1,
        1,
        20,
    ):  # the day before; on either side of UTC's midnight; the day after
        clock.now = MARCH + timedelta(hours=hours)
        db.remember(f"Set at {hours} hours", key="state")
    with show(db) as screen:
        for date in ("2026-03-01", " 2026-03-02 ", "1 March 2026"):
            main = screen("memory", as_of=date)
            value = cli("memory", "get", "state", "--as-of", date).stdout.strip()
            assert [text.removesuffix(" superseded") for text in cells(page, "Text")] == [
                f"state {value}"
            ]
            expect(main).to_contain_text("09:00:00 in Asia/Tokyo")
            expect(main).to_contain_text("its start in UTC")


def test_what_is_partly_erased_keeps_its_place(db, page, show):
    for text in ("First", "Second, by Quentin and Zelda", "Third"):
        db.add_messages("talk", [{"content": text}])
        db.remember(text)
        db.add_documents([{"id": text[:5], "text": text}])
    db.forget(matching="Quentin")
    db.forget(matching="Zelda")
    with show(db) as screen:
        for view, title in (("messages", "Text"), ("memory", "Text"), ("documents", "Source")):
            screen(view)
            whole = cells(page, title)
            assert ["Third" in whole[0], "partly erased" in whole[1], "First" in whole[2]] == [
                1
            ] * 3
            screen(view, size=1)
            for text in whole[1:]:
                page.get_by_role("link", name="Older").click()
                expect(page.locator(f"td[data-title={title}]")).to_have_text(
                    [text], use_inner_text=True
                )


def test_the_user_and_agent_filters_offer_choices(db, server, page, show):
    names = [f"customer {n:03}" for n in range(205)]
    for name in names:
        db.for_user(name).remember("Hello")
    for agent in ("teller", "Clerk"):
        run(db, server, "Done", agent=agentdb.Agent(agent, "Help."))

    def expect_choices(label, wanted):
        field = page.get_by_label(label, exact=True)
        expect(page.locator(f"#{field.get_attribute('list')} option")).to_have_count(len(wanted))
        assert field.evaluate("input => [...input.list.options].map(o => o.value)") == wanted

    with show(db) as screen:
        for view in ("runs", "trends", "messages", "search"):
            screen(view).get_by_label("Agent", exact=True).focus()
            expect_choices("Agent", ["Clerk", "teller"])
        for view in ("memory", "knowledge"):
            (user := screen(view).get_by_label("User", exact=True)).focus()
            expect_choices("User", names[:200])
            user.fill("R 204")
            expect_choices("User", ["customer 204"])
        for view in ("runs", "trends", "holdings"):
            expect(screen(view, agent="clerk")).to_contain_text("Near matches: Clerk.")
            expect(screen(view, user="204")).to_contain_text("Near matches: customer 204.")


@pytest.mark.parametrize("name", ["format-1.db", "format-2.db", "format-2-withheld.db"])
def test_every_entry_of_an_older_format_is_listed(name, open_db):
    db = open_db(path=shutil.copy(CHECKOUT / "fixtures" / name, name), readonly=True)
    found = search_routes.search(ApiCall(db, {"size": "9999"}))["holdings"]["entries"]
    assert [e["entry"] for e in found] == column(db, "SELECT seq FROM payloads ORDER BY seq DESC")


def test_an_attached_pdf_is_read_once_for_all_searches(db, server, monkeypatch):
    read, real = [], attached_texts.readable_text
    monkeypatch.setattr(attached_texts, "readable_text", lambda d: read.append(d) or real(d))
    server.script("Done.")
    run = db.run("Read", attachments=[agentdb.Attachment(pdf("Quinces ripen"), "application/pdf")])
    kept = attached_texts.AttachedTexts()

    def found(word):
        return search_routes.holdings(ApiCall(db, {"matching": word}, attached=kept))["total"]

    assert found("quinces") == found("ripen") > found("plums") and len(read) == 1
    db.forget(run.id)
    assert found("quinces") == 0 and "Quinces" not in repr(vars(kept))


def test_a_long_name_does_not_stretch_its_row(page, db, server):
    user, long = "a.very.long.name." * 8, "specialist_" * 5
    server.script("Done.")
    db.for_user(user).run("Go", agent=agentdb.Agent(long), conversation=long, memory=True)
    with viewer() as url:
        for screen in ("runs", "messages", "memory", "holdings?matching=Done"):
            visit(page, url, screen)
            names = page.locator(f'td .name[title="{user}"]')
            heights = names.evaluate_all("all => all.map((name) => name.offsetHeight)")
            assert heights and max(heights) < 30, screen
