"""Turn an entry into a hashed row and its payload, and back."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from hashlib import sha3_256
from typing import Any

import apsw
import msgspec

from agentdb.base.records import new_id, plain
from agentdb.errors import UsageError
from agentdb.journal.kinds import declaration_of
from agentdb.journal.kinds.entry import DamagedEntryError, Entry, Origin, shapes_of
from agentdb.redact.placeholders import placeholders_in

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
    "open_runs": ("run",),
    "attachment_uses": ("run", "tool", "message", "model"),
    "entry_links": (
        *("setup", "resume", "recall", "history", "tool", "children", "value", "failure"),
        *("memory", "authorship"),
    ),
    "erasure_marks": ("erasure",),
}
# When an entry was first written, in SQL. Give it the table's name and a full stop, or nothing.
WRITTEN_AT = "coalesce({0}facts ->> '$.origin.at', {0}recorded_at)".format

_LINKS = re.compile(r'"(reads|hints|wrote)":\[?\d')

encode = msgspec.json.Encoder(enc_hook=plain).encode


class _Common(msgspec.Struct, omit_defaults=True):
    """The facts that any entry may have."""

    user: str = ""
    origin: Origin | None = None


class _Sealed(msgspec.Struct):
    seals: dict[str, str] = {}


_decode_seals = msgspec.json.Decoder(_Sealed).decode
_NEITHER = _Common()
_decode_common = msgspec.json.Decoder(_Common).decode


def json_list(values: Iterable[Any]) -> str:
    """Any number of values as one SQL parameter, for json_each()."""
    return encode(list(values)).decode()


def ranges_of(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and the last of each stretch without a gap."""
    ranges: list[tuple[int, int]] = []
    for number in sorted(numbers):
        follows = ranges and ranges[-1][1] == number - 1
        ranges.append((ranges.pop()[0] if follows else number, number))
    return ranges


def payload_of(entry: Entry) -> bytes | None:
    """A seal goes when its placeholder does, as when a text is cut out."""
    if entry.body is None:
        return None
    payload = encode(entry.body)
    present = placeholders_in(payload.decode()) if entry.seals else ()
    if seals := {name: entry.seals[name] for name in present if name in entry.seals}:
        return b'%s,"seals":%s}' % (payload[:-1], encode(seals))
    return payload


def seals_in(payload: bytes | None) -> dict[str, str]:
    return _decode_seals(payload).seals if payload and b'"seals":{"[' in payload else {}


def write(
    connection: apsw.Connection,
    entry: Entry,
    time: str,
    payload: bytes | None,
    digest: str | None = None,
) -> Entry:
    """Append it at the chain's end. Returns it as a reader will find it.

    digest: of a payload that another file has removed.
    """
    last, latest, head = tail(connection, time)
    seq, kind, salt = last + 1, entry.kind, entry.salt or os.urandom(16).hex()
    id = None if entry.is_revision or entry.is_excerpt else entry.id  # ids are unique
    row = (seq, kind, id, entry.run_id, entry.step, entry.ends, max(time, latest))
    facts = encode(entry.facts).decode()
    if entry.user or entry.origin:
        common = msgspec.to_builtins(_Common(entry.user, entry.origin))
        facts = encode(msgspec.json.decode(facts) | common).decode()
    row += (entry.status, entry.name, facts)  # type: ignore[assignment]
    try:
        stored = _decoded(*row, payload and salt, payload)
    except msgspec.ValidationError as error:
        raise UsageError(f"That cannot be stored: {error}.") from error
    digest = sha3_256(salt.encode() + payload).hexdigest() if payload else digest
    _insert(connection, (*row, digest, head))
    if payload:
        connection.execute("INSERT INTO payloads VALUES (?, ?, ?)", (seq, salt, payload.decode()))
    for table, kinds in PROJECTIONS.items():
        if kind in kinds and _may_have_rows(table, facts, payload):
            sql = f"INSERT INTO {table} SELECT * FROM derive_{table} WHERE entry = ?"
            connection.execute(sql, (seq,))
    if kind in ("outcome", "cancel"):
        sql = "DELETE FROM open_runs WHERE entry = (SELECT seq FROM entries WHERE id = ?)"
        connection.execute(sql, (entry.run_id,))
    return stored


def tail(connection: apsw.Connection, time: str) -> tuple[int, str, str]:
    """The last entry's number, time and hash. An empty file gets its first entry here."""
    sql = "SELECT seq, recorded_at, hash FROM entries ORDER BY seq DESC LIMIT 1"
    if (last := connection.execute(sql).get) is None:
        first = (1, "file", new_id(), None, None, None, time, None, None, "{}", None, None)
        return 1, time, _insert(connection, first)
    return last[0], last[1], last[2]


def read(row: Sequence[Any]) -> Entry:
    """`row` has READ_COLUMNS, and then the payload's salt and body."""
    try:
        return _decoded(*row)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedEntryError(row[0]) from error


def _may_have_rows(table: str, facts: str, payload: bytes | None) -> bool:
    """Most steps have none, and a statement for each would slow every run."""
    if table == "attachment_uses":
        return b'"attachments"' in (payload or b"")
    return table != "entry_links" or bool(_LINKS.search(facts))


def _insert(connection: apsw.Connection, row: tuple[Any, ...]) -> str:
    digest = sha3_256(encode(row)).hexdigest()
    connection.execute("INSERT INTO entries VALUES (?,?,?,?,?,?,?,?,?,?,?,?,?)", (*row, digest))
    return digest


def _decoded(*row: Any) -> Entry:
    seq, kind, id, run_id, step, ends, recorded_at, status, name, facts, salt, payload = row
    declaration, decode_facts, decode_payload = _decoders(kind)
    common = _decode_common(facts) if '"user"' in facts or '"origin"' in facts else _NEITHER
    origin = common.origin
    facts = decode_facts(facts)
    return declaration(
        seq=seq,
        id=id or getattr(facts, "revises", None) or (origin.id if origin else None),
        run_id=run_id,
        step=step,
        ends=ends,
        recorded_at=origin.at if origin else recorded_at,
        status=status,
        name=name,
        user=common.user,
        origin=origin,
        facts=facts,
        body=None if payload is None else decode_payload(payload),
        salt=salt or "",
        seals=seals_in(payload),
    )


@cache
def _decoders(kind: str) -> tuple[type[Entry], Callable[[str], Any], Callable[[bytes], Any]]:
    declaration = declaration_of(kind)
    facts, payload = map(msgspec.json.Decoder, shapes_of(declaration))
    return declaration, facts.decode, payload.decode
