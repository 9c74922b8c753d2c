"""`AgentDB`: the public face of an open file. Each method checks its arguments, and calls a part.

A method imports its part itself, so that a command loads only what it uses.
"""

from __future__ import annotations

import copy
import os
import re
import sys
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from msgspec.structs import replace

from agentdb.base.compat import Answer
from agentdb.base.records import Json, as_list
from agentdb.base.times import Duration, Moment
from agentdb.core import Core
from agentdb.errors import ConfigError, UsageError
from agentdb.host import ConfigSource
from agentdb.host.listener import Listener
from agentdb.host.options import RunOptions, check_options
from agentdb.journal.kinds.knowledge import Recollection
from agentdb.journal.users import accept_user
from agentdb.journal.verify import Verification, verify

if TYPE_CHECKING:
    from agentdb.agents.definition import Agent
    from agentdb.batch.local import BatchResult
    from agentdb.custody.merging import Merge
    from agentdb.custody.report import Erasure
    from agentdb.custody.retention import Pruning
    from agentdb.custody.retraction import Retraction
    from agentdb.engine.distillation import Distillation
    from agentdb.engine.replay import Replay
    from agentdb.engine.session import (
        ForkOptions,
        RecoverOptions,
        ResumeOptions,
        StartOptions,
        StreamOptions,
    )
    from agentdb.evals.baseline import Evaluation
    from agentdb.evals.evaluation import DriftReport
    from agentdb.journal import Journal
    from agentdb.journal.kinds.runs import PendingCall
    from agentdb.memory.conversations import StoredMessage
    from agentdb.memory.decisions import Decisions, Reason
    from agentdb.memory.facade import Memory
    from agentdb.memory.graph import Graph
    from agentdb.memory.tiers import Item
    from agentdb.observe.learner import Feedback, Learning
    from agentdb.observe.status import AgentStatus
    from agentdb.observe.symptoms import Symptom
    from agentdb.recording.program import Mode
    from agentdb.recording.recorder import Recording, RecordOptions
    from agentdb.runs.diff import Difference
    from agentdb.runs.result import RunResult, StreamEvent
    from agentdb.runs.trace import Trace
    from agentdb.search.indexer import IndexStats
    from agentdb.search.library import Hit
    from agentdb.search.models import Scorer
    from agentdb.tools.sources import Source
    from agentdb.wire.requests import Request
    from agentdb.workspace.changes import FileChange

PathLike = str | os.PathLike[str]


def open(
    path: PathLike | None = None,
    *,
    config: ConfigSource = None,
    readonly: bool = False,
    listener: Listener | None = None,
    root: PathLike | None = None,
) -> AgentDB:
    """Open a file, or create it. ":memory:" keeps nothing.

    path: by default `AGENTDB_DB`, else `.agentdb/agent.db` in the project.
    config: a path or a mapping; by default `.agentdb/config.json` in the project.
    listener: receives notices, progress and streamed text, and answers questions.
    root: the project's folder; by default the nearest one upward that has `.agentdb/`.
    """
    return AgentDB(path, config=config, readonly=readonly, listener=listener, root=root)


def core_of(db: AgentDB) -> Core:
    """For the command line, the viewer and other code inside the package."""
    return db._core  # noqa: SLF001


class AgentDB:
    """One open file. Threads may share it. Get one from `agentdb.open`."""

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        config: ConfigSource = None,
        readonly: bool = False,
        listener: Listener | None = None,
        root: PathLike | None = None,
    ) -> None:
        self._own = Core.open(path, config=config, readonly=readonly, listener=listener, root=root)
        self._host = self._own.host
        self._own.face = weakref.ref(self)
        self._parent: AgentDB | None = None  # a user's handle keeps the file's own alive

    @property
    def _core(self) -> Core:
        return self._own.as_acting()

    @property
    def _journal(self) -> Journal:
        return self._core.journal

    def for_user(self, name: str) -> AgentDB:
        """A handle whose writes are that user's, and which reads only theirs and what is shared.

        It is cheap to make, and need not be closed. The user exists from their first write on.
        """
        self._own.require_user(accept_user(name))
        handle = copy.copy(self)
        handle._parent, handle._own = self, self._own.for_user(name).as_acting()  # noqa: SLF001
        return handle

    @property
    def user(self) -> str | None:
        return self._journal.user

    @property
    def path(self) -> Path:
        return self._own.store.path

    def close(self) -> None:
        """Pause its runs. A tool that is running gets `limits.shutdownSeconds` to end."""
        if (
            shutdown := sys.modules.get("agentdb.engine.shutdown")
        ) and self._own is self._own.shared:
            shutdown.pause_all(self._own)
        self._own.close()

    async def aclose(self) -> None:
        """`close`, during which async tools go on."""
        import asyncio

        await asyncio.to_thread(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Runs

    def run(
        self,
        task: str,
        *,
        agent: str | Agent[Answer] | None = None,
        **options: Unpack[StartOptions],
    ) -> RunResult[Answer]:
        """Run a task. A run that fails or pauses is returned with that status, not raised.

        Paths in `sources` are indexed first, and the run searches only there. `where` and
        `collection` narrow its searches as they do `search`.

        key: at most one run starts for it and this user. Another call gives that run's result.
        memory: left out, it recalls facts, and earlier runs only if they are the same user's.
            True says that all runs without a user are one person's. False recalls nothing.
        """
        from agentdb.engine.runner import start_run

        return start_run(self._core, task, agent, options)

    def resume(
        self,
        run: str,
        *,
        agent: str | Agent[Answer] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> RunResult[Answer]:
        """Go on from where the record ends.

        A failed run is forked just before its failure. Resuming it again follows that fork.

        approve: ids from `pending`, or for each id True, False or the arguments to run with.
        deny: ids, or for each id the reason that the model is told.
        results: for each id, the result of a call that waits for one.
        by: who decided.
        """
        from agentdb.engine.runner import resume_run

        return resume_run(self._core, run, agent, options)

    def fork(
        self,
        run: str,
        at: int,
        *,
        agent: str | Agent[Answer] | None = None,
        **options: Unpack[ForkOptions],
    ) -> RunResult[Answer]:
        """A new run that inherits the steps before `at`. `result` replaces that step's result.

        current: from `at` on, use today's prompt and tools in place of the recorded ones.

        For another program's run, it sends only that step again.
        """
        from agentdb.engine.runner import fork_run

        if self._core.for_run(run)[1].facts.program:
            from agentdb.recording.resending import send_again

            return send_again(self._core, run, at, cast("RecordOptions", options))
        return fork_run(self._core, run, at, agent, options)

    async def arun(
        self,
        task: str,
        *,
        agent: str | Agent[Answer] | None = None,
        **options: Unpack[StartOptions],
    ) -> RunResult[Answer]:
        """`run`. Async tools run on this loop, and cancelling it pauses the run."""
        from agentdb.engine import background, runner

        work = partial(runner.start_run, self._core, task, agent, options)
        return await background.awaited(self._core, work)

    async def aresume(
        self,
        run: str,
        *,
        agent: str | Agent[Answer] | None = None,
        **options: Unpack[ResumeOptions],
    ) -> RunResult[Answer]:
        """`resume`, in the way of `arun`."""
        from agentdb.engine import background, runner

        work = partial(runner.resume_run, self._core, run, agent, options)
        return await background.awaited(self._core, work)

    async def afork(
        self,
        run: str,
        at: int,
        *,
        agent: str | Agent[Answer] | None = None,
        **options: Unpack[ForkOptions],
    ) -> RunResult[Answer]:
        """`fork`, in the way of `arun`."""
        from agentdb.engine import background, runner

        if self._core.for_run(run)[1].facts.program:
            from asyncio import to_thread

            return await to_thread(partial(self.fork, run, at, agent=agent, **options))
        work = partial(runner.fork_run, self._core, run, at, agent, options)
        return await background.awaited(self._core, work)

    def stream(
        self,
        task: str | None = None,
        *,
        resume: str | None = None,
        follow: str | None = None,
        after: str | None = None,
        detach: bool = False,
        agent: str | Agent[Answer] | None = None,
        **options: Unpack[StreamOptions],
    ) -> Generator[StreamEvent[Answer], None, None]:
        """The events of a new run, or of the one to `resume`. Closing it pauses the run.

        follow: a run that any process may be executing. `after` is the last event's id.
        detach: closing the stream leaves the run going.
        """
        from agentdb.engine.background import events, work_of

        work = work_of(self._core, task, resume, follow, after, agent, options)
        return events(self._core, work, detach=detach and follow is None)

    def astream(
        self,
        task: str | None = None,
        *,
        resume: str | None = None,
        follow: str | None = None,
        after: str | None = None,
        detach: bool = False,
        agent: str | Agent[Answer] | None = None,
        **options: Unpack[StreamOptions],
    ) -> AsyncGenerator[StreamEvent[Answer], None]:
        """`stream`, in the way of `arun`."""
        from agentdb.engine.background import async_events, work_of

        work = work_of(self._core, task, resume, follow, after, agent, options)
        return async_events(self._core, work, detach=detach and follow is None)

    def pending(self) -> list[PendingCall]:
        """Every call that waits, the oldest first. Answer one with `resume`."""
        from agentdb.runs.waiting import pending_calls

        journal = self._journal
        found = pending_calls(journal)
        users = {e.seq: e.user for e in journal.fetch(entry for call, entry in found if call.user)}
        return [
            replace(journal.vaults.opened(call, [seq]), user=journal.user_name(users.get(seq, "")))
            for call, seq in found
        ]

    def cancel(self, run: str) -> RunResult:
        """End a paused or running run for good. A tool that is running is left to end."""
        from agentdb.engine.recovery import cancel_run

        return cancel_run(self._core, run)

    def recover(
        self, agents: str | Agent | Sequence[str | Agent], **options: Unpack[RecoverOptions]
    ) -> list[RunResult]:
        """Resume these agents' runs that a crash or a shutdown has stopped.

        Several processes may call it at once. Whatever needs a decision waits in `pending`.
        """
        from agentdb.engine.recovery import recover_runs

        return recover_runs(self._core, _each(agents), options)

    async def arecover(
        self, agents: str | Agent | Sequence[str | Agent], **options: Unpack[RecoverOptions]
    ) -> list[RunResult]:
        """`recover`, in the way of `arun`."""
        from agentdb.engine import background, recovery

        work = partial(recovery.recover_runs, self._core, _each(agents), options)
        return await background.awaited(self._core, work)

    def batch(
        self,
        tasks: PathLike | Iterable[str | Mapping[str, Any]],
        *,
        name: str | None = None,
        agent: str | Agent | None = None,
        jobs: int | None = None,
        sources: Sequence[PathLike] = (),
        memory: bool | None = None,
        scheduler: str | None = None,
        **options: Unpack[RunOptions],
    ) -> BatchResult:
        """Run many tasks under one budget. Called again under that `name`, it does what is left.

        tasks: a file of JSON lines, or the tasks themselves: texts, or mappings like those lines.
        agent: for the tasks that name none.
        jobs: how many at once. By default 4, or all the threads of the Dask cluster `scheduler`.
        """
        from agentdb.batch.dispatch import run_batch
        from agentdb.batch.local import Common

        common = Common(agent, memory, options)
        return run_batch(self._core, tasks, name, common, as_list(sources), jobs, scheduler)

    def record(
        self,
        name: str = "program",
        *,
        replay: str | None = None,
        resume: str | None = None,
        fork: str | None = None,
        at: int | None = None,
        **options: Unpack[RecordOptions],
    ) -> AbstractContextManager[Recording]:
        """Record the calls that clients make to the recording's base URLs, as one run.

        replay, resume, fork: a recorded run whose replies are served. A fork needs `at`.
        ignore: regular expressions for text in requests that may differ.
        repeat: the program's own tools that a resume or a fork may run again, or "all".
        """
        from agentdb.recording.recorder import Recorder

        runs = {"replay": replay, "resume": resume, "fork": fork}
        given = [(mode, run) for mode, run in runs.items() if run is not None]
        if len(given) > 1:
            raise UsageError("Give only one of replay, resume and fork.")
        if (fork is None) != (at is None):
            raise UsageError("A fork needs `at`, and nothing else takes it.")
        mode, run = given[0] if given else ("record", None)
        return Recorder(self._core, cast("Mode", mode), options, name, run=run, at=at or 0).opened()

    def export(self, run: str, folder: PathLike) -> list[Path]:
        """Write finding.yaml, worklog.yaml and sources.json."""
        from agentdb.observe.findings import export_run

        return export_run(self._journal, self._journal.resolve_run(run), Path(folder))

    def publish(self, run: str) -> Json:
        """Send the finding to the endpoint that the config names, and move it to `in_review`."""
        from agentdb.observe.findings import publish_run

        with self._core.writing():
            core, opening = self._core.for_run(run)
            return publish_run(core.journal, self._host, str(opening.id))

    # Reading runs. None of this needs a config, a key or a model.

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
        from agentdb.runs.result import list_runs

        with suppress(ConfigError):  # the file holds tasks redacted
            matching = matching and self._host.redactor.text(matching)
        return list_runs(self._journal, agent, status, since, matching, before, limit)

    def result(self, run: str, *, agent: str | Agent[Answer] | None = None) -> RunResult[Answer]:
        """The run as it stands, with the calls that wait. `agent` gives `output` its type."""
        from agentdb.runs.record import load_record
        from agentdb.runs.result import result_for_caller

        record = load_record(self._journal, self._journal.resolve_run(run))
        return result_for_caller(self._journal, record, getattr(agent, "output", None))

    def trace(self, run: str) -> Trace:
        """A run's steps, with its child runs under the steps that began them."""
        from agentdb.runs.trace import trace_of

        return trace_of(self._journal, self._journal.resolve_run(run))

    def prompt(self, run: str, step: int) -> Request:
        """The system prompt, messages and tools of one model call."""
        from agentdb.runs.messages import prompt_of

        return prompt_of(self._journal, self._journal.resolve_run(run), step)

    def diff(self, left: str, right: str) -> Difference:
        """Where two runs part."""
        from agentdb.runs.diff import compare

        return compare(self._journal, *map(self._journal.resolve_run, (left, right)))

    def replay(
        self,
        run: str | None = None,
        *,
        current: bool = False,
        tools: Sequence[Callable[..., Any]] | None = None,
        sources: Sequence[Source] | None = None,
        agent: Agent | Sequence[Agent] = (),
        deps: Any = None,
    ) -> Replay:
        """Execute a run and its children against their record; with no `run`, every run.

        current: use today's prompts and tool schemas, and these `tools` and `sources` if given.
        agent: the agents in code, for their handlers or for `current`.
        """
        from agentdb.engine.replay import Replaying, replay_runs

        agents = [each for each in _each(agent) if not isinstance(each, str)]  # folders are found
        return replay_runs(self._core, run, Replaying(current, tools, sources, agents, deps))

    def changes(self, run: str) -> list[FileChange]:
        """The project's files that a run changed, each with its diff."""
        from agentdb.workspace.changes import changes_of

        return changes_of(self._journal, self._journal.resolve_run(run))

    def undo(self, run: str, *, dry_run: bool = False) -> list[FileChange]:
        """Put those files back. If one has changed since, it refuses and changes none.

        A command may have moved a file in, so what commands left is kept in `.agentdb/undone`.
        """
        from agentdb.workspace.changes import undo

        run_id = self._journal.resolve_run(run)
        return undo(self._journal, self._host.root, run_id, dry_run=dry_run)

    def explain(self, run: str) -> list[Symptom]:
        """The symptoms that a run's events show, each with its likely cause."""
        from agentdb.observe.symptoms import explain_run

        return explain_run(self._journal, self._journal.resolve_run(run))

    def why(self, id: str) -> Reason:
        """The sources, memories and decisions behind a run, a decision or a memory."""
        from agentdb.memory.decisions import reasons_for

        return reasons_for(self._core.knowledge.decisions, id)

    # Documents

    @property
    def scorer(self) -> Scorer | None:
        """The reranker, or None if it is off or could not be loaded."""
        return self._core.knowledge.models.scorer

    def index(
        self,
        *paths: PathLike | Iterable[PathLike],
        collection: str = "default",
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        chunking: Mapping[str, Any] | None = None,
    ) -> IndexStats:
        """Index files and folders. Unchanged files are skipped, and vanished ones removed."""
        from agentdb.search.indexer import real_path

        files = [real_path(path) for group in paths for path in as_list(group)]
        with self._core.writing():
            indexer = self._core.knowledge.indexer(collection, chunking)
            return indexer.index_paths(files, as_list(include), as_list(exclude))

    def add_documents(
        self,
        documents: Iterable[Mapping[str, Any] | str],
        *,
        collection: str = "default",
        chunking: Mapping[str, Any] | None = None,
    ) -> IndexStats:
        """Each is a string, or has `text` and perhaps `id`, `title` and `metadata`."""
        records = [documents] if isinstance(documents, str | Mapping) else documents
        with self._core.writing():
            return self._core.knowledge.indexer(collection, chunking).index_records(records)

    def remove_documents(self, *sources: str, collection: str = "default") -> int:
        """Take documents out of search. Their text stays in the file's history."""
        library, names = self._core.knowledge.library, [n for s in sources for n in as_list(s)]
        with self._core.writing():
            entries = {entry for name in names for entry in library.named(str(name), collection)}
            library.remove(entries)
        return len(entries)

    def reindex(self) -> int:
        """Rebuild the search caches for today's embedder. Returns how many entries it embedded."""
        with self._core.writing():
            return self._core.shared.knowledge.reindex()

    def search(
        self,
        query: str,
        top_k: int = 10,
        *,
        min_score: float = 0,
        where: Mapping[str, Any] | None = None,
        collection: str | None = None,
        sources: Sequence[PathLike] = (),
        rerank: bool = True,
        neighbours: bool = False,
    ) -> list[Hit]:
        """The best passages, best first. With `neighbours`, each carries its node in the graph.

        sources: only what was indexed from under these paths.
        """
        from agentdb.memory.strategy import with_node
        from agentdb.search.indexer import real_path, scope_of

        knowledge, count = self._core.knowledge, _positive(top_k)
        paths = scope_of(map(real_path, as_list(sources)), self._host.root)
        hits = knowledge.search(
            query, count, paths=paths, where=where, collection=collection, rerank=rerank
        )
        hits = self._journal.handed_out([hit for hit in hits if hit.score >= min_score])
        return [with_node(hit, knowledge.graph) for hit in hits] if neighbours else hits

    # Memory

    @property
    def memory(self) -> Memory:
        from agentdb.memory.facade import Memory

        return Memory(lambda: self._core.knowledge)

    @property
    def graph(self) -> Graph:
        from agentdb.memory.graph import Graph

        return Graph(lambda: self._core.knowledge.graph)

    @property
    def decisions(self) -> Decisions:
        from agentdb.memory.decisions import Decisions

        return Decisions(lambda: self._core.knowledge.decisions)

    def remember(
        self,
        text: str,
        *,
        key: str | None = None,
        tier: str | None = None,
        namespace: str = "default",
        ttl: Duration | None = None,
        source: str | None = "user",
        metadata: Mapping[str, Any] | None = None,
    ) -> Item:
        """Store a fact: long-term by default, short-term if it has a `ttl`."""
        chosen = self.memory.tier(tier or ("long_term" if ttl is None else "short_term"))
        return chosen.set(key, text, namespace=namespace, source=source, metadata=metadata, ttl=ttl)

    def add_messages(
        self, conversation: str, messages: Iterable[Mapping[str, Any]]
    ) -> list[StoredMessage]:
        """Each has `content`, and perhaps `role`, `speaker`, `at`, `metadata` and `attachments`."""
        with self._core.writing(embed=True):
            added = self._core.knowledge.conversations.add(conversation, messages)
        return self._journal.vaults.opened(added, [message.entry for message in added])

    def import_messages(self, path: PathLike, conversation: str | None = None) -> dict[str, int]:
        """Add a history's new messages, all or nothing. Returns their count by conversation."""
        from agentdb.memory.importing import read_history

        file, conversations = Path(path), self._core.knowledge.conversations
        found = read_history(file, conversation or file.stem, self._host)
        with self._core.writing(embed=True), self._core.store.transaction():
            return {name: len(conversations.add_new(name, some)) for name, some in found.items()}

    def distill(self, conversation: str, **options: Unpack[RunOptions]) -> Distillation:
        """Draw lasting facts from the messages that are new since the last time, in a run."""
        from agentdb.engine.distillation import distil
        from agentdb.engine.session import Session

        check_options(options)
        return distil(Session(self._core, options), conversation, "asked")

    def recall(
        self,
        query: str,
        top_k: int = 10,
        *,
        as_of: Moment | None = None,
        tiers: Sequence[str] | None = None,
        namespace: str | None = None,
        agent: str | None = None,
        conversation: str | None = None,
        min_score: float = 0,
    ) -> list[Recollection]:
        """Facts, episodes and messages, ranked together.

        `namespace` narrows the facts, `agent` the episodes, and `conversation` the messages.
        """
        from agentdb.memory.recall import STATED, Scope, recall

        knowledge, names = self._core.knowledge, as_list(tiers or Scope().tiers)
        names = [
            n if n in ("message", "decision") else knowledge.tiers.named(n).name for n in names
        ]
        narrowed = {**dict.fromkeys(STATED, namespace), "episodic": agent, "message": conversation}
        scope = Scope(names, {tier: name for tier, name in narrowed.items() if name is not None})
        hits = recall(knowledge.versions, query, _positive(top_k), scope, as_of)
        return self._journal.handed_out([hit for hit in hits if hit.score >= min_score])

    # Audit

    def verify(
        self,
        *,
        head: str | None = None,
        strict: bool = False,
        signer: PathLike | None = None,
        against: PathLike | None = None,
    ) -> Verification:
        """Check the schema, the chain, the payloads and the tables.

        head: also prove that the file extends it, and list the removals made since.
        strict: fail on those removals; without `head`, on any.
        signer: a public SSH key, or allowed signers, by which the file must be signed.
        against: a file that runs were shared or merged from. They must be as it has them.
        """
        if head is not None and not re.fullmatch(r"[0-9a-f]{64}", head := head.strip().lower()):
            raise UsageError("A head is 64 hex digits, as `verify` and `run --json` print it.")
        with self._core.store.transaction(write=False):
            result = verify(self._core.store, head, strict=strict)
            if signer is not None:
                from agentdb.journal.signing import check_signer

                result = check_signer(self._journal, Path(signer), result)
            if against is not None:
                from agentdb.custody.comparison import check_against

                result = check_against(self._journal, Path(against), result)
        return result

    def sql(self, query: str, parameters: Sequence[Any] | Mapping[str, Any] = ()) -> list[Json]:
        """Run one read-only statement. sqlite-vec's functions, `embed()` and `sha3()` are there."""
        return self._core.query(query, parameters).records()

    def snapshot(
        self,
        target: PathLike,
        *,
        run: str | EllipsisType = ...,
        user: str | EllipsisType = ...,
        sign: PathLike | None = None,
    ) -> Verification:
        """Write a copy, safely at any time. Returns the copy's verification.

        run: write a new file with only this run and its children.
        user: write a new file with only this user's data. A user's handle always does.
        sign: a private SSH key, with which to sign the copy's head.

        The result's `included` lists what such a file shows from elsewhere.
        """
        from agentdb.custody.sharing import snapshot

        _refuse_none("Nothing was written", run=run, user=user)
        if user is not ...:
            return self.for_user(user).snapshot(target, run=run, sign=sign)
        run_id = None if run is ... else self._journal.resolve_run(run)
        return snapshot(self._core, Path(target), run_id, Path(sign) if sign else None)

    def merge(self, path: PathLike, knowledge: bool = False) -> Merge:
        """Verify another file, and copy in the runs that this one lacks.

        What they read or remembered comes as history, which is not searched or recalled.

        knowledge: also take its current memories, messages, documents and LangGraph threads.
        """
        from agentdb.custody.merging import merge

        with self._core.writing():
            return merge(self._core, Path(path), as_current=knowledge)

    def invalidate(self, id: str, *, by: str, reason: str) -> Retraction:
        """Retract a run, decision, memory or document. Returns what depended on it."""
        from agentdb.custody.retraction import invalidate

        with self._core.writing():
            return invalidate(self._core.knowledge, id, by, reason)

    def forget(
        self,
        id: str | EllipsisType = ...,
        *,
        conversation: str | EllipsisType = ...,
        matching: str | EllipsisType = ...,
        user: str | Iterable[str] | EllipsisType = ...,
        whole_words: bool = True,
        derived: bool = False,
        dry_run: bool = False,
    ) -> Erasure:
        """Erase something, and its copies, from the file's bytes. This cannot be undone.

        user: alone, all that is theirs, of one user or several. Else, where to look for the rest.
        derived: also erase all that runs wrote after they were shown it, even if it is gone by now.

        If the result is not `complete`, it names where the text may still be found.
        """
        from agentdb.custody.erasure import forget
        from agentdb.custody.selection import Selection

        _refuse_none(
            "Nothing was erased", id=id, conversation=conversation, matching=matching, user=user
        )
        users = [] if user is ... else list(map(accept_user, as_list(user)))
        if user is not ... and not users:  # it must not come to mean everybody
            raise UsageError("The list of users is empty. Nothing was erased.")
        named = [None if given is ... else given for given in (id, conversation, matching)]
        selection = Selection(named[0], named[1], named[2], users, whole_words)
        with nullcontext() if dry_run else self._core.writing():
            return forget(self._core, selection, derived=derived, dry_run=dry_run)

    def prune(self) -> Pruning:
        """Apply the retention settings to traces, and remove the text of hidden memories."""
        from agentdb.custody.retention import prune_traces
        from agentdb.memory.tiers import STORE, TierStore

        with self._core.writing():
            pruning = prune_traces(self._journal, self._host)
            knowledge = self._core.knowledge
            tiers = [*knowledge.tiers, TierStore(knowledge.versions, STORE)]
            pruning.memories = sum(tier.prune() for tier in tiers)
            self._core.store.release_free_pages()
        return pruning

    # Judging

    def status(self, agent: str | None = None) -> list[AgentStatus]:
        """Each agent's runs, errors, cost, tokens, latency and quality over 1h, 24h, 7d and all."""
        from agentdb.observe.status import status_of

        return status_of([self._journal], agent)

    def alerts(self, agent: str | None = None, limit: int = 20) -> list[Json]:
        """Rows of the `alerts` view, newest first, each with a `message`."""
        from agentdb.observe.alerts import list_alerts

        return list_alerts(self._journal, agent, limit)

    def learning(self, agent: str | None = None) -> list[Learning]:
        """Each agent's scores by band, their trend, and the patterns learned from them."""
        from agentdb.observe.learner import learning_of
        from agentdb.observe.status import agents_with_runs

        names = agents_with_runs(self._journal)
        return [learning_of(self._core.knowledge, name) for name in names if agent in (None, name)]

    def feedback(self, run: str, score: float, *, comment: str | None = None) -> Feedback:
        """Score a run from 0 to 1."""
        from agentdb.observe.learner import score_run

        with self._core.writing(embed=True):
            core, opening = self._core.for_run(run)
            return score_run(core.knowledge, str(opening.id), score, "feedback", comment)

    def evaluate(
        self,
        agent: str | Agent,
        suite: PathLike,
        *,
        sources: Sequence[PathLike] = (),
        baseline: PathLike | None = None,
        update_baseline: bool = False,
        judge_provider: str | None = None,
        judge_model: str | None = None,
        scheduler: str | None = None,
        **options: Unpack[RunOptions],
    ) -> Evaluation:
        """Run a suite, and compare it with the stored baseline or with the file `baseline`.

        `update_baseline` stores the result instead, unless a task failed. The judge is the
        agent's own provider and model, unless it is named. `scheduler` is a Dask cluster's address.
        """
        from agentdb.batch.dispatch import grade_suite
        from agentdb.evals.evaluation import evaluate, trials_of

        check_options(options)
        trials = trials_of(agent, options, judge_provider, judge_model)
        return evaluate(
            self._core,
            agent if isinstance(agent, str) else agent.name,
            Path(suite),
            partial(grade_suite, self._core, trials, scheduler),
            sources=sources,
            baseline=Path(baseline) if baseline else None,
            update_baseline=update_baseline,
        )

    def drift(
        self, agent: str | Agent, *, limit: int = 10, **options: Unpack[RunOptions]
    ) -> DriftReport:
        """Ask today's model the agent's latest tasks, with every protected tool denied."""
        from agentdb.evals.evaluation import drift

        check_options(options)
        return drift(self._core, agent, limit, options)


def _refuse_none(outcome: str, **given: object) -> None:
    """A variable that happens to be None must not widen what is erased, or what is given away."""
    for name, value in given.items():
        if value is None:
            raise UsageError(f"{name} is None. Give it a value, or leave it out. {outcome}.")


def _each(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given] if given else []


def _positive(top_k: int) -> int:
    if not isinstance(top_k, int) or top_k < 1:
        raise UsageError(f"top_k must be a whole number of at least 1, not {top_k!r}.")
    return min(top_k, 10**9)
