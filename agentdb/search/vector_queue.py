"""The entries that wait for their vectors, and when they get them: at once, later or on demand."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from agentdb.errors import AgentDBError, ModelUnavailableError
from agentdb.host import Host
from agentdb.journal import json_list
from agentdb.journal.users import SHARED, owner_of
from agentdb.search.backlog import Backlog, Piece, delaying_forks
from agentdb.search.items import item_of, parts_of
from agentdb.search.models import Models
from agentdb.search.pin import EmbedderPin, check_pin, measured_pin, pin_embedder, require_usable
from agentdb.store import Store

if TYPE_CHECKING:
    from agentdb.search.embeddings import Embedder, Floats
    from agentdb.search.vectors import VectorIndex

DOCUMENTS, MEMORIES = 0, 1  # the spaces

_BATCH = 64  # pieces embedded between two commits
MOST_ON_DEMAND = 500  # memories that a search embeds for itself
_BEST_ON_DEMAND = 30  # or else so many of the best matches of its keywords
_DELAY_SECONDS = 0.05  # before the thread begins, so that it takes several runs' entries at once
_STORE_SECONDS = 1.0  # between two commits of what it has made


class Embeddable(NamedTuple):
    name: str  # of the entry, for people
    pieces: list[list[str]]  # for each piece, the texts whose vectors stand for it


Pieces = Callable[[int], Embeddable]


class VectorQueue:
    def __init__(
        self,
        store: Store,
        host: Host,
        models: Models,
        space: int,
        pieces: Pieces,
        vectors: "Callable[[bool], VectorIndex]",
    ) -> None:
        """`vectors` gives the index of users' own entries if it is passed True, else the shared."""
        self._store = store
        self._host = host
        self._models = models
        self._space = space
        self._pieces = pieces
        self._vectors = vectors
        self._backlog = Backlog(self._make_pending, self.finish)
        self._made: set[int] = set()  # the entries that the thread is through with
        self._stored_at = 0.0
        self._is_owed = False  # this handle must store all vectors before it closes
        self._is_put_off = False  # it makes them only while runs wait
        self._has_told = False  # that searches lack vectors
        self._waits: set[object] = set()

    def pending(self) -> int:
        sql = "SELECT count(*) FROM unembedded WHERE space = ?"
        return int(self._store.value(sql, (self._space,)))

    def embed_pending(self) -> int:
        """Returns how many entries got their vectors. It commits as it goes, so it can resume."""
        done = embedded = 0
        if self._has_pending() and (embedder := self._models.embedder):
            total = self.pending()
            try:
                pin = pin_embedder(self._store, embedder)
                last = 0
                while batch := self._next_batch(last):
                    self._host.listener.progress("Embedding", done, max(total, done + 1))
                    embedded += self._embed(embedder, pin, batch)
                    done, last = done + len(batch), max(batch)
            except ModelUnavailableError as error:
                self._models.lose_embedder(error)
            self._host.listener.progress("Embedding", done, done)
            self._vectors(False).seal()
        return embedded

    def embed_later(self) -> None:
        """Leave what is pending to the thread, and store what that has made meanwhile."""
        if not self._models.may_embed:
            return
        self._is_owed = True
        if time.monotonic() - self._stored_at > _STORE_SECONDS:
            self.store_held()
        self._backlog.start(_DELAY_SECONDS)

    def put_off(self) -> None:
        """From now on, the thread embeds what is pending whenever a run is `waiting`."""
        self._is_put_off = True

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a call of a model, during which a core is free."""
        if self._is_put_off:
            self.store_held()
            self._waits.add(wait := object())
            self._backlog.start(_DELAY_SECONDS)
            try:
                yield
            finally:
                self._waits.discard(wait)
        else:
            yield

    def finish(self) -> None:
        """Before closing: end the thread, and store what it has made and all that is owed."""
        self._backlog.stop()
        is_owed, self._is_owed = self._is_owed, False
        is_put_off, self._is_put_off = self._is_put_off, False
        try:
            if is_owed or is_put_off:
                with self._store.call():
                    (self.embed_pending if is_owed else self.store_held)()
        except AgentDBError as error:
            self._host.notice_once(f"The latest texts were left without vectors. {error}")

    def store_held(self) -> None:
        """Store the vectors that the thread and searches have made. It makes none."""
        if not (items := self._backlog.items()) or not (embedder := self._models.embedder):
            return
        self._stored_at, self._made = time.monotonic(), set()
        pin = pin_embedder(self._store, embedder)
        with self._store.transaction():
            entries = self._pending_among(list({parts_of(item)[0] for item in items}))
            self._embed(embedder, pin, {e: self._pieces(e) for e in entries}, only_held=True)
        self._backlog.drop(items)
        self._vectors(False).seal()

    def on_demand(
        self,
        embedder: "Embedder",
        entries: Sequence[int] | None,
        user: str | None,
        matched: Sequence[int],
    ) -> "dict[int, Floats]":
        """By item, the vectors that a search among `entries` needs and the file still lacks."""
        if not self._has_pending():
            return {}
        with self._store.transaction(write=False):
            waiting = self._pending_among(entries, user)
            if self._space == MEMORIES and len(waiting) <= MOST_ON_DEMAND:
                pieces = self._lacking({entry: self._pieces(entry) for entry in waiting})
            else:
                pieces = self._lacking_of(matched[:_BEST_ON_DEMAND], set(waiting))
                if waiting and not (self._is_put_off or self._has_told):
                    self._has_told = True
                    self._host.notice_once(
                        f"{len(waiting):,} indexed texts have no vectors yet, so only keywords "
                        "find them. Run `agentdb reindex`."
                    )
        matrices = self._backlog.vectors(embedder, pieces)
        return {piece.item: matrix for piece, matrix in zip(pieces, matrices, strict=True)}

    def _lacking_of(self, items: Sequence[int], pending: set[int]) -> list[Piece]:
        read, pieces = cache(self._pieces), []
        for entry, ordinal in map(parts_of, items):
            if entry in pending and not self._has_vector(entry, ordinal):
                found = read(entry).pieces[ordinal : ordinal + 1]  # none, if the index is damaged
                pieces += [Piece(item_of(entry, ordinal), tuple(texts)) for texts in found]
        return pieces

    def _pending_among(self, entries: Sequence[int] | None, user: str | None = None) -> list[int]:
        """With `user`, only theirs and the shared ones."""
        sql = "SELECT entry FROM unembedded WHERE space = :space"
        if entries is not None:
            sql += " AND entry IN (SELECT value FROM json_each(:entries))"
        given = {"space": self._space, "entries": json_list(entries or ())}
        found = self._store.column(sql, given)
        if user is None or entries is not None:
            return found
        return [entry for entry in found if owner_of(self._store, entry) in (SHARED, user)]

    def _lacking(self, batch: Mapping[int, Embeddable]) -> list[Piece]:
        return [
            Piece(item_of(entry, ordinal), tuple(texts))
            for entry in batch
            for ordinal, texts in enumerate(batch[entry].pieces)
            if not self._has_vector(entry, ordinal)
        ]

    def _make_pending(self) -> Iterator[None]:
        """The thread's work, in steps."""
        if not self._has_pending():
            return
        with delaying_forks:
            embedder = self._models.embedder
        if embedder is None:
            return
        if not check_pin(self._store, embedder):
            with delaying_forks:
                measured_pin(embedder)  # so that storing needs no model
        last = 0
        while batch := self._next_batch(last, list(self._made)):
            last, pieces = max(batch), self._lacking(batch)
            for start in range(0, len(pieces), embedder.batch_size):
                yield
                if self._backlog.is_full or not (self._is_owed or self._waits):
                    return
                with delaying_forks:
                    self._backlog.vectors(embedder, pieces[start : start + embedder.batch_size])
            self._made.update(batch)

    def _next_batch(self, after: int, without: Iterable[int] = ()) -> dict[int, Embeddable]:
        sql = (
            "SELECT entry FROM unembedded WHERE entry > ? AND space = ? "
            "AND entry NOT IN (SELECT value FROM json_each(?)) ORDER BY entry LIMIT ?"
        )
        batch, size = {}, 0
        with self._store.transaction(write=False):  # or another may erase one in between
            for entry in self._store.column(sql, (after, self._space, json_list(without), _BATCH)):
                batch[entry] = self._pieces(entry)
                if (size := size + len(batch[entry].pieces)) >= _BATCH:
                    break
        return batch

    def _embed(
        self,
        embedder: "Embedder",
        pin: EmbedderPin,
        batch: dict[int, Embeddable],
        *,
        only_held: bool = False,
    ) -> int:
        """A long entry commits in parts, and leaves the queue with its last one."""
        pieces, unfinished, embedded = [], set[int](), set[int]()
        for piece in self._lacking(batch):
            if only_held and self._backlog.held(piece) is None:
                unfinished.add(parts_of(piece.item)[0])
            else:
                self._models.is_readable(embedder, piece.texts[0])
                pieces.append(piece)
        for start in range(0, len(pieces), 2 * _BATCH):
            part = pieces[start : start + 2 * _BATCH]
            matrices = self._backlog.vectors(embedder, part)
            rows: list[tuple[int, Floats]] = []
            with self._store.transaction():
                check_pin(self._store, embedder)  # another process may have begun a reindex
                for (item, _), matrix in zip(part, matrices, strict=True):
                    entry, ordinal = parts_of(item)
                    try:
                        require_usable(matrix, pin, f"{embedder.name} gave {batch[entry].name}")
                    except ModelUnavailableError as error:
                        self._host.notice_once(
                            f"Refused a vector: {error}. Keywords still find it."
                        )
                        unfinished.add(entry)
                        continue
                    if self._is_pending(entry) and not self._has_vector(entry, ordinal):
                        rows += [(item, row) for row in matrix]
                        embedded.add(entry)
                self._add_vectors(rows)
            self._backlog.drop(piece.item for piece in part)
        finished = [(entry,) for entry in batch if entry not in unfinished]
        self._store.write_many("DELETE FROM unembedded WHERE entry = ?", finished)
        return len(embedded - unfinished)

    def _add_vectors(self, rows: list[tuple[int, "Floats"]]) -> None:
        import numpy as np

        is_users = cache(lambda entry: bool(owner_of(self._store, entry)))
        for wanted in (False, True):
            if some := [row for row in rows if is_users(parts_of(row[0])[0]) is wanted]:
                self._vectors(wanted).add(
                    [item for item, _ in some], np.array([vector for _, vector in some])
                )

    def _has_pending(self) -> bool:
        sql = "SELECT 1 FROM unembedded WHERE space = ? LIMIT 1"
        return bool(self._store.value(sql, (self._space,)))

    def _is_pending(self, entry: int) -> bool:
        return bool(self._store.value("SELECT 1 FROM unembedded WHERE entry = ?", (entry,)))

    def _has_vector(self, entry: int, ordinal: int) -> bool:
        sql = "SELECT 1 FROM vectors WHERE item = ?"
        return bool(self._store.value(sql, (item_of(entry, ordinal),)))
