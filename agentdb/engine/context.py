"""What a custom agent's `handle_message` works with. Each call is a step, so it replays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from agentdb.base.coroutines import resolved
from agentdb.base.records import Json, ToolCall, json_object, new_id
from agentdb.engine.loop import converse
from agentdb.engine.run import Run
from agentdb.journal.steps import Outcome
from agentdb.memory.conversations import StoredMessage, message_of
from agentdb.memory.recall import FACTS, Recollection, Scope, recall
from agentdb.memory.tiers import DEFAULT_NAMESPACE
from agentdb.runs.stops import RunFailed
from agentdb.tools.definition import ToolError

if TYPE_CHECKING:
    from agentdb.memory.tiers import Tier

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
        self.run_id = run.record.id
        self.conversation_id = run.start.conversation
        self.conversation_history = [message_of(entry) for entry in run.history]
        self.memory = RunMemory(run)

    def ask(
        self, prompt: str, *, system: str | None = None, tools: bool | Sequence[str] = False
    ) -> str:
        """Ask the model. With `tools` (all, or those named) it works until it has an answer."""
        run, prompt = self._run, self._run.clean(str(prompt))
        offered = None if tools is True else tools or ()
        system = system and run.clean(system)
        return converse(run, run.transcript(prompt, tools=offered, system=system, subject=prompt))

    def call_tool(self, name: str, /, **arguments: Any) -> str:
        """The tool's result. Raises ToolError if it failed or was denied."""
        call = ToolCall("", name, json_object(arguments, "arguments"))
        step = self._run.use_tool(call, [tool.name for tool in self._run.setup.tools])
        if self._run.result_message(step).is_error:
            raise ToolError(step.output.text)
        return step.output.text

    def history_provider(self, limit: int | None = None) -> Iterator[StoredMessage]:
        """Messages older than `conversation_history`, newest first, read as they are needed."""
        run, oldest = self._run, self.conversation_history[:1]
        while oldest and (limit is None or limit > 0):
            asked = {"before": oldest[0].position, "limit": min(limit or _PAGE, _PAGE)}

            def read(asked: dict[str, int] = asked) -> Outcome[list[int]]:
                seqs = run.live.parts.conversations.latest(str(run.start.conversation), **asked)
                return Outcome(seqs, facts={"reads": seqs})

            seqs = run.steps.step("history", asked, list[int], read).output
            oldest = [message_of(entry) for entry in run.messages(seqs)]
            yield from reversed(oldest)
            limit = limit and limit - len(oldest)

    def step(self, name: str, function: Callable[[], Any]) -> Any:
        """Run `function` once, and from then on return its recorded result, which must be JSON."""
        return self._run.value("value", {"name": name}, object, lambda: resolved(function()))

    def now(self) -> datetime:
        return self._run.value("value", {"name": "now"}, datetime, self._run.journal.clock)

    def new_id(self) -> str:
        return self._run.value("value", {"name": "new_id"}, str, new_id)


class RunMemory:
    def __init__(self, run: Run) -> None:
        self._run = run

    def get(
        self, key: str, *, tier: str = "long_term", namespace: str = DEFAULT_NAMESPACE
    ) -> str | None:
        def read() -> Outcome[list[str]]:
            items = (self._tier(tier).item(key, place) for place in self._places(namespace))
            item = next(filter(None, items), None)
            return Outcome([item.content], facts={"reads": [item.entry]}) if item else Outcome([])

        asked = {"get": key, "tier": tier, "namespace": namespace}
        return next(iter(self._run.steps.step("recall", asked, list[str], read).output), None)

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
        run_id = self._run.record.id
        options: Json = {"metadata": metadata, "ttl": ttl}

        def write() -> str:
            put, place = self._tier(tier)._put, self._places(namespace)[0]
            return put(key, value, place, source=f"run {run_id}", run_id=run_id, **options).id

        asked = {"set": key, "value": value, "tier": tier, "namespace": namespace, **options}
        return self._run.value("remember", asked, str, write, atomic=True)

    def delete(
        self, key: str, *, tier: str = "long_term", namespace: str = DEFAULT_NAMESPACE
    ) -> bool:
        asked = {"delete": key, "tier": tier, "namespace": namespace}
        return self._run.value(
            "remember",
            asked,
            bool,
            lambda: self._tier(tier)._hide(key, self._places(namespace)[0]),
            atomic=True,
        )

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
        def search() -> Outcome[list[Recollection]]:
            live = self._run.live
            scopes = [live.scope(self._run)]
            if namespace is not None:
                scopes = [Scope(FACTS, dict.fromkeys(FACTS, p)) for p in self._places(namespace)]
            live.parts.shelf.index.embed_pending()
            hits = [
                hit for scope in scopes for hit in recall(live.parts.shelf, query, top_k, scope)
            ]
            hits = sorted(hits, key=lambda hit: -hit.score)[:top_k]
            return Outcome(hits, facts={"reads": [hit.entry for hit in hits]})

        asked = {"search": query, "top_k": top_k, "namespace": namespace}
        return self._run.steps.step("recall", asked, list[Recollection], search).output

    def _places(self, namespace: str) -> list[str]:
        """The namespaces to read. The first is the one to write."""
        return list(dict.fromkeys((self._run.live.namespace(namespace), namespace)))

    def _tier(self, name: str) -> "Tier":
        return self._run.live.parts.memory.tier(name)


def run_handler(run: Run, handler: Callable[..., Any]) -> str:
    reply = resolved(handler(Incoming(run.start.task), Context(run)))
    content = (
        reply.get("content") if isinstance(reply, Mapping) else getattr(reply, "content", reply)
    )
    if not isinstance(content, str):
        raise RunFailed(
            f"handle_message must return a string or an agentdb.Reply, not {type(reply).__name__}."
        )
    return str(content)
