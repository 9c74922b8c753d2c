"""Calls of one reply that run at once."""

import json
import subprocess
import sys
import threading
import time

import pytest
from support import NO_MODELS, assert_sound, column, write
from support.server import Say

import agentdb

THREE = Say(calls=[("work", {"number": number}) for number in range(3)])


@pytest.mark.parametrize(
    ("options", "agent", "at_once"),
    [
        ({"readonly": True}, agentdb.Agent("a"), True),
        ({"readonly": True, "parallel": False}, agentdb.Agent("a"), False),
        ({}, agentdb.Agent("a"), False),
        ({"readonly": True}, "researcher", True),
        ({"readonly": True}, "careful", False),
        ({"parallel": True}, "careful", True),
    ],
)
def test_which_calls_run_at_once(options, agent, at_once, db, server):
    write("agents/careful/SKILL.md", "---\nparallel: false\n---\nTake care.")
    everyone = threading.Barrier(3, timeout=20 if at_once else 0.1)

    def work(number: int):
        everyone.wait()
        time.sleep(0.1 * (2 - number))
        return number

    server.script(THREE, "Done.", "Again.")
    tools = [agentdb.tool(work, **options)]
    run = db.run("Go", agent=agent, tools=tools)
    assert (server.seen[1].results == ["0", "1", "2"]) is at_once
    ended = column(db, "SELECT step FROM tool_calls ORDER BY entry")
    assert ended == ([5, 4, 3] if at_once else [3, 4, 5])
    assert db.fork(run.id, 6, agent=agent, tools=tools).answer == "Again."
    assert server.seen[2].results == server.seen[1].results
    assert_sound(db)


def test_a_call_with_effects_keeps_its_place_between_others(db, server):
    log = []
    read = agentdb.tool(lambda: log.append("read"), name="read", readonly=True)
    change = agentdb.tool(lambda: time.sleep(0.05) or log.append("change"), name="change")
    order = ["read", "read", "change", "read"]
    server.script(Say(calls=[(name, {}) for name in order]), "Done.")
    db.run("Go", agent=agentdb.Agent("a", tools=[read, change]))
    assert log == order


PROGRAM = """
import json, sys, time, agentdb

@agentdb.tool(parallel=True)
def work(number: int):
    with open("ledger", "a") as ledger:
        print(number, file=ledger)
    time.sleep(0 if number == 1 else 60)
    return number

agentdb.open(config=json.loads(sys.argv[1])).run("Go", agent=agentdb.Agent("a", tools=[work]))
"""


def test_a_kill_repeats_no_finished_call_and_asks_about_the_others(db, server, heard, project):
    server.script(THREE, "Done.")
    config = json.dumps(NO_MODELS | {"providers": [server.entry()]})
    with subprocess.Popen([sys.executable, "-c", PROGRAM, config]) as process:
        deadline = time.monotonic() + 60
        while column(
            db, "SELECT kind FROM entries WHERE kind IN ('intent', 'tool') ORDER BY 1"
        ) != [*["intent"] * 3, "tool"]:
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert_sound(db)
    assert [event.step for event in db.trace("last").events] == [0, 1, 2, 4]

    again = []

    def work(number: int):
        again.append(number)
        return number

    agent = agentdb.Agent("a", tools=[agentdb.tool(work, parallel=True)])
    run = db.resume("last", agent=agent)
    assert (run.pause_reason, again) == ("unknown_outcome", [])
    assert "step 3" in run.pause_message and "step 5" in run.pause_message
    assert "step 4" not in run.pause_message and len(heard.questions) == 2
    heard.answers = ["retry", "skip"]
    assert db.resume("last", agent=agent).status == "completed"
    assert len(again) == 1 and again != [1] and server.seen[1].results[1] == "1"
    assert sorted(column(db, "SELECT status FROM tool_calls")) == ["ok", "ok", "skipped"]
    assert_sound(db)
