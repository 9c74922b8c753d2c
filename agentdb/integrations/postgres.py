"""Copy files' public tables into Postgres. The file stays the truth, and nothing is read back."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import psycopg
from psycopg.errors import InsufficientPrivilege, InvalidSchemaName

from agentdb.database import AgentDB, core_of
from agentdb.errors import AgentDBError, UsageError
from agentdb.host.listener import Listener
from agentdb.integrations.mirrored import Mirrored, location_of, rewritten
from agentdb.journal import json_list
from agentdb.search.items import item_of, parts_of
from agentdb.search.pin import stored_pin
from agentdb.store import Store

_IN = "IN (SELECT value FROM json_each(?1))"
_PAGE = 20_000
_WITH_TEXT = (
    "SELECT hash FROM entries WHERE hash = ANY(%(hashes)s) AND removed IS NULL "
    "AND (kind != 'document' OR hash IN (SELECT entry_hash FROM documents))"
)
# Shared and merged entries have hashes of their own. A run's row shows its other entries too.
_ERASE_COPIES = """
WITH gone AS (
  UPDATE entries AS copied SET removed = 'erased' FROM entries AS erased
  WHERE coalesce(copied.origin, copied.hash) = coalesce(erased.origin, erased.hash)
    AND erased.removed = 'erased' AND copied.removed IS DISTINCT FROM 'erased'
    AND {side}.file_id = %s
  RETURNING copied.*)
SELECT hash FROM gone UNION SELECT entry_hash FROM runs JOIN gone
ON runs.id = gone.run_id AND runs.file_id = gone.file_id AND gone.kind IN ('outcome', 'remainder')
"""

Connection = psycopg.Connection[tuple[Any, ...]]

# A row of each has an `entry`, whose hash is its key in the mirror.
VIEWS = (
    *("runs", "traces", "model_calls", "model_attempts", "tool_calls", "reads", "findings"),
    *("research_sessions", "session_checkpoints", "decisions", "decision_edges", "provenance"),
    *("memory_history", "messages", "documents", "chunks", "graph_nodes", "graph_edges"),
    *("scores", "baselines", "alerts", "retractions", "removals", "shards", "bases"),
    "file_changes",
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


def mirror(
    url: str, files: list[Path], listener: Listener, *, accept_rewritten: bool
) -> list[Mirrored]:
    results = []
    try:
        with connect(url) as connection:
            with closing(Store(Path(":memory:"), readonly=False, notice=listener.notice)) as empty:
                if not (vectors := create_tables(connection, empty)):
                    listener.notice("This Postgres offers no pgvector, so vectors are left out.")
            for done, file in enumerate(files):
                listener.progress("Mirroring", done, len(files))
                try:
                    with (
                        AgentDB(file, readonly=True, listener=listener) as db,
                        core_of(db).store.transaction(write=False),
                        connection.transaction(),
                    ):
                        results.append(
                            _PostgresCopy(connection, db, str(file), vectors).run(accept_rewritten)
                        )
                except (AgentDBError, psycopg.DataError) as error:
                    results.append(Mirrored(str(file), "broken", reason=str(error).rstrip(".")))
    except (InsufficientPrivilege, InvalidSchemaName) as error:
        raise AgentDBError(
            f"Postgres refused: {error.diag.message_primary}. The role must own the schema agentdb "
            "and its tables, or have CREATE on the database to make them."
        ) from error
    except psycopg.Error as error:
        raise AgentDBError(f"Postgres failed: {error}. It is safe to try again.") from error
    listener.progress("Mirroring", len(files), len(files))
    return results


class _PostgresCopy:
    """Entries that copies share are mirrored once. An erasure in any copy holds for all."""

    def __init__(self, connection: Connection, db: AgentDB, name: str, vectors: bool) -> None:
        self._pg = connection
        self._db = db
        self._journal = core_of(db).journal
        self._store = self._journal.store
        self._name = name
        self._has_vectors = vectors
        self._id = self._journal.file_id()
        self._location = location_of(db.path)

    def run(self, accept_rewritten: bool) -> Mirrored:
        if not (found := self._db.verify()).valid:
            return Mirrored(self._name, "broken", reason=found.reason)
        last = self._ask("SELECT head, entries FROM files WHERE location = %s", self._location)
        if last and self._journal.hash_at(last[1]) != last[0] and not accept_rewritten:
            return rewritten(self._name, last[0])
        shared = bisect_left(range(1, found.entries + 1), True, key=self._is_new)
        self._copy_entries(shared)
        self._erase_copies("copied")
        marks, changed, spared = self._changes(shared, found.entries)
        removals = [(how, self._journal.hash_at(seq)) for seq, how in marks.items()]
        self._pg.cursor().executemany("UPDATE entries SET removed = %s WHERE hash = %s", removals)
        rows = self._erase_copies("erased")
        rows += sum(self._refresh(view, changed, spared) for view in VIEWS) if changed else 0
        rows += self._copy_vectors(changed, spared) if self._has_vectors else 0
        if found.head and last != (found.head, found.entries):
            self._note_head(found.head, found.entries)
        (parted,) = self._ask(
            "SELECT min(diverged_at) FROM files WHERE location = %s", self._location
        )
        status = "updated" if rows or shared < found.entries else "unchanged"
        return Mirrored(self._name, status, found.entries - shared, rows, parted)

    def _changes(
        self, shared: int, entries: int
    ) -> tuple[dict[int, str | None], list[int], set[int]]:
        """Removals that are news, entries whose rows must be written, and those to leave alone."""
        removed = dict(
            self._store.rows(
                "SELECT seq, how FROM removals JOIN entries "
                "ON seq BETWEEN first_entry AND last_entry WHERE entry > ?1 OR how != 'pruned'",
                (shared,),
            )
        )
        sql = "SELECT seq, hash, removed FROM entries WHERE file_id = %s AND removed != 'pruned'"
        there = {
            s: how
            for s, hash, how in self._pg.execute(sql, (self._id,))
            if self._journal.hash_at(s) == hash
        }
        withheld = {s for s, how in removed.items() if how == "withheld" and s <= shared}
        # An erasure that only another copy has made, and text that only another copy has.
        spared = self._affected(
            {s for s in there if there[s] == "erased" and s not in removed} | withheld
        )
        marks: dict[int, str | None] = {
            s: None for s in there if there[s] == "withheld" and s not in removed
        }
        marks |= {
            s: how
            for s, how in removed.items()
            if s not in withheld and there.get(s) not in (how, "erased")
        }
        erased = self._affected(s for s, how in marks.items() if how == "erased")
        changed = self._affected([*range(shared + 1, entries + 1), *marks])
        return marks, sorted(changed - spared | erased), spared

    def _affected(self, seqs: Iterable[int]) -> set[int]:
        """A row can also show the entry that ends its own, and any entry of its run."""
        rows = self._store.rows(
            "SELECT seq, ends, (SELECT seq FROM entries WHERE id = e.run_id) FROM entries AS e "
            f"WHERE seq {_IN}",
            (json_list(seqs),),
        )
        return {seq for row in rows for seq in row if seq}

    def _copy_entries(self, shared: int) -> None:
        columns = ("hash", "seq", "prev_hash", "kind", "id", "run_id", "recorded_at")
        with self._store.locked() as source:
            rows = source.execute(
                f"SELECT ?, facts ->> '$.origin.hash', {', '.join(columns)} FROM entries "
                "WHERE seq > ?",
                (self._id, shared),
            )
            copy_rows(self._pg, "entries", ("file_id", "origin", *columns), rows)

    def _erase_copies(self, side: str) -> int:
        """side: whether this file's entries are the `copied` or the `erased`. Returns the rows."""
        found = self._pg.execute(_ERASE_COPIES.format(side=side), (self._id,))
        hashes = [hash for (hash,) in found]
        tables = [*VIEWS, *["vectors"] * self._has_vectors] if hashes else []
        return sum(self._delete_rows(table, hashes) for table in tables)

    def _refresh(self, view: str, changed: list[int], spared: set[int]) -> int:
        graph = "SELECT seq FROM entries WHERE kind = 'graph' AND step IS NULL"
        if view.startswith("graph_"):  # ending one entry can bring back the row of any other
            every = {seq for (seq,) in self._store.rows(graph)}
            changed = (
                sorted(every - spared.difference(changed)) if every.intersection(changed) else []
            )
        columns, count = columns_of(self._store, view), 0
        for start in range(0, len(changed), _PAGE):
            page = changed[start : start + _PAGE]
            gone = self._delete(view, page)
            with self._store.locked() as source:
                rows = source.execute(
                    "SELECT (SELECT hash FROM entries WHERE seq = v.entry), "
                    f"row_number() OVER (PARTITION BY entry), ?2, * FROM {view} AS v "
                    f"WHERE entry {_IN}",
                    (json_list(page), self._id),
                )
                count += max(
                    gone, copy_rows(self._pg, view, ("entry_hash", "n", "file_id", *columns), rows)
                )
        return count

    def _copy_vectors(self, changed: list[int], spared: set[int]) -> int:
        """Mirror the vectors. They are a cache, so they may come after their entry, or change."""
        gone = self._delete("vectors", [seq for seq in changed if not self._vectors(seq)])
        if (pin := stored_pin(self._store)) is None:
            return gone
        sql = (
            "SELECT entry_hash, count(*) FROM vectors WHERE file_id = %s AND embedder = %s "
            "GROUP BY 1"
        )
        there: dict[str, int] = dict(self._pg.execute(sql, (self._id, pin.name)).fetchall())
        here = self._store.rows(
            "SELECT seq, hash, count(*) FROM vectors JOIN entries ON seq = item / ? GROUP BY 1",
            (item_of(1, 0),),
        )
        missing = {
            seq: hash
            for seq, hash, count in here
            if there.get(hash, 0) < count and seq not in spared
        }
        # A stale copy still has vectors for what a newer one has retracted or replaced.
        held = {
            hash for (hash,) in self._pg.execute(_WITH_TEXT, {"hashes": list(missing.values())})
        }
        missing = {seq: hash for seq, hash in missing.items() if hash in held}
        sql = "DELETE FROM vectors WHERE embedder = %s AND entry_hash = ANY(%s)"
        self._pg.execute(sql, (pin.name, list(missing.values())))

        def rows() -> Iterator[tuple[Any, ...]]:
            for seq, hash in missing.items():
                for n, (item, blob) in enumerate(self._vectors(seq), 1):
                    text = json_list(memoryview(blob).cast("f"))
                    yield hash, pin.name, n, self._id, parts_of(item)[1], text

        columns = ("entry_hash", "embedder", "n", "file_id", "chunk_index", "embedding")
        return gone + copy_rows(self._pg, "vectors", columns, rows())

    def _note_head(self, head: str, entries: int) -> None:
        self._pg.execute(
            "INSERT INTO files (location, file_id, head, entries) VALUES (%s, %s, %s, %s) "
            "ON CONFLICT (location) DO UPDATE SET file_id = excluded.file_id, "
            "head = excluded.head, entries = excluded.entries, mirrored_at = now()",
            (self._location, self._id, head, entries),
        )
        self._pg.execute(
            "UPDATE files SET diverged_at = (SELECT min(seq) FROM (SELECT seq FROM entries "
            "WHERE file_id = %(id)s GROUP BY seq HAVING count(*) > 1) AS twice "
            "WHERE seq <= files.entries) WHERE file_id = %(id)s",
            {"id": self._id},
        )

    def _delete(self, table: str, seqs: list[int]) -> int:
        hashes = self._store.rows(f"SELECT hash FROM entries WHERE seq {_IN}", (json_list(seqs),))
        return self._delete_rows(table, [hash for (hash,) in hashes])

    def _delete_rows(self, table: str, hashes: list[str]) -> int:
        sql = f"DELETE FROM {table} WHERE entry_hash = ANY(%s)"
        return self._pg.execute(sql, (hashes,)).rowcount

    def _vectors(self, seq: int) -> list[tuple[int, bytes]]:
        sql = "SELECT item, embedding FROM vectors WHERE item >= ? AND item < ? ORDER BY item, id"
        return self._store.rows(sql, (item_of(seq, 0), item_of(seq + 1, 0)))

    def _is_new(self, seq: int) -> bool:
        return not self._ask("SELECT 1 FROM entries WHERE hash = %s", self._journal.hash_at(seq))

    def _ask(self, sql: str, *parameters: Any) -> tuple[Any, ...]:
        return self._pg.execute(sql, parameters).fetchone() or ()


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
    """Postgres can hold a NUL character neither in text nor in jsonb."""
    if not isinstance(value, str):
        return value
    if is_json and "\\u0000" in value:
        return re.sub(r"\\(?:(u0000)|.)", lambda match: "\ufffd" if match[1] else match[0], value)
    return value.replace("\0", "\ufffd")
