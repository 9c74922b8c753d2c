"""Show how two texts differ, in a few words."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher

_WORD = re.compile(r"[^\s,]{1,40},?[^\S\n]*|\n|,|[^\S\n]+")
_AROUND = 8  # words on either side
_WINDOW, _MOST_SHOWN = 400, 60  # words


def changed_words(left: str, right: str) -> Iterator[tuple[str, str]]:
    """Each place at which they differ, as one line of either."""
    old, new = left.split("\n"), right.split("\n")
    for tag, start, end, other_start, other_end in SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            blocks = ("\n".join(old[start:end]), "\n".join(new[other_start:other_end]))
            yield from _in_a_block(*map(_WORD.findall, blocks))


def _in_a_block(old: list[str], new: list[str]) -> Iterator[tuple[str, str]]:
    """Comparing takes quadratic time, so it goes from one difference to the next, in windows."""
    at = other_at = 0
    while at < len(old) or other_at < len(new):
        windows = old[at : at + _WINDOW], new[other_at : other_at + _WINDOW]
        groups = SequenceMatcher(None, *windows, autojunk=False).get_grouped_opcodes(_AROUND)
        if (group := None if windows[0] == windows[1] else next(iter(groups), None)) is None:
            at, other_at = at + _WINDOW - _AROUND, other_at + _WINDOW - _AROUND
            continue
        start, other_start = at + group[0][1], other_at + group[0][3]
        at, other_at = at + group[-1][2], other_at + group[-1][4]
        yield _excerpt(old, start, at), _excerpt(new, other_start, other_at)


def _excerpt(words: list[str], start: int, end: int) -> str:
    shown = words[start:end]
    if len(shown) > 2 * _MOST_SHOWN:
        shown[_MOST_SHOWN:-_MOST_SHOWN] = [" ... "]
    text = "".join(shown).replace("\n", "\\n")
    return f"{'...' if start else ''}{text}{'...' if end < len(words) else ''}"
