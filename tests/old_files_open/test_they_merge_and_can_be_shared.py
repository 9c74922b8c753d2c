"""Files of formats 1 and 2 can be merged and shared, and lose all their old bytes when erased from.

`format-2-withheld.db` is what the release's `snapshot --user customer-1` made of `format-2.db`.
"""

import shutil

import pytest
from support import assert_sound, bytes_on_disk, cli, cli_json, column, configure, results
from support.released import FIXTURES

from agentdb.errors import StoreError

NAMES = ["format-1", "format-1-runs", "format-2-withheld", "format-2-shard", "format-2"]


@pytest.fixture(autouse=True)
def agents():
    for name in ("format-1-agents", "format-1-runs-agents", "format-2-agents"):
        shutil.copytree(FIXTURES / name, "agents", dirs_exist_ok=True)


def copy_of(name):
    return shutil.copy(FIXTURES / f"{name}.db", f"{name}.db")


def replayed(db):
    """Without the runs that a snapshot withholds."""
    withheld = {run.run_id for run in db.replay().runs if run.is_withheld}
    return {id: result for id, result in results(db).items() if id not in withheld}


@pytest.mark.parametrize("knowledge", [False, True])
@pytest.mark.parametrize("order", [NAMES, NAMES[::-1]], ids=["oldest first", "newest first"])
def test_they_merge_and_replay_as_they_do_alone(order, knowledge, open_db):
    target, wanted = open_db(), {}
    for name in order:
        before = bytes_on_disk(path := copy_of(name))
        assert not target.merge(path, knowledge).diverged and bytes_on_disk(path) == before
        with open_db(path=path, readonly=True) as alone:
            wanted |= replayed(alone)
    assert results(target) == wanted and target.verify().valid and not target.verify().withheld
    for name in ("format-1-runs", "format-2", "format-2-shard"):
        found = target.verify(against=f"{name}.db")
        assert found.valid, found.reason
    assert [target.merge(f"{name}.db", knowledge).entries for name in NAMES] == [0] * len(NAMES)
    assert bool(target.for_user("customer-1").recall("Where do I live?")) == knowledge


def test_a_withheld_snapshot_opens_verifies_and_replays(open_db):
    db = open_db(path=copy_of("format-2-withheld"))
    assert db.verify().valid and db.verify().withheld > 100
    assert set(replayed(db).values()) == {"identical"}
    assert "withheld" in cli("replay", "--all", "--db", db.path).stdout


def test_a_shard_merges_into_its_base(open_db, heard):
    configure()
    base, shard = copy_of("format-2"), copy_of("format-2-shard")
    (run,) = column(db := open_db(path=base), "SELECT run_id FROM shards")
    assert "agentdb merge" in cli("trace", run, "--db", base, code=2).stderr
    documents = db.sql("SELECT * FROM document_versions")
    assert cli_json("merge", shard, "--db", base)[shard]["runs"] == [run]
    assert (
        results(db)[run] == "identical" and db.sql("SELECT * FROM document_versions") == documents
    )


@pytest.mark.parametrize("name", ["format-1-runs", "format-2"])
def test_each_of_their_runs_can_be_shared(name, open_db):
    db = open_db(path=copy_of(name), readonly=True)
    for id in (id for id, result in results(db).items() if result == "identical"):
        db.snapshot(f"{id}.db", run=id)
        with open_db(path=f"{id}.db", readonly=True) as copy:
            assert_sound(copy)


def test_the_first_erasure_rewrites_the_file_and_takes_the_digests_of_later_prompts(open_db):
    db = open_db(path=copy_of("format-2"))
    waiting = "SELECT count(*) FROM cache_info WHERE key = 'needs rewriting'"
    assert column(db, waiting) == [1]
    erasure = db.forget(matching="Leeds")
    assert column(db, waiting) == [0] and b"leeds" not in bytes_on_disk(db.path)
    last = "SELECT reply FROM model_calls WHERE run_id = ? ORDER BY entry DESC LIMIT 1"
    assert erasure.shown_to and {column(db, last, id)[0] for id in erasure.shown_to} == {None}


def test_a_handle_notices_that_another_has_upgraded_its_file(open_db):
    reader = open_db(path=copy_of("format-1-runs"), readonly=True)
    open_db(path=reader.path)
    with pytest.raises(StoreError, match="Open it again"):
        reader.verify()
