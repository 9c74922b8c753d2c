"""All of an agent's memory, as `db.memory`."""

from collections.abc import Callable

import msgspec

from agentdb.errors import UsageError
from agentdb.memory.conversations import Conversations, StoredMessage
from agentdb.memory.tiers import DEFAULT_NAMESPACE, Residual, ShortTerm, Tier
from agentdb.memory.versions import Shelf

_INFERRED_ABOVE = 0.7
_SIGNALS_READ = 50
_ALIASES = {"short": "short_term", "long": "long_term", "preferences": "preference"}


class Preference(msgspec.Struct, frozen=True):
    key: str
    value: str
    origin: str  # explicit or inferred
    entry: int


class Memory:
    def __init__(self, shelf: Shelf, settle: Callable[[], None]) -> None:
        self.short_term = ShortTerm(shelf, "short_term", settle)
        self.long_term = Tier(shelf, "long_term", settle)
        self.episodic = Tier(shelf, "episodic", settle)
        self.project = Tier(shelf, "project", settle)
        self.residual = Residual(shelf, "residual", settle)
        self.preference = Tier(shelf, "preference", settle)
        self.pattern = Tier(shelf, "pattern", settle)
        self._conversations = Conversations(shelf)

    @property
    def tiers(self) -> list[Tier]:
        return [part for part in vars(self).values() if isinstance(part, Tier)]

    def tier(self, name: str) -> Tier:
        wanted = name.lower().replace("-", "_")
        for tier in self.tiers:
            if tier.name == _ALIASES.get(wanted, wanted):
                return tier
        raise UsageError(f'"{name}" is no tier. Use {", ".join(t.name for t in self.tiers)}.')

    def preferences(self) -> list[Preference]:
        """The explicit ones, and those that a strong signal such as "style: concise" implies."""
        found = {
            item.key: Preference(item.key, item.content, "explicit", item.entry)
            for item in self.preference.items(namespace=DEFAULT_NAMESPACE)
            if item.key
        }
        for signal in self.residual._strongest(DEFAULT_NAMESPACE, _SIGNALS_READ):
            key, colon, value = signal.content.partition(": ")
            if colon and (signal.strength or 0) > _INFERRED_ABOVE:
                found.setdefault(key, Preference(key, value, "inferred", signal.entry))
        return sorted(found.values(), key=lambda preference: preference.key)

    def messages(self, conversation: str) -> list[StoredMessage]:
        return list(self._conversations.read(conversation))
