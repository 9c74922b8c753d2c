"""The memory tiers. They share one interface and differ in how a value ends."""

import hashlib
import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import msgspec

from agentdb.base.records import Json, json_object, new_id
from agentdb.base.times import Duration, Moment, format_time, parse_duration
from agentdb.errors import UsageError
from agentdb.journal import Entry
from agentdb.memory.versions import Shelf, days_between

DEFAULT_NAMESPACE = "default"
_HERE = "tier = :tier AND namespace = :namespace"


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


class TierStats(msgspec.Struct, frozen=True):
    entries: int
    hidden: int  # deleted, evicted or expired: `prune` would remove these
    superseded: int  # kept for `as_of`


class Tier:
    """A key names a value within a namespace. A value without one is named by its id."""

    def __init__(self, shelf: Shelf, name: str, settle: Callable[[], None]) -> None:
        self.name = name
        self._shelf = shelf
        self._settle = settle

    def set(
        self,
        key: str | None,
        value: str,
        *,
        namespace: str = DEFAULT_NAMESPACE,
        source: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        ttl: Duration | None = None,
    ) -> Item:
        """A new value supersedes the key's old one. Saying the same again changes nothing."""
        item = self._put(key, value, namespace, source=source, metadata=metadata, ttl=ttl)
        self._settle()
        return item

    def get(
        self, key: str, *, namespace: str = DEFAULT_NAMESPACE, as_of: Moment | None = None
    ) -> str | None:
        item = self.item(key, namespace, as_of)
        return item.content if item else None

    def has(self, key: str, *, namespace: str = DEFAULT_NAMESPACE) -> bool:
        return self._find(key, namespace) is not None

    def delete(self, key: str, *, namespace: str = DEFAULT_NAMESPACE) -> bool:
        """Hides the value. `prune` removes its text, and `forget` erases it everywhere."""
        found = self._hide(key, namespace)
        self._settle()
        return found

    def items(self, *, namespace: str | None = None, as_of: Moment | None = None) -> list[Item]:
        where = "tier = :tier" if namespace is None else _HERE
        entries = self._shelf.valid(where, self._place(namespace or ""), as_of)
        return [self._item(entry, as_of) for entry in self._shelf.journal.fetch(entries)]

    def prune(self, *, namespace: str | None = None) -> int:
        """Remove the text of hidden values. Returns how many."""
        count = self._shelf.prune([seq for seq, s in self._states(namespace) if s == "hidden"])
        self._settle()
        return count

    def stats(self, *, namespace: str | None = None) -> TierStats:
        states = [state for _, state in self._states(namespace)]
        return TierStats(*map(states.count, ("current", "hidden", "superseded")))

    def item(
        self, key: str, namespace: str = DEFAULT_NAMESPACE, as_of: Moment | None = None
    ) -> Item | None:
        """`get`, with everything that is known of the value."""
        entry = self._find(key, namespace, as_of)
        return self._item(entry, as_of) if entry else None

    def _hide(self, key: str, namespace: str) -> bool:
        """`delete`, as part of the caller's transaction."""
        with self._shelf.store.transaction():
            if entry := self._find(key, namespace):
                self._shelf.journal.end(entry.seq, "deleted")
        return entry is not None

    def _put(
        self,
        key: str | None,
        value: str,
        namespace: str = DEFAULT_NAMESPACE,
        *,
        source: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        ttl: Duration | None = None,
        run_id: str | None = None,
        facts: Json | None = None,
    ) -> Item:
        """`set`, as part of the caller's transaction."""
        host, facts = self._shelf.host, dict(facts or {})
        text = host.accept_text(value, "memory")
        key = None if key is None else host.accept_text(key, "key")
        fields = host.redactor.value(json_object(metadata, "metadata"))
        if ttl is not None:
            facts["expires_at"] = format_time(self._shelf.journal.clock() + parse_duration(ttl))
        body = {"namespace": namespace, "key": key, "fingerprint": _fingerprint(text)}
        with self._shelf.store.transaction():
            old = self._predecessor(key, namespace, body["fingerprint"])
            if old and not facts and "expires_at" not in old.facts:
                # Under a key any change of spelling is meant; without one it is the same fact.
                same = key is None or (old.body["key"], old.body["text"]) == (key, text)
                if same and (metadata is None or fields == old.body["metadata"]):
                    return self._item(old)
            if old and key is None:
                body["key"] = old.body["key"]
            body |= {"text": text, "source": source, "metadata": fields}
            entry = self._shelf.add(
                "memory",
                body,
                id=new_id(),
                name=self.name,
                run_id=run_id,
                ends=old and old.seq,
                facts=facts,
            )
        return self._item(entry)

    def _predecessor(
        self, key: str | None, namespace: str, fingerprint: str | None
    ) -> Entry | None:
        """The entry that a new value replaces: its key's, or a duplicate of its text."""
        parameters = self._place(namespace) | {"key": key, "fingerprint": fingerprint}
        same_text = "fingerprint = :fingerprint AND +tier = :tier AND +namespace = :namespace"
        if key is None:
            found = self._shelf.valid(same_text, parameters)
        else:  # expired ones too, so that a key never has two open versions
            sql = (
                f"SELECT max(entry) FROM memory_versions AS m WHERE {_HERE} AND key = :key "
                "AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = m.entry)"
            )
            latest = self._shelf.store.value(sql, parameters)
            keyless = f"{same_text} AND key IS NULL"
            found = [latest] if latest else self._shelf.valid(keyless, parameters)
        return self._shelf.journal.fetch(found[:1])[0] if found else None

    def _find(self, key: str, namespace: str, as_of: Moment | None = None) -> Entry | None:
        parameters = self._place(namespace) | {"key": self._shelf.host.redactor.text(key)}
        by_id = (
            "+tier = :tier AND +namespace = :namespace AND length(:key) >= 6 "
            "AND entry IN (SELECT seq FROM entries WHERE id >= :key AND id < :key || 'g')"
        )
        for where in (f"{_HERE} AND key = :key", by_id):
            if len(found := self._shelf.valid(where, parameters, as_of)) == 1:
                return self._shelf.journal.fetch(found)[0]
        return None

    def _place(self, namespace: str) -> dict[str, Any]:
        return {"tier": self.name, "namespace": self._shelf.host.redactor.text(namespace)}

    def _states(self, namespace: str | None) -> list[tuple[int, str]]:
        return self._shelf.store.rows(
            "SELECT m.entry, CASE WHEN e.kind = 'end' OR m.expires_at <= :now THEN 'hidden' "
            "WHEN e.kind IS NULL THEN 'current' ELSE 'superseded' END "
            "FROM memory_versions AS m LEFT JOIN entries AS e ON e.ends = m.entry "
            f"WHERE {'tier = :tier' if namespace is None else _HERE} GROUP BY m.entry",
            self._place(namespace or "") | self._shelf.times(),
        )

    def _item(self, entry: Entry, as_of: Moment | None = None) -> Item:
        body, strength = entry.body, entry.facts.get("strength")
        if strength is not None:  # decay is computed on reading, so reading never changes it
            age = days_between(entry.recorded_at, self._shelf.times(as_of)["now"])
            strength = round(strength * entry.facts["rate"] ** age, 6)
        return Item(
            str(entry.id),
            self.name,
            body["namespace"],
            body["key"],
            body["text"],
            body["source"],
            body["metadata"],
            entry.recorded_at,
            entry.facts.get("expires_at"),
            strength,
            entry.seq,
        )


class ShortTerm(Tier):
    """Values expire, and past the size cap the least recently used one is evicted."""

    def item(
        self, key: str, namespace: str = DEFAULT_NAMESPACE, as_of: Moment | None = None
    ) -> Item | None:
        item = super().item(key, namespace, as_of)
        if item and as_of is None and not self._shelf.store.readonly:
            self._touch(item.entry)
        return item

    def _put(
        self, key: str | None, value: str, namespace: str = DEFAULT_NAMESPACE, **options: Any
    ) -> Item:
        settings = self._shelf.host.config.memory
        if options.get("ttl") is None:
            options["ttl"] = settings.short_term_seconds
        with self._shelf.store.transaction():
            item = super()._put(key, value, namespace, **options)
            self._touch(item.entry)
            overflow = self._shelf.valid(
                f"{_HERE} AND expires_at > :now",
                self._place(namespace) | {"cap": settings.short_term_entries},
                tail="ORDER BY (SELECT turn FROM memory_use WHERE entry = m.entry) DESC "
                "LIMIT -1 OFFSET :cap",
            )
            for seq in overflow:
                self._shelf.journal.end(seq, "evicted")
        return item

    def _touch(self, seq: int) -> None:
        sql = "REPLACE INTO memory_use SELECT ?, coalesce(max(turn), 0) + 1 FROM memory_use"
        self._shelf.store.write(sql, (seq,))


class Residual(Tier):
    """Weak signals. Each `set` of a key adds to its strength, which then decays by the day."""

    STEP, COUNTS_ABOVE, GONE_BELOW = 0.5, 0.3, 0.1

    def strength(self, key: str, *, namespace: str = DEFAULT_NAMESPACE) -> float:
        entry = self._find(key, namespace)
        return (self._item(entry).strength or 0.0) if entry else 0.0

    def _strongest(self, namespace: str, limit: int) -> list[Item]:
        """The signals that count. The one that will fade last is the strongest."""
        entries = self._shelf.valid(
            f"{_HERE} AND expires_at > :now",
            self._place(namespace) | {"limit": limit},
            tail="ORDER BY expires_at DESC LIMIT :limit",
        )
        items = map(self._item, self._shelf.journal.fetch(entries))
        counting = [item for item in items if (item.strength or 0) > self.COUNTS_ABOVE]
        return sorted(counting, key=lambda item: -(item.strength or 0))

    def _put(
        self, key: str | None, value: str, namespace: str = DEFAULT_NAMESPACE, **options: Any
    ) -> Item:
        if options.get("ttl") is not None:
            raise UsageError("A residual signal fades by itself, so it takes no ttl.")
        key, rate = key or value, self._shelf.host.config.memory.residual_rate
        with self._shelf.store.transaction():
            strength = min(self.strength(key, namespace=namespace) + self.STEP, 1.0)
            days = min(math.log(self.GONE_BELOW / strength, rate), 36_500)
            options |= {"ttl": timedelta(days), "facts": {"strength": strength, "rate": rate}}
            return super()._put(key, value, namespace, **options)


def _fingerprint(text: str) -> str:
    """The same for texts that differ only in case, spacing and a final full stop."""
    plain = " ".join(text.casefold().split()).rstrip(".!")
    return hashlib.sha256(plain.encode()).hexdigest()[:32]
