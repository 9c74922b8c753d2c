"""Conversations: messages in the order in which they were recorded."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from agentdb.base.records import Json, json_object, new_id
from agentdb.base.times import parse_time
from agentdb.errors import UsageError
from agentdb.journal import Entry
from agentdb.memory.versions import Shelf, days_between, occurred_at, position_of

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "bot": "assistant"}
_TIME_FIELDS = ("at", "timestamp", "created_at")
_HERE = "tier = 'message' AND namespace = :conversation"
_PAUSE_DAYS = 0.25  # after this long, a message no longer answers the one before it
_LAST_ENTRY = 2**62


class StoredMessage(msgspec.Struct, frozen=True):
    id: str
    conversation: str
    role: str
    speaker: str | None
    content: str
    at: str
    metadata: Json
    position: int
    entry: int


def message_of(entry: Entry) -> StoredMessage:
    fields = (entry.body[name] for name in ("conversation", "role", "speaker", "content"))
    conversation, role, speaker, content = fields
    at, metadata = occurred_at(entry), entry.body["metadata"]
    return StoredMessage(
        str(entry.id),
        conversation,
        role,
        speaker,
        content,
        at,
        metadata,
        position_of(entry),
        entry.seq,
    )


class Conversations:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def add(
        self, conversation: str, messages: Iterable[Mapping[str, Any]], run_id: str | None = None
    ) -> list[StoredMessage]:
        """All or none: a bad message is reported before any is stored."""
        conversation = self._shelf.host.accept_text(conversation, "conversation's id")
        parsed = []
        for number, message in enumerate(messages, 1):
            try:
                parsed.append(self._parse(message))
            except UsageError as error:
                raise UsageError(f"Message {number} of {conversation}: {error}") from None
        with self._shelf.store.transaction():
            entries = self._shelf.journal.fetch(self.latest(conversation, 1))
            known = len(entries)
            for body, facts in parsed:
                at = facts.get("occurred_at") or self._shelf.times()["now"]
                if entries and days_between(occurred_at(entries[-1]), at) < _PAUSE_DAYS:
                    facts["previous"] = entries[-1].seq
                body = {"conversation": conversation, **body}
                entries.append(
                    self._shelf.add("message", body, id=new_id(), run_id=run_id, facts=facts)
                )
        return list(map(message_of, entries[known:]))

    def latest(self, conversation: str, limit: int, before: int | None = None) -> list[int]:
        """The entries of the last messages before an entry, oldest first."""
        parameters = {"conversation": self._shelf.host.redactor.text(conversation), "limit": limit}
        return self._shelf.valid(
            f"{_HERE} AND position < :before",
            parameters | {"before": before or _LAST_ENTRY},
            tail="ORDER BY position DESC LIMIT :limit",
        )[::-1]

    def read(self, conversation: str) -> Iterator[StoredMessage]:
        entries = self._shelf.journal.fetch(self.latest(conversation, -1))
        return map(message_of, sorted(entries, key=position_of))

    def _parse(self, message: Mapping[str, Any]) -> tuple[Json, Json]:
        if not isinstance(message, Mapping):
            raise UsageError('it is not an object with "role" and "content".')
        content = message.get("content", message.get("text"))
        if isinstance(content, list):  # content parts, as chat APIs write them
            parts = (p.get("text") if isinstance(p, Mapping) else p for p in content)
            content = "\n".join(part for part in parts if isinstance(part, str))
        elif content is None and message.get("tool_calls"):
            content = ""
        if not isinstance(content, str):
            raise UsageError('it has no "content" that is text.')
        role = str(message.get("role") or "user").strip().lower()
        speaker = message.get("speaker") or message.get("name")
        body = {
            "role": _ROLES.get(role, role),
            "speaker": speaker and str(speaker),
            "content": self._shelf.host.accept_text(content, "message") if content.strip() else "",
            "metadata": json_object(message.get("metadata"), "metadata"),
        }
        at = next((message[name] for name in _TIME_FIELDS if message.get(name)), None)
        if isinstance(at, int | float) and 0 < at < 10**14:  # Unix time, in seconds or milliseconds
            at = datetime.fromtimestamp(at / 1000 if at > 10**11 else at, UTC)
        return body, {"occurred_at": parse_time(at, self._shelf.journal.clock())} if at else {}
