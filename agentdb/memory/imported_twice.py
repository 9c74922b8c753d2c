"""Know a merged message again, where both files have imported the same history."""

from collections import defaultdict

from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.knowledge import MessageEntry

_Said = tuple[str | None, str, str | None, str]  # the time, the role, the speaker and the text
_Forms = dict[int, int]  # entries, by their positions
_Copies = dict[_Said, dict[str, _Forms]]  # by import


class Imports:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._conversations: dict[tuple[str, str], _Copies] = {}

    def have_already(self, entry: Entry) -> bool:
        """Whether another import has it, at least as often as its own has so far."""
        own, others = self._alike(entry)
        return bool(others) and len(own) <= max(map(len, others))

    def twins_of(self, entry: Entry) -> list[int]:
        """The same message in other imports, whether or not it is current there."""
        return [seq for copies in self._alike(entry)[1] for seq in copies.values()]

    def _alike(self, entry: Entry) -> tuple[_Forms, list[_Forms]]:
        """In its own import, and in each other. Without a time, like words may be another's."""
        if not (
            isinstance(entry, MessageEntry) and entry.facts.history and entry.facts.occurred_at
        ):
            return {}, []
        if (place := (entry.user, entry.payload.conversation)) not in self._conversations:
            self._conversations[place] = defaultdict(lambda: defaultdict(dict))
            sql = "SELECT entry FROM memory_versions WHERE tier = 'message' "
            seqs = self._journal.store.column(f"{sql} AND user_id = ? AND namespace = ?", place)
            for message in self._journal.fetch(seqs, MessageEntry):
                _note(message, self._conversations[place])
        others = dict(_note(entry, self._conversations[place]))
        return others.pop(entry.facts.history), list(others.values())


def _note(message: MessageEntry, copies: _Copies) -> dict[str, _Forms]:
    if not (said := message.body) or not message.facts.history:
        return {}
    alike = copies[message.facts.occurred_at, said.role, said.speaker, said.content]
    alike[message.facts.history][message.position] = message.seq
    return alike
