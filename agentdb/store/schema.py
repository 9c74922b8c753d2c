"""Recognise an agentdb file, create its tables, and bring an older format up to date."""

import re
from functools import cache
from pathlib import Path

import apsw

from agentdb.errors import AlteredSchemaError, InvalidFileError

APPLICATION_ID = int.from_bytes(b"AGDB")
FORMAT = 1
MIGRATIONS: dict[int, str] = {}  # the SQL that takes a file from format N to N + 1


@cache
def ddl() -> str:
    package = Path(__file__).parent.parent
    installed = package / "schema.sql"
    return (installed if installed.exists() else package.parent / "schema.sql").read_text("utf-8")


def stored_format(connection: apsw.Connection, path: Path) -> int:
    """The file's format, or 0 if it is empty. Raises for a file that is not ours to open."""
    application, version, objects = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema) "
        "FROM pragma_application_id, pragma_user_version"
    ).get
    if (application, version, objects) == (0, 0, 0):
        if connection.filename and path.stat().st_size == 1:  # SQLite takes that for empty
            raise apsw.NotADBError
        return 0
    if application != APPLICATION_ID or version < 1:
        raise InvalidFileError(
            f"{path} is another program's SQLite database, not an agentdb file. "
            "Choose another path with --db."
        )
    if version > FORMAT:
        raise InvalidFileError(
            f"{path} has a newer format ({version}) than this agentdb reads ({FORMAT}). "
            "Upgrade agentdb."
        )
    return int(version)


def upgrade(connection: apsw.Connection, version: int) -> None:
    """Call inside a transaction, so that the changes commit with the new version number."""
    if version == 0:
        connection.execute(ddl())
        connection.pragma("application_id", APPLICATION_ID)
    else:
        for older in range(version, FORMAT):
            connection.execute(MIGRATIONS[older])
    connection.pragma("user_version", FORMAT)


def check(connection: apsw.Connection, path: Path) -> None:
    """A changed view could lie about a sound journal. Objects that others added do no harm."""
    found = definitions(connection)
    for name, definition in _expected(ddl()).items():
        if found.get(name) != definition:
            raise AlteredSchemaError(
                f"The schema of {path} was altered: {name} "
                f"{'was changed' if name in found else 'is missing'}. Restore the file from a copy."
            )


def definitions(connection: apsw.Connection) -> dict[str, str]:
    """Each object's SQL, without comments and layout."""
    rows = connection.execute("SELECT name, sql FROM sqlite_schema WHERE sql IS NOT NULL")
    return {name: " ".join(re.sub(r"--.*", "", sql).split()) for name, sql in rows}


@cache
def _expected(script: str) -> dict[str, str]:
    scratch = apsw.Connection(":memory:")
    scratch.execute(script)
    # How FTS5 words the tables behind its index is up to the SQLite version.
    shadows = scratch.execute("SELECT name FROM pragma_table_list WHERE type = 'shadow'").fetchall()
    expected = {n: sql for n, sql in definitions(scratch).items() if (n,) not in shadows}
    scratch.close()
    return expected
