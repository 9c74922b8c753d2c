"""Keep the rest of an entry that a text is cut out of."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from agentdb.base.text import ERASED
from agentdb.custody.mentions import Mentions
from agentdb.custody.wording import sums_up_its_run, with_texts_changed
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.knowledge import (
    Decided,
    DecisionEntry,
    DecisionFacts,
    DocumentEntry,
    GraphEntry,
    GraphPart,
    MemoryEntry,
    MessageEntry,
    Remembered,
    Said,
    Version,
)
from agentdb.journal.kinds.runs import Ending, Remainder, RemainderEntry, Start
from agentdb.journal.kinds.threads import ThreadEntry
from agentdb.journal.threads import add_revision
from agentdb.memory.knowledge import Knowledge
from agentdb.memory.versions import fingerprint_of
from agentdb.search.indexer import name_by_text
from agentdb.search.readers import Document


def is_revisable(journal: Journal, entry: Entry) -> bool:
    """Nothing takes the place of what is no longer current, but in a run or a thread."""
    is_needed = isinstance(entry, ThreadEntry) or isinstance(entry.body, Start | Ending | Remainder)
    return is_needed or not (entry.is_excerpt or journal.how_ended(entry.seq))


def rest_of(entry: Entry, mentions: Mentions, originals: Sequence[str]) -> object:
    """Its payload without the text, or None if it says nothing else.

    originals: texts whose start it has copied.
    """
    old, cut = entry.body, mentions.cut
    if isinstance(entry, ThreadEntry):  # later checkpoints are built on it
        return with_texts_changed(entry, cut)
    if isinstance(old, Start | Ending | Remainder):
        texts = [getattr(old, name, None) for name in Remainder.__struct_fields__]
        kept = [text and cut(text) for text in texts]
        return Remainder(*kept) if _has_words(*kept) else None
    if not isinstance(old, Version | Remembered | Said | Decided | GraphPart):
        return None
    new = with_texts_changed(entry, cut)
    match old:
        case Version():
            source = name_by_text(new.text) if mentions.names_it(old) else new.source
            new = replace(new, source=source, title=cut(old.title, [old.text]))
            return new if _has_words(new.text) else None
        case Remembered():
            # Under a key that holds the text it is about that, and its key could become another's.
            is_found = (new.key, new.namespace) == (old.key, old.namespace)
            is_kept = is_found and _has_words(new.text) and not sums_up_its_run(entry)
            return replace(new, fingerprint=fingerprint_of(new.text)) if is_kept else None
        case Said():
            files = tuple(a for a in new.attachments if not mentions.is_in_attachment(a.digest))
            new = replace(new, content=cut(old.content, originals), attachments=files)
            return new if files or _has_words(new.content) else None
        case Decided():
            new = replace(new, task=cut(old.task, originals), decision=cut(old.decision, originals))
            return new if _has_words(new.task, new.decision) else None
    nodes = [node for node in new.nodes if ERASED not in node.id]
    edges = [edge for edge in new.edges if ERASED not in edge.source + edge.target]
    return GraphPart(new.owner, nodes, edges) if nodes else None


def revise(knowledge: Knowledge, entry: Entry, body: object) -> None:
    """Add an entry with that payload, in the place of one that has ended or lost its own."""
    journal = knowledge.journal
    if isinstance(entry, DocumentEntry) and isinstance(body, Version):
        document = Document(body.source, body.text, body.title, body.metadata, body.origin)
        knowledge.library.revise(entry, document, body.collection)
    elif isinstance(body, Remainder):
        name = entry.name if isinstance(entry, RemainderEntry) else entry.kind
        rest = RemainderEntry(run_id=entry.run_id, name=name, user=entry.user, body=body)
        journal.append(replace(rest, seals=entry.seals))
    elif isinstance(body, GraphPart):
        if not (body.owner and knowledge.graph.of_file(body.owner)):  # else its document has
            journal.append(GraphEntry(ends=entry.seq, body=body, seals=entry.seals))
    elif isinstance(entry, ThreadEntry):
        add_revision(journal, entry, body)
    elif isinstance(entry, MemoryEntry | MessageEntry | DecisionEntry):
        facts, run_id = replace(entry.facts, revises=entry.id), entry.run_id
        if not isinstance(entry, MemoryEntry):
            facts = replace(facts, occurred_at=entry.occurred_at)
        if isinstance(facts, DecisionFacts) and run_id:  # a run has one decision: the original
            facts, run_id = replace(facts, during=run_id), None
        revision = replace(entry, run_id=run_id, ends=entry.position, facts=facts, body=body)
        knowledge.versions.add(revision)


def _has_words(*texts: str | None) -> bool:
    return any(re.search(r"\w", (text or "").replace(ERASED, "")) for text in texts)
