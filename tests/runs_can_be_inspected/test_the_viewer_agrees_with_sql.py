"""Every list and figure against SQL, on a file of over a thousand runs, seen from Tokyo."""

import csv
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import httpx
import pytest
from playwright.sync_api import expect
from support import HANDBOOK, NO_MODELS, column
from support.browser import cells, viewer, visit
from support.server import Server, call

import agentdb

pytestmark = pytest.mark.untraced

START = datetime(2026, 3, 1, tzinfo=UTC)
LONG_TASK = "Reconcile the walrus ledger. " * 31 + "The very end."
TOKYO_DAY = "date(started_at, '+9 hours')"


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    root, server, now = tmp_path_factory.mktemp("big"), Server(), START
    server.is_strict = False  # it would take most of the time
    server.respond = lambda request: call("list_files") if "Pause" in request.text else "Done."
    priced = server.entry(price={"input": 3, "output": 15})
    config = NO_MODELS | {"providers": [priced, server.entry("lmstudio")]}
    with agentdb.open(root / "big.db", config=config, root=root) as db:
        db._journal.clock = lambda: now
        db.index(HANDBOOK)
        agents = [agentdb.Agent(name, "Help.") for name in ("clerk", "teller")]
        for n in range(1010):
            now = START + timedelta(minutes=19 * n)
            handle = db.for_user("ada") if n % 10 == 0 else db
            verb, region = ("Refund", "Pause")[n % 101 == 0], ("north", "south")[n % 3 == 0]
            task = f"{verb} order {n} for {region}"
            provider = "lmstudio" if n == 500 else "custom-local"
            handle.run(task, agent=agents[n % 2], memory=False, provider=provider, budget_turns=1)
            for half in range(2):
                db.remember(f"Shelf {n}-{half} holds parts", namespace=f"depot{half}")
        db.run(LONG_TASK, agent=agents[0], memory=False)
        chain = [db.decisions.record(f"Step {n}", f"Go on {n}").id for n in range(200)]
        for cause, effect in pairwise(chain):
            db.decisions.link(cause, effect)
        db.invalidate(chain[3], by="ops", reason="Bad figures")
        db.graph.add_edges((f"service {n % 9}", f"calls {n}", f"store {n}") for n in range(170))
        db.graph.add_edges([("ADR-1", "supersedes", "ADR-2"), ("ADR-2", "references", "ADR-1")])
        with viewer(db.path) as url:
            yield db, url, chain
    server.stop()


def short_ids(db, where, limit=50, offset=0):
    sql = f"SELECT substr(id, 1, 8) FROM runs WHERE {where} ORDER BY entry DESC LIMIT ? OFFSET ?"
    return column(db, sql, limit, offset)


@pytest.mark.parametrize(
    ("fields", "where"),
    [
        ({}, "1"),
        ({"Words or id": "SOUTH refund"}, "task LIKE 'Refund%south'"),
        ({"User": "ada", "Agent": "clerk"}, "user = 'ada'"),
        ({"From": "2026-03-05", "To": "2026-03-05"}, f"{TOKYO_DAY} = '2026-03-05'"),
    ],
)
def test_runs_are_filtered_counted_and_paged(fields, where, page, big):
    db, url, _ = big
    main = visit(page, url, "runs")
    for label, text in fields.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_role("button", name="Filter").click()
    (total,) = column(db, f"SELECT count(*) FROM runs WHERE {where}")
    expect(main).to_contain_text(f"1 to 50 of {total:,} runs")
    assert cells(page, "Run") == short_ids(db, where)
    page.get_by_role("link", name="Older").click()
    page.reload()
    expect(main).to_contain_text("51 to ")
    assert cells(page, "Run") == short_ids(db, where, offset=50)


def test_back_keeps_the_place_and_two_runs_are_picked_from_two_pages(page, big):
    main = visit(page, big[1], "runs")
    page.get_by_role("checkbox").last.check()
    page.get_by_role("link", name="Older").click()
    expect(main).to_contain_text("51 to 100")
    assert page.evaluate("scrollY") == 0 and page.title() == "Runs \u00b7 big.db"
    page.go_back()
    expect(page.get_by_role("checkbox").last).to_be_in_viewport()
    page.go_forward()
    expect(main).to_contain_text("51 to 100")
    page.get_by_role("checkbox").first.check()
    page.get_by_role("button", name="Compare").click()
    expect(main).to_contain_text("The runs part at step 0")


def test_one_box_finds_every_kind_and_an_id(page, big):
    db, url, _ = big
    main = visit(page, url)
    (run,) = column(db, "SELECT id FROM runs WHERE task LIKE '%order 777 %'")
    for words, found in {
        "walrus ledger": ["Runs: 1", "Decisions: 1"],
        "parts shelf": ["Current memories: more than 2,000"],
        "thirty backups": ["Current documents: 1", "backups.md"],
        run[:8]: ["Runs: 1", "order 777"],
    }.items():
        page.get_by_label("Search everything").fill(words)
        page.keyboard.press("Enter")
        for text in found:
            expect(main).to_contain_text(text)


def test_nothing_long_is_cut_without_a_way_to_the_rest(page, big):
    main = visit(page, big[1], "runs")
    page.get_by_role("button", name=f"{len(LONG_TASK) - 140} more characters").click()
    expect(main).to_contain_text("The very end.")
    visit(page, big[1], "memory")
    page.get_by_role("link", name="Count them all").click()
    expect(main).to_contain_text("1 to 100 of 2,020 memories")
    page.get_by_role("link", name="depot1").first.click()
    expect(main).to_contain_text("of 1,010 memories")


def test_a_time_is_the_browsers_and_a_mistake_keeps_the_input(page, big):
    db, url, _ = big
    main, typed = visit(page, url, "memory"), page.get_by_label("As of")
    typed.fill("2026-03-01 12:00")
    typed.press("Enter")
    expect(main).to_contain_text("As of 2026-03-01 12:00:00 in Asia/Tokyo")
    (held,) = column(
        db, "SELECT count(*) FROM memory_history WHERE valid_from <= '2026-03-01T03:00:00.000Z'"
    )
    assert len(cells(page, "Text")) == held == 20
    typed.fill("2026-02-31")
    typed.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("is not a time")
    expect(typed).to_have_value("2026-02-31")
    visit(page, url, "knowledge?node=servise+4")
    expect(page.get_by_role("alert")).to_contain_text("Near matches: service 4")
    expect(page.get_by_label("Around a node")).to_have_value("servise 4")


def test_a_decision_shows_all_its_ancestors_or_how_many_more(page, big):
    _, url, chain = big
    main = visit(page, url, f"decisions?id={chain[75][:8]}")
    before = page.locator(".card", has_text="What led to it: 75 decisions").locator("tbody tr")
    expect(before).to_have_count(75)
    expect(before.filter(has_text="root")).to_contain_text(["Step 0"])
    expect(before.filter(has_text="retracted")).to_contain_text(["Step 3"])
    expect(page.locator(".box[data-marked]")).to_be_in_viewport()
    visit(page, url, f"decisions?id={chain[75]}&size=40")
    expect(main).to_contain_text("There are 35 more.")
    expect(main).not_to_contain_text("root")
    visit(page, url, f"decisions?id={chain[3]}")
    expect(main).to_contain_text("This was retracted by ops: Bad figures")


def test_trends_are_calendar_days_and_equal_sql(page, big):
    db, url, _ = big
    visit(page, url, "trends?since=2026-03-01&until=2026-03-14")
    rows = db.sql(
        f"SELECT {TOKYO_DAY} AS day, agent, count(*) AS runs, sum(status = 'paused') AS paused, "
        "total(cost_usd) AS usd, sum(cost_usd IS NULL) AS unknown FROM runs "
        "WHERE day <= '2026-03-14' GROUP BY 1, 2 ORDER BY 1 DESC, 2 DESC"
    )
    assert cells(page, "Day") == [row["day"] for row in rows] and len(rows) == 28
    assert cells(page, "Runs")[2:] == [str(row["runs"]) for row in rows]
    assert cells(page, "Unfinished")[2:] == [str(row["paused"]) for row in rows]
    assert cells(page, "Cost")[2:] == [
        f"unknown: ${row['usd']:.4f} and 1 call without a price"
        if row["unknown"]
        else f"${row['usd']:.4f}"
        for row in rows
    ]
    expect(page.locator(".chart rect")).to_have_count(28)
    expect(page.locator(".chart .unknown")).to_have_count(1)


def test_each_edge_can_be_read_with_its_direction(page, big):
    db, url, _ = big
    main = visit(page, url, "knowledge")
    (total,) = column(db, "SELECT count(*) FROM graph_edges")
    expect(main).to_contain_text(f"1 to 150 of {total} edges")
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".triple")).to_have_count(total - 150)
    visit(page, url, "knowledge?node=ADR-1")
    lines = [
        [w for w in text.split() if w != "mention"]
        for text in page.locator(".fan").all_inner_texts()
    ]
    assert lines == [["ADR-1", "supersedes", "ADR-2"], ["ADR-2", "references", "ADR-1"]]


def test_a_sql_result_is_whole_and_exact_and_a_slow_one_can_be_cancelled(page, big):
    db, url, _ = big
    main, box = visit(page, url, "sql"), page.get_by_label("SQL")

    def run(query):
        box.fill(query)
        box.press("Control+Enter")

    run("SELECT 9007199254740993 AS n, '=' || task AS task FROM runs")
    expect(main).to_contain_text("Rows 1 to 1,000, and there are more")
    assert cells(page, "n")[0] == "9007199254740993"
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    with download.value.path().open() as file:
        _, *rows = csv.reader(file)
    assert rows == [
        ["9007199254740993", f"'={task}"] for task in column(db, "SELECT task FROM runs")
    ]
    run("WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT max(n) FROM c")
    expect(main).to_have_attribute("aria-busy", "true")
    box.fill("SELECT 'typed meanwhile'")
    page.get_by_role("button", name="Cancel").click()
    expect(main).to_contain_text("Cancelled.")
    expect(box).to_have_value("SELECT 'typed meanwhile'")
    db.forget(db.remember("An erasure waits for readers").id)
    run("DELETE FROM entries")
    expect(page.get_by_role("alert")).to_contain_text("only reads")


def test_every_screen_fits_a_phone_and_is_reached_by_keyboard(page, big):
    db, url, chain = big
    page.set_viewport_size({"width": 375, "height": 700})
    page.emulate_media(color_scheme="dark")
    left, right = short_ids(db, "1", 2)
    screens = ["runs", "trends?until=2026-03-14", "decisions", "memory", "messages", "documents"]
    screens += ["knowledge", "sql", "chain", "search?matching=order", f"decisions?id={chain[9]}"]
    screens += [
        "holdings?user=ada",
        f"run?id={left}",
        f"run?id={left}&as=waterfall",
        f"compare?left={left}&right={right}",
    ]
    titles = set()
    for fragment in (*screens, "entry?seq=2"):
        visit(page, url, fragment)
        titles.add(page.title())
        assert page.evaluate("document.documentElement.scrollWidth") == 375, fragment
        clipped = "cells => cells.filter(cell => cell.getBoundingClientRect().right > 375).length"
        assert page.locator(".stacks td").evaluate_all(clipped) == 0, fragment
        page.keyboard.press("Tab")
        assert (
            page.evaluate("document.activeElement.closest('main') !== null") or "chain" in fragment
        )
    assert len(titles) == len(screens)
    visit(page, url, "runs")
    page.get_by_role("link", name=left).focus()
    page.keyboard.press("Enter")
    page.get_by_role("link", name="Waterfall").press("Enter")
    page.locator(".step[data-kind=model] > summary").press("Enter")
    page.get_by_role("button", name="Show the prompt").press("Enter")
    expect(page.locator(".prompt")).to_be_focused()


def test_routes_give_the_fields_that_the_page_reads(big):
    db, url, chain = big
    origin, token = url.split("/?token=")
    left, right = short_ids(db, "1", 2)
    fields = {
        "runs?status=paused&since=2026-01-01": "runs more",
        f"run?id={left}": "run trace symptoms",
        f"prompt?id={left}&step=1": "tools messages",
        f"compare?left={left}&right={right}": "sides diverged_at",
        f"decisions?id={chain[5]}": "decisions edges",
        "knowledge?node=ADR-1": "nodes edges more",
        "memory?tier=long_term": "memories changes tiers",
        "sql?query=SELECT 1": "columns rows more",
        "entries?": "length file_id entries",
    }
    with httpx.Client(base_url=origin, trust_env=False, timeout=60) as client:
        for path, names in fields.items():
            reply = client.get(f"/api/{path}&token={token}")
            assert reply.is_success and reply.json().keys() >= set(names.split()), reply.text
