"""What a PDF page shows by position alone: a raised sign, or a line through words."""

from bisect import bisect_left, bisect_right
from math import hypot
from typing import Any, NamedTuple

from agentdb.search.formats.shown import run_together, styled

_STROKES = (b"S", b"s", b"f", b"F", b"f*", b"B", b"B*", b"b", b"b*")
_SHOWS = (b"Tj", b"TJ")
_THICKEST = 1.5  # points, of a line


class _Piece(NamedTuple):
    text: str
    x: float
    y: float
    size: float


class _Line(NamedTuple):
    y: float
    left: float
    right: float


class Layout:
    def __init__(self, page: Any) -> None:
        self._pieces: list[_Piece] = []
        self._lines: list[_Line] = []
        self._path: list[list[tuple[float, float]]] = [[]]  # the points of each of its figures
        self._start: tuple[float, float] | None = None  # of the piece that is being written
        self._text: str = page.extract_text(
            visitor_text=self._see_text, visitor_operand_before=self._see_command
        )

    @property
    def text(self) -> str:
        parts, done, line = [], 0, None  # `line` is the last piece that was not raised
        for piece in self._pieces:
            if (start := self._text.find(words := piece.text.strip(), done)) < 0:
                continue
            gap, done = self._text[done:start], start + len(words)
            is_raised = line is not None and "\n" not in gap + words and _is_raised(piece, line)
            parts += [gap, styled(words, raised=is_raised)]
            line = line if is_raised else piece
        return run_together([*parts, self._text[done:]])

    @property
    def seems_struck(self) -> bool:
        """Where letters end is not known, so neither is which of them."""
        lines = sorted(self._lines)
        for text, x, y, size in self._pieces:
            first = bisect_left(lines, y + 0.18 * size, key=lambda line: line.y)
            last = bisect_right(lines, y + 0.45 * size, key=lambda line: line.y)
            end = x + 0.45 * size * len(text.strip().partition("\n")[0])
            for line in lines[first : min(last, first + 100)]:
                if line.left > x - size and min(line.right, end) - max(line.left, x) > size:
                    return True
        return False

    def _see_text(self, text: str, page: Any, own: Any, _font: Any, size: float) -> None:
        """pypdf may give the position from before the move to the piece."""
        start, self._start = self._start or _placed(own[4], own[5], page), None
        if text.strip():
            scale = hypot(own[2], own[3]) * hypot(page[2], page[3])
            self._pieces.append(_Piece(text, *start, size * scale))

    def _see_command(self, name: bytes, operands: Any, page: Any, own: Any) -> None:
        if name in _SHOWS:
            self._start = self._start or _placed(own[4], own[5], page)
        elif name in (b"m", b"l", b"re", b"c"):
            numbers = [float(n) for n in operands if isinstance(n, int | float)]
            if name == b"re" and len(numbers) == 4:
                numbers[2:] = numbers[0] + numbers[2], numbers[1] + numbers[3]
            self._path += [[]] if name in (b"m", b"re") else []
            pairs = zip(numbers[::2], numbers[1::2], strict=False)
            self._path[-1] += [_placed(x, y, page) for x, y in pairs]
        elif name in _STROKES or name == b"n":
            for figure in filter(None, self._path) if name != b"n" else ():
                xs, ys = zip(*figure, strict=True)
                if max(ys) - min(ys) <= _THICKEST:
                    self._lines.append(_Line((max(ys) + min(ys)) / 2, min(xs), max(xs)))
            self._path = [[]]


def _placed(x: float, y: float, matrix: Any) -> tuple[float, float]:
    a, b, c, d, e, f = matrix
    return a * x + c * y + e, b * x + d * y + f


def _is_raised(piece: _Piece, line: _Piece) -> bool:
    """A drawing's labels stand at any height too, but are longer, or far off."""
    is_small = piece.size < 0.9 * line.size and len(piece.text.split()) < 3
    is_next = 0 < piece.x - line.x < line.size * (len(line.text) + 2)
    return is_small and is_next and 0.15 * line.size < piece.y - line.y < 0.7 * line.size
