"""How text says what a page shows by other means, and how a reader says that it cannot."""

import re
from collections.abc import Callable, Iterable

from agentdb.base.text import one_line

Doubt = Callable[[str], None]  # is told why a file may not have been read whole, or rightly
# What encloses such text until `run_together`. Unicode keeps these codes for programs' own use.
STRUCK, RAISED, LOWERED = ("\ufdd0", "\ufdd1"), ("\ufdd2", "\ufdd3"), ("\ufdd4", "\ufdd5")
_MOVED = re.compile("([\ufdd2\ufdd4])([^\ufdd2-\ufdd5]*+)[\ufdd3\ufdd5]?")
_ALWAYS_RAISED = re.compile(r"\d(?:st|nd|rd|th)\W*|.?[\u00ae\u2122\u00b0]\W*")
_LEFT_OVER = str.maketrans(dict.fromkeys(STRUCK, "~~") | dict.fromkeys(RAISED + LOWERED, ""))


class Unreadable(Exception):
    """Why a file is skipped."""


def too_large(limit: int) -> Unreadable:
    return Unreadable(f"unpacked, it is over the limit of {limit:,} bytes (limits.fileBytes)")


def styled(text: str, *, struck: bool = False, raised: bool = False, lowered: bool = False) -> str:
    """A piece for `run_together`."""
    for (opening, closing), applies in ((RAISED, raised), (LOWERED, lowered), (STRUCK, struck)):
        text = opening + text + closing if applies and text.strip() else text
    return text


def run_together(pieces: Iterable[str]) -> str:
    """A word that is struck out or raised in two pieces is still one word."""
    text = "".join(pieces)
    if text.isascii():
        return text
    for opening, closing in (STRUCK, RAISED, LOWERED):
        text = text.replace(closing + opening, "").replace(opening + closing, "")
    return _MOVED.sub(_off_the_line, text).translate(_LEFT_OVER)


def _off_the_line(moved: re.Match[str]) -> str:
    """Its digits never join those on the line. H2O and 21st stay one word each."""
    text, before = moved[2], moved.string[moved.start() - 1 : moved.start()]
    if not text.strip() or (moved[1] == LOWERED[0] and not before.isdigit()):
        return text
    if _ALWAYS_RAISED.fullmatch(before + text):
        return text
    sign = "^" if moved[1] == RAISED[0] else "_"
    if re.search(r"\w ?[-+\u2212/] ?\w", text):
        return f"{sign}({text})"
    return sign + text + " " * moved.string[moved.end() : moved.end() + 1].isdigit()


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
