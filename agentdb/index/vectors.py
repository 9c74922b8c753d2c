"""Nearest vectors: a SIMD scan of 8-bit codes picks candidates, and sqlite-vec measures them."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numkong
import numpy as np
from numpy.typing import NDArray

from agentdb.index.items import ORDINAL_BITS, item_of
from agentdb.journal import json_list
from agentdb.models.vectors import Floats, are_unit_length
from agentdb.store import Store
from agentdb.store.faults import damaged_cache

_SPACE_BITS = 40
_BLOCK_BITS = 12
_LABEL = np.dtype([("item", "<i8"), ("scale", "<f4")])
_SPARE_CANDIDATES = 12  # beyond twice the number wanted, for the rounding in the codes


class _Block(NamedTuple):
    version: int
    items: NDArray[np.int64]
    scales: Floats
    codes: NDArray[np.int8]


class VectorIndex:
    def __init__(self, store: Store, space: int) -> None:
        self._store = store
        self._ids = (space << _SPACE_BITS, (space + 1 << _SPACE_BITS) - 1)
        self._block_range = tuple(id >> _BLOCK_BITS for id in self._ids)
        self._blocks: dict[int, _Block] = {}
        self._items = np.empty(0, np.int64)  # of all blocks, in order, like `_scales`
        self._scales = np.empty(0, np.float32)
        self._generation: tuple[int, ...] | None = None

    def add(self, items: Sequence[int], vectors: Floats) -> None:
        """One row of `vectors` for each of `items`; an item may have several."""
        with self._store.transaction():
            last = self._store.value(
                "SELECT max(id) FROM vectors WHERE id BETWEEN ? AND ?", self._ids
            )
            ids = range((last or self._ids[0]) + 1, (last or self._ids[0]) + 1 + len(items))
            rows = zip(ids, items, map(bytes, vectors.astype("<f4", copy=False)), strict=True)
            self._store.write_many("INSERT INTO vectors VALUES (?, ?, ?)", rows)
            self._touch({id >> _BLOCK_BITS for id in ids})

    def remove(self, entry: int) -> None:
        with self._store.transaction():
            rows = self._store.rows(
                "DELETE FROM vectors WHERE item >= ? AND item < ? RETURNING id",
                (item_of(entry, 0), item_of(entry + 1, 0)),
            )
            self._touch({id >> _BLOCK_BITS for (id,) in rows})

    def remove_orphans(self) -> None:
        """Those whose entry has lost its payload."""
        with self._store.transaction():
            rows = self._store.rows(
                "DELETE FROM vectors WHERE id BETWEEN ? AND ? AND NOT EXISTS "
                f"(SELECT 1 FROM payloads WHERE seq = item >> {ORDINAL_BITS}) RETURNING id",
                self._ids,
            )
            self._touch({id >> _BLOCK_BITS for (id,) in rows})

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
            sql = f"SELECT DISTINCT id >> {_BLOCK_BITS} FROM vectors WHERE id BETWEEN ? AND ?"
            self._touch({block for (block,) in self._store.rows(sql, self._ids)})

    def seal(self) -> None:
        """Store the codes of every changed block but the last, which is still filling."""
        unsealed = self._store.rows(
            "SELECT block FROM vector_blocks WHERE labels IS NULL AND block >= ?1 "
            "AND block < (SELECT max(block) FROM vector_blocks WHERE block <= ?2)",
            self._block_range,
        )
        for (number,) in unsealed:
            with self._store.transaction():
                block = self._encode(number, 0)
                labels = np.empty(len(block.items), _LABEL)
                labels["item"], labels["scale"] = block.items, block.scales
                self._store.write(
                    "UPDATE vector_blocks SET labels = ?, codes = ? WHERE block = ?",
                    (labels.tobytes(), block.codes.tobytes(), number),
                )

    def nearest(
        self, query: Floats, limit: int, entries: Sequence[int] | None = None
    ) -> dict[int, float]:
        """The closest items with their cosines, best first."""
        with self._store.transaction(write=False):
            try:
                self._refresh()
                code = _quantise(query[None])[1]
                products = [_dots(block.codes, code) for block in self._blocks.values()]
            except (ValueError, TypeError) as error:  # a row has the wrong length
                raise damaged_cache(self._store.path) from error
            if not len(self._items):
                return {}
            scores, items = np.concatenate(products) * self._scales, self._items
            if entries is not None:
                allowed = np.isin(items >> ORDINAL_BITS, entries)
                scores, items = scores[allowed], items[allowed]
            count = 2 * limit + _SPARE_CANDIDATES
            while len(candidates := _best(items, scores, count)) < limit and count < len(items):
                count *= 4  # items with several vectors took up the places
            return dict(list(self.cosines(query, candidates).items())[:limit])

    def nearest_among(self, query: Floats, limit: int, entries: Sequence[int]) -> dict[int, float]:
        """`nearest`, in time that depends on those entries alone."""
        of_entry = f"item >= value << {ORDINAL_BITS} AND item < (value + 1) << {ORDINAL_BITS}"
        return self._measured(query, of_entry, entries, limit)

    def cosines(self, query: Floats, items: Sequence[int]) -> dict[int, float]:
        """Each item's exact cosine, by its closest vector; best first."""
        return self._measured(query, "item = value", items, -1)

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

    def _touch(self, blocks: set[int]) -> None:
        rows = ((block, random.SystemRandom().getrandbits(62)) for block in blocks)
        self._store.write_many("REPLACE INTO vector_blocks (block, version) VALUES (?, ?)", rows)

    def _refresh(self) -> None:
        """Load the blocks that have changed, whichever process changed them."""
        versions = None
        if (generation := self._store.generation()) != self._generation:
            versions = self._store.rows(
                "SELECT block, version FROM vector_blocks WHERE block BETWEEN ? AND ?",
                self._block_range,
            )
        if versions is not None and versions != [(n, b.version) for n, b in self._blocks.items()]:
            self._blocks = {number: self._load(number, version) for number, version in versions}
            blocks = self._blocks.values()
            self._items = np.concatenate([self._items[:0], *(block.items for block in blocks)])
            self._scales = np.concatenate([self._scales[:0], *(block.scales for block in blocks)])
        self._generation = generation

    def _load(self, number: int, version: int) -> _Block:
        if (loaded := self._blocks.get(number)) and loaded.version == version:
            return loaded
        sql = "SELECT labels, codes FROM vector_blocks WHERE block = ?"
        ((labels, codes),) = self._store.rows(sql, (number,))
        if not labels:
            return self._encode(number, version)
        fields = np.frombuffer(labels, _LABEL)
        matrix = np.frombuffer(codes, np.int8).reshape(len(fields), -1)
        return _Block(version, fields["item"], fields["scale"], matrix)

    def _encode(self, number: int, version: int) -> _Block:
        rows = self._store.rows(
            "SELECT item, embedding FROM vectors WHERE id >= ? AND id < ?",
            (number << _BLOCK_BITS, number + 1 << _BLOCK_BITS),
        )
        sizes = {len(blob) for _, blob in rows}
        if len(sizes) > 1 or any(size % 4 or not size for size in sizes):
            raise damaged_cache(self._store.path)
        floats = np.frombuffer(b"".join(blob for _, blob in rows), "<f4")
        matrix = floats.reshape(len(rows), -1 if rows else 1)
        if not are_unit_length(matrix).all():
            raise damaged_cache(self._store.path)
        return _Block(version, np.array([item for item, _ in rows], np.int64), *_quantise(matrix))


def _quantise(vectors: Floats) -> tuple[Floats, NDArray[np.int8]]:
    scales = np.abs(vectors).max(axis=1) / np.float32(127)
    return scales, np.rint(vectors / scales[:, None]).astype(np.int8)


def _dots(codes: NDArray[np.int8], query: NDArray[np.int8]) -> Floats:
    if not len(codes):
        return np.empty(0, np.float32)
    return np.asarray(numkong.dot(codes, query[0], out_dtype="float32")).reshape(-1)


def _best(items: NDArray[np.int64], scores: Floats, count: int) -> list[int]:
    if count < len(items):
        items = items[np.argpartition(scores, -count)[-count:]]
    return list(set(items.tolist()))
