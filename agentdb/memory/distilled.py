"""Facts that were drawn from messages: which messages are still to read, and storing the facts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentdb.base.words import content_words
from agentdb.journal import Journal, json_list
from agentdb.journal.kinds.knowledge import (
    DistilledEntry,
    DistilledFacts,
    MemoryEntry,
    MemoryFacts,
    MessageEntry,
    Recollection,
)
from agentdb.journal.kinds.runs import ProvenanceEntry
from agentdb.memory.dates import day_of
from agentdb.memory.knowledge import Knowledge
from agentdb.memory.languages import in_other_languages
from agentdb.memory.recall import Scope, recollection_of
from agentdb.memory.tiers import DEFAULT_NAMESPACE, NewValue
from agentdb.memory.versions import EXPERIENCE

Repeats = dict[int, set[int]]  # by a fact's position, the messages of a batch that say it again

_BATCH_CHARS = 6000
_LATEST_FACTS, _RELATED_FACTS = 20, 5
_STEM_CHARS = 4
_UNREAD = (
    "NOT EXISTS (SELECT 1 FROM entries AS mark WHERE kind = 'distilled' "
    "AND facts ->> 'message' = +m.position "
    "AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = mark.seq) "
    "AND NOT EXISTS (SELECT 1 FROM entries AS run "
    "JOIN entries AS ending ON ending.ends = run.seq WHERE run.id = mark.facts ->> 'run'))"
)
_REPEATING = (
    "SELECT mark.facts ->> 'message' FROM entries AS mark, json_each(mark.facts, '$.repeats') "
    "WHERE kind = 'distilled' AND seq > :fact AND value = :fact"
)
_NOT_PRIVATE = (
    "NOT EXISTS (SELECT 1 FROM entries AS said JOIN entries AS setup USING (run_id) JOIN payloads "
    "ON payloads.seq = setup.seq WHERE said.seq = m.entry AND setup.step = 0 "
    "AND NOT body ->> '$.output.memory')"
)


class NewFact(NamedTuple):
    text: str
    cited: list[MessageEntry]
    is_skipped: bool
    old: list[int]  # that it replaces, or is skipped for: positions among the known and the new


class Counts(NamedTuple):
    messages: int = 0
    added: int = 0
    replaced: int = 0
    skipped: int = 0


def unread_messages(knowledge: Knowledge, conversation: str, before: int, most: int) -> list[int]:
    """The oldest. Only a user's: what an assistant or a tool says may be recalled or guessed."""
    seqs = knowledge.versions.own(
        f"tier = 'message' AND namespace = :conversation AND position < :before AND {_UNREAD} AND "
        f"{_NOT_PRIVATE} AND (SELECT body ->> 'role' = 'user' AND body ->> 'content' != '' "
        "FROM payloads WHERE seq = m.entry)",
        {
            "conversation": knowledge.host.redactor.text(conversation),
            "before": before,
            "most": most,
        },
        tail="ORDER BY position LIMIT :most",
    )
    messages, room = knowledge.versions.by_seq(seqs), _BATCH_CHARS
    batch: list[int] = []
    for seq in filter(messages.get, seqs):
        if (room := room - len(messages[seq].text)) < 0 and batch:
            break
        batch.append(seq)
    return batch


def read_again(journal: Journal, messages: Iterable[int]) -> None:
    """Have the next distilling take these up again, if they still have text."""
    sql = (
        "SELECT seq FROM json_each(?) CROSS JOIN entries "
        "ON kind = 'distilled' AND facts ->> 'message' = +value"
    )
    positions = {message.position for message in journal.fetch(messages)}
    for mark in journal.store.column(sql, (json_list(positions),)):
        journal.end(mark, "deleted")


def related_facts(knowledge: Knowledge, texts: Sequence[str]) -> list[Recollection]:
    """The latest, and those nearest to each text. No shared one: a user's run cannot end it."""
    versions = knowledge.versions
    seqs = versions.own(
        "tier = 'long_term' AND namespace = :namespace",
        {"namespace": DEFAULT_NAMESPACE},
        tail=f"ORDER BY position DESC LIMIT {_LATEST_FACTS}",
    )
    if len(seqs) == _LATEST_FACTS:
        scope = Scope(["long_term"], {"long_term": DEFAULT_NAMESPACE})
        seqs += [hit.entry for t in texts for hit in knowledge.recall(t, _RELATED_FACTS, scope)]
    user = knowledge.journal.user_id
    return [recollection_of(e, 1.0) for e in versions.by_seq(seqs).values() if e.user == user]


def store_facts(
    knowledge: Knowledge,
    run_id: str,
    messages: list[MessageEntry],
    known: list[int],
    facts: list[NewFact],
) -> Counts:
    """Call it in a transaction. The messages then count as read."""
    journal, versions = knowledge.journal, knowledge.versions
    unread = versions.own(
        f"+user_id = :user AND entry IN (SELECT value FROM json_each(:seqs)) AND {_UNREAD}",
        {"seqs": json_list(message.seq for message in messages)},
    )
    if len(unread) < len(messages):  # meanwhile another run has read some, or they were removed
        return Counts()
    numbered: list[int | None] = list(known)
    repeats: Repeats = defaultdict(set)
    added = replaced = 0
    for fact in facts:
        named = [numbered[position] for position in fact.old]
        sources = _sources_of(fact, messages)
        same = knowledge.tiers.long_term.saying(fact.text, DEFAULT_NAMESPACE) if sources else None
        if sources and fact.is_skipped:
            same = same or _said_again(fact, _current(journal, named or numbered))
        for entry in journal.fetch([same] if same else []):
            repeats[entry.position].update(message.seq for message in sources)
        if fact.is_skipped or not sources:
            numbered.append(same)
            continue
        old = [entry for entry in _current(journal, named) if entry.seq != same]
        said = _latest(sources).occurred_at
        if newer := [entry for entry in old if _last_said(knowledge, entry, repeats) > said]:
            numbered.append(newer[0].seq)  # whatever replaces this fact must be newer than that
            continue
        numbered.append(same or _store(knowledge, run_id, fact.text, sources, old))
        for outdated in old:
            journal.end(outdated.seq, "superseded")
            _end_episodes_of(knowledge, outdated, fact.text, sources)
        added, replaced = added + (not (old or same)), replaced + bool(old)
    for message in messages:
        again = tuple(fact for fact, saying in repeats.items() if message.seq in saying)
        journal.append(DistilledEntry(facts=DistilledFacts(message.position, run_id, again)))
    return Counts(len(messages), added, replaced, len(facts) - added - replaced)


def _current(journal: Journal, seqs: list[int | None]) -> list[MemoryEntry]:
    facts = journal.fetch(filter(None, seqs), MemoryEntry)
    return [fact for fact in facts if fact.body and not journal.how_ended(fact.seq)]


def _said_again(fact: NewFact, known: list[MemoryEntry]) -> int | None:
    """The one that it words otherwise. A model does not always say for which it skips a fact."""
    wanted = _stems(fact.text)

    def likeness(entry: MemoryEntry) -> float:
        stems = _stems(entry.text)
        return len(wanted & stems) / max(min(len(wanted), len(stems)), 1)

    nearest = max(known, key=likeness, default=None)
    return nearest.seq if nearest and (fact.old or likeness(nearest) >= 0.5) else None


def _latest(messages: list[MessageEntry]) -> MessageEntry:
    return max(messages, key=lambda message: message.occurred_at)


def _last_said(knowledge: Knowledge, fact: MemoryEntry, repeats: Repeats) -> str:
    """A distilled fact is as old as the last message that says it, whenever it was stored."""
    journal = knowledge.journal
    earlier = knowledge.versions.own(
        f"tier = 'message' AND position IN ({_REPEATING})", {"fact": fact.position}
    )
    sources = journal.fetch(fact.reads, MessageEntry) if "said" in fact.payload.metadata else []
    again = journal.fetch([*earlier, *repeats[fact.position]], MessageEntry)
    first = _latest(sources).occurred_at if sources else fact.occurred_at
    return max([first, *(message.occurred_at for message in again)])


def _sources_of(fact: NewFact, messages: list[MessageEntry]) -> list[MessageEntry]:
    """Erasure follows these, so the model is not trusted alone. None: the model made it up."""
    wanted = _stems(fact.text)
    shared = {message.seq: len(wanted & _stems(message.text)) for message in messages}
    most, cited = max(shared.values()), {message.seq for message in fact.cited}
    if not most:  # a translation shares no word with its source
        return [m for m in messages if m.seq in cited and in_other_languages(fact.text, m.text)]
    is_cited_well = any(shared[seq] == most for seq in cited)
    return [m for m in messages if m.seq in cited or (shared[m.seq] == most and not is_cited_well)]


def _stems(text: str) -> set[str]:
    return {word[:_STEM_CHARS] for word in content_words(text)} - {"user"}


def _store(
    knowledge: Knowledge,
    run_id: str,
    text: str,
    sources: list[MessageEntry],
    old: list[MemoryEntry],
) -> int:
    new = NewValue(
        None,
        text,
        source=f"run {run_id}",
        metadata={"said": day_of(_latest(sources)).isoformat()},
        run_id=run_id,
        facts=MemoryFacts(reads=tuple(message.seq for message in sources)),
        replaces=old[0] if old else None,
    )
    return knowledge.tiers.long_term.put(new).entry


def _end_episodes_of(
    knowledge: Knowledge, old: MemoryEntry, new_text: str, new_sources: list[MessageEntry]
) -> None:
    """Those that repeat the old fact from its messages, which are older than the fact itself.

    One that rests on the fact's own entry drops out of recall without this.
    """
    journal = knowledge.journal
    outdated = set(content_words(old.text)) - set(content_words(new_text))
    sources = journal.fetch(old.reads)
    carriers, runs = set(old.reads), {message.run_id for message in sources}
    seqs = knowledge.versions.own(
        f"tier IN {EXPERIENCE} AND position > :since AND EXISTS (SELECT 1 FROM payloads, "
        "json_each(:words) WHERE seq = m.entry AND instr(casefold(body), value))",
        {"since": min(carriers, default=old.seq), "words": json_list(map(str.casefold, outdated))},
    )
    spared = {message.run_id for message in new_sources}
    for episode in journal.fetch(seqs, MemoryEntry):
        provenance = journal.last_of_run(episode.run_id, ProvenanceEntry)
        was_told = episode.run_id in runs or bool(provenance and carriers & set(provenance.reads))
        if (
            was_told
            and episode.run_id not in spared
            and outdated & set(content_words(episode.text))
        ):
            carriers.add(episode.seq)
            journal.end(episode.seq, "superseded")
