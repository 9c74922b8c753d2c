"""Tables, views and indexes that users have added to the file. They may hold copies of its text."""

import re
from collections.abc import Generator
from contextlib import closing

from agentdb.store import schema
from agentdb.store.connection import Store

_OUR_SHADOWS = re.compile(r"(document|memory)_terms_(data|idx|docsize|config)|sqlite_.*")


def added_tables(store: Store) -> list[str]:
    """Those that hold rows. A virtual table keeps its rows in others, which are listed."""
    names = store.column(
        "SELECT name FROM main.sqlite_schema WHERE type = 'table' AND rootpage > 0"
    )
    return [name for name in names if not (schema.defines(name) or _OUR_SHADOWS.fullmatch(name))]


def cells_of(store: Store, table: str) -> Generator[str, None, None]:
    """As text, whatever their type."""
    with store.transaction(write=False) as connection:
        names = store.column("SELECT name FROM pragma_table_info(?, 'main')", (table,))
        columns = ", ".join(f"CAST({_quoted(name)} AS BLOB)" for name in names)
        with closing(connection.execute(f"SELECT {columns} FROM main.{_quoted(table)}")) as rows:
            for row in rows:
                yield from (cell.decode(errors="replace") for cell in row if cell)


def drop_statistics(store: Store) -> None:
    """After ANALYZE, SQLite keeps samples of indexed values, such as the keys of memories."""
    if store.value("SELECT 1 FROM main.sqlite_schema WHERE name = 'sqlite_stat4'"):
        store.write("DELETE FROM main.sqlite_stat4")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
