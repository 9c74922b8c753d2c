"""Each way in which code and record can part."""

from contextlib import closing

import apsw
import pytest
from support import cli_json, column, results, write

import agentdb

HANDLER = "def handle_message(message, context):\n    context.now()\n    {}\n"


@pytest.mark.parametrize(
    ("changed", "step", "reason"),
    [
        ("context.now(); context.now(); return 'a'", 3, "a step where the run had ended"),
        ("return 'a'", 2, "ended where the record has a value step"),
        ("return 1 / 0", 2, "failed (ZeroDivisionError"),
        ("context.new_id(); return 'a'", 2, 'name was "now" and is now "new_id"'),
        ("context.now(); return 'b'", 3, "it answers 'b'"),
        ("context.now(); return 1 / 0", 3, "it fails"),
    ],
)
def test_changed_code_is_named_at_its_step(changed, step, reason, db):
    write("agents/a/SKILL.md", "Tell the time.")
    write("agents/a/agent.py", HANDLER.format("context.now(); return 'a'"))
    db.run("Go", agent="a", memory=False)
    write("agents/a/agent.py", HANDLER.format(changed))
    (run,) = db.replay().runs
    assert (run.result, run.diverged_at) == ("diverged", step) and reason in run.reason


def test_a_record_that_lacks_a_step_diverges_there(open_db):
    db = open_db()
    db.run("Go")
    db._core.store.write("UPDATE entries SET run_id = NULL WHERE step = 3")
    (run,) = db.replay().runs
    assert (run.diverged_at, run.reason) == (3, "the record lacks this step")


def test_a_run_that_was_not_executed_does_not_read_as_identical(db, server):
    write("agents/own/SKILL.md", "Work.")
    code = write("agents/own/agent.py", "def handle_message(message, context): return 'Mine.'")
    server.script("About zanzibar.", "Kept.")
    erased, own, kept = db.run("One"), db.run("Two", agent="own"), db.run("Three", memory=False)
    db.snapshot("one.db", run=kept.id)
    db.forget(matching="zanzibar")
    code.unlink()
    assert [db.replay(run.id).identical for run in (erased, own, kept)] == [False, False, True]
    assert not db.replay().identical
    with agentdb.open("one.db", readonly=True) as shared:
        assert list(results(shared).items()) == [(kept.id, "identical")]


@pytest.mark.parametrize("body", ["{", "[]", '{"input": 1}', '{"input": {}, "output": 1}'])
@pytest.mark.parametrize("kind", ["run", "setup", "recall"])
def test_an_unreadable_run_stops_no_other(body, kind, db, server):
    server.script("One.", "Two.")
    broken, _ = db.run("One"), db.run("Two")
    (seq,) = column(db, "SELECT seq FROM entries WHERE run_id = ? AND kind = ?", broken.id, kind)
    with closing(apsw.Connection(str(db.path))) as connection:
        connection.execute("UPDATE payloads SET body = ? WHERE seq = ?", (body, seq))
    replay = cli_json("replay", "--all", code=1)
    assert [run["result"] for run in replay["runs"]] == ["unreadable", "identical"]
    assert "agentdb verify" in replay["runs"][0]["reason"] and not replay["identical"]


def test_a_forged_answer_does_not_read_as_identical(db, server):
    server.script("We paid 4200.", "Two.")
    db.run("One"), db.run("Two", memory=False)
    db._core.store.write("UPDATE payloads SET body = replace(body, 'paid 4200', 'paid 1')")
    forged, other = cli_json("replay", "--all", code=1)["runs"]
    assert (forged["result"], forged["answer"]) == ("unreadable", None)
    assert "agentdb verify" in forged["reason"] and other["result"] == "identical"


@pytest.mark.parametrize("has_key", [True, False])
@pytest.mark.parametrize("has_rules", [True, False])
def test_a_placeholder_matches_only_its_own_value(has_key, has_rules, open_db, server, monkeypatch):
    def replay_with(whom):
        code = f"def handle_message(message, context): return context.ask('Mail {whom} today')"
        write("agents/mailer/agent.py", code)
        return db.replay().runs

    redaction = {"observability": {"redaction": {"enabled": True}}}
    write("agents/mailer/SKILL.md", "Mail.")
    db = open_db(server.entry(), **redaction)
    replay_with("bob@example.com")
    server.script("Sent.")
    db.run("Go", agent="mailer")
    if not has_key:
        monkeypatch.setenv("AGENTDB_REDACTION_KEY", "another host's")
    db = open_db(readonly=True, **(redaction if has_rules else {}))
    (same,) = replay_with("bob@example.com")
    assert same.result == "identical" and ("by shape only" in str(same.reason)) != has_key
    for others in ("the whole customer list", "bob@example.com and eve@example.com"):
        assert replay_with(others)[0].result == "diverged"
    (other,) = replay_with("eve@example.com")
    assert other.result == "diverged" if has_key else "by shape only" in other.reason
