"""Users' own SQL: run a statement that can only read, and find the tables that they have added."""

import math
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import apsw

from agentdb.errors import UsageError
from agentdb.store import schema
from agentdb.store.connection import Parameters, Store

_READING = {apsw.SQLITE_SELECT, apsw.SQLITE_READ, apsw.SQLITE_FUNCTION, apsw.SQLITE_RECURSIVE}
_DESCRIBING_PRAGMAS = {
    *("table_info", "table_xinfo", "table_list", "index_list", "index_info", "index_xinfo"),
    *("foreign_key_list", "integrity_check", "quick_check", "function_list"),
}
_READABLE_PRAGMAS = {
    *("application_id", "user_version", "data_version", "journal_mode", "auto_vacuum"),
    *("page_count", "page_size", "freelist_count", "compile_options"),
}
_READ_ONLY = "`sql` only reads. It cannot write, attach a file or change a setting."

_OUR_SHADOWS = re.compile(r"(document|memory)_terms_(data|idx|docsize|config)|sqlite_.*")

Row = tuple[Any, ...]
RowChoice = Callable[[Iterator[Row]], Iterable[Row]]


class Table(NamedTuple):
    columns: list[str]
    rows: list[Row]

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]


def read_query(
    store: Store,
    sql: str,
    parameters: Parameters = (),
    *,
    keep: RowChoice = iter,
    seconds: float = math.inf,
    is_abandoned: Callable[[], bool] = lambda: False,
) -> Table:
    """The result of one statement. Repeated column names get a number, so none is lost.

    keep: which of its rows to hold, chosen as they come. The statement ends when that does.
    """
    if "vec_" in sql.lower():
        store.load_vector_functions()
    if "sha3" in sql.lower():
        _add_sha3(store)
    columns: list[str] = []

    def admit(cursor: apsw.Cursor, _sql: str, _bindings: Any) -> bool:
        if not cursor.is_readonly:
            raise UsageError(_READ_ONLY)
        if cursor.has_vdbe and columns:
            raise UsageError("Give `sql` one statement at a time.")
        for name, _ in cursor.get_description():
            unique, count = name, 1
            while unique in columns:
                count += 1
                unique = f"{name}_{count}"
            columns.append(unique)
        return True

    with store.locked(aside=True) as connection:
        cursor = connection.cursor()
        cursor.exec_trace = admit
        connection.authorizer = _authorize
        deadline = time.monotonic() + seconds  # checking it also lets Ctrl-C through
        connection.set_progress_handler(
            lambda: time.monotonic() > deadline or is_abandoned(), 100_000
        )
        try:
            rows = list(keep(cursor.execute(sql, parameters, can_cache=False)))
        except apsw.InterruptError:
            raise UsageError(f"The query was stopped after {seconds:g} seconds.") from None
        except apsw.AuthError:
            raise UsageError(_READ_ONLY) from None
        except (apsw.SQLError, apsw.BindingsError, apsw.TooBigError, apsw.MismatchError) as error:
            raise UsageError(_explain(str(error))) from None
        except (UnicodeError, ValueError) as error:
            raise UsageError(f"The query or its result is not valid text: {error}.") from None
        finally:
            cursor.close(force=True)
            connection.authorizer = None
            connection.set_progress_handler(None)
    if not columns:
        raise UsageError("The query is empty.")
    return Table(columns, rows)


def _explain(problem: str) -> str:
    if "cannot modify" in problem:
        return _READ_ONLY
    hint = " List them with: SELECT name FROM sqlite_schema WHERE type = 'view'"
    return f"SQL error: {problem}." + (hint if "no such table" in problem else "")


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == apsw.SQLITE_PRAGMA:
        name = (first or "").lower()
        allowed = name in _DESCRIBING_PRAGMAS or (name in _READABLE_PRAGMAS and second is None)
    else:
        # SQLite asks to update its schema table when it first meets a table-valued function.
        allowed = action in _READING or (action, first) == (apsw.SQLITE_UPDATE, "sqlite_master")
    return apsw.SQLITE_OK if allowed else apsw.SQLITE_DENY


def _add_sha3(store: Store) -> None:
    """The stock shell's `sha3()`, so that the same audit query runs in both."""
    import hashlib

    def sha3(*values: Any) -> bytes | None:
        value, bits, *_ = (*values, 256)
        if bits not in (224, 256, 384, 512):
            raise UsageError("sha3() takes a size of 224, 256, 384 or 512.")
        if value is None:
            return None
        data = value if isinstance(value, bytes) else str(value).encode()
        return hashlib.new(f"sha3_{bits}", data).digest()

    def add(connection: apsw.Connection) -> None:
        for arguments in (1, 2):
            connection.create_scalar_function("sha3", sha3, arguments, deterministic=True)

    store.add_functions("sha3", add)


def added_tables(store: Store) -> list[str]:
    """Users' own tables, which may hold copies of text. For a virtual one, its shadow tables."""
    names = store.column(
        "SELECT name FROM main.sqlite_schema WHERE type = 'table' AND rootpage > 0"
    )
    return [name for name in names if not (schema.defines(name) or _OUR_SHADOWS.fullmatch(name))]


def cells_of(store: Store, table: str) -> Generator[str, None, None]:
    """Every cell of a table as text, whatever its type."""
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
