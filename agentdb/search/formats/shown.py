"""How text says what a page shows by other means, and how a reader says that it cannot."""

from collections.abc import Callable, Iterable

from agentdb.base.text import one_line

Doubt = Callable[[str], None]  # is told why a file may not have been read whole, or rightly
STRUCK, RAISED = "~~", "^"


class Unreadable(Exception):
    """Why a file is skipped."""


def too_large(limit: int) -> Unreadable:
    return Unreadable(f"unpacked, it is over the limit of {limit:,} bytes (limits.fileBytes)")


def styled(text: str, *, struck: bool = False, raised: bool = False) -> str:
    if not text.strip():
        return text
    text = RAISED + text if raised else text
    return f"{STRUCK}{text}{STRUCK}" if struck else text


def run_together(pieces: Iterable[str]) -> str:
    """A word that is struck out in two pieces is still one word."""
    return "".join(pieces).replace(STRUCK * 2, "")


def box(*, is_ticked: bool) -> str:
    return "[x] " if is_ticked else "[ ] "


def row_of(cells: Iterable[str]) -> str:
    return " | ".join(map(one_line, cells)).rstrip(" |")


def numeral(number: int, kind: str) -> str:
    """`kind` is how 1 is written: 1, a, A, i or I."""
    if kind in "aA" and 0 < number < 1000:
        letters = chr(ord("a") + (number - 1) % 26) * ((number - 1) // 26 + 1)
    elif kind in "iI" and 0 < number < 4000:
        places = zip(f"{number:04}", ("m  ", "cdm", "xlc", "ivx"), strict=True)
        shapes = ["", "0", "00", "000", "01", "1", "10", "100", "1000", "02"]
        letters = "".join(signs[int(n)] for digit, signs in places for n in shapes[int(digit)])
    else:
        return str(number)
    return letters.upper() if kind.isupper() else letters
