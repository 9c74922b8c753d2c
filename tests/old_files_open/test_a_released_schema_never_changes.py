"""A file is checked against its format's digests, so a changed schema needs a new format."""

from contextlib import closing

import apsw
from support import CHECKOUT

from agentdb.store import schema

RELEASED = CHECKOUT / "agentdb" / "store" / "released"


def test_schema_sql_defines_exactly_the_released_format():
    with closing(apsw.Connection(":memory:")) as scratch:
        scratch.execute((CHECKOUT / "schema.sql").read_text())
        found = [(name.decode(), digest) for name, digest in schema.digests(scratch)]
    lines = [f"{digest} {name}" for name, digest in found if schema.defines(name)]
    pinned = (RELEASED / f"format-{schema.FORMAT}.txt").read_text().splitlines()
    assert lines == pinned, "schema.sql has changed: raise FORMAT, as docs/architecture.md says"


def test_each_format_has_its_digests_and_a_fixture():
    formats = {f"format-{number}" for number in range(1, schema.FORMAT + 1)}
    assert {path.stem for path in RELEASED.iterdir()} == formats
    assert formats <= {path.stem for path in (CHECKOUT / "fixtures").glob("*.db")}
