"""The state of LangGraph's threads. Values are JSON, as `base/portable.py` writes them."""

from agentdb.base.records import Record
from agentdb.base.roles import Data, DataObject, Ours, Text
from agentdb.journal.kinds.entry import Facts, Kind


class ThreadFacts(Facts, frozen=True):
    revises: Ours | None = None  # the entry whose place, and id, this one takes


class Held(Record, frozen=True):
    """A channel's value: `value`, or else the one that the entry `at` has for that channel.

    With `keeps`, it is a list: that many items of the one at `at`, and then those of `value`.
    """

    channel: Text
    value: Data = None
    at: Ours | None = None
    keeps: int | None = None


class Checkpoint(Record, frozen=True):
    thread: Text
    namespace: Text
    checkpoint: Ours
    parent: Ours | None
    time: Ours
    fields: DataObject  # LangGraph's others, such as the channels' versions
    metadata: Data
    values: list[Held]


class CheckpointEntry(Kind[ThreadFacts, Checkpoint], frozen=True, tag="checkpoint"):
    """A checkpoint of a LangGraph thread. It stores only the values, or items, that are new."""


class Write(Record, frozen=True):
    index: int  # below 0: a later write replaces this one
    channel: Text
    value: Data


class Writes(Record, frozen=True):
    thread: Text
    namespace: Text
    checkpoint: Ours
    task: Ours
    path: Text
    writes: list[Write]


class WritesEntry(Kind[ThreadFacts, Writes], frozen=True, tag="writes"):
    """What a LangGraph task wrote after a checkpoint."""


ThreadEntry = CheckpointEntry | WritesEntry
