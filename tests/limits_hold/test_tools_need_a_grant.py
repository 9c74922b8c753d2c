import os
import pty
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import COMMAND, assert_sound, cli, cli_json, column, configure
from support.server import Say, call

import agentdb


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    @agentdb.tool(protected=True)
    def refund(order: int) -> None:
        """Refund an order."""
        refunds.append(order)

    return refund


def writing(name):
    return call("write_file", path=name, content="x")


def test_a_protected_tool_is_denied_told_and_recorded(db, server, heard, refund, refunds):
    server.script(call("refund", order=1), "I could not.", call("refund", order=2), "Done.")
    db.run("Refund", tools=[refund])
    db.run("Refund", tools=[refund], grants=["refund"])
    assert refunds == [2] and "Denied" in server.seen[1].results[0] and "--grant refund" in heard
    assert db.sql("SELECT status, granted_by FROM tool_calls") == [
        {"status": "denied", "granted_by": None},
        {"status": "ok", "granted_by": "grant"},
    ]
    assert_sound(db)
    assert refunds == [2]


class Broken(agentdb.Grants):
    def has(self, tool):
        raise ConnectionError("the store is down")


@pytest.mark.parametrize("grants", [None, Broken()])
def test_the_gate_fails_closed(grants, db, server, heard, refund, refunds):
    heard.answers = ["yes"]
    server.script(call("refund", order=1), "No.")
    db.run("Refund", tools=[refund], grants=grants)
    assert refunds == [] and heard.questions == []


def test_the_store_is_read_at_each_call(db, server, refund, refunds):
    grants = agentdb.Grants(["refund"])

    def revoke() -> None:
        grants.revoke("refund")

    calls = [("refund", {"order": 1}), ("revoke", {}), ("refund", {"order": 2})]
    server.script(Say(calls=calls), "Ok")
    db.run("Refund", tools=[refund, revoke], grants=grants)
    assert refunds == [1]


def test_yes_holds_for_one_call_and_always_for_the_run(db, server, heard, refund, refunds):
    heard.answers = ["yes", "no", "always"]
    server.script(*(call("refund", order=n) for n in range(4)), "Ok")
    db.run("Refund", tools=[refund])
    assert refunds == [0, 2, 3]
    assert heard.questions == [f'Allow refund {{"order":{n}}}?' for n in range(3)]


def test_a_terminal_is_asked_and_shown_the_arguments(server):
    configure(server.entry())
    server.script(writing("a.txt"), "Ok")
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [COMMAND, "run", "Go"], stdin=theirs, stdout=theirs, stderr=theirs
    ) as run:
        shown = b""
        while b"always):" not in shown:
            shown += os.read(ours, 1000)
        os.write(ours, b"y\n")
    os.close(ours)
    os.close(theirs)
    assert b"+++ a.txt" in shown and run.returncode == 0 and Path("a.txt").exists()


def test_resume_after_approval_does_not_repeat_the_first_of_two_tools(server):
    configure(server.entry())
    calls = [("shell", {"command": "echo once >> log"}), *writing("a.txt").calls]
    server.script(Say(calls=calls), "Both done.")
    paused = cli("run", "Go", "--grant", "shell", "--on-denied", "pause", code=3)
    command = shlex.split(paused.stderr.partition("To go on: agentdb ")[2])
    assert command[-2:] == ["--grant", "write_file"] and not Path("a.txt").exists()
    assert cli(*command).stdout == "Both done.\n"
    assert Path("log").read_text() == "once\n" and Path("a.txt").exists()


def test_a_grant_in_the_file_gives_nothing_elsewhere(server, tmp_path, monkeypatch):
    configure(server.entry())
    server.script(writing("a.txt"), writing("b.txt"), "No.", writing("c.txt"), "No.", "No.")
    first = cli_json("run", "Go", "--grant", "write_file", "--budget-turns", 1, code=3)
    assert Path("a.txt").exists()
    monkeypatch.chdir(shutil.copytree(".agentdb", tmp_path / "other" / ".agentdb").parent)
    cli("resume", "last")
    cli("run", "Go")
    cli("fork", first["run_id"], "--at", 3)
    statuses = [row["status"] for row in cli_json("sql", "SELECT status FROM tool_calls")]
    assert statuses == ["ok", "denied", "denied", "denied"] and not list(Path().glob("*.txt"))


def test_a_child_holds_no_more_than_its_parent(db, server):
    server.script(
        call("delegate", agent="architect", task="Write it down"), writing("a"), "No.", "No."
    )
    db.run("Plan the work", grants=["shell"])
    assert column(db, "SELECT tool || ' ' || status FROM tool_calls") == [
        "write_file denied",
        "delegate ok",
    ]
