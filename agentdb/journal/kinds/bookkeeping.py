"""The entries about the file itself, about other files, and about what was ended or removed."""

from typing import Annotated, Literal

from agentdb.base.records import Record, Spend
from agentdb.base.roles import Ours, Role, Text
from agentdb.journal.kinds.entry import Facts, Kind

Removal = Literal["erased", "pruned"]
HISTORY = "history"  # how an entry ends that came from another file, and is not to be found here


class FileEntry(Kind[Facts, None], frozen=True, tag="file"):
    """Entry 1. Its id is the file's."""


class User(Record, frozen=True):
    name: Text


class UserEntry(Kind[Facts, User], frozen=True, tag="user"):
    """A user's name. The entry's id stands for that user in the facts of their entries."""


class KeyFacts(Facts, frozen=True):
    fingerprint: Ours


class RedactionKeyEntry(Kind[KeyFacts, None], frozen=True, tag="redaction_key"):
    """Which key made the placeholders from here on."""


class EndEntry(Kind[Facts, None], frozen=True, tag="end"):
    """That an entry was deleted, evicted, superseded, abandoned or made history. Its text stays."""


class Grounds(Record, frozen=True):
    by: Text
    reason: Text


class TombstoneEntry(Kind[Facts, Grounds], frozen=True, tag="tombstone"):
    """That an entry was retracted, by whom and why."""


class RemovalFacts(Facts, frozen=True):
    count: int
    ranges: list[tuple[int, int]]  # the first and the last entry of each
    copied: bool = False  # they came from another file, which had removed them


class RemovalEntry(Kind[RemovalFacts, None], frozen=True, tag="removal"):
    """That payloads were erased or pruned or, in a snapshot of format 1 or 2, withheld."""


class ErasureFacts(Facts, frozen=True):
    key: Ours  # a fingerprint of the key that made its marks
    horizon: int  # it has dealt with the copies up to this entry
    whole: bool  # things were named. If not, a text was cut out of them


class Traces(Record, frozen=True):
    held: list[tuple[int, int]]  # the entries that held it, as the first and the last of ranges
    marks: list[Ours]  # keyed fingerprints of its names, and of its sources

    @property
    def seqs(self) -> list[int]:
        return [seq for first, last in self.held for seq in range(first, last + 1)]


class ErasureEntry(Kind[ErasureFacts, Traces], frozen=True, tag="erasure"):
    """How to know an erased thing again: to keep it out, and to find the runs that it reached."""


class Signature(Record, frozen=True):
    signature: Ours


class SignatureEntry(Kind[Facts, Signature], frozen=True, tag="signature"):
    """An SSH signature of the entry before it, in the namespace `agentdb`."""


class BaselineFacts(Facts, frozen=True):
    quality: float | None


class Scores(Record, frozen=True):
    suite: Text
    metrics: Annotated[dict[str, float], Role.OURS]


class BaselineEntry(Kind[BaselineFacts, Scores], frozen=True, tag="baseline"):
    """An agent's scores on a suite, with which later ones are compared."""


class BaseFacts(Facts, frozen=True):
    file: Ours | None
    head: Ours | None


class BaseEntry(Kind[BaseFacts, None], frozen=True, tag="base"):
    """A file that entries were shared or merged from, and its head at the time."""


class ReceiptFacts(Facts, frozen=True):
    file: Ours
    head: Ours
    run: Ours
    spend: Spend
    cost_usd: float | None = None


class Receipt(Record, frozen=True):
    name: Ours  # of the shard's file
    fingerprint: Ours | None = None  # of the task's line, keyed, since the shard may erase it
    digest: Ours | None = None  # format 1 has it without the key


class ReceiptEntry(Kind[ReceiptFacts, Receipt], frozen=True, tag="shard"):
    """From formats 1 and 2: that a cluster's run lies in another file, with its id and head."""
