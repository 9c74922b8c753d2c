"""Work out what `forget` must erase: by a text, or by the things that were named."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache

from agentdb.base.attachments import readable_text
from agentdb.base.portable import names_in
from agentdb.base.roles import Role, values_in
from agentdb.base.text import ERASED, one_line
from agentdb.base.words import content_words, words
from agentdb.documents.indexer import is_named_by_text
from agentdb.errors import UsageError
from agentdb.journal import Entry
from agentdb.journal.kinds.bookkeeping import User
from agentdb.journal.kinds.knowledge import (
    Decided,
    DocumentEntry,
    MemoryEntry,
    MessageEntry,
    Recallable,
    Remembered,
    Said,
    Version,
)
from agentdb.journal.kinds.runs import RunEntry, Start
from agentdb.journal.kinds.steps import SetupEntry, ToolEntry, ValueEntry
from agentdb.journal.kinds.threads import Checkpoint, ThreadEntry
from agentdb.journal.threads import entries_of_thread
from agentdb.memory.knowledge import Knowledge
from agentdb.memory.versions import EXPERIENCE
from agentdb.removal.copies import Copies, whole_run
from agentdb.removal.cut_copies import CutCopies
from agentdb.removal.needle import Needle, Place, word_around
from agentdb.removal.own_wording import without_own_wording
from agentdb.removal.targets import graph_of
from agentdb.removal.texts import texts_in

_QUOTE_WORDS = 6  # a step that has this many words of a text in a row quotes it
_DISTINCT_CHARS = 12  # a shorter text without a digit could be anybody's


class Search:
    """`scan` does the slow part, needs no lock, and goes on from where it last stopped."""

    def __init__(
        self, knowledge: Knowledge, texts: list[str], *, whole_words: bool = False
    ) -> None:
        self._knowledge = knowledge
        self._journal = knowledge.journal
        self._is_own_id = cache(self._journal.ids_starting_with)
        self._texts = texts
        self._needles = [Needle(texts, self._is_own_id, whole_words=whole_words)] if texts else []
        self._names: set[str] = set()
        self._found: set[int] = set()
        self._scanned = 0
        self._lost_threads: set[tuple[str, str]] = set()  # each with its user

    def scan(self) -> None:
        while True:
            since, self._scanned = self._scanned, self._journal.length()
            self._found.update(entry.seq for entry in self._holders(since))
            # A document without an id is named by a digest of its text, so its name must go too.
            versions = (e.body for e in self._seeds() if isinstance(e.body, Version))
            names = {v.source for v in versions if is_named_by_text(v) and self._loses_text(v)}
            if names <= self._names:
                return
            self._needles.append(Needle(names - self._names, self._is_own_id))
            self._names |= names
            self._scanned = 0

    def copies(self) -> Copies:
        self.scan()
        seeds = self._seeds()
        threads = (e for e in seeds if isinstance(e, ThreadEntry))
        self._lost_threads = {(e.payload.thread, e.user) for e in threads if self._is_in_frame(e)}
        seeds += (e for lost in self._lost_threads for e in entries_of_thread(self._journal, *lost))
        return Copies(self._knowledge, seeds, self._is_copy, self._note)

    def holders_up_to(self, seq: int) -> list[Entry]:
        """For the check after erasing."""
        return [entry for entry in self._holders(0) if entry.seq <= seq]

    def places_in(self, text: str) -> list[Place]:
        """Where a text must read [erased], if the rest of it is kept."""
        return [place for needle in self._needles for place in needle.places_in(text)]

    def is_in(self, text: str) -> bool:
        """For text outside the journal, such as a user's own table."""
        return any(needle.is_in(text) for needle in self._needles)

    def may_be_revised(self, entry: Entry) -> bool:
        if isinstance(entry, ThreadEntry):
            return (entry.payload.thread, entry.user) not in self._lost_threads
        return True

    def is_in_attachment(self, digest: str | None) -> bool:
        return False

    def other_holders(self, doomed: Collection[int]) -> list[Entry]:
        """Entries that are left as they are, though they may hold the text."""
        return []

    def _seeds(self) -> list[Entry]:
        return [entry for entry in self._journal.fetch(self._found) if entry.body is not None]

    def _is_in_frame(self, entry: ThreadEntry) -> bool:
        """A thread needs its id, and the names of its channels, nodes and classes."""
        body = entry.payload
        frame = [body.thread, body.namespace, getattr(body, "fields", {})]
        for part in body.values if isinstance(body, Checkpoint) else body.writes:
            frame += [part.channel, *names_in(part.value)]
        return any(map(self.places_in, texts_in(frame)))

    def _holders(self, since: int) -> Iterator[Entry]:
        def may_hold(kind: str, payload: str) -> bool:
            return self._may_hold(kind, payload.casefold())

        return filter(self._holds, self._journal.stored_since(since, may_hold))

    def _may_hold(self, kind: str, folded_json: str) -> bool:
        return any(needle.may_be_in(folded_json) for needle in self._needles)

    def _holds(self, entry: Entry) -> bool:
        return any(needle.is_in(text) for text in texts_in(entry.body) for needle in self._needles)

    def _loses_text(self, version: Version) -> bool:
        return True

    def _is_copy(self, entry: Entry, task: str) -> bool:
        return False

    def _note(self, doomed: Entry) -> None:
        """Learn from an entry that goes."""


class TextSearch(Search):
    def __init__(self, knowledge: Knowledge, text: str, *, whole_words: bool) -> None:
        if len(text.strip().encode(errors="replace")) < 3 or not re.search(r"\w", text):
            raise UsageError("The text to erase needs a word, and at least three characters.")
        # The file may hold it as it is, or as what redaction makes of it.
        texts = list({text, knowledge.host.redactor.text(text)})
        super().__init__(knowledge, texts, whole_words=whole_words)
        self._cut = CutCopies(text)
        self._digests: set[str] = set()  # of the images and PDFs that hold it

    def is_in_attachment(self, digest: str | None) -> bool:
        return digest in self._digests

    def places_in(self, text: str) -> list[Place]:
        return [*super().places_in(text), *self._cut.places_in(text)]

    def longer_words(self, entries: Iterable[Entry]) -> dict[str, int]:
        """The words of which the text is only a part, commonest first."""
        texts = (text for entry in entries for text in texts_in(entry.body))
        found = (word_around(t, place) for t in texts for place in self._needles[0].places_in(t))
        return dict(Counter(word.casefold() for word in found if word).most_common())

    def _holders(self, since: int) -> Iterator[Entry]:
        for digest, data in self._journal.attachments.used_since(since):
            if self._needles[0].is_in(readable_text(data)):
                self._digests.add(digest)
        return super()._holders(since)

    def _may_hold(self, kind: str, folded_json: str) -> bool:
        return (
            super()._may_hold(kind, folded_json)
            or self._cut.may_end_in_ellipsis(folded_json)
            or any(digest in folded_json for digest in self._digests)
        )

    def _holds(self, entry: Entry) -> bool:
        ours = (value for role, value in values_in(entry.body) if role is Role.OURS)
        if self._digests and not self._digests.isdisjoint(ours):
            return True
        is_users_own = entry.run_id is None or isinstance(entry, MessageEntry)
        is_users_own |= isinstance(entry, RunEntry) and not entry.facts.trial
        texts = () if is_users_own else texts_in(entry.body)
        return super()._holds(entry) or any(map(self._cut.places_before_ellipsis, texts))

    def _loses_text(self, version: Version) -> bool:
        return self._needles[0].is_in(version.text)

    def _is_copy(self, entry: Entry, task: str) -> bool:
        texts = () if _is_only_setup(entry) else texts_in(entry.body)
        return any(map(self._cut.places_in, texts))

    def _note(self, doomed: Entry) -> None:
        for text in texts_in(doomed.body):
            whole = self._needles[0].places_in(text)
            self._cut.learn(text, [*whole, *self._cut.places_before_ellipsis(text)])


class UserSearch(Search):
    """All that belongs to some users, whatever it says."""

    def __init__(self, knowledge: Knowledge, ids: list[str]) -> None:
        super().__init__(knowledge, [])
        self._ids = ids

    def scan(self) -> None:
        self._found = {seq for id in self._ids for seq in self._journal.users.entries_of(id)}

    def copies(self) -> Copies:
        self.scan()
        return Copies(self._knowledge, self._seeds(), None, self._note)

    def holders_up_to(self, seq: int) -> list[Entry]:
        self.scan()
        return [entry for entry in self._seeds() if entry.seq <= seq]

    def may_be_revised(self, entry: Entry) -> bool:
        return False

    def is_in(self, text: str) -> bool:
        return any(name in text for name in self._names)

    def other_holders(self, doomed: Collection[int]) -> list[Entry]:
        """Steps of others whose own code read the users' entries, through those users' handles."""
        readers = self._journal.readers_since(min(doomed, default=2**62))
        steps = {step for seq in doomed for step in readers.get(seq, ())}
        return [entry for entry in self._journal.fetch(steps.difference(doomed)) if entry.body]

    def _note(self, doomed: Entry) -> None:
        if isinstance(doomed.body, User):
            self._names.add(doomed.body.name)


class TargetSearch(Search):
    """The targets, and what runs that read one wrote in words they can only have from there."""

    def __init__(self, knowledge: Knowledge, targets: Callable[[], list[Entry]]) -> None:
        super().__init__(knowledge, [])
        self._find_targets = targets
        self._targets: dict[int, Entry] = {}
        self._words: set[str] = set()
        self._sentences: set[str] = set()  # whole texts that are nobody else's by chance
        self._stated: set[str] = set()  # those of them that are documents and memories
        self._quotes: dict[int, set[tuple[str, ...]]] = {}  # runs of their words, by length

    def scan(self) -> None:
        for target in self._find_targets():  # anew, since a run may have added to them
            whole = _whole(self._knowledge, target)
            messages = (entry for entry in whole if isinstance(entry, MessageEntry))
            facts = [f for m in messages for f in self._knowledge.versions.distilled_from(m)]
            for entry in (*whole, *facts):
                if entry.body is not None and entry.seq not in self._targets:
                    self._targets[entry.seq] = entry
                    self._learn(entry)
        super().scan()

    def is_in(self, text: str) -> bool:
        folded = one_line(text).casefold()
        return super().is_in(text) or any(sentence in folded for sentence in self._sentences)

    def may_be_revised(self, entry: Entry) -> bool:
        return (
            entry.seq not in self._targets
            and super().may_be_revised(entry)
            and super()._holds(entry)
            and (isinstance(entry, ThreadEntry) or not self._repeats(entry, ""))
        )

    def other_holders(self, doomed: Collection[int]) -> list[Entry]:
        """Entries that say the same as a target, though they did not get it from there."""
        hints = {max(words(text) or [""], key=len).casefold() for text in self._stated}

        def may_hold(_kind: str, payload: str) -> bool:
            folded = payload.casefold()
            return any(hint in folded for hint in hints)

        return [
            entry
            for entry in (self._journal.stored_since(0, may_hold) if hints else ())
            if entry.seq not in doomed
            and any(s in one_line(t).casefold() for t in texts_in(entry.body) for s in self._stated)
        ]

    def _learn(self, target: Entry) -> None:
        text = _own_text(target)
        self._words.update(content_words(without_own_wording(text).replace(ERASED, "")))
        if len(text := one_line(text).casefold()) < _DISTINCT_CHARS and not re.search(
            r"\d{4}", text
        ):
            return
        self._sentences.add(text)
        if isinstance(target, DocumentEntry | MemoryEntry) and target.name not in EXPERIENCE:
            self._stated.add(text)
            length = min(len(said := words(text)), _QUOTE_WORDS)
            self._quotes.setdefault(length, set()).update(_runs_of(said, length))

    def _seeds(self) -> list[Entry]:
        still_there = (e for e in self._journal.fetch(self._targets) if e.body is not None)
        return [*still_there, *super()._seeds()]

    def _may_hold(self, kind: str, folded_json: str) -> bool:
        return super()._may_hold(kind, folded_json) or (
            bool(self._quotes) and kind in ("tool", "value")
        )

    def _holds(self, entry: Entry) -> bool:
        """A shell command or a user's own SQL can read the file without leaving a record of it."""
        if isinstance(entry, ToolEntry | ValueEntry) and not entry.reads:
            for said in map(words, texts_in(entry.payload.output)):
                for length, quotes in self._quotes.items():
                    if not quotes.isdisjoint(_runs_of(said, length)):
                        return True
        return super()._holds(entry)

    def _is_copy(self, entry: Entry, task: str) -> bool:
        # Within a run, steps go only from the one that read the target on.
        return not (task and entry.step is not None) and self._repeats(entry, task)

    def _repeats(self, entry: Entry, task: str) -> bool:
        texts = [_own_text(entry)] if isinstance(entry, Recallable) else texts_in(entry.body)
        said = {word for text in texts for word in content_words(without_own_wording(text))}
        return not _is_only_setup(entry) and bool(self._words & said - set(content_words(task)))


def _is_only_setup(entry: Entry) -> bool:
    """It has copied nothing from the file, unless a function gave its instructions."""
    return isinstance(entry, SetupEntry) and not entry.reads


def _whole(knowledge: Knowledge, target: Entry) -> list[Entry]:
    """A run with all that it wrote; a document or a memory with its other versions."""
    knowledge = knowledge.of_owner(target)
    journal, versions = knowledge.journal, [target.seq]
    if isinstance(target, RunEntry):
        return whole_run(journal, str(target.id))
    if isinstance(target.body, Version):
        versions = knowledge.library.every_version(target.body.source, target.body.collection)
    elif isinstance(target.body, Remembered):
        versions = knowledge.versions.duplicates_of(target.body)
    elif isinstance(target.body, Said) and target.body.role == "user" and target.run_id:
        return whole_run(journal, target.run_id)  # the message is that run's task
    return [*journal.fetch(versions), *graph_of(knowledge, target)]


def _own_text(entry: Entry) -> str:
    match entry.body:
        case Version(title=title, text=text):
            return text if title in text else f"{title} {text}"
        case Decided(task=task, decision=decision):
            return f"{task} {decision}"
        case Remembered(text=text) | Said(content=text) | Start(task=text) if (
            entry.name != "residual"
        ):
            return text
    return ""


def _runs_of(said: list[str], length: int) -> Iterator[tuple[str, ...]]:
    return zip(*(said[offset:] for offset in range(length)), strict=False)
