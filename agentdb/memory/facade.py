"""`db.memory`: the public face of the tiers and the conversations."""

from collections.abc import Mapping
from typing import Any, cast

import msgspec

from agentdb.base.times import Duration, Moment
from agentdb.journal import Journal
from agentdb.memory.conversations import Conversations, StoredMessage
from agentdb.memory.tiers import DEFAULT_NAMESPACE, Item, NewValue, Preference, Tiers, TierStore


class TierStats(msgspec.Struct, frozen=True):
    entries: int
    hidden: int  # deleted, evicted or expired: `prune` would remove these
    superseded: int  # kept for `as_of`


class Tier:
    """A key names a value within a namespace. A value without one is named by its id."""

    def __init__(self, store: TierStore) -> None:
        self.name = store.name
        self._store = store
        self._versions = store.versions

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
        item = self._store.put(NewValue(key, value, namespace, source, metadata, ttl))
        self._versions.settle()
        return item

    def get(
        self, key: str, *, namespace: str = DEFAULT_NAMESPACE, as_of: Moment | None = None
    ) -> str | None:
        item = self.item(key, namespace, as_of)
        return item.content if item else None

    def item(
        self, key: str, namespace: str = DEFAULT_NAMESPACE, as_of: Moment | None = None
    ) -> Item | None:
        """`get`, with everything that is known of the value."""
        item = self._store.use(key, namespace, as_of)
        return item and self._versions.journal.handed_out([item])[0]

    def has(self, key: str, *, namespace: str = DEFAULT_NAMESPACE) -> bool:
        return self._store.peek(key, namespace) is not None

    def delete(self, key: str, *, namespace: str = DEFAULT_NAMESPACE) -> bool:
        """Hides the value. `prune` removes its text, and `forget` erases it everywhere."""
        found = self._store.hide(key, namespace)
        self._versions.settle()
        return found

    def items(self, *, namespace: str | None = None, as_of: Moment | None = None) -> list[Item]:
        return self._versions.journal.handed_out(self._store.items(namespace, as_of))

    def prune(self, *, namespace: str | None = None) -> int:
        """Remove the text of hidden values. Returns how many."""
        count = self._store.prune(namespace)
        self._versions.settle()
        return count

    def stats(self, *, namespace: str | None = None) -> TierStats:
        states = [state for _, state in self._store.states(namespace)]
        return TierStats(*map(states.count, ("current", "hidden", "superseded")))


class Residual(Tier):
    """Weak signals. Each `set` of a key adds to its strength, which then decays by the day."""

    def strength(self, key: str, *, namespace: str = DEFAULT_NAMESPACE) -> float:
        item = self._store.peek(key, namespace)
        return (item.strength or 0.0) if item else 0.0


class Memory:
    def __init__(self, tiers: Tiers, conversations: Conversations, journal: Journal) -> None:
        self.short_term = Tier(tiers.short_term)
        self.long_term = Tier(tiers.long_term)
        self.episodic = Tier(tiers.episodic)
        self.project = Tier(tiers.project)
        self.residual = Residual(tiers.residual)
        self.preference = Tier(tiers.preference)
        self.pattern = Tier(tiers.pattern)
        self._tiers = tiers
        self._conversations = conversations
        self._journal = journal

    @property
    def tiers(self) -> list[Tier]:
        return [self.tier(store.name) for store in self._tiers]

    def tier(self, name: str) -> Tier:
        return cast(Tier, getattr(self, self._tiers.named(name).name))

    def preferences(self) -> list[Preference]:
        """The explicit ones, and those that a strong signal such as "style: concise" implies."""
        return self._journal.handed_out(self._tiers.preferences())

    def messages(self, conversation: str) -> list[StoredMessage]:
        return self._journal.handed_out(self._conversations.read(conversation))
