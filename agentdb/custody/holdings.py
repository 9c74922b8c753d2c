"""List the entries that still have their text, of any kind and in any state.

A user's come from `Users.entries_of`, as do those that an export or an erasure of that user takes.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from agentdb.base.records import Json
from agentdb.base.roles import Role, values_in
from agentdb.base.text import ELLIPSIS, one_line, shortened
from agentdb.base.times import format_time
from agentdb.custody.attached_texts import AttachedTexts
from agentdb.custody.wording import Wording, texts_in, texts_of
from agentdb.journal import Entry, Journal, json_list
from agentdb.journal.attachments import attachments_of
from agentdb.journal.kinds.steps import SetupEntry
from agentdb.journal.rows import WRITTEN_AT
from agentdb.observe import listings
from agentdb.observe.listings import Filters

PAST = "past"  # in place of a state: ended in any way, or expired
ATTACHMENT = "attachment"  # in place of a kind: the entries that have one

_CAN_BE_CURRENT = (
    "user",
    "memory",
    "message",
    "document",
    "decision",
    "graph",
    "score",
    "baseline",
)
_NAMES = (Role.NAME, Role.FRAMEWORK, Role.SCHEMA, Role.PROTOCOL)  # `texts_of` omits some of these
_HEX = re.compile("[0-9a-f]{8,}")
_IN = "IN (SELECT value FROM json_each(:{}))".format
_HAS_ATTACHMENTS = (
    "iif(kind IN ('run', 'tool', 'message', 'model') AND instr(body, '\"attachments\"'), "
    "EXISTS (SELECT 1 FROM attachments WHERE entry = e.seq), 0)"
)
_SLICE, _DECODED = 20_000, 200  # entries at a time, so that no read keeps an erasure waiting
_SHOWN, _AROUND = 240, 100  # characters


class Holdings(NamedTuple):
    entries: list[Json]  # newest first
    more: bool
    total: int
    is_total_exact: bool
    kinds: list[Json]  # how many there are of each kind in each state
    with_attachments: int
    removed: int  # how many other entries of the user have lost their text


class _Match(NamedTuple):
    seq: int
    kind: str
    has_attachments: bool
    state: str


def holdings_of(
    journal: Journal,
    filters: Filters,
    attached: AttachedTexts,
    size: int,
    *,
    before: int | None = None,
    count_all: bool = False,
    is_abandoned: Callable[[], bool] = lambda: False,
) -> Holdings:
    """`filters.equal` may name a kind and a state."""
    search = _Search(journal, filters, attached, is_abandoned)
    # A user's entries are always counted whole, unless each has to be read for words.
    count_all = count_all or bool(filters.user and not filters.words)
    counted, shown, is_exact = listings.count_and_page(
        search.latest, size, before, count_all=count_all
    )
    if filters.agent and not counted:
        listings.require_agent(journal, filters.agent)
    counts = Counter((match.kind, match.state) for match in counted)
    return Holdings(
        search.rows(shown[:size]),
        len(shown) > size,
        len(counted),
        is_exact,
        [{"kind": kind, "state": state, "count": n} for (kind, state), n in sorted(counts.items())],
        sum(match.has_attachments for match in counted),
        search.count_removed(),
    )


class _Search:
    def __init__(
        self,
        journal: Journal,
        filters: Filters,
        attached: AttachedTexts,
        is_abandoned: Callable[[], bool],
    ) -> None:
        self._journal, self._filters, self._is_abandoned = journal, filters, is_abandoned
        self._words = filters.words
        self._own: set[int] | None = None
        if filters.user:
            self._own = set(journal.users.entries_of(*listings.user_ids_of(journal, filters.user)))
        self._attached_texts: dict[str, str] = {}  # by digest: those that hold one of the words
        self._by_id = self._entries_by_id()
        self._unseen = self._by_id | self._entries_by_attachment(attached)  # no payload tells

    def latest(self, before: int, most: int) -> list[_Match]:
        slices = takewhile(lambda _: not self._is_abandoned(), self._slices(before))
        return list(islice((m for each in slices for m in self._matches(*each)), most))

    def rows(self, matches: list[_Match]) -> list[Json]:
        journal, states = self._journal, {match.seq: match.state for match in matches}
        marks = listings.marks_of(journal, states)
        return [
            {
                "entry": entry.seq,
                **{name: getattr(entry, name) for name in ("kind", "name", "run_id", "step")},
                "user": journal.users.name_of(entry.user),
                "at": entry.occurred_at,
                "state": states[entry.seq],
                "mark": marks.get(entry.seq),
                "excerpt": self._excerpt(entry),
                "attachments": attachments_of(entry.body),
            }
            for entry in journal.fetch(states)[::-1]
            if entry.body is not None
        ]

    def count_removed(self) -> int:
        sql = (
            f"SELECT count(*) FROM entries LEFT JOIN payloads USING (seq) WHERE seq {_IN('own')} "
            "AND digest IS NOT NULL AND salt IS NULL"
        )
        return int(self._journal.store.value(sql, {"own": json_list(self._own or ())}))

    def _entries_by_id(self) -> set[int]:
        """With the entries of a run that has the id, and the revisions of any other thing."""
        named = self._words.entries_by_id(self._journal) if self._words else []
        sql = (
            "SELECT part.seq FROM entries AS e CROSS JOIN entries AS part ON part.run_id = e.id "
            f"WHERE e.seq {_IN('named')} UNION SELECT seq FROM entries WHERE ends {_IN('named')} "
            "AND facts ->> 'revises' IS NOT NULL"
        )
        return {*named, *self._journal.store.column(sql, {"named": json_list(named)})}

    def _entries_by_attachment(self, attached: AttachedTexts) -> set[int]:
        if not (words := self._words):
            return set()
        uses = self._journal.store.rows("SELECT entry, digest FROM attachment_uses")
        attached.keep_only({digest for _, digest in uses})
        uses = [(seq, digest) for seq, digest in uses if self._own is None or seq in self._own]
        for digest in takewhile(lambda _: not self._is_abandoned(), {d for _, d in uses}):
            if words.place_in(text := attached.of(self._journal.store, digest)):
                self._attached_texts[digest] = text
        return {seq for seq, digest in uses if digest in self._attached_texts}

    def _slices(self, before: int) -> Iterator[tuple[str, Json]]:
        """Conditions that together choose all that may match, newest first."""
        among, holders = self._own, self._filters.holders
        if holders is not None:
            held = {*holders, *self._unseen}
            among = held if among is None else held & among
        if among is None:
            for end in range(min(before, self._journal.length() + 1), 0, -_SLICE):
                yield "seq >= :start AND seq < :end", {"start": end - _SLICE, "end": end}
            return
        seqs = sorted((seq for seq in among if seq < before), reverse=True)
        for start in range(0, len(seqs), _SLICE):
            yield f"seq {_IN('among')}", {"among": json_list(seqs[start : start + _SLICE])}

    def _matches(self, among: str, values: Json) -> Iterator[_Match]:
        journal, wanted = self._journal, self._filters.equal.get("state")
        where, more_values = self._conditions()
        found = journal.store.rows(
            f"SELECT seq, kind, {_HAS_ATTACHMENTS} FROM entries AS e "
            f"CROSS JOIN payloads USING (seq) WHERE {among} AND {where} ORDER BY seq DESC",
            values | more_values,
        )
        for start in range(0, len(found), _DECODED):
            if self._is_abandoned():
                return
            some = found[start : start + _DECODED]
            marks = listings.marks_of(journal, (seq for seq, *_ in some))
            matches = [_Match(s, k, bool(has), _state(k, marks.get(s))) for s, k, has in some]
            matches = [match for match in matches if wanted in (None, PAST, match.state)]
            if self._words:
                holding = {e.seq for e in journal.fetch(m.seq for m in matches) if self._holds(e)}
                matches = [match for match in matches if match.seq in holding]
            yield from matches

    def _conditions(self) -> tuple[str, Json]:
        filters, kind = self._filters, self._filters.equal.get("kind")
        tests = ["1"]
        values: Json = {"kind": kind, "agent": filters.agent}
        if kind:
            tests.append(_HAS_ATTACHMENTS if kind == ATTACHMENT else "kind = :kind")
        if filters.equal.get("state") == PAST:
            tests.append(
                "step IS NULL AND (facts ->> 'expires_at' <= :now "
                "OR EXISTS (SELECT 1 FROM entries WHERE ends = e.seq))"
            )
            values["now"] = format_time(self._journal.clock())
        if filters.agent:
            tests.append(f"iif(kind = 'decision', name, {listings.AGENT_OF_RUN}) = :agent")
        if filters.since or filters.until:
            time = f"coalesce(facts ->> 'occurred_at', {WRITTEN_AT('')})"
            tests.append(f"{time} >= :since AND {time} < :until")
            values |= {"since": filters.since or "", "until": filters.until or "~"}
        if self._words:
            may_hold, clues = self._words.may_be_in_payload()
            tests.append(f"({may_hold} OR seq {_IN('unseen')})")
            values |= clues | {"unseen": json_list(self._unseen)}
        return " AND ".join(tests), values

    def _holds(self, entry: Entry) -> bool:
        if entry.body is None or not (words := self._words):
            return False
        if entry.seq in self._by_id or words.are_in("\n".join(texts := self._texts(entry))):
            return True
        names, digests = _names_in(entry)
        is_named = words.id_start and any(d.startswith(words.id_start) for d in digests)
        return bool(is_named) or words.are_in("\n".join(texts + names))

    def _texts(self, entry: Entry) -> list[str]:
        attached = (self._attached_texts.get(a.digest or "") for a in attachments_of(entry.body))
        return [*texts_of(entry), *filter(None, attached)]

    def _excerpt(self, entry: Entry) -> tuple[str, str, str]:
        """The text before a word that was looked for, that word, and the text after it."""
        text = _joined(self._texts(entry))
        if self._words:
            for each in (text, _joined([text, *(n for ns in _names_in(entry) for n in ns)])):
                if place := self._words.place_in(each):
                    start, end = place
                    first = max(start - _AROUND, 0)
                    lead = (ELLIPSIS if first else "") + each[first:start]
                    return lead, each[start:end], shortened(each[end:], _AROUND)
        if isinstance(entry, SetupEntry):  # most of it is agentdb's wording
            text = _joined(Wording(self._journal).all_in(entry))
        return shortened(text, _SHOWN), "", ""


def _state(kind: str, mark: Json | None) -> str:
    if mark:
        return str(mark["how"])
    if kind == "remainder":
        return "partly erased"
    return "current" if kind in _CAN_BE_CURRENT else "recorded"


def _names_in(entry: Entry) -> tuple[list[str], list[str]]:
    """The names and ids in its payload. Those in hex come apart: any short word is inside one."""
    found = [
        text
        for role, value in values_in(entry.body)
        if role in _NAMES or (role is Role.OURS and isinstance(value, str))
        for text in texts_in(value)
    ]
    return [t for t in found if not _HEX.fullmatch(t)], [t for t in found if _HEX.fullmatch(t)]


def _joined(texts: list[str]) -> str:
    return " \u00b7 ".join(dict.fromkeys(filter(None, map(one_line, texts))))
