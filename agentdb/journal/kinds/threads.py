"""The state of LangGraph's threads. Values are JSON, as `base/portable.py` writes them."""

from typing import Annotated, Any

from agentdb.base.records import Record
from agentdb.base.roles import Data, Key, Ours, Role
from agentdb.journal.kinds.entry import Facts, Kind

_Name = Annotated[str, Role.FRAMEWORK]  # of a channel or a node


class ThreadFacts(Facts, frozen=True):
    revises: Ours | None = None  # the entry whose place, and id, this one takes


class Held(Record, frozen=True):
    """A channel's value: `value`, or else the one that the entry `at` has for that channel.

    With `keeps`, it is a list: that many items of the one at `at`, and then those of `value`.
    """

    channel: _Name
    value: Data = None
    at: Ours | None = None
    keeps: int | None = None


class Checkpoint(Record, frozen=True):
    thread: Key
    namespace: _Name
    checkpoint: Ours
    parent: Ours | None
    time: Ours
    fields: Annotated[dict[str, Any], Role.FRAMEWORK]  # such as the channels' versions
    metadata: Data
    values: list[Held]


class CheckpointEntry(Kind[ThreadFacts, Checkpoint], frozen=True, tag="checkpoint"):
    """A checkpoint of a LangGraph thread. It stores only the values, or items, that are new."""


class Write(Record, frozen=True):
    index: int  # below 0: a later write replaces this one
    channel: _Name
    value: Data


class Writes(Record, frozen=True):
    thread: Key
    namespace: _Name
    checkpoint: Ours
    task: Ours
    path: _Name
    writes: list[Write]


class WritesEntry(Kind[ThreadFacts, Writes], frozen=True, tag="writes"):
    """What a LangGraph task wrote after a checkpoint."""


ThreadEntry = CheckpointEntry | WritesEntry
