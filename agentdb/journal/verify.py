"""Check that the file still says what was written: the chain, the payloads, the projections."""

from hashlib import sha3_256

import apsw
import msgspec

from agentdb.journal.chain import HASHED_COLUMNS, PROJECTIONS
from agentdb.store import Store


class Verification(msgspec.Struct, frozen=True):
    valid: bool
    entries: int
    head: str | None
    broken_at: int | None = None  # the first entry that is wrong
    reason: str | None = None
    erased: int = 0  # payloads that were removed on purpose
    pruned: int = 0
    withheld: int = 0


class _Broken(Exception):
    def __init__(self, seq: int | None, reason: str) -> None:
        self.seq = seq
        self.reason = reason


def verify(store: Store, known_head: str | None = None) -> Verification:
    """With `known_head`, also prove that the chain extends that hash."""
    with store.transaction(write=False) as connection:
        connection.release_memory()  # read what is on the disk, not what was cached
        entries, head = connection.execute(
            "SELECT count(*), (SELECT CAST(hash AS BLOB) FROM entries ORDER BY seq DESC LIMIT 1) "
            "FROM entries"
        ).get
        head = head and head.decode(errors="replace")
        try:
            removed = _check_chain(connection)
            _check_tables(connection)
            if known_head is not None:
                _check_head(connection, known_head)
        except _Broken as broken:
            return Verification(False, entries, head, broken.seq, broken.reason)
    return Verification(True, entries, head, None, None, **removed)


def _check_chain(connection: apsw.Connection) -> dict[str, int]:
    # Bytes, because a tampered row need not be valid text.
    rows = connection.execute(
        f"SELECT seq, CAST(json_array({HASHED_COLUMNS}) AS BLOB), CAST(prev_hash AS BLOB), "
        "CAST(hash AS BLOB), CAST(digest AS BLOB), length(salt), CAST(salt || body AS BLOB) "
        "FROM entries LEFT JOIN payloads USING (seq) ORDER BY seq"
    )
    removed = {"erased": 0, "pruned": 0, "withheld": 0}
    previous = None
    try:
        for position, (seq, fields, link, hash, digest, salt, payload) in enumerate(rows, 1):
            if seq != position:
                raise _Broken(position, f"entry {position} is missing")
            if sha3_256(fields).hexdigest().encode() != hash:
                raise _Broken(seq, f"entry {seq} does not match its hash")
            if link != previous:
                raise _Broken(seq, f"entry {seq} does not follow the one before it")
            if payload is not None:
                if salt != 32 or sha3_256(payload).hexdigest().encode() != digest:
                    raise _Broken(seq, f"the text of {_describe(connection, seq)} was changed")
            elif digest is not None:
                if (why := removal_reason(connection, seq)) not in removed:
                    raise _Broken(seq, f"the text of {_describe(connection, seq)} is missing")
                removed[why] += 1
            previous = hash
    finally:
        rows.close(force=True)
    return removed


def removal_reason(connection: apsw.Connection, seq: int) -> str:
    """How a later entry accounts for a payload that is gone; "missing" if none does."""
    reason = connection.execute(
        "SELECT status FROM entries, json_each(facts, '$.ranges') "
        "WHERE kind = 'removal' AND step IS NULL AND seq > ?1 AND json_valid(facts) "
        "AND ?1 BETWEEN value ->> 0 AND value ->> 1 LIMIT 1",
        (seq,),
    ).get
    return str(reason or "missing")


def _check_tables(connection: apsw.Connection) -> None:
    orphan = connection.execute(
        "SELECT min(seq) FROM payloads WHERE seq NOT IN (SELECT seq FROM entries)"
    ).get
    if orphan is not None:
        raise _Broken(orphan, f"there is a payload for entry {orphan}, but no such entry")
    for table in PROJECTIONS:
        for left, right in ((table, f"derive_{table}"), (f"derive_{table}", table)):
            seq = connection.execute(
                f"SELECT min(entry) FROM (SELECT * FROM {left} EXCEPT SELECT * FROM {right})"
            ).get
            if seq is not None:
                raise _Broken(seq, f"the table {table} disagrees with entry {seq}")
    # Queries read indexes, which could be edited apart from their tables.
    for table in ("entries", *PROJECTIONS):
        (problem,), *_ = connection.execute(f"PRAGMA integrity_check({table})").fetchall()
        if problem != "ok":
            raise _Broken(None, f"SQLite finds the table {table} damaged: {problem}")


def _check_head(connection: apsw.Connection, head: str) -> None:
    if not connection.execute("SELECT count(*) FROM entries WHERE hash = ?", (head,)).get:
        raise _Broken(
            None, f"no entry has the hash {head}: the chain was cut or rewritten, or is another's"
        )


def _describe(connection: apsw.Connection, seq: int) -> str:
    kind, run_id = connection.execute("SELECT kind, run_id FROM entries WHERE seq = ?", (seq,)).get
    return f"entry {seq} ({kind}{f' of run {run_id}' if run_id else ''})"
