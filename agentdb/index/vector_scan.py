"""Coarse copies of an index's vectors, in memory, from which candidates are picked.

A small index, or the part that a narrow filter leaves, is scanned whole as 8-bit codes. In a large
one, sign bits first choose the few hundred whose codes are compared.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentdb.index.items import ORDINAL_BITS
from agentdb.index.signs import Signs, signs_of
from agentdb.models.vectors import Floats

BLOCK_BITS = 12
EXACT_UP_TO = 5 << BLOCK_BITS
_SHORTLIST = 400  # at least. It grows with the number wanted, and with the index
_SAMPLED = 16  # one distance in this many is looked at to find the cut-off
_FAR = 1 << 15  # beyond any distance
_NO_ITEM = -1

Rows = NDArray[np.intp]
Words = NDArray[np.uint64]


class Block(NamedTuple):
    items: NDArray[np.int64]
    scales: Floats
    codes: NDArray[np.int8]
    centre: Floats | None = None
    signs: Signs | None = None


def quantise(vectors: Floats) -> tuple[Floats, NDArray[np.int8]]:
    scales = np.abs(vectors).max(axis=1) / np.float32(127)
    return scales, np.rint(vectors / scales[:, None]).astype(np.int8)


def _as_words(signs: Signs) -> Words:
    """A column of 64-bit words for each vector, so that numpy compares whole rows at once."""
    padded = np.zeros((len(signs), -(-signs.shape[1] // 8) * 8), np.uint8)
    padded[:, : signs.shape[1]] = signs
    return np.ascontiguousarray(padded.view(np.uint64).T)


class Scan:
    """Each block has rows of its own, so one can change without the others being copied."""

    def __init__(self, blocks: int, dimensions: int) -> None:
        self.blocks = blocks
        rows = blocks << BLOCK_BITS
        self._items = np.full(rows, _NO_ITEM, np.int64)
        self._scales = np.zeros(rows, np.float32)
        self._codes = np.zeros((rows, dimensions), np.int8)
        self._signs: dict[int, tuple[slice, Words]] = {}  # by block: its rows, and their signs
        self._unsigned: dict[int, slice] = {}
        self._centre: Floats | None = None
        self._end = 0

    def put(self, place: int, block: Block) -> None:
        whole = slice(start := place << BLOCK_BITS, place + 1 << BLOCK_BITS)
        used = slice(start, start + len(block.items))
        self._items[whole] = _NO_ITEM
        self._signs.pop(place, None)
        self._unsigned.pop(place, None)
        if not len(block.items):
            return
        if block.codes.shape[1] != self._codes.shape[1]:
            raise ValueError("a block has other dimensions")
        self._items[used], self._scales[used], self._codes[used] = block[:3]
        self._end = max(self._end, used.stop)
        if block.centre is None or block.signs is None:
            self._unsigned[place] = used
            return
        if self._centre is None or not np.array_equal(block.centre, self._centre):
            # Signs around different centres cannot be compared.
            self._unsigned |= {other: rows for other, (rows, _) in self._signs.items()}
            self._signs, self._centre = {}, block.centre
        self._signs[place] = (used, _as_words(block.signs))

    def nearest(self, query: Floats, wanted: int, entries: Sequence[int] | None) -> list[int]:
        """Items among which the `wanted` nearest are very likely to be."""
        allowed = None
        if entries is not None:
            allowed = np.isin(self._items[: self._end] >> ORDINAL_BITS, entries)
        count = wanted + 5 + wanted // 8  # some more, for the rounding in the codes
        while True:
            rows = self._shortlist(query, count, allowed)
            items, code = self._items[rows], quantise(query[None])[1][0]
            if not len(items):
                return []
            products = np.einsum("ij,j->i", self._codes[rows], code.astype(np.float32))
            scores = np.where(items == _NO_ITEM, -np.inf, products * self._scales[rows])
            best = items[np.argpartition(scores, -count)[-count:]] if count < len(items) else items
            found = set(best.tolist()) - {_NO_ITEM}
            if len(found) >= wanted or count >= len(items):
                return list(found)
            count *= 2  # items with several vectors took up the places

    def _shortlist(
        self, query: Floats, count: int, allowed: NDArray[np.bool_] | None
    ) -> Rows | slice:
        size = self._end if allowed is None else int(np.count_nonzero(allowed))
        length = max(_SHORTLIST + 12 * count, size // 160)
        if self._centre is None or size <= max(EXACT_UP_TO, 2 * length):
            return slice(self._end) if allowed is None else np.flatnonzero(allowed)
        asked = _as_words(signs_of(query[None], self._centre))
        distances = np.full(self._end, _FAR, np.uint16)
        for signed, words in self._signs.values():
            np.bitwise_count(words ^ asked).sum(axis=0, dtype=np.uint16, out=distances[signed])
        if allowed is not None:
            distances[~allowed] = _FAR
        cutoff = np.partition(distances[::_SAMPLED], length // _SAMPLED)[length // _SAMPLED]
        near = np.flatnonzero(distances <= min(cutoff, _FAR - 1))
        if len(near) < length // 2:  # the sample misled
            near = np.argpartition(distances, length)[:length]
            near = near[distances[near] < _FAR]
        rows = np.concatenate(
            [near, *(np.arange(s.start, s.stop) for s in self._unsigned.values())]
        )
        return rows if allowed is None else rows[allowed[rows]]
