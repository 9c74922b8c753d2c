"""Set AGENTDB_TEST_WRITERS=64 and AGENTDB_TEST_SECONDS=600 for the long version."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import CHECKOUT, column
from support.stress import LEDGER

WRITERS = os.environ.get("AGENTDB_TEST_WRITERS", "12")
SECONDS = os.environ.get("AGENTDB_TEST_SECONDS", "8")


@pytest.mark.on_disk
def test_no_acknowledged_write_is_lost_among_readers_forks_and_kills(open_db):
    search_path = [str(CHECKOUT / "tests"), os.environ.get("PYTHONPATH", "")]
    kills = subprocess.check_output(  # it returns when the last orphan has closed the pipe
        [sys.executable, "-m", "support.stress", "shared.db", WRITERS, SECONDS],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
    )
    acknowledged = set(Path(LEDGER).read_text().split())
    print(f"{len(acknowledged):,} acknowledged writes, {int(kills):,} kills")
    assert not Path("errors").exists(), Path("errors").read_text()
    db = open_db(path="shared.db")
    assert acknowledged - set(column(db, "SELECT key FROM memories")) == set()
    assert db.verify().valid and column(db, "PRAGMA integrity_check") == ["ok"]
    assert int(kills) > 5 and len(acknowledged) > 100
    assert any(key.endswith("child") for key in acknowledged)
