"""Files of format 2. They are never made again: later versions must cope with them.

`format-2.db` is a signed snapshot, redacted under the key "fixture", with scripted model replies.
`format-2-shard.db` holds the one run that a cluster's worker took for it.
"""

import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from support import bytes_on_disk, cli, column, configure, results
from support.media import png
from support.recording import aim_at, completion
from support.released import FIXTURES, effects, first_run
from support.server import call

from agentdb.journal.kinds import KINDS
from agentdb.langgraph import Saver, Store

HEAD = "4386d93a7c6fffe2104ec038bf286fee29416923572679516b63fe1fe28f8378"
REDACTION = {"redaction": {"enabled": True}}


@pytest.fixture
def files():
    shutil.copytree(FIXTURES / "format-2-agents", "agents")
    Path("copies").mkdir()
    return [shutil.copy(FIXTURES / f"format-2{end}.db", "copies") for end in ("", "-shard")]


@pytest.fixture
def db(files, open_db, server, monkeypatch):
    monkeypatch.setenv("AGENTDB_REDACTION_KEY", "fixture")
    # Like a real model, it starts again if it is not shown what has been done.
    server.respond = lambda request: "Done." if request.results else call("ship", order="again")
    return open_db(server.entry(), path=files[0], observability=REDACTION)


def assert_still_sound(db):
    """The first run was pruned before the file was signed."""
    lost = {id: result for id, result in results(db).items() if result != "identical"}
    assert lost == {first_run(db, "Ship order 0"): "unavailable"}
    assert db.verify(head=HEAD, strict=True).valid


def test_the_fixtures_hold_every_kind_of_entry(files, open_db):
    kinds = [column(open_db(path=file), "SELECT kind FROM entries") for file in files]
    assert set().union(*kinds) == set(KINDS) - {
        "erasure",
        "remainder",
        "cut",
        "cancel",
        "change",
        "surroundings",
    }


@pytest.mark.parametrize("readonly", [True, False])
def test_it_verifies_against_its_head_and_signer(files, open_db, readonly):
    db = open_db(path=files[0], readonly=readonly)
    found = db.verify(head=HEAD, strict=True, signer=FIXTURES / "format-2.pub")
    assert found.valid, found.reason
    assert (found.head, found.entries, found.erased, found.pruned) == (HEAD, 343, 3, 4)
    assert found.signer == "key SHA256:THtl5QNKLpNDnKWKXs/kchlSu+G/+9jeGrXJF2MMF7k"
    assert "2 of 2 files are valid" in cli("verify", "--db", "copies").stdout


@pytest.mark.parametrize("redaction_key", ["fixture", None])
def test_its_runs_replay(files, open_db, monkeypatch, redaction_key):
    if redaction_key:
        monkeypatch.setenv("AGENTDB_REDACTION_KEY", redaction_key)
    db, shard = (open_db(path=file, readonly=True) for file in files)
    assert Counter(results(db).values()) == {"identical": 19, "unavailable": 1}
    assert list(results(shard).values()) == ["identical"] and effects() == []


def test_a_typed_answer_and_its_image_are_read_back(db):
    run = first_run(db, "How many parcels?")
    assert db.result(run).output == 2
    assert column(db, "SELECT data FROM attachment_bytes") == [png()]


@pytest.mark.parametrize(
    ("task", "authority", "new_effects"),
    [
        ("3 [REDACTED:email:492e7ec24806]", {"grants": ["mail"]}, ["mail buyer@example.com"]),
        ("Refund orders 4 and 5", {"grants": ["refund"]}, ["refund 5"]),  # 4 was denied
        ("Ship order 6", {}, []),
        ("Ship order 7", {"on_unknown": "skip"}, []),
        ("Ship order 7", {"on_unknown": "retry"}, ["ship 7"]),
    ],
)
def test_its_runs_resume_and_repeat_no_effect(db, task, authority, new_effects):
    assert db.resume(first_run(db, task), **authority).status == "completed"
    assert [effect.partition(":")[0] for effect in effects()] == new_effects
    assert_still_sound(db)


def test_a_waiting_call_keeps_its_id_and_can_be_approved(db):
    run = db.result(first_run(db, "Refund orders 4 and 5"))
    ids = [call.id for call in run.pending]
    assert ids == ["8655ab123ed724c7b02ed6c7"]
    assert db.for_user("customer-1").resume(run.id, approve=ids).answer == "Done."
    assert effects() == ["refund 5"]


def test_another_program_replays_and_resumes(db, server, monkeypatch):
    def command(verb, order):
        run = first_run(db, f"python agents/program.py {order}")
        return cli(verb, run, "--db", db.path, "--", sys.executable, "agents/program.py", order)

    configure()
    aim_at(monkeypatch, server.origin)
    assert command("replay", 9).stdout == "Order 9 is paid.\n" and server.seen == []
    server.respond = lambda _: completion("Order 10 is paid.")
    assert command("resume", 10).stdout == "Order 10 is paid.\n"
    assert len(server.seen) == 1 and effects() == []
    assert_still_sound(db)


def test_an_interrupted_graph_goes_on(db):
    def confirm(state):
        return {"messages": [("ai", interrupt("Go on?"))]}

    user = db.for_user("customer-2")
    builder = StateGraph(MessagesState).add_node(confirm).add_edge(START, "confirm")
    thread = {"configurable": {"thread_id": "support"}}
    state = builder.compile(Saver(user)).invoke(Command(resume="Yes"), thread)
    assert [message.content for message in state["messages"]] == ["Cancel order 8", "Yes"]
    assert Store(user).get(("profile",), "sizes").value == {"shoe": 42}


def test_its_stored_indexes_find_things_and_keep_users_apart(files, open_db, heard):
    db = open_db(path=files[0], models=True, readonly=True)
    (hit,) = db.search("package refund deadline", 1, rerank=False)  # no word is in the text
    assert hit.source == "docs/terms.pdf" and "ninety days" in hit.content
    for user, city in (("customer-1", "Leeds"), ("customer-2", "York")):
        facts = db.for_user(user).recall("Where do I live?", tiers=["long_term"])
        assert city in facts[0].content
        assert not any("live" in fact.content for fact in facts[1:])
    assert heard.messages == []


def test_a_user_can_be_erased(db):
    assert db.forget(user="customer-1").complete
    assert db.verify(head=HEAD).valid
    left = bytes_on_disk(db.path)
    assert b"leeds" not in left and b"customer-1" not in left and b"york" in left


def test_a_programs_step_is_sent_again(db, server, monkeypatch):
    configure()
    aim_at(monkeypatch, server.origin)
    server.respond = lambda request: completion(f"It says {request.results[0]}")
    run = first_run(db, "python agents/program.py 9")
    assert cli("fork", run, "--db", db.path, "--at", 2, "--result", "No").stdout == "It says No\n"
