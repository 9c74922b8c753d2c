"""A run's page, in a real browser, for runs that really ran."""

import json
import subprocess
import threading
from pathlib import Path

import httpx
import pydantic
import pytest
from playwright.sync_api import expect
from support import COMMAND, cli, column, configure, write
from support.browser import cells, tile, viewer, visit
from support.media import png
from support.recording import aim_at
from support.server import Raw, Say, Stalling, call, fail

import agentdb

ATTACK = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"


@pytest.fixture
def url(db):
    with viewer() as address:
        yield address


def test_a_citation_leads_to_its_lines_its_readers_and_its_retraction(page, history, url):
    db, runs = history
    main = visit(page, url, f"run?id={runs['cited'].id}")
    expect(page.locator(".checks")).to_contain_text("entries verify replay: identical")
    page.get_by_role("button", name="[docs/backups.md:7]").first.click()
    page.get_by_role("link", name="The whole source").click()
    expect(main).to_contain_text("Read by")
    expect(page.locator("mark")).to_contain_text(["kept for thirty days"])
    readers = column(
        db,
        "SELECT DISTINCT substr(run_id, 1, 8) FROM reads "
        "JOIN documents AS d ON d.entry = read_entry WHERE source = 'docs/backups.md' "
        "AND reads.entry IN (SELECT entry FROM provenance) ORDER BY reads.entry DESC",
    )
    assert cells(page, "Run") == readers and runs["fork"].id[:8] in readers
    db.invalidate("docs/backups.md", by="ops", reason="Outdated")
    page.reload()
    expect(main).to_contain_text("This was retracted by ops: Outdated")
    page.go_back()
    expect(page.locator(".cite").first).to_contain_text("retracted")
    db.forget(runs["failed"].id)
    visit(page, url, "runs?status=failed")
    expect(page.locator("tbody")).to_contain_text("erased")


def test_an_invented_citation_is_flagged_in_words_and_a_file_is_cited_as_it_was_read(
    page, db, server, url
):
    write("pkg/__init__.py", "".join(f"line {n}\n" for n in range(1, 23)))
    cited = " ".join(f"[pkg/__init__.py:{n}]" for n in range(1, 24))
    server.script(call("read_file", path="pkg/__init__.py"), f"It is **so**. {cited}")
    visit(page, url, f"run?id={db.run('Read it').id}")
    answer = page.locator(".card", has_text="1 of 23 citations names lines that the run never read")
    expect(answer.locator(".markdown .cite[data-status=ok]")).to_have_count(22)
    expect(answer.locator("strong")).to_have_text("so")
    answer.get_by_role("button", name="[pkg/__init__.py:9]").click()
    expect(page.locator("mark")).to_have_text("line 9")


def test_a_fork_leads_to_its_difference_and_keeps_its_inherited_child(page, db, server, url):
    lines = [f"Line {n}" for n in range(71)]
    server.script(call("delegate", agent="auditor", task="Check it"), "Sound.", "\n".join(lines))
    run = db.run("Go")
    server.script("\n".join(lines).replace("Line 40", "Line forty"))
    fork = db.fork(run.id, 4)
    visit(page, url, f"run?id={fork.id}")
    expect(page.locator(".nested")).to_contain_text("Sound.")
    page.get_by_role("link", name="Compare with its origin").click()
    expect(page.locator(".diff ins").first).to_be_in_viewport()
    assert (
        page.locator(".diff > *").all_text_contents()
        == cli("diff", run.id, fork.id).stdout.split("\n")[3:-1]
    )
    expect(page.locator(".pair[data-marked] .ordinal")).to_have_text("4")


def test_a_waterfall_says_what_trace_does(page, open_db, server, url):
    db = open_db(server.entry(price={"input": 3, "output": 15}))
    server.script(
        fail(500), call("delegate", agent="auditor", task="Check it"), "Sound.", "All is well here."
    )
    run = db.run("Go")
    main = visit(page, url, f"run?id={run.id}&as=waterfall")
    first = page.locator(".step[data-kind=model] > summary").first
    expect(first).to_contain_text("retried")
    expect(first).to_contain_text("m \u00b7 100 in, 20 out \u00b7 $0.0006")
    expect(main).to_contain_text("Finding: 1 claim")
    expect(tile(page, "Cost")).to_have_text(f"${run.cost_usd:.4f}")
    visit(page, url, "runs?agent=researcher")
    assert cells(page, "Cost") == [f"${run.cost_usd:.4f}"]
    server.script("- First?\n- Second?")
    visit(page, url, f"run?id={db.run('Plan it', mode='plan').id}")
    expect(page.locator(".turn", has_text="About").locator("li")).to_have_text(
        ["First?", "Second?"]
    )


def test_images_approvals_and_typed_output_show_in_the_conversation(page, db, server, url):
    class Refund(pydantic.BaseModel):
        order: int

    @agentdb.tool(protected=True)
    def refund(order: int) -> str:
        return "paid"

    agent = agentdb.Agent("clerk", tools=[refund], output=Refund)
    server.script(Say(calls=[("refund", {"order": 7})], thinking="It is broken."))
    run = db.run("Refund it", agent=agent, attachments=[write("a.png", png())], on_denied="pause")
    main = visit(page, url, f"run?id={run.id}")
    expect(main).to_contain_text(f'approve=["{run.pending[0].id}"]')
    expect(page.locator("figure img")).to_have_js_property("naturalWidth", 32)
    page.get_by_text("Reasoning", exact=True).click()
    expect(tile(page, "Cost")).to_have_text("unknown")
    server.respond = lambda _: '{"order": 9007199254740993}'
    db.resume(run.id, agent=agent, approve=[run.pending[0].id], by="ops")
    expect(page.locator(".card", has_text="Typed output")).to_contain_text(
        '"order": 9007199254740993'
    )
    expect(page.locator(".turn[data-role=event]").last).to_contain_text("by ops")
    expect(page.get_by_text("It is broken.")).to_be_visible()  # it stays open as the page updates


def test_a_running_run_updates_and_a_killed_one_is_interrupted(page, db, server, url):
    configure(server.entry())
    may_go_on, asked, stalling = threading.Event(), threading.Event(), Stalling("Hm")

    def respond(request):
        asked.set()
        return Raw(stalling) if request.results else may_go_on.wait(60) and call("list_files")

    server.respond = respond
    with subprocess.Popen([COMMAND, "run", "Go"], stdin=subprocess.DEVNULL) as process:
        try:
            assert asked.wait(60)
            visit(page, url, "run?id=last")
            expect(page.locator(".byline .pill")).to_have_text("running")
            may_go_on.set()
            expect(page.locator(".aside[data-kind=tool]")).to_contain_text("list_files")
        finally:
            process.kill()
    expect(page.locator(".byline .pill")).to_have_text("interrupted")
    visit(page, url, "runs")
    assert cells(page, "Status") == ["interrupted"]


def test_another_programs_real_reply_shows_its_reasoning_and_cached_tokens(
    page, db, server, url, data, monkeypatch
):
    def exchanges(name):
        return json.loads((data / "recordings" / f"{name}.json").read_text())["exchanges"]

    (thinking,), cached = (
        exchanges("anthropic-stream-thinking"),
        exchanges("anthropic-cache-usage")[-1],
    )
    server.script(
        *(Raw(e["body"], 200, {"content-type": e["content_type"]}) for e in (thinking, cached))
    )
    aim_at(monkeypatch, server.origin)
    with db.record() as recording, httpx.Client(trust_env=False) as client:
        for text, stream in (("Name a pelican", True), ("And a walrus", False)):
            body = {"model": "m", "stream": stream, "messages": [{"role": "user", "content": text}]}
            client.post(f"{recording.anthropic_base_url}/v1/messages", json=body).raise_for_status()
    main = visit(page, url, f"run?id={recording.run_id}")
    expect(page.locator(".turn[data-role=user]")).to_contain_text(
        ["Name a pelican", "And a walrus"]
    )
    (_, count) = column(db, "SELECT cached_tokens FROM model_calls")
    expect(main).to_contain_text(f"({count:,} cached)")
    events = (
        json.loads(line[5:]) for line in thinking["body"].split("\n") if line.startswith("data:")
    )
    page.get_by_text("Reasoning", exact=True).click()
    thought = "".join(event.get("delta", {}).get("thinking", "") for event in events)
    assert count > 0 and thought
    expect(page.locator(".turn pre").first).to_have_text(thought)


@pytest.mark.parametrize(
    "forged", ["replace(body, 'Fridays', 'Sundays')", "'{'", "CAST(x'22ff22' AS TEXT)"]
)
def test_every_screen_of_a_tampered_file_warns_and_leads_to_the_entry(forged, page, history, url):
    db, runs = history
    (seq,) = column(db, "SELECT max(entry) FROM model_calls WHERE run_id = ?", runs["denied"].id)
    db._core.store.write(f"UPDATE payloads SET body = {forged} WHERE seq = ?", (seq,))
    for fragment in ("runs", "memory", f"run?id={runs['denied'].id}", "chain"):
        visit(page, url, fragment)
        expect(page.locator("#verdict")).to_contain_text("does not verify")
    expect(tile(page, "Erased")).to_have_text("unknown")
    page.get_by_role("link", name=f"See entry {seq}").click()
    expect(page.locator("main")).to_contain_text("was altered")
    if "Sundays" in forged:
        visit(page, url, f"run?id={runs['denied'].id}")
        expect(page.locator(".checks")).to_contain_text(f"altered at #{seq}")


def test_markup_stays_text_in_the_viewer_and_in_a_shared_page(page, db, server, url):
    def attack() -> str:
        return ATTACK

    db.graph.add_node("n", label=ATTACK)
    db.add_documents([{"id": ATTACK, "text": ATTACK, "onclick": "window.hacked = 1"}])
    links = "[a](javascript:window.hacked=1) ![b](https://images.example/b.png)"
    server.script(call("attack"), f"{ATTACK}\n\n{links}")
    drawing = write("a.svg", f"<svg xmlns='http://www.w3.org/2000/svg'>{ATTACK}</svg>")
    run = db.run(ATTACK, tools=[attack], attachments=[drawing], conversation=ATTACK)
    cli("trace", "last", "--html", "run.html")
    for address in (Path("run.html").absolute().as_uri(), url):
        visit(page, address, f"run?id={run.id}")
        expect(page.locator("h1")).to_have_text(ATTACK)
        expect(page.locator(".markdown").first).to_contain_text(ATTACK)
        expect(page.locator("main script, main img, main a[href^=javascript]")).to_have_count(0)
        page.get_by_role("link", name="Waterfall").click()
        page.locator(".step[data-kind=model] > summary").last.click()
        page.get_by_role("button", name="Show the prompt").click()
        expect(page.locator(".prompt pre").last).to_have_text(ATTACK)
    (document,) = column(db, "SELECT entry FROM documents")
    for fragment in (
        "runs",
        "decisions",
        "knowledge",
        "memory",
        "messages",
        f"entry?seq={document}",
    ):
        expect(visit(page, url, fragment)).to_contain_text(ATTACK[:25])
        expect(page.locator("main script, main img, main [onclick]")).to_have_count(0)


def test_a_stopped_server_is_named_and_the_page_stays_usable(page, db):
    with viewer() as url:
        visit(page, url)
    page.get_by_role("link", name="Memory").click()
    expect(page.get_by_role("alert")).to_contain_text("Start `agentdb ui` again")
    expect(page.get_by_label("As of")).to_be_editable()


def test_it_needs_the_token_and_our_host_and_only_reads(url):
    origin, token = url.split("/?")
    with httpx.Client(base_url=origin, trust_env=False) as client:
        assert client.get(f"/api/runs?{token}").status_code == 200
        for path in ("/", "/api/runs", "/api/runs?token=wrong", "/?token=%C3%A9"):
            assert client.get(path).status_code == 403
        assert client.get(f"/?{token}", headers={"host": "rebound.test"}).status_code == 403
        assert client.post(f"/api/sql?{token}").status_code == 501
        assert client.get(f"/../schema.sql?{token}").status_code == 404
        for path, status in (("run?", 400), ("run?id=nothing&", 404), ("runs?before=x&", 400)):
            assert client.get(f"/api/{path}{token}").status_code == status
    assert "Cannot listen" in cli("ui", "--port", origin.rpartition(":")[2], code=2).stderr


def test_a_cited_memory_is_a_link_and_a_childs_citations_are_checked_too(page, db, server, url):
    fact = db.remember("Deploys freeze on Fridays")
    cited = f"[memory/{fact.id[:8]}:1]"
    delegating = call("delegate", agent="auditor", task="Check it")
    server.script(delegating, "So it is [fake.md:9].", f"On Fridays {cited}, 2*3*4.")
    run = db.run("When do deploys freeze?")
    main = visit(page, url, "memory?tier=long_term")
    page.get_by_role("link", name=fact.id[:8]).click()
    expect(main).to_contain_text("Read by 1 run")
    db.invalidate(fact.id, by="ops", reason="Changed")
    db.invalidate(
        *column(db, "SELECT id FROM runs WHERE parent_run NOT NULL"), by="ops", reason="Bad"
    )
    for score, comment in ((0.2, "Too short"), (0.9, "Fine after all")):
        db.feedback(run.id, score, comment=comment)
    visit(page, url, f"run?id={run.id}")
    expect(page.locator(".nested > .note")).to_contain_text("retracted")
    expect(page.locator(".nested .cite")).to_contain_text("never read")
    expect(page.locator(".card", has_text="Scores").locator("p")).to_contain_text(
        ["Too short", "Fine"]
    )
    page.get_by_text("As it was written").click()
    expect(page.locator("pre").first).to_have_text(run.answer)
    expect(page.locator(".cite").first).to_contain_text("retracted")
    page.get_by_role("button", name=cited).first.click()
    expect(page.locator("mark")).to_contain_text("Deploys freeze on Fridays")


def test_large_numbers_are_exact_and_an_erased_answer_is_marked(page, db, server, url):
    @agentdb.tool(protected=True)
    def refund(order: int) -> str:
        return "paid"

    server.script(call("refund", order=9007199254740993), "Zorblatt.")
    paused, erased = db.run("Refund", tools=[refund], on_denied="pause"), db.run("Greet")
    db.forget(matching="Zorblatt")
    visit(page, url, f"run?id={paused.id}")
    expect(page.locator(".card", has_text="Waiting for")).to_contain_text("9007199254740993")
    expect(visit(page, url, f"run?id={erased.id}")).to_contain_text("This was erased")
    expect(visit(page, url, "runs")).to_contain_text("answer erased")
