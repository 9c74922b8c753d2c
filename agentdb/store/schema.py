"""Recognise an agentdb file, create its tables, and bring an older format up to date."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import apsw

from agentdb.errors import AlteredSchemaError, InvalidFileError

APPLICATION_ID = int.from_bytes(b"AGDB")
FORMAT = 3
KEYWORD_TABLES = ("document_terms", "memory_terms")
# Keys of `cache_info`, which say that deleted text may be left: in the file, or in a keyword index.
NEEDS_REWRITING, TERMS_LEFT = "needs rewriting", "terms left in "
UPGRADED = "upgraded"  # another key there: the file was first written in an older format

_TABLE_FUNCTION = re.compile(rb"jsonb?_(each|tree)$|pragma_")  # a table of that name replaces it
# Format 2 gave these a last column, `user_id`.
_WITH_USERS = ("document_versions", "memory_versions", "node_versions", "edge_versions")
# New in format 3, and filled from what older entries hold too. Each has its columns.
_DERIVED = {"entry_links": "target, entry", "open_runs": "entry"}
_INDEXES = "SELECT name, sql FROM sqlite_schema WHERE type = 'index' AND tbl_name = ? AND sql != ''"


class _Definition(NamedTuple):
    type: str
    sql: str


@cache
def ddl() -> str:
    package = Path(__file__).parent.parent
    installed = package / "schema.sql"
    return (installed if installed.exists() else package.parent / "schema.sql").read_text("utf-8")


def stored_format(connection: apsw.Connection, path: Path) -> int:
    """The file's format, or 0 if it is empty. Raises for a file that is not ours to open."""
    application, version = connection.pragma("application_id"), connection.pragma("user_version")
    objects = connection.execute("SELECT count(*) FROM sqlite_schema").get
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


def upgrade(connection: apsw.Connection, path: Path) -> list[str]:
    """Call inside a transaction, so that the changes commit with the new version number.

    Returns the names of the user's own objects that had to make way.
    """
    moved = []
    version = stored_format(connection, path)  # another process may have done it meanwhile
    if version == 0:
        connection.execute(ddl())
        connection.pragma("application_id", APPLICATION_ID)
    elif version < FORMAT:
        check(connection, path)  # first, or a view that is made anew would hide a forged one
        moved = _renew(connection, version)
        for name in _DERIVED:
            connection.execute(f"INSERT INTO {name} SELECT * FROM derive_{name}")
        notes = [UPGRADED, NEEDS_REWRITING, *(TERMS_LEFT + table for table in KEYWORD_TABLES)]
        connection.executemany("REPLACE INTO cache_info (key, value) VALUES (?, 'yes')", zip(notes))
    for table in KEYWORD_TABLES if version < FORMAT else ():
        with suppress(apsw.CorruptError, apsw.SQLError):  # `reindex` mends a damaged cache
            _prepare_for_erasure(connection, table)
    connection.pragma("user_version", FORMAT)
    check(connection, path)
    return moved


def overlay(connection: apsw.Connection, version: int) -> None:
    """Show a file of an older format through today's views, without changing or copying it."""
    for name, (type, sql) in _current().items():
        if name in _DERIVED:
            connection.execute(
                f"CREATE TEMP VIEW {name} ({_DERIVED[name]}) AS SELECT * FROM derive_{name}"
            )
        elif type == "view" or (type == "table" and not has(version, name)):
            connection.execute(sql.replace("CREATE", "CREATE TEMP", 1))
        elif version == 1 and name in _WITH_USERS:
            connection.execute(
                f"CREATE TEMP VIEW {name} AS SELECT *, '' AS user_id FROM main.{name}"
            )


def has(version: int, name: str) -> bool:
    return name.encode() in dict(_expected(version))


def defines(name: str) -> bool:
    return name in _current()


def check(connection: apsw.Connection, path: Path) -> None:
    if problem := alteration(connection, stored_format(connection, path)):
        raise AlteredSchemaError(
            f"The schema of {path} was altered: {problem}. Restore the file from a copy."
        )


def alteration(connection: apsw.Connection, version: int) -> str | None:
    """What differs from the format's own schema. A changed view could lie about a sound journal.

    Definitions are compared byte for byte. Any looser reading, such as one that skips comments or
    spaces, would differ from SQLite's somewhere. Objects that others have added are allowed.
    """
    found: dict[bytes, list[str]] = {}
    for name, digest in digests(connection):
        # SQLite ignores the case of a name, and whatever follows a NUL in it.
        found.setdefault(name.partition(b"\0")[0].lower(), []).append(digest)
    for name, digest in _expected(version):
        if found.get(name) != [digest]:
            return f"{name.decode()} {'was changed' if name in found else 'is missing'}"
    if name := next(filter(_TABLE_FUNCTION.match, found), b""):
        return f"{name.decode(errors='replace')} hides a function of SQLite's"
    return None


def digests(connection: apsw.Connection) -> list[tuple[bytes, str]]:
    """Each object's name, and a digest of its definition. Bytes, since a forgery may be no text."""
    rows = connection.execute(
        "SELECT CAST(name AS BLOB), CAST(type || ' ' || tbl_name || ' ' || sql AS BLOB) "
        "FROM main.sqlite_schema WHERE sql IS NOT NULL"
    )
    return [(name or b"", sha256(text or b"").hexdigest()) for name, text in rows]


@contextmanager
def behind_keyword_tables(connection: apsw.Connection) -> Iterator[None]:
    """Meanwhile, the tables in which FTS5 keeps its index can be changed directly."""
    connection.config(apsw.SQLITE_DBCONFIG_DEFENSIVE, 0)
    try:
        yield
    finally:
        connection.config(apsw.SQLITE_DBCONFIG_DEFENSIVE, 1)


def _prepare_for_erasure(connection: apsw.Connection, table: str) -> None:
    """To scrub a term, FTS5 looks a page up by its number, in a table that has no index for that.

    SQLite's planner takes the new index only if it covers the row.
    """
    index = f"CREATE INDEX IF NOT EXISTS {table}_by_page ON {table}_idx (segid, pgno / 2, pgno)"
    with behind_keyword_tables(connection):
        connection.execute(index)
    connection.execute(f"INSERT INTO {table} ({table}, rank) VALUES ('secure-delete', 1)")


def _renew(connection: apsw.Connection, version: int) -> list[str]:
    """A view holds no data, so any can be replaced by today's. New tables start empty."""
    taken, current = {name.lower() for name, _ in digests(connection)}, _current()
    # A table is renamed without a look at the views, which may be a user's own and broken.
    connection.pragma("legacy_alter_table", True)
    moved = [name for name in current if not has(version, name) and name.encode() in taken]
    for name in moved:
        connection.execute(_moved_aside(connection, name))
    for name in _WITH_USERS if version == 1 else ():  # deriving them anew would hide tampering
        added = connection.execute(_INDEXES, (name,)).fetchall()
        connection.execute(
            f"ALTER TABLE {name} RENAME TO {name}_format_1; {current[name].sql}; "
            f"INSERT INTO {name} SELECT *, '' FROM {name}_format_1; DROP TABLE {name}_format_1"
        )
        for index, sql in added:
            if index not in current:
                connection.execute(str(sql))
    connection.pragma("legacy_alter_table", False)
    present = {name for name, _ in digests(connection)}
    for name, definition in current.items():
        if name.encode() not in present:
            connection.execute(definition.sql)
        elif definition.type == "view":
            connection.execute(f"DROP VIEW {name}; {definition.sql}")
    return moved


def _moved_aside(connection: apsw.Connection, name: str) -> str:
    """The statement that gives a user's table, view or index the name NAME_user."""
    query = "SELECT type, sql FROM sqlite_schema WHERE name = ? COLLATE NOCASE"
    type, sql = connection.execute(query, (name,)).get
    if type == "table":
        return f"ALTER TABLE {name} RENAME TO {name}_user"
    return f"DROP {type} {name}; {re.sub(name, f'{name}_user', sql, count=1, flags=re.IGNORECASE)}"


@cache
def _expected(version: int) -> list[tuple[bytes, str]]:
    lines = (Path(__file__).with_name("released") / f"format-{version}.txt").read_text().split("\n")
    return [(name.encode(), digest) for digest, name in map(str.split, filter(None, lines))]


@cache
def _current() -> dict[str, _Definition]:
    with closing(apsw.Connection(":memory:")) as scratch:
        scratch.execute(ddl())
        # How FTS5 words the tables behind its index is up to the SQLite version.
        rows = scratch.execute(
            "SELECT name, type, sql FROM sqlite_schema WHERE sql IS NOT NULL "
            "AND name NOT IN (SELECT name FROM pragma_table_list WHERE type = 'shadow')"
        )
        return {name: _Definition(type, sql) for name, type, sql in rows}
