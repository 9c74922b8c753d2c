"""Keep the rest of a document, a message, a decision, a graph or a thread that loses a text."""

import re
from typing import cast

from msgspec.structs import replace

from agentdb.base.text import ERASED
from agentdb.documents.indexer import is_named_by_text, name_by_text
from agentdb.documents.readers import Document
from agentdb.journal import Entry, Journal
from agentdb.journal.attachments import Blobs
from agentdb.journal.kinds.knowledge import (
    DecisionEntry,
    DecisionFacts,
    DocumentEntry,
    GraphEntry,
    GraphPart,
    MessageEntry,
    Said,
    Version,
)
from agentdb.journal.kinds.threads import ThreadEntry
from agentdb.journal.threads import add_revision
from agentdb.memory.knowledge import Knowledge
from agentdb.removal.needle import without
from agentdb.removal.searches import Search
from agentdb.removal.texts import with_texts_changed


def is_worth_revising(journal: Journal, entry: Entry, search: Search) -> bool:
    """It is current, and says more than the text that goes."""
    if isinstance(entry, ThreadEntry):  # later checkpoints are built on it
        return search.may_be_revised(entry)
    if not isinstance(entry, DocumentEntry | MessageEntry | DecisionEntry | GraphEntry):
        return False
    if journal.how_ended(entry.seq) or not search.may_be_revised(entry):
        return False
    if isinstance(entry, GraphEntry):
        return True
    text = entry.payload.text if isinstance(entry, DocumentEntry) else entry.text
    return bool(re.search(r"\w", without(text, search.places_in(text)).replace(ERASED, "")))


def revise(knowledge: Knowledge, entry: Entry, search: Search, blobs: Blobs) -> None:
    """Add a version that reads [erased] there. Call it once the entry's own payload is gone.

    `blobs` has the bytes of its attachments.
    """
    body = with_texts_changed(entry.body, lambda text: without(text, search.places_in(text)))
    if isinstance(body, Said) and body.attachments:
        kept = tuple(item for item in body.attachments if not search.is_in_attachment(item.digest))
        knowledge.journal.attachments.add({a.digest: blobs[a.digest] for a in kept if a.digest})
        body = replace(body, attachments=kept)
    if isinstance(body, Version):
        source = body.source
        if source == ERASED and is_named_by_text(cast(Version, entry.body)):
            source = name_by_text(body.text)
        document = Document(source, body.text, body.title, body.metadata, body.origin)
        knowledge.library.put([document], body.collection, knowledge.host.config.chunking)
    elif isinstance(body, GraphPart):
        nodes = [node for node in body.nodes if ERASED not in node.id]
        edges = [edge for edge in body.edges if ERASED not in edge.source + edge.target]
        # A revised document has brought its own.
        if nodes and not (body.owner and knowledge.graph.of_file(body.owner)):
            knowledge.journal.append(GraphEntry(body=GraphPart(body.owner, nodes, edges)))
    elif isinstance(entry, ThreadEntry):
        add_revision(knowledge.journal, entry, body)
    elif isinstance(entry, MessageEntry | DecisionEntry):
        facts = replace(entry.facts, revises=entry.id, occurred_at=entry.occurred_at)
        run_id = entry.run_id
        if isinstance(facts, DecisionFacts) and run_id:  # a run has one decision: the original
            facts, run_id = replace(facts, during=run_id), None
        revision = replace(entry, run_id=run_id, ends=entry.position, facts=facts, body=body)
        knowledge.versions.add(revision)
