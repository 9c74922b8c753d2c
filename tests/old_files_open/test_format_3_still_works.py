"""Files of format 3. They are never made again: later versions must cope with them.

`format-3.db` is a signed snapshot, redacted under the key "fixture", with scripted model replies.
Its run "Ship order 14" was merged in from another file. `format-3-shared.db` is a fork that was
shared from that other file.
"""

from collections import Counter
from datetime import datetime, timedelta
from pathlib import Path
from typing import get_args

import pytest
from support import assert_sound, bytes_on_disk, cli, column, configure, results
from support.media import png
from support.programs import need_ssh_keygen
from support.recording import SECRET, aim_at, completion
from support.released import (
    FIXTURES,
    KEY,
    PAUSED,
    assert_a_user_can_be_erased,
    assert_resumes,
    assert_sound_but_for,
    assert_the_graph_goes_on,
    assert_users_stay_apart,
    copies_of,
    effects,
    first_run,
    kinds_in,
    open_to_go_on,
    with_its_program,
)

import agentdb
from agentdb.journal.kinds import KINDS
from agentdb.journal.kinds.runs import PauseReason
from agentdb.langgraph import Store

HEAD = "350f6dad5dfc9c4db940d959bf2cbc90d4516e2ee0ff91b62895203880c466d5"
SHARED_HEAD = "3b35414b62abd15613233ca4848ff452f43f1e5882dbb9f30c0db48811f8e1ab"
PRUNED, PARTLY_ERASED = "Ship order 0", "Send it to [erased] by Friday"


@pytest.fixture
def files():
    return copies_of(3, "", "-shared")


@pytest.fixture
def db(files, open_db, server, monkeypatch):
    return open_to_go_on(files[0], open_db, server, monkeypatch)


def assert_still_sound(db):
    assert_sound_but_for(db, HEAD, PRUNED, PARTLY_ERASED)


def test_the_fixtures_hold_every_kind_of_entry_and_of_pause(files, db, open_db):
    assert kinds_in(files, open_db) == set(KINDS) - {"shard"}  # only older formats wrote that
    reasons = column(db, "SELECT facts ->> 'reason' FROM entries WHERE kind = 'pause'")
    assert set(reasons) == set(get_args(PauseReason))


@pytest.mark.parametrize("readonly", [True, False])
def test_they_verify_against_their_heads_and_signer(files, open_db, readonly):
    need_ssh_keygen()
    db, shared = (open_db(path=file, readonly=readonly) for file in files)
    found = db.verify(head=HEAD, strict=True, signer=FIXTURES / "format-3.pub")
    assert found.valid, found.reason
    assert (found.head, found.entries, found.erased, found.pruned) == (HEAD, 379, 8, 5)
    assert found.signer == "key SHA256:iiex2rPsjIivB4bWXq5kUjymtdqa4FxBWVaR4NSfj0M"
    found = shared.verify(head=SHARED_HEAD, strict=True)
    assert (found.valid, found.head, found.entries) == (True, SHARED_HEAD, 16)
    assert "2 of 2 files are valid" in cli("verify", "--db", "copies").stdout


@pytest.mark.parametrize("redaction_key", [KEY, None])
def test_their_runs_replay(files, open_db, monkeypatch, redaction_key):
    if redaction_key:
        monkeypatch.setenv("AGENTDB_REDACTION_KEY", redaction_key)
    db, shared = (open_db(path=file, readonly=True) for file in files)
    assert Counter(results(db).values()) == {"identical": 28, "unavailable": 2}
    assert list(results(shared).values()) == ["identical"] * 2 and effects() == []


def test_sealed_values_come_back_only_with_the_key(files, open_db, monkeypatch):
    def printer():
        return open_db(path=files[0], readonly=True).memory.long_term.get("printer")

    assert "[REDACTED:" in printer()
    monkeypatch.setenv("AGENTDB_REDACTION_KEY", KEY)
    assert printer() == f"The label printer's token is {SECRET}"
    buyer = open_db(path=files[0], readonly=True).for_user("buyer@example.com")
    assert buyer.memory.long_term.get("contact") == "Write to buyer@example.com"
    assert not any(text.lower().encode() in bytes_on_disk(files[0]) for text in (SECRET, "buyer@"))


def test_a_typed_answer_and_its_image_are_read_back(db):
    assert db.result(first_run(db, "How many parcels?")).output == {"parcels": 2}
    assert column(db, "SELECT data FROM attachment_bytes") == [png()]


def test_a_key_still_finds_its_run(db, server):
    user = db.for_user("customer-1")
    again = user.run("Ship order 2", agent="clerk", key="request-1", conversation="orders")
    assert (again.id, again.answer) == (first_run(db, "Ship order 2"), "Shipped.")
    assert server.seen == [] and effects() == []


@pytest.mark.parametrize(("task", "authority", "new_effects"), PAUSED)
def test_its_runs_resume_and_repeat_no_effect(db, task, authority, new_effects):
    assert_resumes(db, task, authority, new_effects)
    assert_still_sound(db)


@pytest.mark.parametrize("task", ["Survey the shop", "Count the stock"])
def test_so_do_a_plan_and_an_interrupted_run(db, server, task):
    server.respond = lambda _: "Done."
    assert_resumes(db, task, {}, [])
    assert_still_sound(db)


def test_waiting_calls_keep_their_ids_and_can_be_answered(db, server):
    waiting = {call.arguments.get("order"): call for call in db.pending()}
    refund, courier = waiting["5"], waiting["11"]
    assert (refund.id, courier.id) == ("4a39fa6b8b2365a117155d56", "83bc97796e5e6c1fcc012f09")
    assert db.for_user("customer-1").resume(refund.run_id, approve=[refund.id]).answer == "Done."
    assert db.resume(courier.run_id, results={courier.id: "At the depot"}).answer == "Done."
    assert server.seen[-1].results == ["At the depot"] and effects() == ["refund 5"]
    assert_still_sound(db)


def test_a_specialist_goes_on(db):
    refunded = []

    @agentdb.tool(protected=True)
    def refund(order: str) -> str:
        """Refund an order."""
        refunded.append(order)
        return "Done."

    billing = agentdb.Agent("billing", "You handle refunds.", tools=[refund])
    triage = agentdb.Agent("triage", "You route questions.", tools=[billing])
    assert_resumes(db, "I want my money back", {"agent": triage, "grants": ["refund"]}, [])
    assert refunded == ["13"]
    assert_still_sound(db)


def test_another_program_replays_and_resumes(db, server, monkeypatch):
    configure()
    aim_at(monkeypatch, server.origin)
    assert with_its_program(db, "replay", 9).stdout == "Receipt: Order 9 is paid.\n"
    assert server.seen == [] and not Path("receipt-9.txt").exists()
    server.respond = lambda _: completion("Paid.")
    assert with_its_program(db, "resume", 10).stdout == "Paid.\n"
    assert len(server.seen) == 2 and effects() == []
    assert_still_sound(db)


def test_its_lanes_and_changed_files_are_read_back(db):
    run = first_run(db, "python agents/program.py 9")
    assert [event.lane for event in db.trace(run).events if event.kind == "model"] == [1, 1, 2]
    assert "+Receipt: Order 9 is paid." in cli("changes", run, "--db", db.path).stdout


def test_an_interrupted_graph_goes_on_and_its_items_keep_their_ttl(db):
    assert_the_graph_goes_on(db)
    user = db.for_user("customer-2")
    expiry = "SELECT expires_at FROM memory_versions WHERE key = 'basket'"
    user._journal.clock = lambda: datetime.fromisoformat(column(db, expiry)[0]) + timedelta(days=1)
    assert {item.key for item in Store(user).search(("profile",))} == {"sizes", "member"}


def test_its_stored_indexes_find_things_and_keep_users_apart(files, open_db, heard, monkeypatch):
    monkeypatch.setenv("AGENTDB_REDACTION_KEY", KEY)
    db = open_db(path=files[0], models=True, readonly=True)
    (hit,) = db.search("package refund deadline", 1, rerank=False)  # no word is in the text
    assert hit.source == "docs/terms.md" and "ninety days" in hit.content
    assert_users_stay_apart(db)
    assert heard.messages == []


def test_an_abandoned_branch_is_history(db):
    user = db.for_user("customer-2")
    said = [message.content for message in user.memory.messages("edited")]
    assert said == ["Which colour?", "Turquoise, please"] and user.recall("Crimson") == []
    (then,) = column(
        db,
        "SELECT recorded_at FROM entries "
        "WHERE seq = (SELECT ends FROM entries WHERE status = 'abandoned')",
    )
    found = cli("recall", "Crimson", "--as-of", then, "--user", "customer-2", "--db", db.path)
    assert "Crimson, please" in found.stdout


def test_a_partial_erasure_has_left_the_rest(db):
    user = db.for_user("customer-3")
    assert user.memory.long_term.get("locker") == "My locker is at [erased], by the gate"
    assert user.result(first_run(db, PARTLY_ERASED)).answer == "It goes to [erased] on Thursday."
    assert b"tilbury" not in bytes_on_disk(db.path)


def test_a_shared_fork_has_only_the_start_of_its_parent(files, open_db):
    shared = open_db(path=files[1], readonly=True)
    fork, parent = shared.runs()
    assert (fork["status"], parent["status"]) == ("completed", "partial")
    assert shared.result(fork["id"]).answer == "Um neun. [hours:1]"


def test_the_shared_run_merges_beside_the_merged_one(files, db):
    assert len(db.merge(files[1]).runs) == 2 and db.merge(files[1]).entries == 0
    tasks = {run["task"] for run in db.for_user("customer-1").runs()}
    assert {"Ship order 2", "Ship order 14", "When does the branch open?"} <= tasks
    assert db.verify(against=files[1]).valid
    assert_still_sound(db)


@pytest.mark.parametrize("knowledge", [False, True])
def test_it_merges_into_a_new_file(db, open_db, knowledge):
    target = open_db(path="new.db")
    assert not target.merge(db.path, knowledge).diverged
    assert results(target) == results(db) and target.verify(against=db.path).valid
    assert bool(target.for_user("customer-1").recall("Where do I live?")) == knowledge


def test_a_merged_run_can_be_shared_again(db, open_db):
    db.snapshot("again.db", run=first_run(db, "Ship order 14"))
    assert_sound(open_db(path="again.db", readonly=True))


def test_a_user_can_be_erased_with_their_merged_run(db):
    assert_a_user_can_be_erased(db, HEAD)
    assert b"order 14" not in bytes_on_disk(db.path)
