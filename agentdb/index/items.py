"""An item is one searchable piece of an entry. Its number holds both."""

ORDINAL_BITS = 20
MAX_PIECES = 1 << ORDINAL_BITS


def item_of(entry: int, ordinal: int) -> int:
    return entry << ORDINAL_BITS | ordinal


def parts_of(item: int) -> tuple[int, int]:
    """The entry and the ordinal."""
    return divmod(item, MAX_PIECES)
