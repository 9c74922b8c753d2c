"""The viewer, in a real browser, on a file that real runs made."""

import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import Error, expect, sync_playwright
from support import COMMAND, cli
from support.programs import need
from support.server import call

ATTACK = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    need("chromium")
    with sync_playwright() as playwright:
        try:
            path = shutil.which("chromium")
            browser = playwright.chromium.launch(executable_path=path, args=QUIET)
            browser.new_page().close()
        except Error as error:
            pytest.skip(f"chromium cannot open a page: {error.message.splitlines()[0]}")
        yield browser


@pytest.fixture
def page(browser):
    """It fails the test on a script's error, a breach of the policy or an outside request."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(15_000)
    page.on("pageerror", faults.append)
    page.on("console", lambda m: "Content Security Policy" in m.text and faults.append(m.text))
    ours = ("http://127.0.0.1:", "file:", "data:")
    page.on("request", lambda r: r.url.startswith(ours) or faults.append(r.url))
    yield page
    assert faults == [] and page.evaluate("window.hacked") is None
    page.close()


@pytest.fixture
def url(history):
    with subprocess.Popen([COMMAND, "ui"], stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()
        process.terminate()


def tab(page, name):
    page.get_by_role("navigation").get_by_text(name).click()
    expect(page.locator("nav [aria-current]")).to_have_text(name)
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")


def test_runs_are_filtered_opened_and_compared(page, url, history):
    runs, rows = history[1], page.locator("tbody tr")
    page.goto(url)
    expect(rows).to_have_count(7)
    page.get_by_label("Status").select_option("failed")
    expect(rows).to_contain_text(["This one fails"])
    expect(rows).to_have_count(1)
    page.go_back()
    expect(rows).to_have_count(7)
    page.get_by_label("Search tasks").fill("BACKUPS")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(2)
    for name in ("cited", "fork"):
        page.get_by_label(f"Compare {runs[name].id[:8]}").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.get_by_text("The runs part at step 4")).to_be_visible()
    expect(page.locator("[data-marked]")).to_contain_text(["Thirty days", "Un mois"])

    page.get_by_role("link", name=runs["cited"].id[:8]).first.click()
    expect(page.locator(".side")).to_have_count(0)
    page.locator("[data-kind=tool] summary").click()
    expect(page.locator(".inside")).to_contain_text("Entailment")
    page.locator("summary", has_text="failover").first.click()
    expect(page.locator("[data-kind=model] .inside")).to_contain_text("unreachable")
    page.get_by_role("button", name="Show the prompt").click()
    expect(page.locator(".prompt")).to_contain_text("You are a researcher")


def test_every_other_view(page, url, history):
    db, runs = history
    db.feedback(runs["cited"].id, 0.9)
    main = page.locator("main")
    page.goto(url)
    tab(page, "Trends")
    expect(page.locator("rect.cost").first).to_be_visible()
    expect(page.locator("circle.quality")).to_have_count(1)

    tab(page, "Decisions")
    expect(page.locator(".edge[data-relation=CAUSED]")).to_have_count(2)
    page.locator("a.box", has_text="Can we restore?").click()
    expect(main).to_contain_text("Cites nothing")

    tab(page, "Graph")
    page.locator("a.node", has_text="api").locator("circle").click()
    expect(page.locator("a.node")).to_have_count(2)

    tab(page, "Memory")
    expect(main).not_to_contain_text("Thursdays")
    page.get_by_label("Earlier states").fill("0")
    expect(main).to_contain_text("Thursdays")
    expect(main).not_to_contain_text("Fridays")

    tab(page, "SQL")
    for query, shown in (("SELECT 6 * 7", "42"), ("DELETE FROM entries", "only reads")):
        page.get_by_label("SQL").fill(query)
        page.get_by_role("button", name="Run").click()
        expect(page.locator(".card")).to_contain_text(shown)

    tab(page, "Chain")
    expect(main).to_contain_text(db.verify().head)
    db._core.store.write("UPDATE payloads SET body = replace(body, 'Fridays', 'Sundays')")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("was changed")


def test_markup_shows_as_text_in_the_viewer_and_in_a_shared_page(page, url, history, server):
    def attack() -> str:
        return ATTACK

    db = history[0]
    db.graph.add_node("n", label=ATTACK)
    server.script(call("attack"), ATTACK)
    run = db.run(ATTACK, tools=[attack])
    cli("trace", "last", "--html", "run.html")
    for address in (Path("run.html").absolute().as_uri(), f"{url}#run?id={run.id}"):
        page.goto(address)
        expect(page.locator("h1")).to_have_text(ATTACK)
        page.locator("[data-kind=tool] summary").click()
        expect(page.locator("pre").last).to_have_text(ATTACK)
        page.locator("[data-kind=model] summary").last.click()
        page.get_by_role("button", name="Show the prompt").click()
        expect(page.locator(".prompt pre").last).to_have_text(ATTACK)
    for name in ("Runs", "Decisions", "Graph", "Memory"):
        tab(page, name)
        expect(page.locator("main")).to_contain_text(ATTACK[:25])
    expect(page.locator("main script, main img")).to_have_count(0)


def test_it_needs_the_token_and_our_host_and_only_reads(url):
    origin, token = url.split("/?")
    with httpx.Client(base_url=origin, trust_env=False) as client:
        assert client.get(f"/api/runs?{token}").status_code == 200
        for path in ("/", "/api/runs", "/api/runs?token=wrong", "/?token=%C3%A9"):
            assert client.get(path).status_code == 403
        assert client.get(f"/?{token}", headers={"host": "rebound.test"}).status_code == 403
        assert client.post(f"/api/sql?{token}").status_code == 501
        assert client.get(f"/../schema.sql?{token}").status_code == 404
        for path in ("run?", "run?id=nothing&", "runs?before=x&"):
            assert client.get(f"/api/{path}{token}").status_code == 400
    assert "Cannot listen" in cli("ui", "--port", origin.rpartition(":")[2], code=2).stderr
