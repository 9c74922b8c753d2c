"""Files of format 1. They are never made again: later versions must cope with them."""

import shutil

import pytest
from support import assert_sound, bytes_on_disk, column, results
from support.programs import need_ssh_keygen
from support.released import FIXTURES, KINDS_OF_FORMAT_1, effects, first_run
from support.server import call

from agentdb.testing import assert_replays

HEAD = "776a9c7a18800c433a1e48d61ec668c0cb5082b49aecaaa47a10badcdcccd94e"
RUNS_HEAD = "8c4f70a5bc08a4c046803c1fde530603fde2f553401b193407e82a74d0b5bfe9"
RUNS_SIGNER = FIXTURES / "format-1-runs.pub"


@pytest.fixture
def released(open_db):
    shutil.copytree(FIXTURES / "format-1-agents", "agents")
    return open_db(path=shutil.copy(FIXTURES / "format-1.db", "copy.db"))


@pytest.fixture
def runs_file():
    """A signed snapshot with runs that ended, or stopped, in each way."""
    shutil.copytree(FIXTURES / "format-1-runs-agents", "agents")
    return shutil.copy(FIXTURES / "format-1-runs.db", "copy.db")


def test_format_1_holds_every_kind_of_entry_and_run(released):
    assert set(column(released, "SELECT kind FROM entries")) == KINDS_OF_FORMAT_1
    runs = released.runs(limit=100)
    assert {run["mode"] for run in runs} == {"standard", "plan", "explore", "iterate"}
    assert {run["status"] for run in runs} == {"completed", "failed", "paused", "interrupted"}
    assert all(any(run[origin] for run in runs) for origin in ("parent_run", "fork_of", "trial"))


def test_format_1_verifies_and_replays(released):
    found = released.verify(head=HEAD)
    assert found.valid and found.erased and found.pruned and found.withheld
    lost = [id for id, result in results(released).items() if result != "identical"]
    assert len(lost) == 3 and {results(released)[id] for id in lost} == {"unavailable"}
    for run in released.runs(limit=100):
        events = released.trace(run["id"]).events if run["id"] not in lost else []
        for event in (event for event in events if event.kind == "model" and event.step):
            assert released.prompt(run["id"], event.step).messages


def test_format_1_can_be_worked_on(released):
    assert released.search("backups kept")[0].source == "docs/backups.md"
    assert released.recall("deploys freeze", tiers=["long_term"])[0].content.endswith("Fridays")
    (paused,) = released.runs(status="paused")
    assert released.resume(paused["id"], provider="local").status == "completed"
    released.forget(matching="Fridays")
    assert released.verify(head=HEAD).valid and b"fridays" not in bytes_on_disk("copy.db")


@pytest.mark.parametrize("readonly", [True, False])
def test_format_1_runs_verify_against_their_head_and_signer(runs_file, open_db, readonly):
    need_ssh_keygen()
    db = open_db(path=runs_file, readonly=readonly)
    found = db.verify(head=RUNS_HEAD, strict=True, signer=RUNS_SIGNER)
    assert found.valid, found.reason
    assert (found.head, found.entries, found.erased) == (RUNS_HEAD, 239, 1)
    assert found.signer == "key SHA256:a9x3NLTBp0L/yL2k1VmRQA1Qn9visJ7/6hSU9eTW9Cs"


@pytest.mark.parametrize("redaction_key", ["fixture", None])
def test_format_1_runs_replay(runs_file, open_db, monkeypatch, redaction_key):
    """One run was redacted under the key "fixture", which an auditor may not have."""
    if redaction_key:
        monkeypatch.setenv("AGENTDB_REDACTION_KEY", redaction_key)
    assert_replays(runs_file)
    db = open_db(path=runs_file, readonly=True)
    assert list(results(db).values()) == ["identical"] * 19
    assert effects() == []


@pytest.mark.parametrize(
    ("task", "status", "authority", "new_effects"),
    [
        ("2 accounts", "paused", {"grants": ["mail"]}, ["mail accounts: Receipt 2"]),
        ("Ship order 3, then refund it", "paused", {"grants": ["refund"]}, ["refund 3"]),
        ("Ship order 4", "paused", {"budget_turns": 2}, []),
        ("Ship order 5", "failed", {}, []),
        ("Ship order 6, then refund it", "failed", {}, []),  # it has been resumed once
        ("Ship order 7", "running", {"on_unknown": "skip"}, []),
        ("Ship order 7", "running", {"on_unknown": "retry"}, ["ship 7"]),
    ],
)
def test_format_1_runs_resume_and_repeat_no_effect(
    runs_file, open_db, server, task, status, authority, new_effects
):
    db = open_db(server.entry(), path=runs_file)
    run = first_run(db, task)
    assert column(db, "SELECT status FROM runs WHERE id = ?", run) == [status]
    # Like a real model, it starts again if it is not shown what has been done.
    server.respond = lambda request: "Done." if request.results else call("ship", order="again")
    assert db.resume(run, **authority).status == "completed"
    assert effects() == new_effects
    assert_sound(db)
    assert db.verify(head=RUNS_HEAD, strict=True).valid


def test_format_1_run_killed_in_a_tool_waits_for_a_choice(runs_file, open_db, server):
    db = open_db(server.entry(), path=runs_file)
    assert db.resume(first_run(db, "Ship order 7")).pause_reason == "unknown_outcome"
    assert effects() == [] and server.seen == []


def test_format_1_conversation_goes_on(runs_file, open_db, server):
    db = open_db(server.entry(), path=runs_file)
    server.script("Goodbye.")
    assert db.run("That is all", agent="clerk", conversation="chat").answer == "Goodbye."
    said = [message["content"] for message in server.seen[0].body["messages"]]
    assert "For thirty days. [docs/returns.md:3]" in said and "You are welcome." in said
