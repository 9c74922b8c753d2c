"""Vector search. Coarse copies in memory pick candidates, which sqlite-vec then measures exactly.

A small index, or the part that a narrow filter leaves, is scanned whole as 8-bit codes. In a large
one, a sign bit for each dimension first chooses the few hundred whose codes are compared.
"""

import hashlib
import os
import random
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentdb.journal import json_list
from agentdb.search.embeddings import Floats, are_unit_length
from agentdb.search.items import ORDINAL_BITS
from agentdb.store import Store
from agentdb.store.faults import damaged_cache

Signs = NDArray[np.uint8]  # a row of packed bits for each vector

BLOCK_BITS = 12
EXACT_UP_TO = 5 << BLOCK_BITS
_SHORTLIST = 400  # at least. It grows with the number wanted, and with the index
_SAMPLED = 16  # one distance in this many is looked at to find the cut-off
_FAR = 1 << 15  # beyond any distance
_NO_ITEM = -1

Rows = NDArray[np.intp]
Words = NDArray[np.uint64]

_SPACE_BITS = 40
_LABEL = np.dtype([("item", "<i8"), ("scale", "<f4")])
_WITH_SIGNS = "vector_blocks LEFT JOIN vector_signs USING (block)"
_OF_ENTRY = f"item >= value << {ORDINAL_BITS} AND item < (value + 1) << {ORDINAL_BITS}"
_CENTRE_BLOCKS = 16  # that are sampled to find the centre


def signs_of(vectors: Floats, centre: Floats) -> Signs:
    """A bit for each dimension. Vectors are centred and rotated first, so each bit halves them."""
    spectrum = np.fft.fft((vectors - centre) * _flips(len(centre)))
    return np.packbits(spectrum.real > spectrum.imag, axis=1)  # the Hartley transform's signs


@cache
def _flips(dimensions: int) -> Floats:
    """A factor of 1 or -1 for each dimension: pseudo-random, and the same on every machine."""
    noise = np.frombuffer(hashlib.shake_128(b"signs").digest(dimensions), np.uint8)
    return np.where(noise & 1, 1, -1).astype(np.float32)


class VectorBlock(NamedTuple):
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
    """The coarse copies in memory. Each block has fixed rows, so one can be replaced alone."""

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
        self._widened: Floats | None = None  # a small index's codes, which multiply faster so

    def put(self, place: int, block: VectorBlock) -> None:
        whole = slice(start := place << BLOCK_BITS, place + 1 << BLOCK_BITS)
        used = slice(start, start + len(block.items))
        self._items[whole], self._widened = _NO_ITEM, None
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
            if not len(items := self._items[rows]):
                return []
            products = self._products(rows, query) * self._scales[rows]
            scores = np.where(items == _NO_ITEM, -np.inf, products)
            best = items[np.argpartition(scores, -count)[-count:]] if count < len(items) else items
            found = set(best.tolist()) - {_NO_ITEM}
            if len(found) >= wanted or count >= len(items):
                return list(found)
            count *= 2  # items with several vectors took up the places

    def _products(self, rows: Rows | slice, query: Floats) -> Floats:
        if not isinstance(rows, slice) or self._end > EXACT_UP_TO:
            return np.asarray(np.einsum("ij,j->i", self._codes[rows], query))
        if self._widened is None:
            self._widened = self._codes[rows].astype(np.float32)
        return np.asarray(np.vecdot(self._widened, query))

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


class Guess(NamedTuple):
    blocks: list[tuple[int, int]]  # the numbers and versions of those that were scanned
    items: list[int]


class VectorIndex:
    def __init__(self, store: Store, space: int) -> None:
        self._store = store
        self._ids = (space << _SPACE_BITS, (space + 1 << _SPACE_BITS) - 1)
        self._block_range = tuple(id >> BLOCK_BITS for id in self._ids)
        self._scan: Scan | None = None
        self._loaded: list[tuple[int, int]] = []  # its blocks' numbers and versions
        self._generation: object = None
        self._locks: dict[int, threading.Lock] = {}

    def add(self, items: Sequence[int], vectors: Floats) -> None:
        """One row of `vectors` for each of `items`; an item may have several."""
        with self._store.transaction():
            last = self._store.value(
                "SELECT max(id) FROM vectors WHERE id BETWEEN ? AND ?", self._ids
            )
            ids = range((last or self._ids[0]) + 1, (last or self._ids[0]) + 1 + len(items))
            rows = zip(ids, items, map(bytes, vectors.astype("<f4", copy=False)), strict=True)
            self._store.write_many("INSERT INTO vectors VALUES (?, ?, ?)", rows)
            self._touch({id >> BLOCK_BITS for id in ids})

    def remove(self, entries: Iterable[int]) -> None:
        """Remove these entries' vectors, whether they are shared or a user's."""
        with self._store.transaction():
            ids = self._store.column(
                "DELETE FROM vectors WHERE id IN "
                f"(SELECT vectors.id FROM json_each(?) CROSS JOIN vectors ON {_OF_ENTRY}) "
                "RETURNING id",
                (json_list(entries),),
            )
            self._touch({id >> BLOCK_BITS for id in ids})

    def remove_damaged(self, dimensions: int) -> None:
        """Remove every vector that no embedder could have given, and the codes of all."""
        with self._store.transaction() as connection:
            sql = "SELECT id, embedding FROM vectors WHERE id BETWEEN ? AND ?"
            damaged = [
                (id,)
                for id, blob in connection.execute(sql, self._ids)
                if len(blob) != 4 * dimensions or not are_unit_length(np.frombuffer(blob, "<f4"))
            ]
            # A text may have several vectors, and gets new ones only if it has none left.
            self._store.write_many(
                "DELETE FROM vectors WHERE item = (SELECT item FROM vectors WHERE id = ?)", damaged
            )
            self._store.write(
                "DELETE FROM vector_blocks WHERE block BETWEEN ? AND ?", self._block_range
            )
            sql = f"SELECT DISTINCT id >> {BLOCK_BITS} FROM vectors WHERE id BETWEEN ? AND ?"
            self._touch({block for (block,) in self._store.rows(sql, self._ids)})

    def seal(self) -> None:
        """Store the codes and signs of every changed block but the last, which is still filling."""
        rows = self._store.rows(
            f"SELECT block, labels IS NULL, centre, centred_at FROM {_WITH_SIGNS} "
            "WHERE block BETWEEN ? AND ? ORDER BY block",
            self._block_range,
        )[:-1]
        centre, centred_at = next((row[2:] for row in rows if row[2]), (None, 0))
        if len(rows) << BLOCK_BITS >= EXACT_UP_TO and len(rows) >= 2 * centred_at:
            centre, centred_at = self._centre_of([row[0] for row in rows]), len(rows)
        for number, is_unsealed, own_centre, own_centred_at in rows:
            if is_unsealed or (own_centre, own_centred_at or 0) != (centre, centred_at):
                self._seal(number, centre, centred_at)

    def guess(self, query: Floats, limit: int, entries: Sequence[int] | None) -> Guess | None:
        """The part of `nearest` that needs no connection, on whatever is loaded."""
        with self._scanning, suppress(ValueError):  # of the wrong length; `nearest` says so
            if self._scan:
                return Guess(self._loaded, self._scan.nearest(query, limit, entries))
        return None

    def nearest(
        self,
        query: Floats,
        limit: int,
        entries: Sequence[int] | None = None,
        guess: Guess | None = None,
    ) -> dict[int, float]:
        """The closest items with their cosines, best first."""
        with self._store.transaction(write=False):
            try:
                with self._scanning:
                    scan = self._refresh()
                    if guess and guess.blocks == self._loaded:
                        candidates = guess.items
                    else:
                        candidates = scan.nearest(query, limit, entries) if scan else []
            except (ValueError, TypeError) as error:  # a row has the wrong length
                raise damaged_cache(self._store.path) from error
            return self._measured(query, "item = value", candidates, limit) if candidates else {}

    def nearest_among(self, query: Floats, limit: int, entries: Sequence[int]) -> dict[int, float]:
        """`nearest`, in time that depends on those entries alone."""
        return self._measured(query, _OF_ENTRY, entries, limit)

    def cosines(self, query: Floats, items: Sequence[int]) -> dict[int, float]:
        """Each item's exact cosine, by its closest vector; best first."""
        return self._measured(query, "item = value", items, -1)

    @property
    def _scanning(self) -> threading.Lock:
        """This process's lock. A forked child needs its own, since the parent's may be held."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _measured(
        self, query: Floats, on: str, values: Sequence[int], limit: int
    ) -> dict[int, float]:
        self._store.load_vector_functions()
        rows = self._store.rows(
            "SELECT item, 1 - min(vec_distance_cosine(embedding, ?)) AS cosine "
            f"FROM json_each(?) CROSS JOIN vectors ON {on} "
            "GROUP BY item ORDER BY cosine DESC NULLS FIRST, item LIMIT ?",
            (query.astype("<f4").tobytes(), json_list(values), limit),
        )
        if any(cosine is None for _, cosine in rows):  # of zeros, or of no numbers
            raise damaged_cache(self._store.path)
        return dict(rows)

    def _centre_of(self, blocks: list[int]) -> bytes | None:
        sampled = map(self._encode, blocks[:: -(-len(blocks) // _CENTRE_BLOCKS)])
        some = [_floats(block)[::8] for block in sampled if len(block.items)]
        return np.vstack(some).mean(axis=0).astype("<f4").tobytes() if some else None

    def _seal(self, number: int, centre: bytes | None, centred_at: int) -> None:
        with self._store.transaction():
            block = self._encode(number)
            labels = np.empty(len(block.items), _LABEL)
            labels["item"], labels["scale"] = block.items, block.scales
            self._store.write(
                "REPLACE INTO vector_blocks VALUES (?, ?, ?, ?)",
                (number, _new_version(), labels.tobytes(), block.codes.tobytes()),
            )
            if centre:
                is_usable = len(centre) == 4 * block.codes.shape[1]  # an empty block has none
                signs = signs_of(_floats(block), np.frombuffer(centre, "<f4")) if is_usable else b""
                self._store.write(
                    "INSERT INTO vector_signs VALUES (?, ?, ?, ?)",
                    (number, centre, centred_at, bytes(signs)),
                )

    def _touch(self, blocks: set[int]) -> None:
        rows = ((block, _new_version()) for block in blocks)
        self._store.write_many("REPLACE INTO vector_blocks (block, version) VALUES (?, ?)", rows)

    def _refresh(self) -> Scan | None:
        """Load the blocks that have changed, whichever process changed them."""
        if (generation := self._store.generation()) == self._generation:
            return self._scan
        sql = "SELECT block, version FROM vector_blocks WHERE block BETWEEN ? AND ? ORDER BY block"
        versions = self._store.rows(sql, self._block_range)
        changed = [
            place for place, row in enumerate(versions) if [row] != self._loaded[place : place + 1]
        ]
        is_outgrown = self._scan is not None and len(versions) > self._scan.blocks
        if is_outgrown or 0 in changed or len(versions) < len(self._loaded):
            self._scan, changed = None, list(range(len(versions)))
        scan, self._scan, self._loaded = self._scan, None, []  # in case a block is damaged
        for place in changed:
            block = self._load(versions[place][0])
            if scan is None and len(block.items):
                scan = Scan(len(versions) + len(versions) // 4, block.codes.shape[1])
            if scan:
                scan.put(place, block)
        self._scan, self._loaded, self._generation = scan, versions, generation
        return scan

    def _load(self, number: int) -> VectorBlock:
        sql = f"SELECT labels, codes, centre, signs FROM {_WITH_SIGNS} WHERE block = ?"
        ((labels, codes, centre, signs),) = self._store.rows(sql, (number,))
        if not labels:
            return self._encode(number)
        fields = np.frombuffer(labels, _LABEL)
        matrix = np.frombuffer(codes, np.int8).reshape(len(fields), -1)
        block = VectorBlock(fields["item"], fields["scale"], matrix)
        if not signs:
            return block
        bits = np.frombuffer(signs, np.uint8).reshape(len(fields), (matrix.shape[1] + 7) // 8)
        return block._replace(centre=np.frombuffer(centre, "<f4"), signs=bits)

    def _encode(self, number: int) -> VectorBlock:
        rows = self._store.rows(
            "SELECT item, embedding FROM vectors WHERE id >= ? AND id < ?",
            (number << BLOCK_BITS, number + 1 << BLOCK_BITS),
        )
        sizes = {len(blob) for _, blob in rows}
        if len(sizes) > 1 or any(size % 4 or not size for size in sizes):
            raise damaged_cache(self._store.path)
        floats = np.frombuffer(b"".join(blob for _, blob in rows), "<f4")
        matrix = floats.reshape(len(rows), -1 if rows else 1)
        if not are_unit_length(matrix).all():
            raise damaged_cache(self._store.path)
        return VectorBlock(np.array([item for item, _ in rows], np.int64), *quantise(matrix))


def _floats(block: VectorBlock) -> Floats:
    return block.codes * block.scales[:, None]


def _new_version() -> int:
    return random.SystemRandom().getrandbits(62)
