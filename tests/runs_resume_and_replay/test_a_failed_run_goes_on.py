"""Steps that fail, replies that are cut, and runs that are resumed after either."""

import shutil
import threading
from pathlib import Path

import pytest
from support import assert_sound, cli, cli_json, column, configure, write
from support.server import Say, call, fail

from agentdb.errors import RunLockedError, UsageError


def handler(body, name="worker"):
    write(f"agents/{name}/SKILL.md", "Work.")
    write(f"agents/{name}/agent.py", body)
    return name


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def tools(refunds):
    def refund(cents: int) -> str:
        refunds.append(cents)
        return "Refunded"

    return [refund]


CATCHER = """
import asyncio, json, subprocess

class Declined(LookupError):
    def __init__(self, *, code):
        super().__init__(f"declined with {{code}}")
        self.code = code

def throw(error):
    raise error

def attempt():
    open("attempts", "a").write("x")
    return {failing}

def handle_message(message, context):
    try:
        context.step("attempt", attempt)
    except {caught} as error:
        return context.ask(f"{{type(error).__name__}}: {{error}}; {{{detail}}}")
"""


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize(
    ("failing", "caught", "detail", "told"),
    [
        ("1 / 0", "ArithmeticError", "error.args", "ZeroDivisionError: division by zero"),
        ("{}['key']", "KeyError", "error.args[0]", "KeyError: 'key'; key"),
        ("open('absent')", "FileNotFoundError", "error.errno, error.filename", "(2, 'absent')"),
        ("json.loads('[')", "json.JSONDecodeError", "error.pos", "(char 1); 1"),
        ("b'\\xff'.decode()", "UnicodeDecodeError", "0", "can't decode byte 0xff"),
        ("throw(Declined(code=51))", "Declined", "error.code", "Declined: declined with 51; 51"),
        (
            "subprocess.run('false', check=True)",
            "subprocess.CalledProcessError",
            "error.returncode",
            "non-zero exit status 1.; 1",
        ),
        (
            "throw(ExceptionGroup('two', [KeyError(1), Declined(code=2)]))",
            "ExceptionGroup",
            "error.exceptions[1].code",
            "two (2 sub-exceptions); 2",
        ),
        ("__import__('imaplib').IMAP4.abort.fail", "Exception", "0", "AttributeError"),
        ("throw(__import__('ftplib').error_perm('550'))", "Exception", "0", "error_perm: 550"),
        ("object()", "TypeError", "0", "cannot be stored"),
    ],
)
def test_a_caught_failure_is_raised_alike_in_a_resume_and_a_replay(
    failing, caught, detail, told, db, server, tmp_path, monkeypatch
):
    agent = handler(CATCHER.format(failing=failing, caught=caught, detail=detail))
    assert db.run("Go", agent=agent, budget_tokens=1).status == "paused"
    server.script("Noted.")
    assert db.resume("last").answer == "Noted." and told in server.seen[0].text
    assert Path("attempts").read_text() == "x"
    shutil.copytree(".", tmp_path / "elsewhere")
    assert cli_json("replay", cwd=tmp_path / "elsewhere")["identical"]


def test_a_failure_is_shown_in_the_trace_and_is_tried_again_by_a_resume(db):
    agent = handler(
        "from pathlib import Path\n"
        "def handle_message(message, context):\n"
        "    return context.step('read', Path('input').read_text)"
    )
    run = db.run("Go", agent=agent)
    assert "FileNotFoundError" in run.error and "agent.py, line 3" in run.error
    assert "read raised FileNotFoundError" in db.trace(run.id).events[-2].detail
    write("input", "There now.")
    assert db.resume(run.id).answer == "There now."
    assert_sound(db)


def test_a_caught_failure_of_a_memory_step_is_recorded_too(db):
    agent = handler(
        "import agentdb\n"
        "def handle_message(message, context):\n"
        "    try:\n"
        "        context.memory.set('key', '')\n"
        "    except agentdb.AgentDBError as error:\n"
        "        return f'{error} {context.new_id()}'"
    )
    assert "must be text" in db.run("Go", agent=agent).answer
    assert_sound(db)


def test_a_step_inside_a_step_is_refused_clearly(db, server):
    agent = handler(
        "def handle_message(message, context):\n"
        "    return context.step('x', lambda: context.ask('hi'))"
    )
    run = db.run("Go", agent=agent)
    assert run.status == "failed" and "cannot begin while another is running" in run.error
    assert server.seen == []
    assert_sound(db)


def test_code_that_ends_before_its_record_does_not_end_the_run(db, server):
    body = "def handle_message(message, context):\n    context.now()\n    return context.ask('hi')"
    db.run("Go", agent=handler(body), budget_tokens=1)
    handler("def handle_message(message, context):\n    return 'Early.'")
    with pytest.raises(UsageError, match="ended where the record has a value step"):
        db.resume("last")
    assert db.runs()[0]["status"] == "paused"


def test_a_second_resume_of_a_failed_run_follows_the_first(db, server, tools, refunds):
    server.script(fail(400), call("refund", cents=5), fail(400), "Done.")
    failed = db.run("Refund it", tools=tools)
    first, second, third = (db.resume(failed.id, tools=tools) for _ in range(3))
    assert (first.status, second.answer, third.id) == ("failed", "Done.", second.id)
    assert refunds == [5] and len(db.runs()) == 3
    assert_sound(db)


def test_a_fork_by_hand_is_no_resumption(db, server):
    server.script(fail(400), "Forked.", "Resumed.")
    failed = db.run("Go")
    assert db.fork(failed.id, 2).answer == "Forked."
    assert db.resume(failed.id).answer == "Resumed."


def test_of_two_resumes_of_a_failed_run_at_once_one_is_refused(db, server):
    server.script(fail(400))
    failed, asked, refused = db.run("Go"), threading.Event(), threading.Event()
    server.respond = lambda _: asked.set() or (refused.wait(60) and "Done.")
    (first := threading.Thread(target=db.resume, args=[failed.id])).start()
    asked.wait(60)
    try:
        with pytest.raises(RunLockedError):
            server.respond = lambda _: "Again."
            db.resume(failed.id)
    finally:
        refused.set()
        first.join()


def test_resuming_a_run_that_kept_repeating_takes_none_of_its_calls_back(db, server, tools):
    server.script(*[call("refund", cents=5)] * 3, "Done.")
    assert "kept repeating" in db.run("Refund it", tools=tools).error
    assert db.resume("last", tools=tools).answer == "Done."
    assert server.seen[-1].results == ["Refunded"] * 3
    assert_sound(db)


def test_resuming_failed_children_repeats_none_of_their_effects(db, server, tools, refunds):
    server.script("- One?", call("refund", cents=5), fail(400))
    assert "Every sub-question failed" in db.run("Go", mode="explore", tools=tools).error
    server.respond = lambda r: (
        "Done." if r.results or "Merge" in r.text else call("refund", cents=5)
    )
    assert db.resume("last", tools=tools).answer == "Done." and refunds == [5]
    assert_sound(db)


@pytest.mark.parametrize("format", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize("arguments", ['{"path": "report.md", "content": "The fi', ""])
def test_a_cut_tool_call_is_not_run_and_the_model_is_told(format, arguments, open_db, server):
    db = open_db(server.entry(format=format))
    cut = Say("I'll write the report now.", [("write_file", arguments)], length=True)
    server.script(cut, call("write_file", path="report.md", content="Short."), "Written.")
    assert db.run("Write a report", grants=["write_file"]).answer == "Written."
    assert "cut off at the output limit" in server.seen[1].text
    assert column(db, "SELECT status FROM tool_calls") == ["ok"]
    assert Path("report.md").read_text() == "Short."
    assert_sound(db)


def test_an_answer_that_is_cut_again_and_again_fails_the_run_and_says_why(server):
    configure(server.entry())
    server.script(Say("Half a sen", length=True), *[Say("", length=True)] * 2, "Whole.")
    run = cli_json("run", "Talk", code=1)
    assert run["answer"] is None and "cut at its output cap 3 times" in run["error"]
    assert all(message["content"] for message in server.seen[-1].body["messages"])
    assert cli("resume", "last").stdout == "Whole.\n"
    assert cli_json("replay", "--all")["identical"]


@pytest.mark.parametrize("method", ["text", "end_text"])
@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
def test_a_call_is_paid_for_even_if_the_listener_raises(method, error, open_db, server, heard):
    def broken(*_, **__):
        raise error("the display is gone")

    db = open_db(server.entry(price={"input": 3, "output": 15}))
    setattr(heard, method, broken)
    server.script(Say(["One two ", "three four"]))
    try:
        assert "the display is gone" in db.run("Talk").error
    except SystemExit:
        assert error is SystemExit
    (run,) = db.runs()
    assert run["cost_usd"] > 0 and run["input_tokens"] > 0
    assert_sound(db)


@pytest.mark.parametrize("at", [1, 3, 4])
def test_a_fork_takes_todays_prompt_only_when_asked(at, server):
    configure(server.entry())
    write("agents/clerk/SKILL.md", "---\ntools: [list_files]\n---\nBe terse.")
    server.respond = lambda r: "Done." if r.results else call("list_files")
    run = cli_json("run", "clerk", "Look")["run_id"]
    assert "have changed" not in cli("fork", run, "--at", at).stderr
    write("agents/clerk/SKILL.md", "---\ntools: [list_files, grep]\n---\nBe chatty.")
    assert "--current uses today's" in cli("fork", run, "--at", at).stderr
    assert "Be terse" in server.seen[-1].system
    assert "have changed" not in cli("fork", run, "--at", at, "--current").stderr
    sent, shown = server.seen[-1], cli_json("trace", "last", "--prompt", 4)
    assert "Be chatty" in sent.system and shown["system"] == sent.system
    assert len(shown["tools"]) == len(sent.body["tools"]) == 2
    assert ("Be terse" in cli("trace", "last", "--prompt", 2).stdout) == (at > 2)
    cli("fork", "last", "--at", 4)
    assert "Be chatty" in server.seen[-1].system
    assert cli_json("replay", "--all")["identical"]


def test_a_run_without_memory_reaches_no_other_run(db, server):
    decide = call("record_decision", decision="Buy the zanzibar site")
    server.script(decide, "The zanzibar site is cheap.", decide)
    db.run("What about zanzibar?", memory=False)
    db.run("And zanzibar again?", memory=False, budget_turns=1)
    server.script("The site in oslo is dear.", call("recall", query="zanzibar site"), "Done.")
    db.run("What about oslo?", memory=True)
    db.run("Which site?", agent="auditor", memory=True)
    assert "oslo" in server.seen[-1].results[0] and "zanzibar" not in server.seen[-1].results[0]
    assert len(db.decisions.search("zanzibar")) == 3  # an auditor still finds them


def test_an_id_does_not_reach_into_another_namespace(db):
    tier = db.memory.long_term
    item = tier.set("address", "12 Harbour Street", namespace="one")
    for namespace in ("two", "default"):
        assert tier.get(item.id[:8], namespace=namespace) is None
        assert not (
            tier.has(item.id, namespace=namespace) or tier.delete(item.id, namespace=namespace)
        )
    assert tier.delete(item.id[:8], namespace="one")
