"""Where a run took place, and what it did to the files there."""

from agentdb.base.records import Record
from agentdb.base.roles import Ours, Text
from agentdb.journal.kinds.entry import Facts, Kind

BINARY = "binary"


class FileVersion(Record, frozen=True):
    mode: int  # as `stat` gives it
    text: Text | None = None  # of a link: its target. None if the file was too large to keep
    encoding: Ours = "utf-8"  # "binary": each character stands for one byte


class Change(Record, frozen=True):
    path: Text  # from the project's folder, with forward slashes
    before: FileVersion | None = None
    after: FileVersion | None = None
    new_folders: int = (
        0  # how many of the folders around it, from the inside, were not there before
    )
    written: bool = False  # by a file tool. What a command leaves, it may have moved there


class ChangeEntry(Kind[Facts, Change], frozen=True, tag="change"):
    """That a run has `created`, `edited` or `deleted` a file of the project."""


class Surroundings(Record, frozen=True):
    folders: dict[str, Text]  # the project's, its repository's, the home and the temporary one
    platform: dict[str, Text]  # its name, its version and the like
    utc_offset: int  # in seconds
    commit: Ours | None = None  # git's HEAD
    branch: Text | None = None
    remotes: tuple[Text, ...] = ()  # their names


class SurroundingsEntry(Kind[Facts, Surroundings], frozen=True, tag="surroundings"):
    """Where another program was started. Its requests may differ by that in a replay."""
