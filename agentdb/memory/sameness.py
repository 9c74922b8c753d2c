"""Whether two memories are the same statement."""

import hashlib

from agentdb.base.text import one_line

_UNIT_LETTERS = 3  # up to here, as in Mb and MB, any difference of case may be one of meaning


def fingerprint_of(text: str) -> str:
    """The same for texts that differ only in case, spacing and a final full stop."""
    return hashlib.sha256(one_line(text.casefold()).rstrip(".!").encode()).hexdigest()[:32]


def says_the_same(one: str, other: str) -> bool:
    """For texts with the same fingerprint. Only the case of plain words may differ."""
    pairs = zip(one.rstrip(".! \n").split(), other.rstrip(".! \n").split(), strict=False)
    return all(a == b or _is_plain(a, b, is_first=n == 0) for n, (a, b) in enumerate(pairs))


def _is_plain(a: str, b: str, *, is_first: bool) -> bool:
    letters = a.strip(",;:\"'()")
    if not (letters.isalpha() and a[1:] == b[1:]):
        return False
    return is_first or len(letters) > _UNIT_LETTERS
