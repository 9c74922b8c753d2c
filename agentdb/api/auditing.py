"""Read, replay and verify what the file holds. None of this needs a config, a key or a model."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentdb.api.base import OpenFile, PathLike
from agentdb.base.records import Json
from agentdb.base.times import Moment, parse_time
from agentdb.errors import ModelUnavailableError, StoreError, UsageError
from agentdb.journal import Journal
from agentdb.journal.verify import Verification, verify
from agentdb.redact import Redactor
from agentdb.removal.copies import note_copies
from agentdb.store import Store
from agentdb.store.query import Table, read_query
from agentdb.store.snapshot import write_snapshot

if TYPE_CHECKING:
    from agentdb.engine.replay import Replay
    from agentdb.providers.exchange import Request
    from agentdb.runs.trace import Difference, Trace
    from agentdb.tools.sources import Source


class Auditing(OpenFile):
    def runs(
        self,
        *,
        agent: str | None = None,
        status: str | None = None,
        since: Moment | None = None,
        matching: str | None = None,
        before: int | None = None,
        limit: int = 20,
    ) -> list[Json]:
        """Rows of the `runs` view, newest first. `before` is an `entry`, for the next page."""
        earliest = parse_time(since, self._journal.clock()) if since else ""
        return self._store.records(
            "SELECT * FROM runs WHERE (?1 IS NULL OR agent = ?1) AND (?2 IS NULL OR status = ?2) "
            "AND started_at >= ?3 AND (?4 IS NULL OR instr(casefold(task), casefold(?4))) "
            "AND entry < ?5 ORDER BY entry DESC LIMIT ?6",
            (agent, status, earliest, matching, before or 2**62, limit),
        )

    def trace(self, run: str) -> "Trace":
        """A run's steps, with its child runs under the steps that began them."""
        from agentdb.runs.trace import trace_of

        return trace_of(self._journal, self._journal.resolve_run(run))

    def prompt(self, run: str, step: int) -> "Request":
        """The system prompt, messages and tools of one model call."""
        from agentdb.runs.trace import prompt_of

        return prompt_of(self._journal, self._journal.resolve_run(run), step)

    def diff(self, left: str, right: str) -> "Difference":
        """Where two runs part."""
        from agentdb.runs.trace import compare

        return compare(self._journal, *map(self._journal.resolve_run, (left, right)))

    def replay(
        self,
        run: str | None = None,
        *,
        current: bool = False,
        tools: Sequence[Callable[..., Any]] | None = None,
        sources: "Sequence[Source] | None" = None,
    ) -> "Replay":
        """Execute a run and its children against their record; with no `run`, every run.

        current: use today's prompts and tool schemas, and these `tools` and `sources` if given.
        """
        from agentdb.engine.replay import replay_runs
        from agentdb.runs.record import family_of

        if run is None:
            rows = self._store.rows("SELECT id FROM entries WHERE kind = 'run' AND step IS NULL")
            ids = [id for (id,) in rows]
        else:
            ids = family_of(self._journal, self._journal.resolve_run(run))
        today = None
        if current:
            from agentdb.engine.current_setup import todays_setup

            today = partial(todays_setup, self._parts, tools, sources)
        return replay_runs(self._journal, self._host.root, ids, today)

    def verify(
        self, *, head: str | None = None, strict: bool = False, signer: PathLike | None = None
    ) -> Verification:
        """Check the chain, the payloads and the tables.

        head: also prove that the file extends it, and list the removals made since.
        strict: fail on those removals; without `head`, on any.
        signer: a public SSH key, or allowed signers, by which the file must be signed.
        """
        if head is not None and not re.fullmatch(r"[0-9a-f]{64}", head := head.strip().lower()):
            raise UsageError("A head is 64 hex digits, as `verify` and `run --json` print it.")
        with self._store.transaction(write=False):
            result = verify(self._store, head, strict=strict)
            if signer is None:
                return result
            from agentdb.journal.signing import check_signer

            return check_signer(self._journal, Path(signer), result)

    def sql(self, query: str, parameters: Sequence[Any] | Mapping[str, Any] = ()) -> list[Json]:
        """Run one read-only statement. sqlite-vec's functions, `embed()` and `sha3()` are there."""
        columns, rows = self._table(query, parameters)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def snapshot(
        self, target: PathLike, *, run: str | None = None, sign: PathLike | None = None
    ) -> Verification:
        """Write a copy, safely at any time. Returns the copy's verification.

        run: withhold all text that this run, its children and its fork ancestors do not need.
        sign: a private SSH key, with which to sign the copy's head.
        """
        run_id = None if run is None else self._journal.resolve_run(run)

        def edit(copy: Store) -> None:
            from agentdb.api.wiring import wire
            from agentdb.journal import signing
            from agentdb.removal.sharing import withhold_all_but

            # A broken file is not made to look sound, by a signature or by losing the evidence.
            if not (found := verify(copy)).valid:
                raise StoreError(f"{self.path} does not verify: {found.reason}.")
            journal = Journal(copy, lambda: Redactor(bytes))  # no user's text is added
            if run_id:
                withhold_all_but(wire(self._host, journal), run_id)
            if sign:
                signing.sign(journal, Path(sign))

        result = write_snapshot(self._store, Path(target), verify, edit if run_id or sign else None)
        note_copies(self._journal, [Path(target)])
        return result

    def _table(
        self, query: str, parameters: Sequence[Any] | Mapping[str, Any] = (), **limits: Any
    ) -> Table:
        if re.search(r"\bembed\s*\(", query, re.IGNORECASE):
            self._add_embed()
        return read_query(self._store, query, parameters, **limits)

    def _add_embed(self) -> None:
        from agentdb.index.embedder_pin import check_pin

        def embed(*values: Any) -> bytes | None:
            if (embedder := self._parts.models.embedder) is None:
                raise ModelUnavailableError("embed() needs an embedder. See `agentdb check`.")
            if values[0] is None:
                return None
            return embedder.embed_query(self._host.redactor.text(str(values[0]))).tobytes()

        if embedder := self._parts.models.embedder:
            check_pin(self._store, embedder)
        with self._store.locked() as connection:
            connection.create_scalar_function("embed", embed, 1, deterministic=True)
