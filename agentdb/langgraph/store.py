"""LangGraph's store. An item is a memory of the tier `store`, and is found by our search."""

import operator
from asyncio import to_thread
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

import msgspec
from langgraph.store import base
from msgspec.structs import replace

from agentdb.base.records import Json, new_id
from agentdb.base.times import format_time
from agentdb.core import Core
from agentdb.database import AgentDB, core_of
from agentdb.errors import UsageError
from agentdb.journal import Journal, json_list
from agentdb.journal.kinds.knowledge import MemoryEntry, MemoryFacts, Remembered
from agentdb.journal.rows import WRITTEN_AT
from agentdb.langgraph.values import CODEC, decoded, encoded
from agentdb.memory.recall import Scope
from agentdb.memory.tiers import STORE
from agentdb.memory.versions import Versions, fingerprint_of

_READ_AT_ONCE = 20
_WITH_SLACK = 1.1  # a renewal lasts this many ttls, so that few reads have to write one
_NEWEST_FIRST = (
    "SELECT seq FROM entries WHERE seq IN (SELECT value FROM json_each(?)) "
    f"ORDER BY coalesce(facts ->> 'occurred_at', {WRITTEN_AT('')}) DESC, seq DESC"
)
_HERE = f"tier = '{STORE}'"
_COMPARISONS = {f"${name}": getattr(operator, name) for name in ("eq", "ne", "gt", "lt")}
_COMPARISONS |= {"$gte": operator.ge, "$lte": operator.le}


class Store(base.BaseStore):
    """Given a user's handle, items are that user's, and hide shared ones of the same key."""

    supports_ttl = True

    def __init__(self, db: AgentDB) -> None:
        self._db = db

    @property
    def _core(self) -> Core:
        return core_of(self._db)

    @property
    def _journal(self) -> Journal:
        return self._core.journal

    @property
    def _versions(self) -> Versions:
        return self._core.knowledge.versions

    def batch(self, ops: Iterable[base.Op]) -> list[base.Result]:
        """Reads see what was there before it. Its writes commit together."""
        ops = list(ops)
        used: list[MemoryEntry] = []
        results = [self._read(op, used) for op in ops]
        due = [] if self._journal.store.readonly else list(filter(self._is_due, used))
        if (puts := [op for op in ops if isinstance(op, base.PutOp)]) or due:
            with self._core.writing(embed=True), self._journal.store.transaction():
                for entry in sorted(due, key=lambda entry: entry.seq):
                    self._renew(entry)
                for put in puts:
                    self._put(put)
        return results

    async def abatch(self, ops: Iterable[base.Op]) -> list[base.Result]:
        return await to_thread(self.batch, list(ops))

    def _read(self, op: base.Op, used: list[MemoryEntry]) -> base.Result:
        """`used` gains the items whose ttl begins again."""
        if isinstance(op, base.GetOp):
            where = f"{_HERE} AND namespace = :namespace AND key = :key"
            found = self._entries(self._versions.valid(where, self._place(op.namespace, op.key)))
            used += found if op.refresh_ttl else []
            return base.Item(**self._fields_of(found[0])) if found else None
        if isinstance(op, base.SearchOp):
            return self._search(op, used)
        return self._namespaces(op) if isinstance(op, base.ListNamespacesOp) else None

    def _is_due(self, entry: MemoryEntry) -> bool:
        ttl = entry.facts.ttl
        return bool(ttl and str(entry.facts.expires_at) < self._expiry_in(ttl))

    def _renew(self, old: MemoryEntry) -> None:
        """As a version that rests on the old one, and so is erased with it."""
        if self._journal.how_ended(old.seq) or not self._entries([old.seq]):
            return  # another caller was quicker
        ttl = old.facts.ttl or 0
        expiry = self._expiry_in(ttl * _WITH_SLACK)
        facts = MemoryFacts(expiry, reads=(old.seq,), ttl=ttl, occurred_at=old.occurred_at)
        entry = replace(old, id=new_id(), ends=old.seq, facts=facts)
        self._core.knowledge.of_owner(old).versions.add(entry)

    def _expiry_in(self, minutes: float) -> str:
        return format_time(self._journal.clock() + timedelta(minutes=minutes))

    def _put(self, op: base.PutOp) -> None:
        place = self._place(op.namespace, op.key)
        where = f"{_HERE} AND namespace = :namespace AND key = :key"
        old = next(iter(self._entries(self._versions.own(where, place))), None)
        if op.value is None:
            if old:
                self._journal.end(old.seq, "deleted")
            return
        host = self._core.host
        vault, given = self._journal.vaults.new(), encoded(dict(op.value), f'The item "{op.key}"')
        host.accept_text(msgspec.json.encode([place, given]).decode(), "item")
        vault.sealing().value([*op.namespace, "", op.key])
        value = vault.value(given)
        whole = msgspec.json.encode([place, value]).decode()
        metadata = {"value": value} | ({"created_at": _created_at(old)} if old else {})
        text = "\n".join(_indexed_texts(value, op.index))
        body = Remembered(
            place["namespace"], place["key"], fingerprint_of(whole), text, STORE, metadata
        )
        facts = MemoryFacts(self._expiry_in(op.ttl), ttl=float(op.ttl)) if op.ttl else MemoryFacts()
        ends = old.seq if old else None
        entry = MemoryEntry(id=new_id(), name=STORE, ends=ends, facts=facts, body=body)
        self._versions.add(replace(entry, seals=vault.seals_for(body)))

    def _search(self, op: base.SearchOp, used: list[MemoryEntry]) -> list[base.SearchItem]:
        """Newest first, or by a query the best first, and then those that it did not find."""
        under = (
            "(namespace = :namespace OR namespace BETWEEN :namespace || '.' AND :namespace || '/')"
        )
        where = f"{_HERE} AND {under}" if op.namespace_prefix else _HERE
        place = self._place(op.namespace_prefix, "")
        prefix = list(op.namespace_prefix)
        wanted = CODEC.decode(encoded(op.filter or {}, "The filter"))
        fitting = (
            (entry.seq, (entry, fields))
            for entry in self._newest_first(self._versions.valid(where, place))
            if list((fields := self._fields_of(entry))["namespace"][: len(prefix)]) == prefix
            if _fits(fields["value"], wanted)
        )
        end, scores = op.offset + op.limit, {}
        items = dict(fitting if op.query else islice(fitting, end))
        if op.query and items and end:
            hits = self._core.knowledge.recall(op.query, end, Scope([STORE], among=list(items)))
            scores = {hit.entry: hit.score for hit in hits}
        page = [*scores, *(seq for seq in items if seq not in scores)][op.offset : end]
        found = [items[seq] for seq in page]
        used += [entry for entry, _ in found] if op.refresh_ttl else []
        return [base.SearchItem(**fields, score=scores.get(entry.seq)) for entry, fields in found]

    def _namespaces(self, op: base.ListNamespacesOp) -> list[tuple[str, ...]]:
        names = self._versions.namespaces_of(seqs := self._versions.valid(_HERE, {}))
        vault = self._journal.vaults.new(self._journal.vaults.seals_in(seqs, names))
        found = [tuple(decoded(name.split("."), vault)) for name in names]
        for kind, path in op.match_conditions or ():
            found = [f for f in found if _matches(f, list(path), at_end=kind == "suffix")]
        return sorted({labels[: op.max_depth] for labels in found})[
            op.offset : op.offset + op.limit
        ]

    def _fields_of(self, entry: MemoryEntry) -> Json:
        body, vault = entry.payload, self._journal.vaults.new(entry.seals)
        return {
            "namespace": tuple(decoded(body.namespace.split("."), vault)),
            "key": decoded(body.key, vault),
            "value": decoded(body.metadata["value"], vault),
            "created_at": datetime.fromisoformat(_created_at(entry)),
            "updated_at": datetime.fromisoformat(entry.occurred_at),
        }

    def _newest_first(self, seqs: list[int]) -> Iterator[MemoryEntry]:
        seqs = self._journal.store.column(_NEWEST_FIRST, (json_list(seqs),))
        for start in range(0, len(seqs), _READ_AT_ONCE):
            some = seqs[start : start + _READ_AT_ONCE]
            yield from sorted(self._entries(some), key=lambda entry: some.index(entry.seq))

    def _entries(self, seqs: list[int]) -> list[MemoryEntry]:
        return [entry for entry in self._journal.fetch(seqs, MemoryEntry) if entry.body]

    def _place(self, namespace: tuple[str, ...], key: str) -> dict[str, str]:
        if any("." in label for label in namespace):
            raise UsageError("A label of a namespace cannot hold a full stop.")
        redact = self._journal.as_stored
        return {"namespace": ".".join(map(redact, namespace)), "key": redact(key)}


def _created_at(entry: MemoryEntry) -> str:
    return str(entry.payload.metadata.get("created_at", entry.occurred_at))


def _indexed_texts(value: Any, paths: list[str] | bool | None) -> Iterator[str]:
    """Those at the paths or, without any, every text and number with its key."""
    if isinstance(paths, list):
        yield from (text for path in paths for text in base.get_text_at_path(value, path))
    elif paths is None and isinstance(value, dict):
        for key, item in value.items():
            if key != "$type":
                yield from (f"{key}: {text}" for text in _indexed_texts(item, None))
    elif paths is None and isinstance(value, list):
        yield from (text for item in value for text in _indexed_texts(item, None))
    elif paths is None and value is not None:
        yield str(value)


def _fits(value: Any, wanted: Any) -> bool:
    if not isinstance(wanted, dict):
        return bool(value == wanted)
    if not any(str(name).startswith("$") for name in wanted):
        return isinstance(value, dict) and all(_fits(value.get(k), v) for k, v in wanted.items())
    if unknown := wanted.keys() - _COMPARISONS.keys():
        raise UsageError(f"{min(unknown)} is no comparison. Use {', '.join(_COMPARISONS)}.")
    try:
        return all(_COMPARISONS[name](value, bound) for name, bound in wanted.items())
    except TypeError:  # such as a number and a missing field
        return False


def _matches(labels: tuple[str, ...], wanted: list[str], *, at_end: bool) -> bool:
    part = labels[len(labels) - len(wanted) :] if at_end else labels
    pairs = zip(part, wanted, strict=False)
    return len(labels) >= len(wanted) and all(want in ("*", label) for label, want in pairs)
