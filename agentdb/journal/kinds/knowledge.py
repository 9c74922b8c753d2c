"""The entries that runs can find: documents, memories, messages, decisions and the graph."""

from typing import Annotated

import msgspec

from agentdb.base.records import Attached, Record
from agentdb.base.roles import Data, DataObject, Ours, Reference, Text, unless
from agentdb.journal.kinds.entry import Entry, Facts, Kind

MENTION = "mention"  # the type of a node that only an edge names
FROM_A_FILE = {"file": True}  # the metadata of a memory that holds one of the project's files

_Place = Annotated[Text, unless("default", "agents")]  # a collection or a namespace
_BY_US = unless("user", "store", "run [0-9a-f]{24}", "long_term", "short_term")


class Chunk(msgspec.Struct, frozen=True, array_like=True):
    """Offsets into a document: the part that is matched, and the part that a hit returns."""

    start: int
    end: int
    parent_start: int
    parent_end: int
    heading: Text = ""


class DocumentFacts(Facts, frozen=True):
    chunks: int
    revises: Ours | None = None


class Version(Record, frozen=True):
    collection: _Place
    source: Text
    origin: Text | None  # the file that it was read from
    title: Text
    metadata: DataObject
    content_hash: Ours
    text: Text
    chunks: list[Chunk]


class DocumentEntry(Kind[DocumentFacts, Version], frozen=True, tag="document"):
    """One version of a document, and where its chunks lie."""


class MemoryFacts(Facts, frozen=True):
    expires_at: Ours | None = None
    strength: float | None = None  # of a residual signal
    rate: float | None = None  # the share of its strength that is left after a day
    reads: tuple[
        Reference, ...
    ] = ()  # what an episode rests on, or the messages that a fact is from
    revises: Ours | None = None
    ttl: float | None = None  # of a LangGraph item, in minutes since it was last used
    occurred_at: Ours | None = None  # when its value was written, if a read has only renewed it


class Remembered(Record, frozen=True):
    namespace: _Place
    key: Text | None
    fingerprint: Ours  # of the text's words, by which a duplicate is found
    text: Text
    source: Annotated[Data, _BY_US]
    metadata: DataObject


class MemoryEntry(Kind[MemoryFacts, Remembered], frozen=True, tag="memory"):
    """One version of a memory. The entry's name is its tier."""

    @property
    def text(self) -> str:
        return self.payload.text


class MessageFacts(Facts, frozen=True):
    occurred_at: Ours | None = None
    previous: Reference | None = None  # the message that it answers
    revises: Ours | None = None  # the message whose text, but for an erased part, this one has
    utc_offset: int | None = None  # in minutes, as `occurred_at` was given
    history: Ours | None = None  # a random id that a conversation's imported messages share


class Said(Record, frozen=True):
    conversation: Text
    role: Annotated[Text, unless("user", "assistant", "system", "tool")]  # an import may bring any
    speaker: Data
    content: Text
    metadata: DataObject
    attachments: tuple[Attached, ...] = ()


class MessageEntry(Kind[MessageFacts, Said], frozen=True, tag="message"):
    """A message of a conversation."""

    @property
    def text(self) -> str:
        return self.payload.content


class DistilledFacts(Facts, frozen=True):
    message: Reference
    run: Ours  # if that is retracted, the message is read again
    repeats: tuple[Reference, ...] = ()  # the known facts that it says again


class DistilledEntry(Kind[DistilledFacts, None], frozen=True, tag="distilled"):
    """That a message has been read for facts."""


class DecisionFacts(Facts, frozen=True):
    confidence: float | bool | None = None
    during: Ours | None = None  # the run that recorded it on its way
    trial: bool = False
    private: bool = False  # that run had no memory, so other runs are not shown it
    revises: Ours | None = None
    occurred_at: Ours | None = None  # of the decision that it revises


class Decided(Record, frozen=True):
    task: Text
    decision: Text
    rationale: Data
    alternatives: Data
    tags: Data
    outcome: Data = None


class DecisionEntry(Kind[DecisionFacts, Decided], frozen=True, tag="decision"):
    """A decision. Each run ends with one."""

    @property
    def text(self) -> str:
        body = self.payload
        return "\n".join(filter(None, (body.task, body.decision, body.rationale)))


Recallable = MemoryEntry | MessageEntry | DecisionEntry


class LinkFacts(Facts, frozen=True):
    source: Ours
    target: Ours


class LinkEntry(Kind[LinkFacts, None], frozen=True, tag="link"):
    """A causal edge from one decision to another. The entry's name is its relation."""


class Node(msgspec.Struct, frozen=True):
    id: Text
    type: Annotated[Text, unless(MENTION, "thing", "document", "adr", "agent", "convention")]
    label: Text
    properties: DataObject = {}


class Edge(Record, frozen=True):
    source: Text
    relation: Annotated[Text, unless("references", "supersedes")]
    target: Text
    path: Text | None = None  # with `line`: where a document states it
    line: int | None = None
    entry: Reference | None = None


class GraphPart(Record, frozen=True):
    owner: Text | None  # the file that it was read from
    nodes: list[Node]
    edges: list[Edge]


class GraphEntry(Kind[Facts, GraphPart], frozen=True, tag="graph"):
    """Nodes and edges of the knowledge graph, which end together."""


class Recollection(msgspec.Struct, frozen=True):
    id: Ours
    content: Text
    score: float
    source: Annotated[Text, _BY_US]  # a memory's source or else its tier; a message's conversation
    metadata: DataObject
    tier: Ours
    namespace: _Place
    key: Text | None
    speaker: Text | None
    at: Ours
    run_id: Ours | None
    entry: Reference
    day: Ours = ""  # the date of `at`, where the person was


def is_from_a_file(memory: Remembered) -> bool:
    return memory.metadata == FROM_A_FILE


def is_renewal(entry: Entry) -> bool:
    """Whether it is the version before it, with a later expiry."""
    return isinstance(entry, MemoryEntry) and entry.facts.occurred_at is not None


def is_authored(entry: Entry) -> bool:
    """Whether a caller of the public API worded it. What is read from a file is not."""
    if entry.run_id or entry.is_revision or is_renewal(entry):
        return False
    if isinstance(entry.body, Version):
        return entry.body.origin is None
    if isinstance(entry.body, GraphPart):  # one that ends another is what is left of that one
        return entry.body.owner is None and entry.ends is None
    return isinstance(entry.body, Remembered | Said | Decided)
