"""`db.memory`: the public face of the tiers and the conversations."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import msgspec

from agentdb.base.times import Duration, Moment
from agentdb.memory.conversations import StoredMessage
from agentdb.memory.knowledge import Knowledge
from agentdb.memory.tiers import DEFAULT_NAMESPACE, Item, NewValue, Preference, TierStore
from agentdb.memory.versions import Versions


class TierStats(msgspec.Struct, frozen=True):
    entries: int
    hidden: int  # deleted, evicted or expired: `prune` would remove these
    superseded: int  # kept for `as_of`


class Tier:
    """A key names a value within a namespace. A value without one is named by its id."""

    def __init__(self, name: str, knowledge: Callable[[], Knowledge]) -> None:
        self.name = name
        self._knowledge = knowledge

    @property
    def _store(self) -> TierStore:
        return self._knowledge().tiers.named(self.name)

    @property
    def _versions(self) -> Versions:
        return self._knowledge().versions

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
        with self._versions.writing():
            item = self._store.put(NewValue(key, value, namespace, source, metadata, ttl))
        return self._versions.journal.vaults.opened(item, [item.entry])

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
        with self._versions.writing():
            return self._store.hide(key, namespace)

    def items(self, *, namespace: str | None = None, as_of: Moment | None = None) -> list[Item]:
        return self._versions.journal.handed_out(self._store.items(namespace, as_of))

    def prune(self, *, namespace: str | None = None) -> int:
        """Remove the text of hidden values. Returns how many."""
        with self._versions.writing():
            return self._store.prune(namespace)

    def stats(self, *, namespace: str | None = None) -> TierStats:
        states = [state for _, state in self._store.states(namespace)]
        return TierStats(*map(states.count, ("current", "hidden", "superseded")))


class Residual(Tier):
    """Weak signals. Each `set` of a key adds to its strength, which then decays by the day."""

    def strength(self, key: str, *, namespace: str = DEFAULT_NAMESPACE) -> float:
        item = self._store.peek(key, namespace)
        return (item.strength or 0.0) if item else 0.0


class Memory:
    def __init__(self, knowledge: Callable[[], Knowledge]) -> None:
        """`knowledge` is asked each time, since the caller may be inside a user's run by then."""
        self.short_term = Tier("short_term", knowledge)
        self.long_term = Tier("long_term", knowledge)
        self.episodic = Tier("episodic", knowledge)
        self.project = Tier("project", knowledge)
        self.residual = Residual("residual", knowledge)
        self.preference = Tier("preference", knowledge)
        self.pattern = Tier("pattern", knowledge)
        self._knowledge = knowledge

    @property
    def tiers(self) -> list[Tier]:
        return [self.tier(store.name) for store in self._knowledge().tiers]

    def tier(self, name: str) -> Tier:
        return cast(Tier, getattr(self, self._knowledge().tiers.named(name).name))

    def preferences(self) -> list[Preference]:
        """The explicit ones, and those that a strong signal such as "style: concise" implies."""
        knowledge = self._knowledge()
        return knowledge.journal.handed_out(knowledge.tiers.preferences())

    def messages(self, conversation: str) -> list[StoredMessage]:
        knowledge = self._knowledge()
        return knowledge.journal.handed_out(knowledge.conversations.read(conversation))
