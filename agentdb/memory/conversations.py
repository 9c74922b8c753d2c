"""Conversations: messages in the order in which they were recorded."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from itertools import chain, groupby
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from agentdb.base.attachments import Attachment, blobs_of
from agentdb.base.records import Attached, Json, new_id
from agentdb.base.text import brief
from agentdb.base.times import parse_time
from agentdb.errors import UsageError
from agentdb.journal import json_list
from agentdb.journal.attachments import Blobs
from agentdb.journal.kinds.knowledge import MessageEntry, MessageFacts, Said
from agentdb.journal.users import entries_of_user
from agentdb.memory.identities import Identity, abandoned_among, is_stored_as, not_yet_among
from agentdb.memory.message_forms import VERBATIM, Abandoned, Draft, drafts_of, verbatim
from agentdb.memory.versions import Versions, days_between
from agentdb.redact import Seals

_HERE = "tier = 'message' AND namespace = :conversation"
_SHARED_RUNS = (
    "SELECT seq FROM entries WHERE kind = 'run' AND step IS NULL AND facts ->> 'user' IS NULL"
)
_PAUSE_DAYS = 0.25  # after this long, a message no longer answers the one before it
_LAST_ENTRY = 2**62
_ABANDONED = "abandoned"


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


class _Parsed(NamedTuple):
    said: Said
    facts: MessageFacts
    blobs: Blobs
    seals: Seals

    @property
    def identity(self) -> Identity:
        return Identity.of(self.said, self.facts)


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
        return self._store(list(chain(*self._readings(conversation, messages))), run_id)

    def add_new(
        self, conversation: str, messages: Iterable[Mapping[str, Any]]
    ) -> list[StoredMessage]:
        """For a history, some of which may have been added before. Call it in a transaction."""
        messages = list(messages)
        kept = [message for message in messages if not isinstance(message, Abandoned)]
        readings = self._readings(conversation, kept)
        current = self._journal.fetch(self.latest(conversation, -1), MessageEntry)
        # A merge may have brought another file's import of it.
        histories = list(dict.fromkeys(filter(None, (entry.facts.history for entry in current))))
        history = histories[0] if histories else new_id()
        # These include what was erased or retracted since, which must not come back.
        sql = (
            "SELECT seq FROM entries WHERE kind = 'message' AND facts ->> 'history' = ? "
            "AND facts ->> 'revises' IS NULL"
        )
        imported = [seq for id in histories for seq in self._versions.store.column(sql, (id,))]
        entries = [entry for entry in current if not (entry.run_id or entry.facts.history)]
        imports = self._journal.fetch(imported, MessageEntry)
        stored = {Identity.of(entry.body, entry.facts) for entry in (*entries, *imports)}
        compared = self._as_stored(conversation, zip(kept, readings, strict=True), stored)
        given = [p.identity for p, _ in compared]
        abandoned = self._abandoned_in(conversation, messages, stored) if histories else []
        earlier = [entry for entry in current if entry.facts.history]
        places = abandoned_among([Identity.of(e.body, e.facts) for e in earlier], given, abandoned)
        for entry in (earlier[place] for place in places):
            for seq in (entry.seq, *(fact.seq for fact in self._versions.distilled_from(entry))):
                self._journal.end(seq, _ABANDONED)
        # A branch comes back only in the place of another. An older file has it as current too.
        aside = {e.ends for e in self._journal.endings_of(imported) if e.status == _ABANDONED}
        known = set(abandoned)
        entries += [
            e
            for e in imports
            if not (e.seq in aside and e.body and (places or Identity.of(e.body, e.facts) in known))
        ]
        had = [Identity.of(e.body, e.facts) for e in sorted(entries, key=lambda e: e.position)]
        lacking = not_yet_among(had, given)
        erased = self._erased_among([p for p, _ in compared])
        new = [p for position in lacking if position not in erased for p in compared[position][1]]
        return self._store([p._replace(facts=replace(p.facts, history=history)) for p in new], None)

    def _abandoned_in(
        self, conversation: str, messages: Iterable[object], stored: set[Identity]
    ) -> list[Identity]:
        abandoned = (each for each in messages if isinstance(each, Abandoned))
        readings = ((message, self._if_readable(conversation, message)) for message in abandoned)
        return [p.identity for p, _ in self._as_stored(conversation, readings, stored)]

    def _as_stored(
        self,
        conversation: str,
        readings: Iterable[tuple[Mapping[str, Any], list[_Parsed]]],
        stored: set[Identity],
    ) -> list[tuple[_Parsed, list[_Parsed]]]:
        """Each message in the form to compare, with what is to be added if that proves new."""
        found: list[tuple[_Parsed, list[_Parsed]]] = []
        for _, group in groupby(readings, key=lambda each: id(each[0].get(VERBATIM) or each[0])):
            messages, parts = zip(*group, strict=True)
            today = list(chain(*parts))
            plain = verbatim(messages[0]) if stored else None
            then = self._if_readable(conversation, plain) if plain else []
            if is_stored_as({p.identity for p in then}, {p.identity for p in today}, stored):
                *results, last = then
                found += [(p, [p]) for p in results]
                found.append((last, [p for p in today if p not in results]))
            else:
                found += [(p, [p]) for p in today]
        return found

    def _if_readable(self, conversation: str, message: Mapping[str, Any]) -> list[_Parsed]:
        with suppress(UsageError):  # then it has never been imported
            return [self._parse(conversation, draft) for draft in drafts_of(message, set())]
        return []

    def _erased_among(self, parsed: list[_Parsed]) -> set[int]:
        """Positions. Of several that read alike, as many as were erased, from the first on."""
        marks, user = self._journal.marks, self._journal.user
        if not marks.exist():
            return set()
        each = [marks.of_source(p.said, user, p.facts.occurred_at) for p in parsed]
        counts, erased = marks.counts(each), set()
        for position, mark in enumerate(each):
            if counts[mark]:
                counts[mark] -= 1
                erased.add(position)
        return erased

    def _store(self, parsed: list[_Parsed], run_id: str | None) -> list[StoredMessage]:
        if not parsed:
            return []
        with self._versions.store.transaction():
            entries = self._journal.fetch(self.latest(parsed[0].said.conversation, 1), MessageEntry)
            known = len(entries)
            for said, facts, blobs, seals in parsed:
                self._journal.attachments.add(blobs)
                at = facts.occurred_at or self._versions.times()["now"]
                if entries and days_between(entries[-1].occurred_at, at) < _PAUSE_DAYS:
                    facts = replace(facts, previous=entries[-1].seq)
                entry = MessageEntry(
                    id=new_id(), run_id=run_id, facts=facts, body=said, seals=seals
                )
                entries.append(self._versions.add(entry))
        return list(map(message_of, entries[known:]))

    def latest(self, conversation: str, limit: int, before: int | None = None) -> list[int]:
        """The entries of the last messages before an entry, oldest first."""
        parameters = {"conversation": self._host.redactor.text(conversation), "limit": limit}
        return self._versions.own(
            f"{_HERE} AND position < :before",
            parameters | {"before": before or _LAST_ENTRY},
            tail="ORDER BY position DESC LIMIT :limit",
        )[::-1]

    def read(self, conversation: str) -> list[StoredMessage]:
        name = {"conversation": self._host.redactor.text(conversation)}
        entries = self._journal.fetch(self._versions.valid(_HERE, name), MessageEntry)
        return sorted((message_of(e) for e in entries if e.body), key=lambda m: m.position)

    def every_version(self, conversation: str) -> list[int]:
        """Its messages, those that have ended included, and the openings of its runs."""
        named = "IN (SELECT value FROM json_each(:names))"
        names = json_list(self._host.redactor.forms_of(conversation))
        own = entries_of_user("run") if self._journal.user else _SHARED_RUNS
        sql = (
            "SELECT entry FROM memory_versions "
            f"WHERE user_id = :user AND tier = 'message' AND namespace {named} "
            f"UNION SELECT seq FROM payloads WHERE seq IN ({own}) "
            f"AND coalesce(body ->> 'conversation', body ->> 'distils') {named}"
        )
        each = ({"names": names, "user": user} for user in self._journal.user_ids)
        return [seq for given in each for seq in self._versions.store.column(sql, given)]

    def _readings(
        self, conversation: str, messages: Iterable[Mapping[str, Any]]
    ) -> list[list[_Parsed]]:
        """Of each message, which may give several or none."""
        conversation, unread = self._host.accept_text(conversation, "conversation's id"), set[str]()
        parsed = []
        for number, message in enumerate(messages, 1):
            try:
                parsed.append([self._parse(conversation, d) for d in drafts_of(message, unread)])
            except UsageError as error:
                raise UsageError(f"Message {number} of {conversation}: {error}") from None
        if unread:
            self._host.notice_once(
                f"Left out of some messages: {brief(', '.join(sorted(unread)), 300)}."
            )
        return parsed

    def _parse(self, conversation: str, draft: Draft) -> _Parsed:
        self._host.require_within_limit(
            {"metadata": draft.metadata, "speaker": draft.speaker, "role": draft.role}
        )
        attached = self._attachments(draft.attachments, draft.role)
        content = self._host.accept_text(draft.content, "message") if draft.content.strip() else ""
        items = tuple(item for item, _ in attached)
        vault = self._journal.vaults.current()  # it is redacted now, since it is compared so
        said = Said(conversation, draft.role, draft.speaker, "", draft.metadata, items)
        said = vault.sealing().record(said)
        said = replace(said, content=vault.text(content), metadata=vault.value(said.metadata))
        facts = MessageFacts()
        if draft.at:
            offset = draft.at.utcoffset() if isinstance(draft.at, datetime) else None
            minutes = None if offset is None else round(offset.total_seconds() / 60)
            facts = MessageFacts(parse_time(draft.at, self._journal.clock()), utc_offset=minutes)
        return _Parsed(said, facts, blobs_of(attached), vault.seals_for(said))

    def _attachments(self, given: list[Any], role: str) -> list[tuple[Attached, bytes]]:
        """A message may come from anyone, so a mere string in it must not name a file to read."""
        attached = []
        for item in given:
            if isinstance(item, Attached):  # a run's, whose bytes are in the file
                attached.append((item, b""))
            elif not isinstance(item, Attachment | os.PathLike):
                self._host.notice_once(
                    "An attachment of a message is left out: it must be an Attachment or a Path."
                )
            elif role == "assistant":
                raise UsageError("no model takes an attachment in a message of the assistant's.")
            else:
                attached += self._host.accept_attachments(item)
        return attached
