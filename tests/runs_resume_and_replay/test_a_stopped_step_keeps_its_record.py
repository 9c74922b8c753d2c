"""What a handler's failed or stopped step leaves in the record, and what a resume takes again."""

import signal
from pathlib import Path

import pytest
from support import assert_sound, cli, column, configure, write

from agentdb.errors import StoreError

PRELUDE = """
import os, signal, subprocess, sys
import agentdb, httpx

def note(effect):
    with open("effects", "a") as effects:
        print(effect, file=effects)

def is_fixed():
    return os.path.exists("fixed")

@agentdb.tool(protected=True)
def pay() -> str:
    note("pay")
    return "paid"
"""
STOPPED = """
@agentdb.tool
def send() -> str:
    note("send")
    if not is_fixed():
        signal.raise_signal(signal.{signal})
    return "sent"

def handle_message(message, context):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        return context.call_tool("send")
    finally:
        {cleanup}
"""


def handler(body):
    write("agents/worker/SKILL.md", "Work.")
    write("agents/worker/agent.py", PRELUDE + body)
    return "worker"


def effects():
    return Path("effects").read_text().split() if Path("effects").exists() else []


def fix():
    write("fixed", "")


@pytest.mark.parametrize(
    "cleanup", ["context.memory.set('last', 'tried')", "context.step('tidy', lambda: note('tidy'))"]
)
def test_a_step_in_a_finally_block_does_not_replace_an_interrupted_one(cleanup, open_db):
    configure()
    cli("run", handler(STOPPED.format(signal="SIGINT", cleanup=cleanup)), "Go", code=130)
    fix()
    assert "is unknown" in cli("resume", "last", code=3).stderr
    assert effects() == ["send"]
    assert cli("resume", "last", "--on-unknown", "retry").stdout.strip() == "sent"
    assert effects() == ["send", "send", *["tidy"] * ("tidy" in cleanup)]
    assert_sound(open_db())


def test_a_step_in_a_finally_block_waits_for_a_paused_one(db):
    body = """
def handle_message(message, context):
    try:
        return context.call_tool("pay")
    finally:
        context.step("tidy", lambda: note("tidy"))
"""
    run = db.run("Go", agent=handler(body), on_denied="pause")
    assert run.status == "paused" and effects() == []
    assert db.resume(run.id, grants=["pay"]).answer == "paid" and effects() == ["pay", "tidy"]
    assert_sound(db)


def test_a_fork_inherits_a_call_whose_outcome_is_unknown(open_db):
    configure()
    agent = handler(STOPPED.format(signal="SIGKILL", cleanup="pass"))
    cli("run", agent, "Go", code=-signal.SIGKILL)
    fix()
    db = open_db()
    (run,) = column(db, "SELECT id FROM runs")
    (at,) = column(db, "SELECT max(step) + 1 FROM entries WHERE run_id = ?", run)
    fork = db.fork(run, at, current=True)
    assert fork.status == "paused" and "is unknown" in fork.pause_message
    assert effects() == ["send"]
    assert db.resume(fork.id, on_unknown="retry").answer == "sent" and effects() == ["send"] * 2


def test_a_step_whose_result_is_not_json_is_not_taken_again(db):
    body = """
def handle_message(message, context):
    context.step("send", lambda: note("send") or object())
"""
    run = db.run("Go", agent=handler(body))
    for attempt in (run, db.resume(run.id), db.resume(run.id)):
        assert attempt.status == "failed" and "The result of send is not JSON" in attempt.error
    assert effects() == ["send"]
    assert_sound(db)


def test_a_step_whose_failure_was_caught_is_not_taken_again(db):
    body = """
def send():
    note("send")
    raise TimeoutError("sent, but no reply")

def handle_message(message, context):
    try:
        context.step("send", send)
    except TimeoutError as error:
        why = str(error)
    os.stat("fixed")
    return why
"""
    run = db.run("Go", agent=handler(body))
    assert run.status == "failed" and "FileNotFoundError" in run.error
    fix()
    assert db.resume(run.id).answer == "sent, but no reply" and effects() == ["send"]


@pytest.mark.parametrize("step", ["call_tool('look')", "step('look', fetch)"])
def test_a_failure_that_ended_the_run_is_tried_again(step, db):
    body = f"""
def fetch():
    if not is_fixed():
        raise ConnectionError("down")
    return "up"

@agentdb.tool(readonly=True)
def look() -> str:
    return fetch()

def handle_message(message, context):
    try:
        return context.{step}
    finally:
        context.memory.set("last", "tried")
"""
    run = db.run("Go", agent=handler(body))
    assert run.status == "failed" and "ConnectionError: down" in run.error
    fix()
    assert db.resume(run.id).answer == "up"
    assert_sound(db)


def test_a_run_that_failed_on_a_denied_tool_goes_on_once_it_is_granted(db):
    body = """
def handle_message(message, context):
    return context.call_tool("pay")
"""
    run = db.run("Go", agent=handler(body))
    assert run.status == "failed" and "Denied" in run.error and effects() == []
    assert [db.resume(run.id, grants=["pay"]).answer for _ in range(2)] == ["paid", "paid"]
    assert effects() == ["pay"]
    assert_sound(db)


@pytest.mark.parametrize(
    ("failing", "detail", "told"),
    [
        (
            r"""subprocess.run(r"printf 'n\377' >&2; exit 3", shell=True, check=True, stderr=-1)""",
            "error.returncode, error.stderr.hex()",
            (3, "6eff"),
        ),
        (r"b'a\xff'.decode()", "error.object, error.start", (b"a\xff", 1)),
        (
            "httpx.Response(404, request=httpx.Request('GET', '/order')).raise_for_status()",
            "error.response.status_code, error.request.method",
            (404, "GET"),
        ),
        ("{}[1, frozenset([2])]", "error.args", ((1, frozenset([2])),)),
    ],
    ids=["bytes in an attribute", "bytes in an argument", "objects", "a tuple and a set"],
)
def test_a_recorded_exception_keeps_its_bytes_and_objects(failing, detail, told, db):
    body = f"""
def handle_message(message, context):
    try:
        context.step("attempt", lambda: note("attempt") or {failing})
    except Exception as error:
        detail = {detail}
    context.call_tool("pay")
    return repr(detail)
"""
    run = db.run("Go", agent=handler(body), on_denied="pause")
    assert db.resume(run.id, grants=["pay"]).answer == repr(told)
    assert effects() == ["attempt", "pay"]
    assert_sound(db)


def test_the_second_process_to_record_a_step_is_told_why_it_cannot(open_db):
    body = """
import glob

def work():
    if is_fixed():
        return "theirs"
    open("fixed", "w").close()
    for lock in glob.glob(".agentdb/agent.db-run-*"):
        os.unlink(lock)
    subprocess.run([sys.executable, "-m", "agentdb", "resume", "last"], check=True)
    return "ours"

def handle_message(message, context):
    return context.step("work", work)
"""
    configure()
    db = open_db()
    with pytest.raises(StoreError, match=r"Another process has taken this step too.*lock file"):
        db.run("Go", agent=handler(body))
    (run,) = column(db, "SELECT id FROM runs WHERE status = 'completed'")
    assert db.resume(run).answer == "theirs"
    assert_sound(db)
