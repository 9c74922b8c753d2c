"""Screens that are open while the file changes or the connection drops, in a real browser."""

import csv
import json
import queue
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import expect
from support import cli, column, write
from support.browser import cells, tile, viewer, visit
from support.server import Say, call

import agentdb

ENDLESS = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT {} FROM c"
PLACE = """() => ({
    top: Math.round(getSelection().anchorNode?.parentElement.getBoundingClientRect().top),
    selected: getSelection().toString(),
    focused: document.activeElement.closest("details")?.dataset.key,
    open: [...document.querySelectorAll("details[open]")].map((details) => details.dataset.key),
    prompts: document.querySelectorAll(".prompt").length,
})"""


@pytest.fixture
def url(db):
    with viewer() as address:
        yield address


@contextmanager
def dropped_connection(page):
    page.context.set_offline(True)
    try:
        yield
    finally:
        page.context.set_offline(False)


@agentdb.tool(protected=True)
def refund(order: int) -> str:
    return "paid"


def ledger(number: int) -> str:
    return f"Page {number}.\n" + "A line of the ledger.\n" * 150 + f"The end of page {number}."


@contextmanager
def running(db, server):
    """Yields a queue, from which a run takes its model's replies."""
    replies = queue.Queue()
    server.respond = lambda _: replies.get(timeout=60)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(db.run, "Read the ledger", tools=[ledger], budget_turns=50)
        try:
            yield replies
        finally:
            replies.put("It all adds up.\n\n" * 20)
        assert run.result().status == "completed"


@pytest.mark.parametrize("way", ["waterfall", "conversation"])
def test_a_reader_keeps_their_place_through_twenty_steps_and_a_dropped_connection(
    way, page, db, server, url
):
    steps, behind = page.locator("details[data-kind=tool]"), page.locator("#behind")
    with running(db, server) as replies:
        main = visit(page, url, "runs")

        def read_pages(first, end):
            for number in range(first, end):
                replies.put(call("ledger", number=number))

        read_pages(0, 3)
        page.get_by_role("link", name="Read the ledger").click()
        page.get_by_role("link", name=way).click()
        expect(steps).to_have_count(3)
        page.get_by_label("Search everything").fill("half a wo")
        if way == "waterfall":
            page.locator("details[data-kind=model] > summary").nth(1).click()
            page.get_by_role("button", name="Show the prompt").click()
            page.locator(".prompt").get_by_role("button", name="more characters").last.click()
        steps.nth(1).locator("> summary").click()
        steps.nth(1).get_by_role("button", name="more characters").click()
        steps.nth(1).locator(".prose", has_text="The end of page 1.").evaluate(
            """(prose) => {
                getSelection().setBaseAndExtent(prose.firstChild, 30, prose.firstChild, 2);
                scrollBy(0, prose.getBoundingClientRect().top + 200);
            }"""
        )
        place = page.evaluate(PLACE)
        assert place["selected"].startswith("ge 1.") and place["focused"] in place["open"]

        read_pages(3, 13)
        expect(steps).to_have_count(13)
        assert page.evaluate(PLACE) == place
        with dropped_connection(page):
            read_pages(13, 23)
            expect(behind).to_contain_text("may be out of date")
            assert page.evaluate(PLACE) == place and steps.count() == 13
        expect(steps).to_have_count(23)
        expect(behind).to_be_empty()
        assert page.evaluate(PLACE) == place
    expect(main).to_contain_text("entries verify")  # this and the answer come in above the steps
    assert page.evaluate(PLACE) == place
    expect(steps.nth(1)).to_contain_text("The end of page 1.")
    assert way != "waterfall" or "The end of page 0." in page.locator(".prompt").inner_text()
    expect(page.get_by_label("Search everything")).to_have_value("half a wo")


def test_what_could_not_be_fetched_comes_when_the_connection_does(page, db, server, url):
    server.script("Hello.")
    main = visit(page, url, f"run?id={db.run('Greet').id}&as=waterfall")
    page.locator("details[data-kind=model] > summary").click()
    with dropped_connection(page):
        page.get_by_role("button", name="Show the prompt").click()
        expect(page.get_by_role("alert").last).to_contain_text("not answering")
    expect(page.locator(".prompt")).to_contain_text("Greet")
    with dropped_connection(page):
        page.get_by_role("link", name="Runs", exact=True).click()
        expect(page.get_by_role("alert")).to_contain_text("not answering")
    expect(main).to_contain_text("1 run")


def test_new_runs_show_and_leave_ticks_focus_and_typing_alone(page, db, server, url):
    server.respond = lambda _: "Done."
    page.set_viewport_size({"width": 870, "height": 700})  # the table scrolls sideways
    main = visit(page, url, "runs")
    expect(main).to_contain_text("No run matches.")
    first = db.run("Count " * 40 + "to the end")
    page.get_by_role("button", name="more characters").click()
    page.get_by_label("Words or id").fill("not yet sent")
    box = page.get_by_label(f"Compare {first.id[:8]}")
    box.check()
    page.locator(".scroll").evaluate("table => table.scrollTo(9, 0)")
    second = db.run("Count " * 40 + "once more")
    expect(main).to_contain_text("2 runs")
    expect(box).to_be_checked()
    expect(box).to_be_focused()
    expect(page.locator(".scroll")).to_have_js_property("scrollLeft", 9)
    expect(page.get_by_label("Words or id")).to_have_value("not yet sent")
    assert ["more characters" in task for task in cells(page, "Task")] == [True, False]

    page.get_by_label(f"Compare {second.id[:8]}").hover()
    page.mouse.down()
    with page.expect_response("**/api/runs_now*"):
        db.run("In the middle of a click")
    page.wait_for_timeout(200)
    page.mouse.up()
    expect(main).to_contain_text("3 runs")
    expect(page.get_by_role("button", name="Compare")).to_be_enabled()


def test_waiting_calls_are_listed_as_the_command_does_and_told_from_other_pauses(
    page, db, server, url
):
    def ask(user, order):
        server.script(call("refund", order=order))
        return db.for_user(user).run(f"Refund {order}", tools=[refund], on_denied="pause")

    server.script(call("list_files"))
    db.run("Look", budget_turns=1)
    main = visit(page, url, "runs")
    runs = [ask(user, 9007199254740993 + n) for n, user in enumerate(["ann", "bo", "ann", "bo"])]
    expect(main).to_contain_text("4 calls wait")
    states = [" ".join(text.split()) for text in cells(page, "Status")]
    assert states == ["paused waits for approval"] * 4 + ["paused out of budget"]
    page.get_by_role("link", name="All 4 calls").click()
    expect(main).to_contain_text("4 calls, the longest wait first")
    listed = json.loads(cli("pending", "--json").stdout)
    assert page.locator(".call-id").all_inner_texts() == [c["id"] for c in listed]
    assert cells(page, "User") == [c["user"] for c in listed] == ["ann", "bo", "ann", "bo"]
    since = page.locator("td time").evaluate_all("times => times.map(time => time.dateTime)")
    assert since == [c["since"] for c in listed]
    assert cells(page, "Call")[0].startswith('refund {"order":9007199254740993}')

    page.get_by_role("link", name="ann").first.click()
    expect(main).to_contain_text("2 calls,")
    server.script("Not paid.")
    db.resume(runs[0].id, tools=[refund], deny=[runs[0].pending[0].id], by="ops")
    expect(main).to_contain_text("1 call,")
    assert page.locator(".call-id").all_inner_texts() == [runs[2].pending[0].id]
    expect(visit(page, url, "waiting?user=nobody")).to_contain_text('There is no user "nobody"')


def test_open_screens_change_when_the_file_is_edited(page, db, url):
    def rewrite(old, new):
        with closing(sqlite3.connect(db.path)) as outsider, outsider:
            outsider.execute("UPDATE payloads SET body = replace(body, ?, ?)", (old, new))

    db.remember("Deploys freeze on Fridays")
    visit(page, url, "chain")
    verdict, warning = page.locator(".checks .pill"), page.locator("#verdict")
    expect(verdict).to_have_text("valid")
    db.remember("Backups are kept")
    expect(tile(page, "Entries")).to_have_text(str(*column(db, "SELECT count(*) FROM entries")))
    rewrite("Fridays", "Sundays")
    expect(verdict).to_have_text("broken")
    expect(warning).to_contain_text("does not verify")
    page.get_by_role("link", name="Memory", exact=True).click()
    rewrite("Sundays", "Fridays")
    expect(warning).to_be_empty()
    rewrite("Fridays", "Mondays")
    expect(warning).to_contain_text("does not verify")


def run_query(page, query):
    page.get_by_label("SQL").fill(query)
    page.get_by_role("button", name="Run").click()


@pytest.mark.parametrize("value", ["n", "printf('%.*c', 20000, 'x')"])
def test_the_csv_of_an_endless_query_is_refused(value, page, url):
    main = visit(page, url, "sql")
    run_query(page, ENDLESS.format(value))
    expect(main).to_contain_text("and there are more")
    page.get_by_role("button", name="Download CSV").click()
    expect(page.get_by_role("alert")).to_contain_text("over 1,000,000 rows or 64 MB")


def test_a_page_of_very_wide_rows_ends_early(page, url):
    main = visit(page, url, "sql")
    wide = "iif(n = 3, zeroblob(64000000), NULL) AS wide"
    run_query(page, ENDLESS.format(f"n, {wide}"))
    expect(main).to_contain_text("Rows 1 to 2, and there are more")


def test_a_download_can_be_cancelled_and_lets_go_of_the_file(page, db, url):
    secret = db.remember("An erasure waits for readers")
    main = visit(page, url, "sql")
    run_query(page, ENDLESS.format("n") + " WHERE n <= 1001 AND EXISTS (SELECT 1 FROM entries)")
    expect(main).to_contain_text("and there are more")
    page.get_by_role("button", name="Download CSV").click()
    expect(page.get_by_role("button", name="Copy as CSV")).to_be_disabled()
    page.get_by_role("status").get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("status")).to_have_text("Cancelled.")
    expect(page.get_by_role("button", name="Download CSV")).to_be_enabled()
    db.forget(secret.id)
    assert b"waits for readers" not in b"".join(
        path.read_bytes() for path in db.path.parent.glob(f"{db.path.name}*") if path.is_file()
    )


def test_try_again_takes_what_was_corrected(page, db, url):
    db.for_user("ann").remember("Prefers tea")
    main, again = visit(page, url, "sql"), page.get_by_role("button", name="Try again")
    run_query(page, "SELEC 1")
    expect(again).to_be_visible()
    page.get_by_label("SQL").fill("SELECT 'mended' AS word")
    again.click()
    expect(page.locator("td")).to_have_text("mended")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert list(csv.reader(download.value.path().read_text().split())) == [["word"], ["mended"]]
    visit(page, url, "memory?user=an")
    page.get_by_label("User", exact=True).fill("ann")
    again.click()
    expect(main).to_contain_text("Prefers tea")


def test_links_keep_the_user_until_the_filter_is_cleared(page, db, server, url):
    server.respond = lambda _: "Done."
    for user in ("ann", "bo"):
        db.for_user(user).remember(f"Tea for {user}", namespace="drinks")
        db.for_user(user).add_documents([{"id": f"{user}.md", "text": "Tea"}], collection="menus")
        db.for_user(user).run(f"Tea task of {user}", conversation="chat")
    main = visit(page, url, "memory?user=ann")
    field = page.get_by_label("User", exact=True)
    for name, part in [
        ("drinks", "namespace=drinks"),
        ("Documents", "#documents"),
        ("menus", "collection=menus"),
        ("Messages", "#messages"),
        ("chat", "conversation=chat"),
        ("Runs", "#runs"),
        ("Tea task of ann", "#run?"),
        ("researcher", "agent=researcher"),
    ]:
        page.get_by_role("link", name=name, exact=True).first.click()
        page.wait_for_url(lambda address, part=part: part in address)
        expect(main).to_have_attribute("aria-busy", "false")
        assert "user=ann" in page.url and not {"bo", "bo.md"} & set(main.inner_text().split())
    page.get_by_label("Search everything").fill("tea")
    page.keyboard.press("Enter")
    expect(main).to_contain_text("Tea for ann")
    expect(main).not_to_contain_text("Tea for bo")
    field.fill("")
    field.press("Enter")
    expect(main).to_contain_text("Tea for bo")
    assert "user=" not in page.get_by_role("link", name="Memory", exact=True).get_attribute("href")


def test_a_citation_stays_open_through_updates_and_gives_the_focus_back(page, db, server, url):
    write("a.txt", "Pets are banned.\n")
    with running(db, server) as replies:
        replies.put(call("read_file", path="a.txt"))
        replies.put(Say("They are [a.txt:1].", [("ledger", {"number": 1})]))
        visit(page, url, "runs").get_by_role("link", name="Read the ledger").click()
        page.locator(".cite button").click()
        replies.put(call("ledger", number=77))
        expect(page.locator(".conversation")).to_contain_text("Page 77")
        expect(page.locator("dialog mark")).to_have_text("Pets are banned.")
        page.keyboard.press("Escape")
        expect(page.locator(".cite button")).to_be_focused()


def test_an_erased_users_runs_leave_the_list_that_is_narrowed_to_them(page, db, server, url):
    server.script("Done.")
    db.for_user("ann").run("A private matter")
    main = visit(page, url, "runs?user=ann")
    expect(main).to_contain_text("A private matter")
    db.forget(user="ann")
    expect(main).to_contain_text('There is no user "ann"')
    expect(main).not_to_contain_text("A private matter")
