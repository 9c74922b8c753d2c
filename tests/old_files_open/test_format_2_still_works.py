"""Files of format 2. They are never made again: later versions must cope with them.

`format-2.db` is a signed snapshot, redacted under the key "fixture", with scripted model replies.
`format-2-shard.db` holds the one run that a cluster's worker took for it.
"""

from collections import Counter

import pytest
from support import cli, column, configure, results
from support.media import png
from support.programs import need_ssh_keygen
from support.recording import aim_at, completion
from support.released import (
    FIXTURES,
    KEY,
    KINDS_OF_FORMAT_2,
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

HEAD = "4386d93a7c6fffe2104ec038bf286fee29416923572679516b63fe1fe28f8378"


@pytest.fixture
def files():
    return copies_of(2, "", "-shard")


@pytest.fixture
def db(files, open_db, server, monkeypatch):
    return open_to_go_on(files[0], open_db, server, monkeypatch)


def assert_still_sound(db):
    assert_sound_but_for(db, HEAD, "Ship order 0")


def test_the_fixtures_hold_every_kind_of_entry(files, open_db):
    assert kinds_in(files, open_db) == KINDS_OF_FORMAT_2


@pytest.mark.parametrize("readonly", [True, False])
def test_it_verifies_against_its_head_and_signer(files, open_db, readonly):
    need_ssh_keygen()
    db = open_db(path=files[0], readonly=readonly)
    found = db.verify(head=HEAD, strict=True, signer=FIXTURES / "format-2.pub")
    assert found.valid, found.reason
    assert (found.head, found.entries, found.erased, found.pruned) == (HEAD, 343, 3, 4)
    assert found.signer == "key SHA256:THtl5QNKLpNDnKWKXs/kchlSu+G/+9jeGrXJF2MMF7k"
    assert "2 of 2 files are valid" in cli("verify", "--db", "copies").stdout


@pytest.mark.parametrize("redaction_key", [KEY, None])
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


@pytest.mark.parametrize(("task", "authority", "new_effects"), PAUSED)
def test_its_runs_resume_and_repeat_no_effect(db, task, authority, new_effects):
    assert_resumes(db, task, authority, new_effects)
    assert_still_sound(db)


def test_a_waiting_call_keeps_its_id_and_can_be_approved(db):
    run = db.result(first_run(db, "Refund orders 4 and 5"))
    ids = [call.id for call in run.pending]
    assert ids == ["8655ab123ed724c7b02ed6c7"]
    assert db.for_user("customer-1").resume(run.id, approve=ids).answer == "Done."
    assert effects() == ["refund 5"]


def test_another_program_replays_and_resumes(db, server, monkeypatch):
    configure()
    aim_at(monkeypatch, server.origin)
    assert with_its_program(db, "replay", 9).stdout == "Order 9 is paid.\n" and server.seen == []
    server.respond = lambda _: completion("Order 10 is paid.")
    assert with_its_program(db, "resume", 10).stdout == "Order 10 is paid.\n"
    assert len(server.seen) == 1 and effects() == []
    assert_still_sound(db)


def test_an_interrupted_graph_goes_on(db):
    assert_the_graph_goes_on(db)


def test_its_stored_indexes_find_things_and_keep_users_apart(files, open_db, heard):
    db = open_db(path=files[0], models=True, readonly=True)
    (hit,) = db.search("package refund deadline", 1, rerank=False)  # no word is in the text
    assert hit.source == "docs/terms.pdf" and "ninety days" in hit.content
    assert_users_stay_apart(db)
    assert heard.messages == []


def test_a_user_can_be_erased(db):
    assert_a_user_can_be_erased(db, HEAD)


def test_a_programs_step_is_sent_again(db, server, monkeypatch):
    configure()
    aim_at(monkeypatch, server.origin)
    server.respond = lambda request: completion(f"It says {request.results[0]}")
    run = first_run(db, "python agents/program.py 9")
    assert cli("fork", run, "--db", db.path, "--at", 2, "--result", "No").stdout == "It says No\n"
