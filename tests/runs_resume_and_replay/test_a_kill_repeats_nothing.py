"""Real processes, really killed. Set AGENTDB_TEST_KILLS=200 for the long version."""

import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from support import COMMAND, assert_sound, cli, cli_json, column, configure, write
from support.server import Say, call

pytestmark = pytest.mark.on_disk

KILLS = int(os.environ.get("AGENTDB_TEST_KILLS", 10))
CALLS = 10
COUNTER = """
import time
from pathlib import Path
import agentdb

@agentdb.tool(idempotent={idempotent})
def count(n: int) -> str:
    "Count one."
    time.sleep(0.002)
    with open("counted", "a") as file:
        print(n, file=file)
    time.sleep({seconds} if Path("counted").read_text().split() == ["0", "1"] else 0.002)
    return f"counted {{n}}"
"""


def set_up(server, seconds=0.002, idempotent=False, calls=CALLS):
    configure(server.entry())
    write("agents/counter/SKILL.md", "Count.")
    write("agents/counter/agent.py", COUNTER.format(seconds=seconds, idempotent=idempotent))
    write("counted", "")
    server.respond = lambda r: (
        call("count", n=len(r.results)) if len(r.results) < calls else "Done."
    )


def start(*arguments):
    return subprocess.Popen(
        [COMMAND, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def counted():
    return list(map(int, Path("counted").read_text().split()))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_killed_run_loses_and_repeats_nothing(seed, server, open_db):
    set_up(server)
    chance = random.Random(seed)
    turn, delay = chance.randint(1, CALLS + 1), chance.uniform(0, 0.012)
    with start("run", "counter", "Count to ten") as process:
        wait_for(lambda: len(server.seen) >= turn)
        time.sleep(delay)
        process.kill()
    db = open_db(server.entry())
    assert db.verify().valid
    committed = column(db, "SELECT hash FROM entries")
    done = column(db, "SELECT count(*) FROM tool_calls")[0]
    in_flight = column(db, "SELECT count(*) FROM entries WHERE kind = 'intent'")[0] > done
    result = db.resume("last")
    assert (result.pause_reason == "unknown_outcome") == in_flight
    if in_flight:  # as a person would: look at what it did, and then choose
        result = db.resume("last", on_unknown="skip" if done in counted() else "retry")
    assert result.answer == "Done." and counted() == list(range(CALLS))
    assert column(db, "SELECT hash FROM entries")[: len(committed)] == committed
    assert column(db, "SELECT count(*) FROM model_calls") == [CALLS + 1]
    assert len(server.seen) <= CALLS + 2  # only a call in flight is made again
    assert_sound(db)


@pytest.mark.parametrize(("choice", "expected"), [("skip", [0, 1, 2]), ("retry", [0, 1, 1, 2])])
def test_an_unknown_outcome_is_asked_about(choice, expected, server):
    set_up(server, seconds=60, calls=3)
    with start("run", "counter", "Count") as process:
        wait_for(lambda: counted() == [0, 1])
        assert "being executed right now" in cli("resume", "last", code=2).stderr
        process.kill()
    said = cli("resume", "last", code=3).stderr
    assert 'count {"n":1}, is unknown' in said and f"--on-unknown {choice}" in said
    cli("resume", "last", "--on-unknown", choice)
    assert counted() == expected
    assert {path.name for path in Path(".agentdb").iterdir()} == {
        ".gitignore",
        "agent.db",
        "config.json",
    }


def test_an_idempotent_tool_is_retried_without_asking(server):
    set_up(server, seconds=60, idempotent=True, calls=2)
    with start("run", "counter", "Count") as process:
        wait_for(lambda: counted() == [0, 1])
        process.kill()
    assert cli_json("resume", "last")["answer"] == "Done." and counted() == [0, 1, 1]


def test_of_two_processes_that_resume_one_proceeds(server):
    set_up(server, calls=3)
    cli("run", "counter", "Count", "--budget-turns", 1, code=3)
    refused, respond = threading.Event(), server.respond
    server.respond = lambda request: refused.wait(60) and respond(request)
    with start("resume", "last") as one, start("resume", "last") as other:
        wait_for(lambda: 2 in (one.poll(), other.poll()))
        refused.set()
        one.wait(), other.wait()
    assert {one.returncode, other.returncode} == {0, 2} and counted() == [0, 1, 2]


@pytest.mark.parametrize("mode", ["standard", "explore"])
def test_ctrl_c_pauses_cleanly(mode, server):
    class Endless(list):
        def __iter__(self):
            while True:
                time.sleep(0.01)
                yield "and on "

    configure(server.entry())
    server.script(*["- A?\n- B?"] * (mode == "explore"), *[Say(Endless())] * 2)
    with start("run", "Talk", "--mode", mode) as process:
        wait_for(lambda: len(server.seen) == (3 if mode == "explore" else 1))
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        _, said = process.communicate(timeout=60)
    assert process.returncode == 130 and "To go on: agentdb resume" in said
    assert {run["status"] for run in cli_json("runs")} == {"paused"}
    server.respond = lambda _: "Enough."
    assert cli_json("resume", "last")["answer"] == "Enough."
    assert cli_json("replay", "--all")["identical"]
