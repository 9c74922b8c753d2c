"""Check that the file still says what was written: the chain, the payloads, the projections."""

from collections.abc import Iterable
from contextlib import closing
from hashlib import sha3_256

import apsw
import msgspec

from agentdb.journal.rows import HASHED_COLUMNS, PROJECTIONS, json_list
from agentdb.store import Store, schema

_NEVER = 2**63
# The view `removals`, but for rows that were tampered with: the chain will name those.
_RANGES = (
    "SELECT value ->> 0 AS first, value ->> 1 AS last, status AS how "
    "FROM entries, json_each(iif(json_valid(facts), facts, '{}'), '$.ranges') "
    "WHERE kind = 'removal' AND step IS NULL AND status IN ('erased', 'pruned', 'withheld') "
    "AND type = 'array' AND typeof(first) || typeof(last) = 'integerinteger' AND last < seq"
)


class Removed(msgspec.Struct, frozen=True):
    entry: int
    how: str  # erased, pruned or withheld
    count: int
    recorded_at: str


class Included(msgspec.Struct, frozen=True):
    kind: str
    id: str | None
    run_id: str | None  # of the run that wrote it, if one did
    preview: str


class Verification(msgspec.Struct, frozen=True):
    valid: bool
    entries: int
    head: str | None
    broken_at: int | None = None  # the first entry that is wrong
    reason: str | None = None
    erased: int = 0  # payloads that were removed on purpose
    pruned: int = 0
    withheld: int = 0
    removals: list[Removed] = []  # made since the head that was given
    signer: str | None = None
    included: list[Included] = []  # in a snapshot of one run: what it shows from elsewhere
    compared_runs: int | None = None  # that are as the file which it was checked against has them


class _Broken(Exception):
    def __init__(self, seq: int | None, reason: str) -> None:
        self.seq = seq
        self.reason = reason


def verify(store: Store, known_head: str | None = None, *, strict: bool = False) -> Verification:
    """With `known_head`, also prove that the chain extends it. `strict` allows no removal since."""
    with store.transaction(write=False) as connection:
        connection.release_memory()  # read what is on the disk, not what was cached
        entries, head = connection.execute(
            "SELECT count(*), (SELECT CAST(hash AS BLOB) FROM entries ORDER BY seq DESC LIMIT 1) "
            "FROM entries"
        ).get
        head = head and head.decode(errors="replace")
        try:
            version = schema.stored_format(connection, store.path)
            if altered := schema.alteration(connection, version):
                raise _Broken(None, f"its schema was altered: {altered}")
            counts = _check_chain(connection)
            _check_tables(connection, [name for name in PROJECTIONS if schema.has(version, name)])
            _check_attachments(connection)
            since = _position_of(connection, known_head) if known_head else 0
        except _Broken as broken:
            return Verification(False, entries, head, broken.seq, broken.reason)
        except (apsw.CorruptError, apsw.SQLError) as error:
            return Verification(False, entries, head, None, f"SQLite finds it damaged: {error}")
        removals = _removals(connection, since) if known_head or strict else []
    result = msgspec.structs.replace(Verification(True, entries, head, removals=removals), **counts)
    if strict and removals:
        first = removals[0]
        reason = (
            f"strict checking allows no removal, and at entry {first.entry} text was {first.how}"
        )
        return msgspec.structs.replace(result, valid=False, broken_at=first.entry, reason=reason)
    return result


def _check_chain(connection: apsw.Connection) -> dict[str, int]:
    # Bytes, because a tampered row need not be valid text.
    rows = connection.execute(
        f"SELECT seq, CAST(json_array({HASHED_COLUMNS}) AS BLOB), CAST(prev_hash AS BLOB), "
        "CAST(hash AS BLOB), CAST(digest AS BLOB), length(salt), CAST(salt || body AS BLOB) "
        "FROM entries LEFT JOIN payloads USING (seq) ORDER BY seq"
    )
    counts = {"erased": 0, "pruned": 0, "withheld": 0}
    ranges = connection.execute(f"{_RANGES} ORDER BY 1")
    first, last, how, previous = 0, 0, "", None
    with closing(rows), closing(ranges):
        for position, (seq, fields, link, hash, digest, salt, payload) in enumerate(rows, 1):
            if seq != position:
                raise _Broken(position, f"entry {position} is missing")
            if sha3_256(fields).hexdigest().encode() != hash:
                raise _Broken(seq, f"entry {seq} does not match its hash")
            if link != previous:
                raise _Broken(seq, f"entry {seq} does not follow the one before it")
            while last < seq:
                first, last, how = next(ranges, (_NEVER, _NEVER, ""))
            if payload is not None:
                if salt != 32 or sha3_256(payload).hexdigest().encode() != digest:
                    raise _Broken(seq, f"the text of {_describe(connection, seq)} was changed")
                if first <= seq:
                    raise _Broken(seq, f"the {how} text of {_describe(connection, seq)} is back")
            elif digest is not None:
                if first > seq:
                    raise _Broken(seq, f"the text of {_describe(connection, seq)} is missing")
                counts[how] += 1
            previous = hash
    return counts


def first_altered(store: Store, seqs: Iterable[int]) -> int | None:
    """Of these entries, the first that does not match its hash, its neighbours or its text."""
    rows = store.rows(
        f"SELECT seq, CAST(json_array({HASHED_COLUMNS}) AS BLOB), CAST(hash AS BLOB), "
        "prev_hash IS (SELECT hash FROM entries WHERE seq = e.seq - 1) "
        "AND coalesce(hash = (SELECT prev_hash FROM entries WHERE seq = e.seq + 1), 1), "
        "CAST(digest AS BLOB), CAST(salt || body AS BLOB) "
        "FROM entries AS e LEFT JOIN payloads USING (seq) "
        "WHERE seq IN (SELECT value FROM json_each(?)) ORDER BY seq",
        (json_list(seqs),),
    )
    for seq, fields, hash, is_linked, digest, payload in rows:
        if payload is None:
            has_its_text = digest is None or removal_reason(store, seq) != "missing"
        else:
            has_its_text = sha3_256(payload).hexdigest().encode() == digest
        if not (is_linked and has_its_text and sha3_256(fields).hexdigest().encode() == hash):
            return int(seq)
    return None


def removal_reason(store: Store, seq: int) -> str:
    """How a later entry accounts for a payload that is gone; "missing" if none does."""
    sql = f"SELECT how FROM ({_RANGES}) WHERE ? BETWEEN first AND last LIMIT 1"
    return str(store.value(sql, (seq,)) or "missing")


def _removals(connection: apsw.Connection, since: int) -> list[Removed]:
    rows = connection.execute(
        "SELECT seq, status, facts ->> 'count', recorded_at FROM entries "
        "WHERE kind = 'removal' AND step IS NULL AND seq > ?",
        (since,),
    )
    return [Removed(*row) for row in rows]


def _check_tables(connection: apsw.Connection, projections: list[str]) -> None:
    orphan = connection.execute(
        "SELECT min(seq) FROM payloads WHERE seq NOT IN (SELECT seq FROM entries)"
    ).get
    if orphan is not None:
        raise _Broken(orphan, f"there is a payload for entry {orphan}, but no such entry")
    for table in projections:
        view = f"main.derive_{table}"  # the file's own, even if it is of an older format
        for left, right in ((f"main.{table}", view), (view, f"main.{table}")):
            seq = connection.execute(
                f"SELECT min(entry) FROM (SELECT * FROM {left} EXCEPT SELECT * FROM {right})"
            ).get
            if seq is not None:
                raise _Broken(seq, f"the table {table} disagrees with entry {seq}")
    # Queries read indexes, which could be edited apart from their tables.
    for table in ("entries", "payloads", *projections):
        (problem,), *_ = connection.execute(f"PRAGMA main.integrity_check({table})").fetchall()
        if problem != "ok":
            raise _Broken(None, f"SQLite finds the table {table} damaged: {problem}")


def _check_attachments(connection: apsw.Connection) -> None:
    rows = connection.execute(
        "SELECT entry, digest, (SELECT data FROM attachment_bytes WHERE digest = uses.digest) "
        "FROM (SELECT min(entry) AS entry, digest FROM attachment_uses GROUP BY digest) AS uses"
    )
    used = 0
    with closing(rows):
        for seq, digest, data in rows:
            used += 1
            if not isinstance(data, bytes) or sha3_256(data).hexdigest() != digest:
                how = "is missing" if data is None else "was changed"
                raise _Broken(seq, f"an attachment of {_describe(connection, seq)} {how}")
    if connection.execute("SELECT count(*) FROM attachment_bytes NOT INDEXED").get != used:
        raise _Broken(None, "the table attachment_bytes holds bytes that no entry names")


def _position_of(connection: apsw.Connection, head: str) -> int:
    sql = "SELECT seq FROM entries WHERE hash = ? ORDER BY seq DESC LIMIT 1"
    if (seq := connection.execute(sql, (head,)).get) is None:
        raise _Broken(
            None, f"no entry has the hash {head}: the chain was cut or rewritten, or is another's"
        )
    return int(seq)


def _describe(connection: apsw.Connection, seq: int) -> str:
    kind, run_id = connection.execute("SELECT kind, run_id FROM entries WHERE seq = ?", (seq,)).get
    return f"entry {seq} ({kind}{f' of run {run_id}' if run_id else ''})"
