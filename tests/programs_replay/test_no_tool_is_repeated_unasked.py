"""Resuming and forking a program, and what a fork can change."""

import asyncio
import datetime
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import COMMAND, cli, cli_json, write
from support.recording import client, completion, run_command

import agentdb
from agentdb.errors import MismatchError, UsageError
from agentdb.recording.decorator import Begin, current_log

AGENT = ["--", *client("own_tools"), "Refund $42"]


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGER", str(path := write(tmp_path / "ledger", "")))
    return path


@pytest.fixture
def tapped(ledger):
    return [*AGENT, COMMAND, "tap", "--", *client("refund_server"), ledger]


def refunding(request):
    if request.results:
        return completion(f"{request.body['model']}: {request.results[0]}")
    return completion(None, ("refund", {"cents": 4200 if "in cents" in request.system else 42}))


def recorded():
    cli("record", *AGENT)
    return cli_json("runs")[0]["id"]


def killed(server, monkeypatch, program, name="refund"):
    server.script(completion(None, (name, {"cents": 500})), completion("Done"))
    monkeypatch.setenv("DIE", "1")
    run_command("record", *program, code=-signal.SIGKILL)
    monkeypatch.delenv("DIE")


def test_a_programs_own_tool_is_named(server, monkeypatch, ledger):
    killed(server, monkeypatch, AGENT)
    assert "--repeat refund" in cli("resume", "last", *AGENT, code=2).stderr
    assert "--repeat refund" in cli("fork", "last", "--at", 2, *AGENT, code=2).stderr
    assert ledger.read_text() == "500\n" and len(cli_json("runs")) == 1
    assert cli("resume", "last", "--repeat", "refund", *AGENT).stdout == "Done\n"
    assert ledger.read_text() == "500\n500\n" and len(server.seen) == 2


def test_a_tapped_tool_pays_once(server, monkeypatch, ledger, tapped):
    killed(server, monkeypatch, tapped, "mcp__shop__refund")
    assert cli("resume", "last", *tapped).stdout == "Done\n"
    assert cli("replay", "last", *tapped).stdout == "Done\n"
    assert ledger.read_text() == "500\n" and server.seen[1].results == ["Refunded 500 cents"]
    assert cli_json("sql", "SELECT tool, result, lane FROM tool_calls") == [
        {"tool": "refund", "result": "Refunded 500 cents", "lane": 1}
    ]


def test_without_a_recording_tap_only_passes_on():
    done = cli("tap", "--", "cat", stdin='{"method": "tools/call"}\n', process=True)
    assert done.stdout == '{"method": "tools/call"}\n' and not Path(".agentdb/agent.db").exists()


@pytest.mark.parametrize("end", [KeyboardInterrupt, RuntimeError])
def test_an_open_intent_is_asked_about_whatever_its_arguments(db, end):
    paid = []

    @agentdb.recorded
    def pay(order, nonce):
        paid.append(order)
        raise end

    with pytest.raises(end), db.record() as recording:
        pay("A1", "first")
    with pytest.raises(UsageError, match="is unknown"), db.record(resume=recording.run_id):
        pay("A1", "second")
    assert paid == ["A1"]


def test_the_time_of_a_finished_call_may_differ(db):
    paid = []

    @agentdb.recorded
    def pay(at):
        paid.append(at)

    with pytest.raises(KeyboardInterrupt), db.record() as recording:
        pay(datetime.datetime.now(datetime.UTC))
        raise KeyboardInterrupt
    with db.record(resume=recording.run_id):
        pay(datetime.datetime.now(datetime.UTC))
    assert len(paid) == 1


def test_a_fork_stops_if_an_earlier_request_has_changed(server, monkeypatch, ledger):
    monkeypatch.setattr("agentdb.recording.playback._PATIENCE_SECONDS", 0.1)
    server.respond = refunding
    cli("record", *AGENT)
    monkeypatch.setenv("PROMPT", "Edited.")
    with (
        agentdb.open() as db,
        pytest.raises(MismatchError, match="Edited"),
        db.record(fork="last", at=3, repeat=["all"]) as recording,
    ):
        subprocess.run(AGENT[1:], env=os.environ | recording.env, capture_output=True)
    assert len(server.seen) == 2


def test_a_fork_changes_the_model_the_instruction_or_a_result(server, ledger, project):
    server.respond = refunding
    first = recorded()
    forks = {
        ("--at", 3, "--model", "other"): "other: Refunded 42 cents\n",
        ("--at", 1, "--instruction", "Amounts are in cents."): "m: Refunded 4200 cents\n",
        ("--at", 2, "--result", "The bank is closed"): "m: The bank is closed\n",
    }
    for flags, answer in forks.items():
        done = cli("fork", first, *flags, "--repeat", "all", *AGENT)
        assert done.stdout == answer and "The fork's files are in" in done.stderr
        shutil.rmtree(Path(done.stderr.partition("files are in ")[2].split()[0]).parent.parent)
        sent = len(server.seen)
        assert cli("replay", "last", "--allow-write", ledger, *AGENT).stdout == answer
        assert len(server.seen) == sent
    assert "The bank is closed" in cli("trace", "last").stdout
    assert "only a copy" in cli("undo", "last", "--yes", code=2).stderr


def test_a_fork_gives_a_recorded_function_its_result(db):
    @agentdb.recorded
    def stock():
        return {"boxes": 3}

    with db.record() as recording:
        stock()
    with db.record(fork=recording.run_id, at=1, result='{"boxes": 0}') as fork:
        assert stock() == {"boxes": 0}
    with db.record(replay=fork.run_id):
        assert stock() == {"boxes": 0}


def test_one_step_is_sent_again_from_the_file_alone(server, ledger):
    server.respond = refunding
    first = recorded()
    assert cli("fork", first, "--at", 3, "--model", "other").stdout == "other: Refunded 42 cents\n"
    assert cli("fork", first, "--at", 2, "--result", "No").stdout == "m: No\n"
    assert "4200" in cli("fork", first, "--at", 1, "--instruction", "Count in cents.").stdout
    assert server.seen[-1].headers["authorization"].startswith("Bearer sk-")
    assert ledger.read_text() == "42\n" and cli_json("verify")["valid"]


TEST = """
import sys
sys.path.insert(0, {folder!r})
import own_tools
del sys.argv[1:]
own_tools.refund = lambda cents: f"Refunded {{cents}} cents"

def test_cents(agentdb_recording):
    own_tools.main("Refund $42")
    (call,) = agentdb_recording.tool_calls
    assert (call.tool, call.arguments) == ("refund", {{"cents": 4200}})
"""


def pytest_says(*flags):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "test_own.py",
        *flags,
    ]
    return subprocess.run(command, capture_output=True, text=True).stdout


def test_a_corrected_fork_becomes_a_test(server, ledger, monkeypatch):
    server.respond = refunding
    cli("record", *AGENT)
    monkeypatch.setenv("PROMPT", "Amounts are in cents.")
    cli("fork", "last", "--at", 1, *AGENT)
    Path("recordings/test_own").mkdir(parents=True)
    cli("snapshot", "recordings/test_own/test_cents.db", "--run", "last")
    write("test_own.py", TEST.format(folder=str(AGENT[-2].parent)))
    assert "1 passed" in pytest_says() and len(server.seen) == 4

    write("test_own.py", Path("test_own.py").read_text().replace("Refunded", "Paid"))
    assert "1 failed" in pytest_says()
    assert "1 passed" in pytest_says("--agentdb-record=changed") and len(server.seen) == 5
    assert "1 passed" in pytest_says() and len(server.seen) == 5


CALLING_OUT = """
import contextlib, pytest, urllib.request, agentdb

{mark}
def test_it(agentdb_recording):
    agentdb.recorded(lambda: 1)()
    with contextlib.suppress(OSError):
        urllib.request.urlopen({url!r})
"""


def test_the_fixture_stops_a_call_that_would_pass_it_by(servers):
    (vendor := servers()).respond = lambda _: completion("Hello")
    write("test_own.py", CALLING_OUT.format(mark="", url=vendor.url))
    assert "1 passed" in pytest_says("--agentdb-record")
    port = vendor.origin.rpartition(":")[2]
    assert f"allow_ports=[{port}]" in pytest_says() and len(vendor.seen) == 1
    mark = f"@pytest.mark.agentdb(allow_ports=[{port}])"
    write("test_own.py", CALLING_OUT.format(mark=mark, url=vendor.url))
    assert "1 passed" in pytest_says() and len(vendor.seen) == 2


def test_a_tapped_tool_with_a_schema_can_be_skipped_or_given_a_result(db, ledger):
    from mcp import Client, StdioServerParameters

    words = ["tap", "--", *map(str, client("refund_server")), str(ledger)]

    async def refund(*amounts):
        server = StdioServerParameters(command=str(COMMAND), args=words, env=dict(os.environ))
        async with Client(server) as shop:
            await shop.list_tools()
            calls = (shop.call_tool("refund", {"cents": cents}) for cents in amounts)
            return [result.content[0].text for result in await asyncio.gather(*calls)]

    with pytest.raises(KeyboardInterrupt), db.record() as first:
        assert asyncio.run(refund(1, 2)) == ["Refunded 1 cents", "Refunded 2 cents"]
        current_log().begin_call(Begin("refund", {"cents": 3}, False, None))  # and never ends
        raise KeyboardInterrupt
    with db.record(resume=first.run_id, on_unknown="skip"):
        *paid, skipped = asyncio.run(refund(2, 1, 3))
    assert paid == ["Refunded 2 cents", "Refunded 1 cents"] and "unknown" in skipped
    with db.record(fork=first.run_id, at=1, result="Closed"):
        assert asyncio.run(refund(1)) == ["Closed"]
    assert sorted(ledger.read_text().split()) == ["1", "2"]
