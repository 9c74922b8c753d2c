"""What all entries share. Each kind of entry is a subclass of `Kind`, declared in this folder."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Generic, TypeVar, get_args

import msgspec

from agentdb.base.records import Record
from agentdb.base.roles import Ours
from agentdb.errors import UsageError

F = TypeVar("F", bound="Facts")
P = TypeVar("P")


class DamagedEntryError(UsageError):
    def __init__(self, seq: int) -> None:
        super().__init__(f"Entry {seq} is damaged. Run `agentdb verify`.")


class RemovedError(UsageError):
    """The payload that is needed was removed on purpose."""

    def __init__(self, seq: int) -> None:
        super().__init__(f"The text of entry {seq} has been removed.")
        self.seq = seq


class Facts(Record, frozen=True):
    """An entry's figures and references. The chain holds them for good, so they are never text."""


class Origin(Record, frozen=True):
    """Where an entry was first written, if it was shared or merged from there."""

    file: Ours
    hash: Ours
    at: Ours
    excerpt: bool = False  # it is only what a run was shown of that entry, and stands for no more
    id: Ours | None = None  # an excerpt's. The column is left free for the entry itself


class Entry(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """A row of `entries`, with its payload. The journal fills in `seq` and `recorded_at`."""

    seq: int = 0
    id: str | None = None  # a revision goes by the id of the entry that it revises
    run_id: str | None = None
    step: int | None = None
    ends: int | None = None
    recorded_at: str = ""  # in the file that it was first written to
    status: str | None = None
    name: str | None = None
    user: str = ""  # the id of the user that it belongs to, if any. It is stored among the facts
    origin: Origin | None = None  # so is this
    facts: Facts = Facts()
    body: object = None  # None if it has no payload, or no longer
    salt: str = ""  # its payload's
    seals: Mapping[str, str] = {}  # of the placeholders in its body. They are stored in the payload

    @property
    def kind(self) -> str:
        return kind_of(type(self))

    @property
    def reads(self) -> tuple[int, ...]:
        """The earlier entries whose text it was given."""
        return tuple(getattr(self.facts, "reads", ()))

    @property
    def is_revision(self) -> bool:
        return bool(getattr(self.facts, "revises", None))

    @property
    def is_excerpt(self) -> bool:
        return bool(self.origin and self.origin.excerpt)

    @property
    def position(self) -> int:
        """Its place in the order of things: a revision stands where its original stood."""
        return self.ends if self.ends and self.is_revision else self.seq

    @property
    def occurred_at(self) -> str:
        return getattr(self.facts, "occurred_at", None) or self.recorded_at


class Kind(Entry, Generic[F, P], frozen=True, kw_only=True):
    """An entry whose facts are an `F`, and whose payload is a `P`. Its `tag` names the kind."""

    facts: F = Facts()  # type: ignore[assignment]
    body: P | None = None

    @property
    def payload(self) -> P:
        """`body`, for callers that cannot do without it."""
        if self.body is None:
            raise RemovedError(self.seq)
        return self.body


def kind_of(declaration: type[Entry]) -> str:
    return str(declaration.__struct_config__.tag)


@cache
def shapes_of(declaration: type[Entry]) -> tuple[Any, Any]:
    """The types of its facts and of its payload."""
    facts, payload = get_args(declaration.__orig_bases__[0])  # type: ignore[attr-defined]
    return facts, payload
