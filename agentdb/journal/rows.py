"""Turn an entry into a hashed row and its payload, and back."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from hashlib import sha3_256
from typing import Any

import apsw
import msgspec

from agentdb.base.records import new_id, plain
from agentdb.errors import UsageError
from agentdb.journal.kinds import declaration_of
from agentdb.journal.kinds.entry import DamagedEntryError, Entry, shapes_of

# Hashed as SQLite's json_array() writes them, so that plain SQL can check the chain.
HASHED_COLUMNS = (
    "seq, kind, id, run_id, step, ends, recorded_at, status, name, facts, digest, prev_hash"
)
READ_COLUMNS = "seq, kind, id, run_id, step, ends, recorded_at, status, name, facts"
# The kinds of entry that each table is a projection of; schema.sql defines how.
PROJECTIONS = {
    "user_names": ("user",),
    "document_versions": ("document",),
    "memory_versions": ("memory", "message", "decision"),
    "node_versions": ("graph",),
    "edge_versions": ("graph",),
    "thread_entries": ("checkpoint", "writes"),
    "run_totals": ("outcome",),
    "attachment_uses": ("run", "tool", "message", "model"),
}

encode = msgspec.json.Encoder(enc_hook=plain).encode


class _Owner(msgspec.Struct):
    user: str = ""


_decode_owner = msgspec.json.Decoder(_Owner).decode


def json_list(values: Iterable[Any]) -> str:
    """Any number of values as one SQL parameter, for json_each()."""
    return encode(list(values)).decode()


def write(connection: apsw.Connection, entry: Entry, time: str, payload: bytes | None) -> Entry:
    """Append it at the chain's end. Returns it as a reader will find it."""
    last, latest, head = tail(connection, time)
    seq, kind, salt = last + 1, entry.kind, os.urandom(16).hex()
    id = None if getattr(entry.facts, "revises", None) else entry.id  # ids are unique
    row = (seq, kind, id, entry.run_id, entry.step, entry.ends, max(time, latest))
    facts = encode(entry.facts).decode()
    if entry.user:
        facts = encode(msgspec.json.decode(facts) | {"user": entry.user}).decode()
    row += (entry.status, entry.name, facts)  # type: ignore[assignment]
    try:
        stored = _decoded(*row, payload)
    except msgspec.ValidationError as error:
        raise UsageError(f"That cannot be stored: {error}.") from error
    digest = payload and sha3_256(salt.encode() + payload).hexdigest()
    _insert(connection, (*row, digest, head))
    if payload:
        connection.execute("INSERT INTO payloads VALUES (?, ?, ?)", (seq, salt, payload.decode()))
    for table, kinds in PROJECTIONS.items():
        if kind in kinds and (table != "attachment_uses" or b'"attachments"' in (payload or b"")):
            sql = f"INSERT INTO {table} SELECT * FROM derive_{table} WHERE entry = ?"
            connection.execute(sql, (seq,))
    return stored


def tail(connection: apsw.Connection, time: str) -> tuple[int, str, str]:
    """The last entry's number, time and hash. An empty file gets its first entry here."""
    sql = "SELECT seq, recorded_at, hash FROM entries ORDER BY seq DESC LIMIT 1"
    if (last := connection.execute(sql).get) is None:
        first = (1, "file", new_id(), None, None, None, time, None, None, "{}", None, None)
        return 1, time, _insert(connection, first)
    return last[0], last[1], last[2]


def read(row: Sequence[Any]) -> Entry:
    """`row` has READ_COLUMNS, and then the payload."""
    try:
        return _decoded(*row)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedEntryError(row[0]) from error


def _insert(connection: apsw.Connection, row: tuple[Any, ...]) -> str:
    digest = sha3_256(encode(row)).hexdigest()
    connection.execute("INSERT INTO entries VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?)", (*row, digest))
    return digest


def _decoded(*row: Any) -> Entry:
    seq, kind, id, run_id, step, ends, recorded_at, status, name, facts, payload = row
    declaration, decode_facts, decode_payload = _decoders(kind)
    user = _decode_owner(facts).user if '"user"' in facts else ""
    facts = decode_facts(facts)
    return declaration(
        seq=seq,
        id=id or getattr(facts, "revises", None),
        run_id=run_id,
        step=step,
        ends=ends,
        recorded_at=recorded_at,
        status=status,
        name=name,
        user=user,
        facts=facts,
        body=None if payload is None else decode_payload(payload),
    )


@cache
def _decoders(kind: str) -> tuple[type[Entry], Callable[[str], Any], Callable[[bytes], Any]]:
    declaration = declaration_of(kind)
    facts, payload = map(msgspec.json.Decoder, shapes_of(declaration))
    return declaration, facts.decode, payload.decode
