"""An item is one searchable piece of an entry. Its number holds both."""

from collections.abc import Sequence
from typing import NamedTuple

ORDINAL_BITS = 20
MAX_PIECES = 1 << ORDINAL_BITS


def item_of(entry: int, ordinal: int) -> int:
    return entry << ORDINAL_BITS | ordinal


def parts_of(item: int) -> tuple[int, int]:
    """The entry and the ordinal."""
    return divmod(item, MAX_PIECES)


class Searcher(NamedTuple):
    """Who searches a file that has users."""

    user: str  # their id, or SHARED
    own: Sequence[int]  # those of their own entries that may be found
    pieces: int  # about how many they can see, the shared ones included
