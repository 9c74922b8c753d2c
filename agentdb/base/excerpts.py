"""Show how two texts differ, in a few words."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import accumulate, groupby, takewhile
from typing import NamedTuple

_LONGEST_WORD = 40  # a longer one is taken in pieces
_WORD = re.compile(rf"[^\s,]{{1,{_LONGEST_WORD}}},?[^\S\n]*|\n|,|[^\S\n]+")
_REST_OF_A_WORD = re.compile(rf"[^\s,]{{0,{_LONGEST_WORD}}}(?:[\s,]|\Z)")
_LINE = re.compile(r".*\n|.+")
_ESCAPES = str.maketrans({"\n": "\\n", "\r": "\\r"})
_AROUND, _MOST_AROUND = 8, 80  # on either side: words, and characters
_WINDOW, _MOST_SHOWN = 400, 60  # words


class Piece(NamedTuple):
    text: str
    is_changed: bool = False


class Place(NamedTuple):
    """Where two texts differ, as one line of either. It is empty for one that has nothing there."""

    line: int  # of the first text, from 1
    old: list[Piece]
    new: list[Piece]


def changed_words(left: str, right: str) -> Iterator[Place]:
    old, new = _LINE.findall(left), _LINE.findall(right)
    for tag, start, end, other_start, other_end in SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            blocks = ["".join(old[start:end]), "".join(new[other_start:other_end])]
            # The last line's end is left out, unless the difference lies there.
            if all(block.endswith("\n") and block != "\n" for block in blocks if block):
                blocks = [block.removesuffix("\n") for block in blocks]
            yield from _in_a_block(blocks[0], blocks[1], start + 1)


def _in_a_block(left: str, right: str, line: int) -> Iterator[Place]:
    """Comparing takes quadratic time, so it goes from one difference to the next, in windows."""
    # Without their common end, a change that is longer than a window cannot put the rest askew.
    tail = _common_end(left, right)
    after = _WORD.findall(tail)
    old, new = (_WORD.findall(text.removesuffix(tail)) + after[:_AROUND] for text in (left, right))
    at = other_at = 0
    while at < len(old) or other_at < len(new):
        windows = old[at : at + _WINDOW], new[other_at : other_at + _WINDOW]
        groups = SequenceMatcher(None, *windows, autojunk=False).get_grouped_opcodes(_AROUND)
        if (group := None if windows[0] == windows[1] else next(iter(groups), None)) is None:
            at, other_at = at + _WINDOW - _AROUND, other_at + _WINDOW - _AROUND
            continue
        spans = [(at + start, at + end, tag != "equal") for tag, start, end, _, _ in group]
        others = [
            (other_at + start, other_at + end, tag != "equal") for tag, _, _, start, end in group
        ]
        first_change = next(start for start, _, is_changed in spans if is_changed)
        goes_on = len(after) > _AROUND
        yield Place(
            line + old[:first_change].count("\n"),
            _excerpt(old, spans, goes_on),
            _excerpt(new, others, goes_on),
        )
        at, other_at = spans[-1][1], others[-1][1]


def _common_end(left: str, right: str) -> str:
    """From the start of a word on, if there is one near."""
    pairs = zip(reversed(left), reversed(right), strict=False)
    tail = left[len(left) - sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs)) :]
    rest = _REST_OF_A_WORD.match(tail)
    return tail[rest.end() :] if rest else tail


def _excerpt(words: list[str], spans: list[tuple[int, int, bool]], goes_on: bool) -> list[Piece]:
    """A span is the start and the end of some words, and whether they are changed."""
    shown = [
        Piece(word, is_changed)
        for start, end, is_changed in spans
        for word in words[start:end] or [""]  # where only the other text has words
    ]
    has_start, has_end = spans[0][0] == 0, spans[-1][1] == len(words) and not goes_on
    if too_many := _beyond_reach(shown):
        shown, has_start = shown[too_many:], False
    if too_many := _beyond_reach(shown[::-1]):
        shown, has_end = shown[:-too_many], False
    if len(shown) > 2 * _MOST_SHOWN:
        shown[_MOST_SHOWN:-_MOST_SHOWN] = [Piece(" ... ")]
    shown = [*([] if has_start else [Piece("...")]), *shown, *([] if has_end else [Piece("...")])]
    stretches = groupby((piece for piece in shown if piece.text), lambda piece: piece.is_changed)
    return [
        Piece("".join(piece.text for piece in alike).translate(_ESCAPES), is_changed)
        for is_changed, alike in stretches
    ]


def _beyond_reach(words: list[Piece]) -> int:
    """How many of the first words are too far from a change, as in a script without spaces."""
    same = [len(word.text) for word in takewhile(lambda word: not word.is_changed, words)]
    return sum(distance > _MOST_AROUND for distance in accumulate(reversed(same)))
