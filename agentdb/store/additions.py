"""Tables, views and indexes that users have added to the file. They may hold copies of its text."""

import re
from collections.abc import Generator
from contextlib import closing

from agentdb.store import schema
from agentdb.store.connection import Store

_OUR_SHADOWS = re.compile(r"(document|memory)_terms_(data|idx|docsize|config)|sqlite_.*")


def added_tables(store: Store) -> list[str]:
    """Those that hold rows. A virtual table keeps its rows in others, which are listed."""
    return [name for name, type, has_rows in _added(store) if type == "table" and has_rows]


def cells_of(store: Store, table: str) -> Generator[str, None, None]:
    """As text, whatever their type."""
    with store.transaction(write=False) as connection:
        names = store.column("SELECT name FROM pragma_table_info(?, 'main')", (table,))
        columns = ", ".join(f"CAST({_quoted(name)} AS BLOB)" for name in names)
        with closing(connection.execute(f"SELECT {columns} FROM main.{_quoted(table)}")) as rows:
            for row in rows:
                yield from (cell.decode(errors="replace") for cell in row if cell)


def drop_additions(store: Store) -> list[str]:
    """Returns the names of the tables that went."""
    tables = added_tables(store)
    with store.locked() as connection:
        connection.pragma("foreign_keys", False)  # they may refer to each other
    store.load_vector_functions()  # a table of sqlite-vec cannot be dropped without them
    # A virtual table takes its shadow tables with it, so it goes first.
    for name, type, _ in sorted(_added(store), key=lambda added: added[2]):
        store.write(f"DROP {type} IF EXISTS main.{_quoted(name)}")
    with store.locked() as connection:
        connection.pragma("foreign_keys", True)
    drop_statistics(store)
    return tables


def drop_statistics(store: Store) -> None:
    """After ANALYZE, SQLite keeps samples of indexed values, such as the keys of memories."""
    if store.value("SELECT 1 FROM main.sqlite_schema WHERE name = 'sqlite_stat4'"):
        store.write("DELETE FROM main.sqlite_stat4")


def _added(store: Store) -> list[tuple[str, str, bool]]:
    rows = store.rows(
        "SELECT name, type, rootpage > 0 FROM main.sqlite_schema "
        "WHERE type IN ('table', 'view', 'index', 'trigger')"
    )
    return [row for row in rows if not (schema.defines(row[0]) or _OUR_SHADOWS.fullmatch(row[0]))]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
