"""LangGraph's checkpointer."""

from asyncio import to_thread
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint import base
from msgspec.structs import replace

from agentdb.base.records import new_id
from agentdb.database import AgentDB, core_of
from agentdb.errors import UsageError
from agentdb.journal import Journal
from agentdb.journal.kinds.threads import (
    Checkpoint,
    CheckpointEntry,
    Held,
    ThreadEntry,
    ThreadFacts,
    Write,
    Writes,
    WritesEntry,
)
from agentdb.journal.threads import (
    add_revision,
    checkpoints_in,
    entries_at,
    entries_of_thread,
    was_erased_since,
)
from agentdb.langgraph.progress import Follows, Progress
from agentdb.langgraph.values import CODEC, Values, decoded, encoded
from agentdb.redact import Vault

E = TypeVar("E", CheckpointEntry, WritesEntry)
K = TypeVar("K")
V = TypeVar("V")

Entries = list[ThreadEntry]
Metadata = base.CheckpointMetadata

_HELD_APART = ("id", "ts", "channel_values")
_MOST_RUNNING, _MOST_LATEST = 20_000, 256


class Saver(base.BaseCheckpointSaver[int]):
    """Keeps threads in the file, sync and async. Given a user's handle, they are that user's."""

    def __init__(self, db: AgentDB) -> None:
        super().__init__()
        self._db = db
        self._values = Values(self._journal)
        self._read_at: dict[str | None, int] = {}  # by checkpoint: when the graph read its state
        self._vaults: dict[tuple[str | None, str], Vault] = {}  # by user and thread
        self._latest: dict[tuple[str | None, str, str], CheckpointEntry] = {}  # by namespace too
        self._removal = self._journal.last_removal()
        self._progress = Progress()

    @property
    def _journal(self) -> Journal:
        return core_of(self._db).journal

    def get_tuple(self, config: RunnableConfig) -> base.CheckpointTuple | None:
        thread, namespace, id = self._place(config)
        with self._journal.store.transaction(write=False):
            where = {"thread": thread, "namespace": namespace, "checkpoint": id}
            found = checkpoints_in(self._journal, where, limit=1)
            if not found:
                return None
            self._note_read(found[0][2], self._journal.length())
            return self._tuple_at(*found[0], config)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[base.CheckpointTuple]:
        given = (config or {}).get("configurable", {})
        keys = {"thread": "thread_id", "namespace": "checkpoint_ns", "checkpoint": "checkpoint_id"}
        where = {
            name: self._stored(given[k]) for name, k in keys.items() if given.get(k) is not None
        }
        places = checkpoints_in(
            self._journal, where, base.get_checkpoint_id(before) if before else None
        )
        wanted = CODEC.decode(encoded(filter or {}, "The filter"))
        found = (self._tuple_at(*place, config, wanted) for place in places)
        return islice((each for each in found if each), limit)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: base.Checkpoint,
        metadata: Metadata,
        new_versions: base.ChannelVersions,
    ) -> RunnableConfig:
        thread, namespace, parent_id = self._place(config)
        fields = {name: value for name, value in checkpoint.items() if name not in _HELD_APART}
        about = encoded(base.get_checkpoint_metadata(config, metadata), "The metadata")
        core_of(self._db).host.require_within_limit({"metadata": about})
        id, fields, journal = checkpoint["id"], encoded(fields, "The checkpoint"), self._journal
        with journal.store.call(ends=False), journal.store.transaction():
            self._require_not_erased(thread, parent_id)
            parent = self._parent(thread, namespace, parent_id)
            before = parent.payload.fields.get("channel_versions", {}) if parent else {}
            values = []
            for channel, value in checkpoint["channel_values"].items():
                version = checkpoint["channel_versions"].get(channel)
                is_new = (
                    channel in new_versions or version is None or version != before.get(channel)
                )
                values.append(self._values.held(channel, value, parent, is_new))
            body = Checkpoint(
                thread, namespace, id, parent_id, checkpoint["ts"], fields, about, values
            )
            entry = self._append(CheckpointEntry, body, config)
            self._values.note(entry, values)
            self._note_read(id, entry.seq)
            latest = self._latest  # a removal replaces it
        _keep(latest, (journal.user, thread, namespace), entry, _MOST_LATEST)
        self._end_write(self._progress.after_checkpoint(thread, id))
        return _config(config["configurable"]["thread_id"], namespace, id)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        thread, namespace, id = self._place(config)
        stored = [
            Write(base.WRITES_IDX_MAP.get(name, n), name, encoded(value, f'The channel "{name}"'))
            for n, (name, value) in enumerate(writes)
        ]
        has_stopped = any(write.index < 0 for write in stored)
        self._progress.note_task(thread, str(id), has_stopped=has_stopped)
        store = self._journal.store
        with store.call(ends=False), store.transaction():
            self._require_not_erased(thread, id)
            body = Writes(thread, namespace, str(id), task_id, task_path, stored)
            self._append(WritesEntry, body, config)
        self._end_write(self._progress.after_writes(thread, str(id)))

    def delete_thread(self, thread_id: str) -> None:
        self.prune([thread_id], strategy="delete")

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        def of_the_runs(entries: Entries) -> Entries:
            checkpoints = (e.payload for e in entries if isinstance(e, CheckpointEntry))
            ids = {
                c.checkpoint for c in checkpoints if CODEC.decode(c.metadata).get("run_id") in runs
            }
            return [entry for entry in entries if entry.payload.checkpoint in ids]

        runs = set(map(str, run_ids))
        for thread in {place[0] for place in checkpoints_in(self._journal, {})} if runs else ():
            self._remove(thread, of_the_runs)

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise UsageError(f'"{strategy}" is no strategy. Use keep_latest or delete.')
        for thread in thread_ids:
            self._remove(
                self._stored(thread), _outdated if strategy == "keep_latest" else lambda e: e
            )
        if strategy == "delete":
            self._journal.store.scrub()

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """The copy needs nothing of the source, so either can be erased alone."""
        journal, target = self._journal, str(target_thread_id)
        with journal.store.transaction():
            entries = entries_of_thread(journal, self._stored(source_thread_id), journal.user_id)
            ids: dict[str | None, str] = {entry.id: new_id() for entry in entries}
            for entry in entries:
                body: Any = replace(entry.payload, thread=target)
                if isinstance(body, Checkpoint):
                    body = replace(body, values=[replace(h, at=ids.get(h.at)) for h in body.values])
                copy = type(entry)(id=ids[entry.id], facts=ThreadFacts(), body=body)
                journal.append(replace(copy, seals=entry.seals))

    async def aget_tuple(self, config: RunnableConfig) -> base.CheckpointTuple | None:
        return await to_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[base.CheckpointTuple]:
        found = await to_thread(self.list, config, filter=filter, before=before, limit=limit)
        while each := await to_thread(lambda: next(found, None)):
            yield each

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: base.Checkpoint,
        metadata: Metadata,
        new_versions: base.ChannelVersions,
    ) -> RunnableConfig:
        return await to_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await to_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await to_thread(self.delete_thread, thread_id)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await to_thread(self.delete_for_runs, run_ids)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await to_thread(self.prune, thread_ids, strategy=strategy)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await to_thread(self.copy_thread, source_thread_id, target_thread_id)

    def _stored(self, name: object) -> str:
        return self._journal.as_stored(str(name))

    def _place(self, config: RunnableConfig) -> tuple[str, str, str | None]:
        given = config["configurable"]
        namespace = self._stored(name) if (name := given.get("checkpoint_ns")) else ""
        return self._stored(given["thread_id"]), namespace, given.get("checkpoint_id") or None

    def _end_write(self, follows: Follows) -> None:
        if follows is not Follows.AT_ONCE:  # that checkpoint's sync covers this too
            with self._journal.store.call(more_follows=follows is Follows.LATER):
                pass

    def _refresh(self) -> None:
        """Any process may have erased text that is kept here. Call it in a transaction."""
        if (removal := self._journal.last_removal()) != self._removal:
            self._values.clear()
            self._vaults, self._latest, self._removal = {}, {}, removal

    def _note_read(self, checkpoint: str, length: int) -> None:
        _keep(self._read_at, checkpoint, length, _MOST_RUNNING)

    def _require_not_erased(self, thread: str, checkpoint: str | None) -> None:
        """A graph that is running would write the text again."""
        self._refresh()
        since = self._read_at.get(checkpoint)
        if since is None or since >= (self._removal or 0):
            return
        if was_erased_since(self._journal, thread, since):
            raise UsageError(
                "Text of this thread was erased while the graph ran, so its state was not written. "
                "Invoke it again."
            )

    def _parent(self, thread: str, namespace: str, id: str | None) -> CheckpointEntry | None:
        latest = self._latest.get((self._journal.user, thread, namespace))
        if latest and latest.payload.checkpoint == id:
            return latest
        return _checkpoint_in(entries_at(self._journal, thread, namespace, id)) if id else None

    def _vault_of(self, thread: str) -> Vault:
        """It knows a credential that a later message repeats. Nothing is restored from it."""
        key = (self._journal.user, thread)
        if (vault := self._vaults.get(key)) is None:
            vault = _keep(self._vaults, key, self._journal.vaults.new(), _MOST_RUNNING)
        return vault

    def _append(self, kind: type[E], body: Any, config: RunnableConfig) -> E:
        entry = kind(id=new_id(), facts=ThreadFacts(), body=body)
        vault, given = self._vault_of(body.thread), config["configurable"]
        if "[REDACTED:" in body.thread + body.namespace:
            vault.sealing().value([str(given["thread_id"]), given.get("checkpoint_ns") or ""])
        return self._journal.append(entry, vault)

    def _tuple_at(
        self,
        thread: str,
        namespace: str,
        id: str,
        asked: RunnableConfig | None,
        wanted: dict[str, Any] | None = None,
    ) -> base.CheckpointTuple | None:
        """None if it is gone, or its metadata is not as `wanted`."""
        with self._journal.store.transaction(write=False):
            entries = entries_at(self._journal, thread, namespace, id)
            if (entry := _checkpoint_in(entries)) is None:
                return None
            vault = self._journal.vaults.new(*(each.seals for each in entries))
            body, metadata = entry.payload, decoded(entry.payload.metadata, vault)
            if any(metadata.get(name) != value for name, value in (wanted or {}).items()):
                return None
            self._refresh()
            stored = {held.channel: self._values.stored(entry, held) for held in body.values}
            for _, seals in stored.values():
                vault.add(seals)
                self._vault_of(thread).add(seals)
        values = decoded({channel: data for channel, (data, _) in stored.items()}, vault)
        checkpoint = decoded(body.fields, vault) | {
            "id": id,
            "ts": body.time,
            "channel_values": values,
        }
        thread, namespace = decoded([thread, namespace], vault)
        thread = (asked or {}).get("configurable", {}).get("thread_id", thread)
        parent = _config(thread, namespace, body.parent) if body.parent else None
        config = _config(thread, namespace, id)
        writes = _writes_in(entries, vault)
        return base.CheckpointTuple(config, checkpoint, metadata, parent, writes)

    def _remove(self, thread: str, choose: Callable[[Entries], Entries]) -> None:
        """A checkpoint that stays takes over the values that it shared with one that goes."""
        journal = self._journal
        with journal.store.transaction():
            self._refresh()
            entries = entries_of_thread(journal, thread, journal.user_id)
            gone: dict[str | None, int] = {entry.id: entry.seq for entry in choose(entries)}
            revised = []
            for entry in entries:
                if isinstance(entry, WritesEntry) or entry.id in gone:
                    continue
                values, seals = list(entry.payload.values), dict(entry.seals)
                for number, held in enumerate(values):
                    if held.at in gone:
                        data, more = self._values.stored(entry, held)
                        values[number], seals = Held(held.channel, data), {**more, **seals}
                if values != entry.payload.values:
                    body = replace(entry.payload, values=values)
                    revised.append((replace(entry, seals=seals), body))
            journal.remove_payloads(
                [*gone.values(), *(entry.seq for entry, _ in revised)], "pruned"
            )
            for entry, body in revised:
                add_revision(journal, entry, body)


def _keep(kept: dict[K, V], key: K, value: V, most: int) -> V:
    kept[key] = value
    if len(kept) > most:
        for oldest in list(kept)[: most // 2]:  # other threads may be adding to it
            kept.pop(oldest, None)
    return value


def _config(thread: str, namespace: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": id}}


def _checkpoint_in(entries: Entries) -> CheckpointEntry | None:
    return next((e for e in reversed(entries) if isinstance(e, CheckpointEntry)), None)


def _writes_in(entries: Entries, vault: Vault) -> list[tuple[str, str, Any]]:
    """In the order in which LangGraph applies them."""
    found: dict[tuple[str, int], tuple[str, Write]] = {}
    for task in (entry.payload for entry in entries if isinstance(entry, WritesEntry)):
        for write in task.writes:
            if write.index < 0 or (task.task, write.index) not in found:
                found[task.task, write.index] = (task.path, write)
    ordered = sorted(found.items(), key=lambda pair: (pair[1][0], *pair[0]))
    return [(task, w.channel, decoded(w.value, vault)) for (task, _), (_, w) in ordered]


def _outdated(entries: Entries) -> Entries:
    """All but each namespace's latest checkpoint, and those that its delta channels need."""
    checkpoints = {
        (e.payload.namespace, e.payload.checkpoint): e.payload
        for e in entries
        if isinstance(e, CheckpointEntry)
    }
    kept = set()
    for namespace, id in dict(sorted(checkpoints)).items():
        link: Checkpoint | None = checkpoints[namespace, id]
        metadata = CODEC.decode(cast(Checkpoint, link).metadata)
        deltas = set(metadata.get("counters_since_delta_snapshot") or ())
        while link and (namespace, link.checkpoint) not in kept:
            kept.add((namespace, link.checkpoint))
            deltas -= {held.channel for held in link.values}
            link = checkpoints.get((namespace, link.parent or "")) if deltas else None
    return [e for e in entries if (e.payload.namespace, e.payload.checkpoint) not in kept]
