"""The mirror's tables in Postgres, which follow from the file's public views."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import psycopg

from agentdb.errors import AgentDBError, UsageError
from agentdb.store import Store

Connection = psycopg.Connection[tuple[Any, ...]]

# A row of each has an `entry`, whose hash is its key in the mirror.
VIEWS = (
    *("runs", "traces", "model_calls", "model_attempts", "tool_calls", "reads", "findings"),
    *("research_sessions", "session_checkpoints", "decisions", "decision_edges", "provenance"),
    *("memory_history", "messages", "documents", "chunks", "graph_nodes", "graph_edges"),
    *("scores", "baselines", "alerts", "retractions", "removals", "shards", "bases"),
    *("approvals", "attachments", "users", "thread_checkpoints", "thread_values", "thread_writes"),
)
_TYPES = {
    "bigint": r"(\w+_)?(entry|step|tokens)|duration_ms|attempts?|estimated|trial|fork_at|"
    r"checkpoints|position|chunks|chunk_index|item|line|approved|size|keeps",
    "double precision": r"cost_usd|quality|score|confidence|value|expected",
    "timestamptz": r"\w+_at|valid_from|valid_to",
    "jsonb": r"arguments|alternatives|tags|sources|claims|metadata|properties|metrics|data",
}
_FIXED = """
CREATE TABLE IF NOT EXISTS files (
  location text PRIMARY KEY, file_id text NOT NULL, head text NOT NULL, entries bigint NOT NULL,
  diverged_at bigint, mirrored_at timestamptz NOT NULL DEFAULT now());
CREATE TABLE IF NOT EXISTS entries (
  hash text PRIMARY KEY, file_id text NOT NULL, seq bigint NOT NULL, prev_hash text,
  kind text NOT NULL, id text, run_id text, recorded_at timestamptz NOT NULL, removed text);
ALTER TABLE entries ADD COLUMN IF NOT EXISTS origin text;
CREATE INDEX IF NOT EXISTS entries_by_place ON entries (file_id, seq);
CREATE INDEX IF NOT EXISTS entries_by_origin ON entries (coalesce(origin, hash));
CREATE OR REPLACE VIEW memories AS
SELECT * FROM memory_history WHERE valid_to IS NULL AND coalesce(expires_at > now(), true);
"""
_VECTORS = """
CREATE TABLE IF NOT EXISTS vectors (
  entry_hash text NOT NULL, embedder text NOT NULL, n integer NOT NULL, file_id text NOT NULL,
  chunk_index integer NOT NULL, embedding {schema}.vector NOT NULL,
  PRIMARY KEY (entry_hash, embedder, n))
"""
_COLUMNS = "SELECT attname FROM pg_attribute WHERE attrelid = %s::regclass"
_LOCK = int.from_bytes(b"agentdb")


def connect(url: str) -> Connection:
    try:
        connection = psycopg.connect(
            url, autocommit=True, connect_timeout=10, client_encoding="utf8"
        )
    except psycopg.ProgrammingError:
        raise UsageError("--to takes a URL such as postgresql://user@host/database.") from None
    except psycopg.Error as error:
        raise AgentDBError(f"Cannot connect to Postgres: {' '.join(str(error).split())}") from error
    connection.execute("SELECT pg_advisory_lock(%s)", (_LOCK,))  # one mirror at a time
    return connection


def create_tables(connection: Connection, empty: Store) -> bool:
    """Makes the schema `agentdb` the current one. Returns whether it can hold vectors."""
    if not connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'agentdb'").fetchone():
        connection.execute("CREATE SCHEMA agentdb")
    try:
        connection.execute("CREATE EXTENSION IF NOT EXISTS vector")
    except psycopg.Error:
        home = None  # it is not installed, or not ours to switch on
    else:
        sql = "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'vector'"
        home = connection.execute(sql).fetchone()
    connection.execute("SET search_path = agentdb")
    with connection.transaction():
        for view in VIEWS:
            names = columns_of(empty, view)
            columns = "".join(f'"{name}" {_type_of(name)}, ' for name in names)
            connection.execute(
                f"CREATE TABLE IF NOT EXISTS {view} (entry_hash text NOT NULL, n integer NOT NULL, "
                f"file_id text NOT NULL, {columns}PRIMARY KEY (entry_hash, n))"
            )
            there = {name for (name,) in connection.execute(_COLUMNS, (view,))}
            for name in (name for name in names if name not in there):  # in an older mirror
                connection.execute(f'ALTER TABLE {view} ADD COLUMN "{name}" {_type_of(name)}')
        connection.execute(_FIXED)
        if home:
            connection.execute(_VECTORS.format(schema=home[0]))
    return bool(home)


def columns_of(store: Store, view: str) -> list[str]:
    return [name for (name,) in store.rows("SELECT name FROM pragma_table_info(?)", (view,))]


def copy_rows(
    connection: Connection, table: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]
) -> int:
    names, count = ", ".join(f'"{name}"' for name in columns), 0
    is_json = [_type_of(name) == "jsonb" for name in columns]
    with connection.cursor().copy(f"COPY {table} ({names}) FROM STDIN") as copy:
        for count, row in enumerate(rows, 1):  # noqa: B007
            copy.write_row(list(map(_without_nul, row, is_json)))
    return count


def _type_of(column: str) -> str:
    return next((type for type, names in _TYPES.items() if re.fullmatch(names, column)), "text")


def _without_nul(value: Any, is_json: bool) -> Any:
    """Postgres can hold that character neither in text nor in jsonb."""
    if not isinstance(value, str):
        return value
    if is_json and "\\u0000" in value:
        return re.sub(r"\\(?:(u0000)|.)", lambda match: "\ufffd" if match[1] else match[0], value)
    return value.replace("\0", "\ufffd")
