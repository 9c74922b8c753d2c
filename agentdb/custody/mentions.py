"""Find the entries that mention a text, and cut it out of them."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence

from agentdb.base.attachments import readable_text
from agentdb.base.passages import Passage, parse
from agentdb.base.text import ELLIPSIS
from agentdb.custody.lookups import stored_since
from agentdb.custody.needle import Needle, Place, without, word_around
from agentdb.custody.wording import Wording, texts_in, texts_of
from agentdb.errors import UsageError
from agentdb.journal import Entry
from agentdb.journal.attachments import attachments_of
from agentdb.journal.kinds.knowledge import GraphPart, Version
from agentdb.journal.kinds.steps import ToolStep
from agentdb.journal.rows import seals_in
from agentdb.memory.knowledge import Knowledge
from agentdb.redact import PLACEHOLDER
from agentdb.search.chunking import cut
from agentdb.search.indexer import NAME_BY_TEXT, is_named_by_text

_PUNCTUATION = re.compile(r"[\W_]+")


class Mentions:
    """`scan` needs no lock, and goes on from where it last stopped."""

    def __init__(self, knowledge: Knowledge, text: str, *, whole_words: bool) -> None:
        letters = _PUNCTUATION.sub(" ", text).strip()
        if not letters or len(text.strip()) < 2 or len(text.strip().encode(errors="replace")) < 3:
            raise UsageError(
                "The text to erase needs a word, and at least three characters, or two in a script "
                "without spaces."
            )
        self._knowledge = knowledge
        self._journal = knowledge.journal
        forms = knowledge.host.redactor.forms_of(text)
        self._needle = Needle(forms, whole_words=whole_words)
        self._names: set[str] = set()  # of documents that are named by a digest of their text
        self._values: dict[str, str] = {}  # by placeholder
        self.locked: set[str] = set()  # the placeholders whose values could not be searched
        self._digests: set[str] = set()  # of the images and PDFs that hold it
        self._outlines: dict[int, tuple[bool, list[tuple[int, int]]]] = {}
        self._scanned = 0
        self.name = letters.casefold()  # the same for each way to type it
        self.said: set[int] = set()  # the entries through which it came into the file
        self.quoted: dict[str | None, set[int]] = {}  # by run: those that may only quote it

    def scan(self) -> None:
        journal, wording = self._journal, Wording(self._journal)
        known, since, self._scanned = set(self.said), self._scanned, journal.length()
        for digest, data in journal.attachments.used_since(since):
            if self.is_in(readable_text(data)):
                self._digests.add(digest)
        named = []
        for entry in stored_since(journal, since, self._may_be_in):
            self._sort(entry, wording)
            if isinstance(entry.body, Version) and self.names_it(entry.body):
                named.append((entry.seq, entry.body.source))
        self._names.update(name for _, name in named)
        for entry in stored_since(journal, named[0][0], self._has_a_name) if named else ():
            self._sort(entry, wording)
        self._find_cut_lines(self.said - known)

    def places_in(self, text: str) -> list[Place]:
        names = NAME_BY_TEXT.finditer(text) if self._names else ()
        return [
            *self._needle.places_in(text),
            *(name.span() for name in names if name[0] in self._names),
            *(self._places_once_restored(text) if self._values else ()),
        ]

    def is_in(self, text: str) -> bool:
        return bool(self.places_in(text))

    def is_in_attachment(self, digest: str | None) -> bool:
        return digest in self._digests

    def names_it(self, version: Version) -> bool:
        """Whether a document's name is a digest by which a guess of the text could be checked."""
        return is_named_by_text(version) and self._needle.is_in(version.text)

    def cut(self, text: str, originals: Iterable[str] = ()) -> str:
        """`text` may be a part of one of the `originals`, which ends amid what is erased."""
        places, part = self.places_in(text), text.removesuffix(ELLIPSIS)
        for original in originals:
            if (offset := original.find(part)) >= 0:
                places += [
                    (max(start - offset, 0), min(end - offset, len(part)))
                    for start, end in self.places_in(original)
                    if start < offset + len(part) and end > offset
                ]
        return without(text, places)

    def reaches(self, original: str, copy: str) -> bool:
        """Whether a copy of the original's start goes as far as the text."""
        places = self.places_in(original)
        return bool(places) and original[: min(places)[0] + 1] in copy

    def was_shown(self, holder: Entry, step: Entry, seq: int) -> bool:
        """Whether a step that read the entry `seq`, a form of `holder`, may have seen the text."""
        if not (isinstance(step.body, ToolStep) and step.body.output.readings):
            return True  # it does not say which part it showed
        if isinstance(holder.body, GraphPart):
            return False  # edges are shown whole, so the step would mention it too
        spans = [reading.span for reading in step.body.output.readings if reading.entry == seq]
        if not (spans and isinstance(holder.body, Version)):
            return True
        is_in_headings, lines = self._outline_of(holder.seq, holder.body)
        return is_in_headings or any(
            span.start_line <= last and first <= span.end_line
            for span in spans
            for first, last in lines
        )

    def is_in_headings(self, document: Entry) -> bool:
        """They are cut short, and shown above every passage under them."""
        version = document.body
        return isinstance(version, Version) and self._outline_of(document.seq, version)[0]

    def longer_words(self, entries: Sequence[Entry]) -> dict[str, int]:
        """The words of which the text is only a part, commonest first."""
        texts = (text for entry in entries if entry.seq in self.said for text in texts_of(entry))
        found = (word_around(t, place) for t in texts for place in self._needle.places_in(t))
        return dict(Counter(word.casefold() for word in found if word).most_common())

    def _may_be_in(self, payload: str) -> bool:
        return (
            self._needle.may_be_in(" ".join([payload, *self._values_in(payload)]).casefold())
            or self._has_a_name(payload)
            or any(digest in payload for digest in self._digests)
        )

    def _values_in(self, payload: str) -> list[str]:
        """Those behind its placeholders."""
        if "[REDACTED:" not in payload:
            return []
        seals = seals_in(payload.encode())
        vault = self._journal.vaults.new({p: seals[p] for p in seals.keys() - self._values.keys()})
        self.locked.update(vault.locked_in(list(seals)))
        opened = ((placeholder, vault.restored(placeholder)) for placeholder in seals)
        self._values |= {
            placeholder: value for placeholder, value in opened if value != placeholder
        }
        return [self._values[p] for p in PLACEHOLDER.findall(payload) if p in self._values]

    def _places_once_restored(self, text: str) -> list[Place]:
        """A place that reaches into a value covers its whole placeholder."""
        sealed = [found for found in PLACEHOLDER.finditer(text) if found[0] in self._values]
        parts, spans, done, length = [], [], 0, 0  # `spans` are the values' in the restored text
        for found in sealed:
            before, value = text[done : found.start()], self._values[found[0]]
            parts += [before, value]
            spans.append((length + len(before), length := length + len(before) + len(value)))
            done = found.end()

        def as_stored(at: int, *, is_end: bool) -> int:
            number = bisect_left(spans, (at,)) - 1  # of the last value that starts before it
            if number < 0:
                return at
            past = at - spans[number][1]
            if past < 0 and not is_end:
                return sealed[number].start()
            return sealed[number].end() + max(past, 0)

        places = self._needle.places_in("".join([*parts, text[done:]])) if sealed else []
        return [(as_stored(a, is_end=False), as_stored(b, is_end=True)) for a, b in places]

    def _has_a_name(self, payload: str) -> bool:
        return bool(self._names) and not self._names.isdisjoint(NAME_BY_TEXT.findall(payload))

    def _sort(self, entry: Entry, wording: Wording) -> None:
        if any(item.digest in self._digests for item in attachments_of(entry.body)):
            self.said.add(entry.seq)
        elif any(map(self.is_in, texts_in(entry.body))) and any(
            map(self.is_in, wording.all_in(entry))
        ):
            if any(map(self.is_in, wording.said_in(entry))):
                self.said.add(entry.seq)
            else:
                self.quoted.setdefault(entry.run_id, set()).add(entry.seq)

    def _find_cut_lines(self, holders: Iterable[int]) -> None:
        """`grep` cuts long lines short. A file that is not indexed is known by its name alone."""
        lines: dict[str, list[str]] = {}
        for passage in (p for step in self._journal.fetch(holders) for p in _passages_of(step)):
            lines.setdefault(passage.source, []).append(passage.text)

        def may_be_cut(payload: str) -> bool:
            return '"readings"' in payload and ELLIPSIS in payload

        for step in stored_since(self._journal, 0, may_be_cut) if lines else ():
            for passage in _passages_of(step):
                originals = lines.get(passage.source, ()) if passage.text.endswith(ELLIPSIS) else ()
                if originals and self.cut(passage.text, originals) != passage.text:
                    self.said.add(step.seq)

    def _outline_of(self, seq: int, version: Version) -> tuple[bool, list[tuple[int, int]]]:
        """Whether its title or a heading holds the text, and the lines that each mention is on."""
        if seq not in self._outlines:
            text, chunking = version.text, self._knowledge.host.config.chunking
            before, after = (
                {chunk.heading for chunk in cut(version.source, each, chunking)}
                for each in (text, self.cut(text))
            )
            is_in_title = self.cut(version.title, [text]) != version.title
            lines, line, counted = [], 1, 0
            for start, end in sorted(self.places_in(text)):
                line, counted = line + text.count("\n", counted, start), start
                lines.append((line, line + text.count("\n", start, end)))
            self._outlines[seq] = (is_in_title or before != after, lines)
        return self._outlines[seq]


def _passages_of(step: Entry) -> list[Passage]:
    """Those of files that no entry holds."""
    if not isinstance(step.body, ToolStep):
        return []
    files = {reading.span.source for reading in step.body.output.readings if not reading.entry}
    return [passage for passage in parse(step.body.output.text) if passage.source in files]
