"""In a real browser: differences, lanes, changed files, origins, and the calls that wait."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import COMMAND, cli, cli_json, column, configure, write
from support.browser import cells, tile, viewer, visit
from support.recording import aim_at, completion, post
from support.server import Say, call

import agentdb

PREAMBLE = "# System context\nYou are part of a system of many agents. Hand over when asked.\n"
ROLES = [
    f"{job} specialist for enterprise customers in the northern and the western regions"
    for job in ("triage", "billing", "refunds", "shipping", "legal", "fraud", "<b>tax</b>", "audit")
]


@pytest.fixture
def url(db):
    with viewer() as address:
        yield address


def run_in_a_shell(command, code=0):
    """From another folder, as in a new terminal."""
    env = os.environ | {"PATH": f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, cwd="..", env=env, capture_output=True, text=True)
    assert done.returncode == code, done.stderr


def printed(page, way):
    return page.locator(f'pre[data-way="{way}"]').first.inner_text()


def keys_with_all_open(page):
    while (closed := page.locator("main details:not([open]) > summary")).count():
        closed.evaluate_all("all => all.forEach((summary) => summary.click())")
        expect(page.locator("main details[open]:not(:has(> .inside))")).to_have_count(0)
    expect(page.locator("main details:not([data-key])")).to_have_count(0)
    keys = page.locator("main [data-key]").evaluate_all("all => all.map((e) => e.dataset.key)")
    assert len(keys) == len(set(keys)), sorted(keys)
    return set(keys)


def orders(changed):
    rows = [{"id": n, "status": "open", "note": "as usual"} for n in range(300)]
    rows[230] |= changed
    return rows


LONG_NOTE = " ".join(f"added{n}" for n in range(1000))
DIFFERENCES = {
    "one line": (json.dumps(orders({})), json.dumps(orders({"status": "held"})), "held"),
    "many lines": (*(json.dumps(orders(c), indent=2) for c in ({}, {"status": "held"})), "held"),
    "a field grows": (json.dumps(orders({})), json.dumps(orders({"note": LONG_NOTE})), "added0"),
    "no spaces": (
        "注文は未処理です" * 900,
        "注文は未処理です" * 450 + "保留" + "注文は未処理です" * 450,
        "保留",
    ),
    "a blank line": ("One\nTwo", "One\n\nTwo", "\\n"),
}


def test_compare_begins_with_the_changed_words_of_a_large_result(page, db, server, url):
    results = []

    def look() -> str:
        return results.pop(0)

    for name, (before, after, word) in DIFFERENCES.items():
        results += [before, after]
        server.script(*[call("look"), "Done."] * 2)
        left, right = (db.run("Look", tools=[look], memory=False).id for _ in range(2))
        visit(page, url, f"compare?left={left}&right={right}")
        marked = page.locator(".diff ins b").first
        expect(marked, name).to_contain_text(word)
        expect(marked).to_be_in_viewport()
        lines = page.locator(".diff > *").all_text_contents()
        assert lines == cli("diff", left, right).stdout.split("\n")[3:-1]
        assert len(lines) <= 8 and "".join(lines).index(word) < 450, name
        assert ("@@ line 1,154" in lines) == (name == "many lines")


@pytest.fixture
def crew(db, server, monkeypatch):
    """Eight agents, each of which calls a recorded function and words its result anew."""
    aim_at(monkeypatch, server.origin)

    @agentdb.recorded
    def look_up_the_customers_account(desk: int) -> dict:
        return {"balance": f"sum-{desk}"}

    name = look_up_the_customers_account.__name__
    with db.record() as recording:
        for desk, role in enumerate(ROLES):
            server.script(completion(None, (name, {"desk": desk})), completion(f"Done at {desk}"))
            messages = [
                {"role": "system", "content": f"{PREAMBLE}You are the {role}. Be brief."},
                {"role": "user", "content": "Settle the account"},
            ]
            tools = [{"type": "function", "function": {"name": name, "parameters": {}}}]
            body = {"model": "m", "messages": messages, "tools": tools}
            asked = post(recording, body).json()["choices"][0]["message"]
            result = f"Observation: {look_up_the_customers_account(desk)}"
            if desk % 2:  # some clients give a call an id of their own
                asked["tool_calls"][0]["id"] = "own"
            id = asked["tool_calls"][0]["id"]
            messages += [asked, {"role": "tool", "tool_call_id": id, "content": result}]
            post(recording, body).raise_for_status()
    return recording.run_id


def test_a_programs_agents_are_lanes_with_prompts_and_steps_to_fork_at(page, db, server, url, crew):
    cli("trace", crew, "--html", "run.html")
    for address in (Path("run.html").absolute().as_uri(), url):
        visit(page, address, f"run?id={crew}")
        expect(page.locator(".lane .lane-badge span")).to_have_text(ROLES)
        speakers = page.locator(".turn[data-role=assistant] .lane-badge span")
        expect(speakers).to_have_text([role for role in ROLES for _ in range(2)])
        said = page.locator(".conversation").inner_text()
        assert [said.count(f"sum-{desk}") for desk in range(8)] == [1] * 8
        lane = page.locator(".lane").nth(2)
        lane.locator("summary").click()
        expect(lane.locator("pre").first).to_have_text(
            f"{PREAMBLE}You are the {ROLES[2]}. Be brief."
        )
    steps = [event.step for event in db.trace(crew).events if event.lane == 3]
    expect(lane.locator(".lane-steps button")).to_have_text(list(map(str, steps)))
    lane.locator(".lane-steps button").last.click()
    expect(page.locator(".turn:focus")).to_contain_text([f"step {steps[-1]}"])
    expect(page.get_by_text("Done at 2", exact=True)).to_be_in_viewport()
    keys_with_all_open(page)
    server.script(completion("Otherwise"))
    run_in_a_shell(page.locator("pre.command").inner_text().replace("STEP", str(steps[-1])))
    assert column(db, "SELECT fork_at FROM runs WHERE fork_of = ?", crew) == [steps[-1]]


def test_changed_files_show_as_the_command_prints_them(page, db, server, url):
    write("notes.txt", "one\n-- two\nthree\n")
    long = "".join(f"<i>line {n}</i>\n" for n in range(600))
    edits = [("write_file", {"path": "notes.txt", "content": "one\n++ 2\nthree\n"})]
    edits += [("write_file", {"path": "src/long.html", "content": long})]
    server.script(Say(calls=edits), "Done.")
    run = db.run("Edit", agent=agentdb.Agent("editor", tools=["write_file"]), grants=["write_file"])
    cli("trace", run.id, "--html", "run.html")
    for address in (Path("run.html").absolute().as_uri(), url):
        visit(page, address, f"run?id={run.id}")
        summaries = page.locator(".changed-file > summary")
        expect(summaries).to_have_text(["editednotes.txt+1-1", "createdsrc/long.html+600-0"])
        keys_with_all_open(page)
        lines = page.locator(".changed-file .diff > *").all_text_contents()
        assert lines == cli("changes", run.id).stdout.splitlines()
        expect(page.locator(".changed-file del")).to_have_text(["--- two"])
    (seq,) = column(db, "SELECT min(seq) FROM entries WHERE kind = 'change'")
    db._core.store.write(
        "UPDATE payloads SET body = replace(body, 'one', '1') WHERE seq = ?", (seq,)
    )
    visit(page, url, f"run?id={run.id}")
    expect(page.locator(".card", has_text="Changed files")).to_contain_text(str(seq))
    expect(page.locator(".changed-file")).to_have_count(0)


def test_a_shared_or_merged_run_says_where_it_came_from(page, db, open_db, server, url):
    first = open_db(server.entry(), path="first.db")
    server.script("Hello.", "Hello.")
    own, run = db.run("Greet"), first.run("Greet")
    (file_id,) = column(first, "SELECT id FROM entries WHERE seq = 1")
    cli("snapshot", "shared.db", "--run", run.id, "--db", "first.db")
    db.merge("shared.db")
    with viewer("shared.db") as shared:
        for address, how in ((shared, "Shared"), (url, "Merged")):
            visit(page, address, f"run?id={run.id}")
            expect(page.locator(".arrival")).to_contain_text(f"{how} from another file")
            expect(page.locator(".arrival code").first).to_have_text(file_id)
    times = page.locator(".arrival time").evaluate_all("all => all.map((time) => time.dateTime)")
    assert times[0] > times[1] == column(first, "SELECT started_at FROM runs")[0]
    visit(page, url, f"run?id={own.id}")
    expect(page.locator(".arrival")).to_have_count(0)


def test_the_printed_commands_decide_a_call_of_an_agent_in_a_folder(page, open_db, server):
    configure(server.entry())
    write("agents/editor/SKILL.md", "---\ntools: [write_file]\n---\nEdit.")
    db = open_db(server.entry(), path="ann's runs.db")
    server.script(Say(calls=[("write_file", {"path": p, "content": "x"}) for p in "ab"]), "Done.")
    run = db.for_user("ann").run("Write", agent="editor", on_denied="pause")
    with viewer("ann's runs.db") as url:
        visit(page, url, f"run?id={run.id}")
        cards = page.locator(".card[data-waits-for=approval]")
        expect(cards).to_contain_text(["for ann", "for ann"])
        since = cards.locator("time").evaluate_all("all => all.map((time) => time.dateTime)")
        assert since == [c["since"] for c in cli_json("pending", "--db", "ann's runs.db")]
        run_in_a_shell(printed(page, "shell: Approve"), code=3)
        expect(cards).to_have_count(1)
        run_in_a_shell(printed(page, "shell: Deny"))
        expect(page.locator(".byline .pill")).to_have_text("completed")
    assert Path("a").exists() and not Path("b").exists()


def test_an_agent_in_code_gets_the_line_for_its_program_also_in_a_child(page, db, server, url):
    @agentdb.tool(protected=True)
    def refund(order: int) -> str:
        raise agentdb.Wait("The bank will confirm it")

    clerk = agentdb.Agent("clerk", tools=[refund])
    agent = agentdb.Agent("desk", tools=[clerk])
    server.script(call("clerk", task="Pay"), call("refund", order=7), "Paid.", "Ok.")
    run = db.run("Refund it", agent=agent, on_denied="pause")
    (child,) = column(db, "SELECT id FROM runs WHERE parent_run = ?", run.id)
    visit(page, url, f"run?id={child}")
    expect(page.locator("pre[data-way^=shell]")).to_have_count(0)
    exec(printed(page, "python: Approve"), {"db": db, "agent": agent})
    visit(page, url, f"run?id={run.id}")
    expect(page.locator(".card[data-waits-for=result]")).to_contain_text("The bank will confirm it")
    cli("trace", run.id, "--html", "run.html")
    before = keys_with_all_open(page)
    exec(printed(page, "python: Give its result"), {"db": db, "agent": agent})
    assert db.result(run.id).answer == "Ok."
    visit(page, url, f"run?id={run.id}")
    # Among them is the step that delegates, which had no entry while its child waited.
    assert {key for key in before if not key.startswith("waiting")} < keys_with_all_open(page)
    expect(visit(page, Path("run.html").absolute().as_uri())).to_contain_text(
        "Waiting for a result"
    )
    assert str(Path.cwd()) not in Path("run.html").read_text()


def test_another_pause_is_told_from_a_call_that_waits(page, db, server, url):
    configure(server.entry())
    server.script(call("list_files"), "Done.")
    twins = [write(f"{folder}/a.txt", "The same") for folder in "xy"]
    run = db.run("List", budget_turns=1, attachments=twins)
    main = visit(page, url, f"run?id={run.id}")
    expect(main).to_contain_text("Paused: its budget is spent")
    expect(main).not_to_contain_text("Waiting for")
    keys_with_all_open(page)
    run_in_a_shell(printed(page, "shell: Go on"))
    assert db.result(run.id).answer == "Done."


DIES_ONCE = """
import os
from pathlib import Path

import agentdb


@agentdb.tool
def pay() -> str:
    if not Path("paid").exists():
        Path("paid").touch()
        os.kill(os.getpid(), 9)
    return "Paid again"
"""


@pytest.mark.on_disk
def test_after_a_crash_the_printed_commands_lead_to_the_end_under_a_named_config(page, db, server):
    configure(server.entry())
    Path(".agentdb/config.json").rename("other.json")
    write("agents/payer/SKILL.md", "Pay.")
    write("agents/payer/agent.py", DIES_ONCE)
    server.script(call("pay"), "Done.")
    cli("run", "payer", "Pay it", "--config", "other.json", code=-9)
    with viewer("--config", "other.json") as url:
        visit(page, url, "run?id=last")
        run_in_a_shell(printed(page, "shell: Go on"), code=3)
        expect(page.locator(".card[data-waits-for=unknown_outcome]")).to_contain_text(
            "may have run"
        )
        run_in_a_shell(printed(page, "shell: Give its result").replace("TEXT", "Paid"))
    assert column(db, "SELECT result FROM tool_calls") == ["Paid"]
    assert db.result("last").answer == "Done."


def test_the_printed_command_keeps_the_callers_provider_model_and_ceilings(page, open_db, servers):
    usual, chosen = servers(), servers()
    providers = usual.entry(), chosen.entry("lmstudio")
    configure(*providers, budget={"turns": 1})
    db = open_db(*providers)
    write("agents/editor/SKILL.md", "---\ntools: [write_file]\n---\nEdit.")
    chosen.script(*(call("write_file", path=path, content="x") for path in "ab"), "Done.")
    options = {"provider": "lmstudio", "model": "big", "budget_turns": 9, "on_denied": "pause"}
    run = db.run("Write", agent="editor", **options)
    with viewer() as url:
        visit(page, url, f"run?id={run.id}")
        run_in_a_shell(printed(page, "shell: Approve") + " --on-denied pause", code=3)
        visit(page, url, f"run?id={run.id}")
        run_in_a_shell(printed(page, "shell: Deny"))
    assert [seen.body["model"] for seen in chosen.seen if seen.method == "POST"] == ["big"] * 3
    assert not usual.seen


def test_an_estimated_cost_is_marked_wherever_it_is_shown(page, open_db, server, clock):
    db = open_db(server.entry(price={"input": 3, "output": 15}), clock=clock)
    server.script(Say("Old.", usage=None), "Exact.", "Exact.")
    clock.advance(hours=-2)
    guessed = db.run("Guess", agent=agentdb.Agent("vague"))
    clock.advance(hours=2)
    exact = [db.run("Count", agent=agentdb.Agent(name)) for name in ("vague", "sure")]
    assert guessed.estimated_cost_usd > 0

    def marks(*command):
        return ["about $" in line for line in cli(*command).stdout.splitlines() if "$" in line]

    assert (marks("trace", guessed.id), marks("trace", exact[0].id)) == ([True], [False])
    assert marks("runs") == [False, False, True]
    assert marks("status") == [False] * 5 + [True] * 3
    assert db.status("vague")[0].windows["all"].estimated_cost_usd == guessed.estimated_cost_usd
    with viewer() as url:
        for screen, marked in (("runs", [False, False, True]), ("trends", [False, True])):
            visit(page, url, screen)
            assert [c.startswith("about") for c in cells(page, "Cost")][: len(marked)] == marked
        visit(page, url, f"run?id={guessed.id}")
        expect(tile(page, "Cost")).to_contain_text("about $")
