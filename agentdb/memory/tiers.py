"""How each memory tier stores its values. They differ in how a value ends."""

import math
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Json, json_object, new_id
from agentdb.base.times import Duration, Moment, format_time, parse_duration
from agentdb.errors import UsageError
from agentdb.journal.kinds.knowledge import MemoryEntry, MemoryFacts, Remembered
from agentdb.memory.versions import Versions, days_between, fingerprint_of, says_the_same
from agentdb.redact import Seals

DEFAULT_NAMESPACE = "default"
STORE = "store"  # the tier of LangGraph's items, which only its store reads and writes
_HERE = "tier = :tier AND namespace = :namespace"
_ALIASES = {"short": "short_term", "long": "long_term", "preferences": "preference"}
_INFERRED_ABOVE = 0.7
_SIGNALS_READ = 50


class Item(msgspec.Struct, frozen=True):
    id: str
    tier: str
    namespace: str
    key: str | None
    content: str
    source: str | None
    metadata: Json
    recorded_at: str
    expires_at: str | None
    strength: float | None  # of a residual signal, at the time asked about
    entry: int


class Preference(msgspec.Struct, frozen=True):
    key: str
    value: str
    origin: str  # explicit or inferred
    entry: int


class NewValue(msgspec.Struct, frozen=True):
    key: str | None
    text: str
    namespace: str = DEFAULT_NAMESPACE
    source: str | None = None
    metadata: Mapping[str, Any] | None = None
    ttl: Duration | None = None
    run_id: str | None = None  # of the run that writes it
    facts: MemoryFacts = MemoryFacts()
    replaces: MemoryEntry | None = None  # whatever its key and its text
    seals: Seals = {}  # of a text that is redacted already


class TierStore:
    """Stores one tier's values, in the caller's transaction. The caller has them embedded."""

    def __init__(self, versions: Versions, name: str) -> None:
        self.name = name
        self.versions = versions
        self._journal = versions.journal

    def put(self, new: NewValue) -> Item:
        """A new value supersedes the key's old one. Saying the same again changes nothing."""
        host, facts = self.versions.host, new.facts
        vault = self._journal.vaults.current()
        vault.add(new.seals)
        key = None if new.key is None else vault.sealing().text(host.accept_text(new.key, "key"))
        given = json_object(new.metadata, "metadata")
        host.require_within_limit(
            {"metadata": given, "namespace": new.namespace, "source": new.source}
        )
        metadata = vault.value(given)
        text = vault.text(host.accept_text(new.text, "memory"))
        if new.ttl is not None:
            expiry = self._journal.clock() + parse_duration(new.ttl)
            facts = replace(facts, expires_at=format_time(expiry))
        body = Remembered(new.namespace, key, fingerprint_of(text), text, new.source, metadata)
        seals = vault.seals_for(body)
        with self.versions.store.transaction():
            old = new.replaces or self._predecessor(body)
            if old and facts == MemoryFacts() and not old.facts.expires_at:
                # Under a key any change of spelling is meant; without one it is the same value.
                same = key is None or (old.payload.key, old.text) == (key, text)
                same &= bool(old.seals) >= bool(seals)  # formats 1 and 2 kept no values
                if same and (new.metadata is None or metadata == old.payload.metadata):
                    return self._item(old)
            if old and key is None:
                body, seals = replace(body, key=old.payload.key), {**old.seals, **seals}
            ends = old.seq if old else None
            entry = MemoryEntry(
                id=new_id(), name=self.name, run_id=new.run_id, ends=ends, facts=facts, body=body
            )
            return self._item(self.versions.add(replace(entry, seals=seals)))

    def saying(self, text: str, namespace: str) -> int | None:
        """The entry in which its user has that statement already."""
        text = self._journal.vaults.current().text(text)
        same = Remembered(namespace, None, fingerprint_of(text), text, None, {})
        return entry.seq if (entry := self._predecessor(same)) else None

    def hide(self, key: str, namespace: str) -> bool:
        with self.versions.store.transaction():
            if item := self.peek(key, namespace, own=True):
                self._journal.end(item.entry, "deleted")
        return item is not None

    def use(self, key: str, namespace: str, as_of: Moment | None = None) -> Item | None:
        """`peek`, for a caller that makes use of the value."""
        return self.peek(key, namespace, as_of)

    def peek(
        self, key: str, namespace: str, as_of: Moment | None = None, *, own: bool = False
    ) -> Item | None:
        """The value under a key, or with an id that starts so. With `own`, no shared one."""
        parameters = self._place(namespace) | {"key": self.versions.host.redactor.text(key)}
        by_id = (
            "+user_id = :user AND +tier = :tier AND +namespace = :namespace AND length(:key) >= 6 "
            "AND entry IN (SELECT seq FROM entries WHERE id >= :key AND id < :key || 'g' UNION "
            "SELECT later.seq FROM entries AS e JOIN entries AS later ON later.ends = e.seq "
            "WHERE e.id >= :key AND e.id < :key || 'g' AND later.facts ->> 'revises' = e.id)"
        )
        for where in (f"{_HERE} AND key = :key", by_id):
            if len(found := self._items(where, parameters, as_of, own=own)) == 1:
                return found[0]
        return None

    def items(self, namespace: str | None = None, as_of: Moment | None = None) -> list[Item]:
        where = "tier = :tier" if namespace is None else _HERE
        return self._items(where, self._place(namespace or ""), as_of)

    def has_any(self) -> bool:
        return bool(self.versions.valid("tier = :tier", {"tier": self.name}, tail="LIMIT 1"))

    def prune(self, namespace: str | None = None) -> int:
        with self.versions.store.transaction():
            states = self.states(namespace, everybodys=self._journal.user is None)
            hidden = [seq for seq, state in states if state == "hidden"]
            return self.versions.remove_payloads(self._journal.fetch(hidden), "pruned")

    def states(self, namespace: str | None, *, everybodys: bool = False) -> list[tuple[int, str]]:
        """Each version's entry, and whether it is current, hidden or superseded."""
        return self.versions.store.rows(
            "SELECT m.entry, CASE WHEN e.kind = 'end' OR m.expires_at <= :now THEN 'hidden' "
            "WHEN e.kind IS NULL THEN 'current' ELSE 'superseded' END "
            "FROM memory_versions AS m LEFT JOIN entries AS e ON e.ends = m.entry "
            f"WHERE {'tier = :tier' if namespace is None else _HERE} "
            f"{'' if everybodys else 'AND user_id = :user'} GROUP BY m.entry",
            self._place(namespace or "") | self.versions.times() | {"user": self._journal.user_id},
        )

    def _predecessor(self, new: Remembered) -> MemoryEntry | None:
        """The entry that a new value replaces: its key's, or a duplicate of its text."""
        parameters = self._place(new.namespace) | {"key": new.key, "fingerprint": new.fingerprint}
        same_text = "fingerprint = :fingerprint AND +tier = :tier AND +namespace = :namespace"
        if new.key is not None:  # expired ones too, so that a key never has two open versions
            sql = (
                f"SELECT max(entry) FROM memory_versions AS m WHERE user_id = :user AND {_HERE} "
                "AND key = :key AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = m.entry)"
            )
            if latest := self.versions.store.value(
                sql, parameters | {"user": self._journal.user_id}
            ):
                return self._journal.get(latest, MemoryEntry)
            same_text += " AND key IS NULL"
        seqs = self.versions.own(same_text, parameters)
        alike = self._journal.fetch(seqs, MemoryEntry) if seqs else []
        return next((entry for entry in alike if says_the_same(entry.text, new.text)), None)

    def _place(self, namespace: str) -> dict[str, Any]:
        return {"tier": self.name, "namespace": self.versions.host.redactor.text(namespace)}

    def _items(
        self,
        where: str,
        parameters: dict[str, Any],
        as_of: Moment | None = None,
        tail: str = "",
        *,
        own: bool = False,
    ) -> list[Item]:
        seqs = (self.versions.own if own else self.versions.valid)(where, parameters, as_of, tail)
        entries = self._journal.fetch(seqs, MemoryEntry) if seqs else []
        return [self._item(entry, as_of) for entry in entries if entry.body]

    def _item(self, entry: MemoryEntry, as_of: Moment | None = None) -> Item:
        body, strength, rate = entry.payload, entry.facts.strength, entry.facts.rate
        if strength and rate:  # decay is computed on reading, so reading never changes it
            age = days_between(entry.recorded_at, self.versions.times(as_of)["now"])
            strength = round(strength * rate**age, 6)
        return Item(
            str(entry.id),
            self.name,
            body.namespace,
            body.key,
            body.text,
            body.source,
            body.metadata,
            entry.recorded_at,
            entry.facts.expires_at,
            strength,
            entry.seq,
        )


class ShortTermStore(TierStore):
    """Values expire, and past the size cap the least recently used one is evicted."""

    def put(self, new: NewValue) -> Item:
        settings = self.versions.host.config.memory
        ttl = settings.short_term_seconds if new.ttl is None else new.ttl
        with self.versions.store.transaction():
            item = super().put(replace(new, ttl=ttl))
            self._touch(item.entry)
            overflow = self.versions.own(
                f"{_HERE} AND expires_at > :now",
                self._place(new.namespace) | {"cap": settings.short_term_entries},
                tail="ORDER BY (SELECT turn FROM memory_use WHERE entry = m.entry) DESC "
                "LIMIT -1 OFFSET :cap",
            )
            for seq in overflow:
                self._journal.end(seq, "evicted")
        return item

    def use(self, key: str, namespace: str, as_of: Moment | None = None) -> Item | None:
        item = self.peek(key, namespace, as_of)
        if item and as_of is None and not self.versions.store.readonly:
            self._touch(item.entry)
        return item

    def _touch(self, seq: int) -> None:
        self.versions.store.write(
            "REPLACE INTO memory_use SELECT seq, (SELECT coalesce(max(turn), 0) + 1 "
            "FROM memory_use) FROM payloads WHERE seq = ?",
            (seq,),
        )


class ResidualStore(TierStore):
    """Weak signals. Each `put` of a key adds to its strength, which then decays by the day."""

    STEP, COUNTS_ABOVE, GONE_BELOW = 0.5, 0.3, 0.1

    def put(self, new: NewValue) -> Item:
        if new.ttl is not None:
            raise UsageError("A residual signal fades by itself, so it takes no ttl.")
        key, rate = new.key or new.text, self.versions.host.config.memory.residual_rate
        with self.versions.store.transaction():
            old = self.peek(key, new.namespace, own=True)
            strength = min(((old and old.strength) or 0) + self.STEP, 1.0)
            days = min(math.log(self.GONE_BELOW / strength, rate), 36_500)
            facts = MemoryFacts(strength=strength, rate=rate)
            return super().put(replace(new, key=key, ttl=timedelta(days), facts=facts))

    def strongest(self, namespace: str, limit: int) -> list[Item]:
        """The signals that count. The one that will fade last is the strongest."""
        items = self._items(
            f"{_HERE} AND expires_at > :now",
            self._place(namespace) | {"limit": limit},
            tail="ORDER BY expires_at DESC LIMIT :limit",
        )
        counting = [item for item in items if (item.strength or 0) > self.COUNTS_ABOVE]
        return sorted(counting, key=lambda item: -(item.strength or 0))[:limit]


class Tiers:
    def __init__(self, versions: Versions) -> None:
        self.short_term = ShortTermStore(versions, "short_term")
        self.long_term = TierStore(versions, "long_term")
        self.episodic = TierStore(versions, "episodic")
        self.project = TierStore(versions, "project")
        self.residual = ResidualStore(versions, "residual")
        self.preference = TierStore(versions, "preference")
        self.pattern = TierStore(versions, "pattern")

    def __iter__(self) -> Iterator[TierStore]:
        return iter(vars(self).values())

    def named(self, name: str) -> TierStore:
        wanted = name.lower().replace("-", "_")
        for tier in self:
            if tier.name == _ALIASES.get(wanted, wanted):
                return tier
        raise UsageError(f'"{name}" is no tier. Use {", ".join(tier.name for tier in self)}.')

    def preferences(self) -> list[Preference]:
        """The explicit ones, and those that a strong signal such as "style: concise" implies."""
        found = {
            item.key: Preference(item.key, item.content, "explicit", item.entry)
            for item in self.preference.items(DEFAULT_NAMESPACE)
            if item.key
        }
        for signal in self.residual.strongest(DEFAULT_NAMESPACE, _SIGNALS_READ):
            key, colon, value = signal.content.partition(": ")
            if colon and (signal.strength or 0) > _INFERRED_ABOVE:
                found.setdefault(key, Preference(key, value, "inferred", signal.entry))
        return sorted(found.values(), key=lambda preference: preference.key)
