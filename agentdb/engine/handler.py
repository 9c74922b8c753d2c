"""What a custom agent's `handle_message` works with. Each call is a step, so it replays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, cast

import msgspec

from agentdb.base.coroutines import on_own_loop
from agentdb.base.records import ToolCall, as_json, json_object, new_id
from agentdb.engine.loop import converse, fault_in
from agentdb.engine.run import Run
from agentdb.engine.steps import Done, UnstorableResult
from agentdb.engine.tool_call import use_tools
from agentdb.errors import UsageError
from agentdb.host.settings import Limits
from agentdb.journal.kinds.knowledge import Recollection
from agentdb.journal.kinds.steps import (
    HistoryEntry,
    MemoryRequest,
    Page,
    ReadingFacts,
    RecallEntry,
    RecallFacts,
    RememberEntry,
    StepFacts,
    ValueEntry,
    ValueInput,
)
from agentdb.memory.conversations import StoredMessage, message_of
from agentdb.memory.for_runs import namespace_of_run, scope_of_run
from agentdb.memory.recall import STATED, Scope
from agentdb.memory.tiers import DEFAULT_NAMESPACE, NewValue, TierStore
from agentdb.redact import Audience
from agentdb.redact.placeholders import placeholders_in
from agentdb.runs.messages import result_message
from agentdb.runs.stops import RunFailed, interrupted
from agentdb.tools.definition import ToolError
from agentdb.tools.results import ResultWriter

_PAGE = 50


@dataclass(frozen=True)
class Reply:
    """What a handler may return in place of a string."""

    content: str


class Incoming(str):
    """The message's text. It has `content` too, like the messages of the history."""

    role = "user"

    @property
    def content(self) -> str:
        return str(self)


class Context:
    """Its methods block, in async handlers too. Call them from one task, in a fixed order."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._had: set[str] = set()  # placeholders of values that the handler has had
        self._lost_at: int | None = None  # a step whose result it got with a placeholder in it
        self.run_id = run.record.id
        self.deps = run.deps
        self.user = run.exactly(run.user)
        self.conversation_id = run.exactly(run.start.conversation, Audience.PROGRAM)
        self.conversation_history = run.exactly(list(map(message_of, run.history)))
        self.memory = RunMemory(run)

    def ask(
        self, prompt: str, *, system: str | None = None, tools: bool | Sequence[str] = False
    ) -> str:
        """Ask the model. With `tools` (all, or those named) it works until it has an answer."""
        run, prompt = self._run, self._run.clean(str(prompt))
        offered = None if tools is True else tools or ()
        system = system and run.clean(system)
        answer = converse(run, run.transcript(prompt, tools=offered, system=system, subject=prompt))
        # A model must not hand it a secret of the host's that it has not had.
        self._had.update(placeholders_in([prompt, system]))
        answer = run.exactly(answer, fit=True)
        for placeholder in self._had.intersection(placeholders_in(answer)):
            answer = answer.replace(placeholder, run.exactly(placeholder, Audience.PROGRAM))
        return answer

    def call_tool(self, name: str, /, **arguments: Any) -> str:
        """The tool's result. Raises ToolError if it failed or was denied."""
        run, is_live = self._run, self._run.steps.is_past_record
        call = ToolCall("", name, json_object(arguments, "arguments"))
        (step,) = use_tools(run, [call], [tool.name for tool in run.setup.tools])
        text = step.payload.output.text
        if result_message(step, run.setup.wording).is_error:
            raise run.steps.blame_last(ToolError(run.exactly(text)))
        return str(self._as_returned(text, is_live))

    def history_provider(self, limit: int | None = None) -> Iterator[StoredMessage]:
        """Messages older than `conversation_history`, newest first, read as they are needed."""
        run, oldest = self._run, self.conversation_history[:1]

        def read(page: Page) -> Done:
            conversations = run.core.knowledge.conversations
            seqs = conversations.latest(str(run.start.conversation), page.limit, page.before)
            return Done(seqs, ReadingFacts(reads=tuple(seqs)))

        while oldest and (limit is None or limit > 0):
            page = Page(oldest[0].position, min(limit or _PAGE, _PAGE))
            entry = run.steps.step(HistoryEntry, page, partial(read, page), repeatable=True)
            oldest = run.exactly(list(map(message_of, run.messages(entry.payload.output))))
            yield from reversed(oldest)
            limit = limit and limit - len(oldest)

    def step(self, name: str, function: Callable[[], Any]) -> Any:
        """Run `function` once, and from then on return its recorded result, which must be JSON."""

        def take() -> Done:
            if self._lost_at is not None:
                raise interrupted(
                    f"The result of step {self._lost_at} holds a redacted value that was not "
                    "kept, so a further step might write its placeholder somewhere. "
                    f"Fork the run at step {self._lost_at} to take that step again."
                )
            self._run.core.store.sync()
            with self._run.core.journal.on_behalf_of(self._run.record.id) as reads:
                result = self._run.live.session.awaiter.resolve(function())
            try:
                return Done(as_json(result), ReadingFacts(reads=tuple(sorted(reads))))
            except (TypeError, RecursionError, UsageError) as error:
                raise UnstorableResult(f"The result of {name} is not JSON: {error}") from None

        is_live = self._run.steps.is_past_record
        output = self._run.steps.step(ValueEntry, ValueInput(name), take).payload.output
        return self._as_returned(output, is_live)

    def now(self) -> datetime:
        clock = self._run.core.journal.clock
        return msgspec.convert(self._generated("now", lambda: as_json(clock())), datetime)

    def new_id(self) -> str:
        return self._generated("new_id", new_id)

    def _generated(self, name: str, make: Callable[[], str]) -> str:
        step = self._run.steps.step(
            ValueEntry,
            ValueInput(name),
            lambda: Done(None, ReadingFacts(), more={"generated": make()}),
        ).payload
        return step.generated or str(step.output)  # format 1 has it as the output

    def _as_returned(self, output: Any, is_live: bool) -> Any:
        """As the handler gave it, since it may write it to a file."""
        self._had.update(placeholders_in(output))
        output = self._run.exactly(output, Audience.PROGRAM)
        is_older = self._run.setup.theirs is None  # formats 1 and 2 kept no values
        if is_older and not is_live and self._lost_at is None and placeholders_in(output):
            self._lost_at = self._run.steps.next - 1
        return output


class RunMemory:
    def __init__(self, run: Run) -> None:
        self._run = run

    def get(
        self, key: str, *, tier: str = "long_term", namespace: str = DEFAULT_NAMESPACE
    ) -> str | None:
        def read() -> Done:
            items = (self._tier(tier).use(key, place) for place in self._places(namespace))
            if item := next(filter(None, items), None):
                return Done([item.content], RecallFacts(reads=(item.entry,)))
            return Done([], RecallFacts())

        found = self._read(MemoryRequest(get=key, tier=tier, namespace=namespace), read)
        return str(found[0]) if found else None

    def set(
        self,
        key: str | None,
        value: str,
        *,
        tier: str = "long_term",
        namespace: str = DEFAULT_NAMESPACE,
        metadata: Mapping[str, Any] | None = None,
        ttl: str | float | None = None,
    ) -> str:
        """Returns the memory's id."""
        run_id, place = self._run.record.id, self._places(namespace)[0]
        new = NewValue(key, value, place, f"run {run_id}", metadata, ttl, run_id)
        asked = MemoryRequest(
            set=key, value=value, tier=tier, namespace=namespace, metadata=metadata, ttl=ttl
        )
        return str(self._write(asked, lambda: self._tier(tier).put(new).id))

    def delete(
        self, key: str, *, tier: str = "long_term", namespace: str = DEFAULT_NAMESPACE
    ) -> bool:
        asked, place = (
            MemoryRequest(delete=key, tier=tier, namespace=namespace),
            self._places(namespace)[0],
        )
        return bool(self._write(asked, lambda: self._tier(tier).hide(key, place)))

    def recall(self, query: str, top_k: int = 5) -> list[Recollection]:
        """Facts, this agent's episodes and this conversation's messages."""
        return self._search(query, top_k, None)

    def store_vector(
        self,
        key: str | None,
        text: str,
        *,
        namespace: str = DEFAULT_NAMESPACE,
        metadata: Mapping[str, Any] | None = None,
    ) -> str:
        """Store a text, to be found by its meaning. The file's own embedder makes the vector."""
        return self.set(key, text, namespace=namespace, metadata=metadata)

    def search_vectors(
        self, query: str, *, namespace: str = DEFAULT_NAMESPACE, top_k: int = 5
    ) -> list[Recollection]:
        return self._search(query, top_k, namespace)

    def _search(self, query: str, top_k: int, namespace: str | None) -> list[Recollection]:
        def search() -> Done:
            scopes = [scope_of_run(self._run.record.opening)]
            if namespace is not None:
                scopes = [Scope(STATED, dict.fromkeys(STATED, p)) for p in self._places(namespace)]
            recall = self._run.core.knowledge.recall
            hits = [hit for scope in scopes for hit in recall(query, top_k, scope)]
            hits = sorted(hits, key=lambda hit: -hit.score)[:top_k]
            return Done(hits, RecallFacts(reads=tuple(hit.entry for hit in hits)))

        return self._read(MemoryRequest(search=query, top_k=top_k, namespace=namespace), search)

    def _read(self, asked: MemoryRequest, read: Callable[[], Done]) -> list[Any]:
        entry = self._run.steps.step(RecallEntry, asked, read, repeatable=True)
        found = self._run.exactly(entry.payload.output)
        return cast(list[Any], self._run.vault.restored(found, Audience.PROGRAM))

    def _write(self, asked: MemoryRequest, write: Callable[[], str | bool]) -> str | bool:
        entry = self._run.steps.step(
            RememberEntry, asked, lambda: Done(write(), StepFacts()), atomic=True
        )
        return entry.payload.output

    def _places(self, namespace: str) -> list[str]:
        """The namespaces to read. The first is the one to write."""
        return list(
            dict.fromkeys((namespace_of_run(self._run.record.opening, namespace), namespace))
        )

    def _tier(self, name: str) -> TierStore:
        return self._run.core.knowledge.tiers.named(name)


def run_handler(run: Run, handler: Callable[..., Any]) -> str:
    reply = on_own_loop(handler(Incoming(run.exactly(run.start.task)), Context(run)))
    if run.setup.output:
        reply = reply.content if isinstance(reply, Reply) else reply
        limit = Limits().text_bytes
        text = reply if isinstance(reply, str) else ResultWriter(limit).json_of(reply)
        if fault := fault_in(run, text):
            raise RunFailed(f"What the handler returned does not have the output type: {fault}")
        return str(text)
    content = (
        reply.get("content") if isinstance(reply, Mapping) else getattr(reply, "content", reply)
    )
    if not isinstance(content, str):
        raise RunFailed(
            f"handle_message must return a string or an agentdb.Reply, not {type(reply).__name__}."
        )
    return str(content)
