"""Conversations: messages in the order in which they were recorded."""

import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from agentdb.base.attachments import Attachment, blobs_of
from agentdb.base.records import Attached, Json, json_object, new_id
from agentdb.base.times import parse_time
from agentdb.errors import UsageError
from agentdb.journal.attachments import Blobs
from agentdb.journal.kinds.knowledge import MessageEntry, MessageFacts, Said
from agentdb.memory.versions import Versions, days_between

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


def message_of(entry: MessageEntry) -> StoredMessage:
    said = entry.payload
    return StoredMessage(
        str(entry.id),
        said.conversation,
        said.role,
        said.speaker,
        said.content,
        entry.occurred_at,
        said.metadata,
        entry.position,
        entry.seq,
    )


class Conversations:
    def __init__(self, versions: Versions) -> None:
        self._versions = versions
        self._journal = versions.journal
        self._host = versions.host

    def add(
        self, conversation: str, messages: Iterable[Mapping[str, Any]], run_id: str | None = None
    ) -> list[StoredMessage]:
        """All or none: a bad message is reported before any is stored."""
        conversation = self._host.accept_text(conversation, "conversation's id")
        parsed = []
        for number, message in enumerate(messages, 1):
            try:
                parsed.append(self._parse(conversation, message))
            except UsageError as error:
                raise UsageError(f"Message {number} of {conversation}: {error}") from None
        with self._versions.store.transaction():
            entries = self._journal.fetch(self.latest(conversation, 1), MessageEntry)
            known = len(entries)
            for said, occurred_at, blobs in parsed:
                self._journal.attachments.add(blobs)
                at = occurred_at or self._versions.times()["now"]
                is_reply = entries and days_between(entries[-1].occurred_at, at) < _PAUSE_DAYS
                facts = MessageFacts(occurred_at, entries[-1].seq if is_reply else None)
                entry = MessageEntry(id=new_id(), run_id=run_id, facts=facts, body=said)
                entries.append(self._versions.add(entry))
        return list(map(message_of, entries[known:]))

    def latest(self, conversation: str, limit: int, before: int | None = None) -> list[int]:
        """The entries of the last messages before an entry, oldest first."""
        parameters = {"conversation": self._host.redactor.text(conversation), "limit": limit}
        return self._versions.valid(
            f"{_HERE} AND position < :before",
            parameters | {"before": before or _LAST_ENTRY},
            tail="ORDER BY position DESC LIMIT :limit",
        )[::-1]

    def read(self, conversation: str) -> list[StoredMessage]:
        entries = self._journal.fetch(self.latest(conversation, -1), MessageEntry)
        return sorted((message_of(e) for e in entries if e.body), key=lambda m: m.position)

    def every_version(self, conversation: str) -> list[int]:
        """Its messages, those that have ended included, and the openings of its runs."""
        return self._versions.store.column(
            f"SELECT entry FROM memory_versions WHERE {_HERE} UNION SELECT seq FROM entries "
            "JOIN payloads USING (seq) WHERE kind = 'run' AND step IS NULL "
            "AND body ->> 'conversation' = :conversation",
            {"conversation": self._host.redactor.text(conversation)},
        )

    def _parse(
        self, conversation: str, message: Mapping[str, Any]
    ) -> tuple[Said, str | None, Blobs]:
        """The message, its own time if it has one, and the bytes of its attachments."""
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
        attached = self._attachments(message.get("attachments") or (), role)
        said = Said(
            conversation,
            _ROLES.get(role, role),
            speaker and str(speaker),
            self._host.accept_text(content, "message") if content.strip() else "",
            json_object(message.get("metadata"), "metadata"),
            tuple(item for item, _ in attached),
        )
        at = next((message[name] for name in _TIME_FIELDS if message.get(name)), None)
        if isinstance(at, int | float) and 0 < at < 10**14:  # Unix time, in seconds or milliseconds
            at = datetime.fromtimestamp(at / 1000 if at > 10**11 else at, UTC)
        return said, parse_time(at, self._journal.clock()) if at else None, blobs_of(attached)

    def _attachments(self, given: Any, role: str) -> list[tuple[Attached, bytes]]:
        """A message may come from anyone, so a mere string in it must not name a file to read."""
        attached = []
        for item in given if isinstance(given, list | tuple) else [given]:
            if isinstance(item, Attached):  # a run's, whose bytes are in the file
                attached.append((item, b""))
            elif not isinstance(item, Attachment | os.PathLike):
                self._host.notice_once(
                    "An attachment of a message is left out: it must be an Attachment or a Path."
                )
            elif _ROLES.get(role, role) == "assistant":
                raise UsageError("no model takes an attachment in a message of the assistant's.")
            else:
                attached += self._host.accept_attachments(item)
        return attached
