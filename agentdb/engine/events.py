"""A run's stream. Its events follow from the journal, but for the text of the reply under way."""

import threading
import zlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from agentdb.errors import UsageError
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.runs import IntentEntry, PauseEntry
from agentdb.journal.kinds.steps import ModelEntry, ToolEntry, ValidationEntry
from agentdb.redact import Vault
from agentdb.runs.messages import result_message
from agentdb.runs.record import RunRecord
from agentdb.runs.result import RunResult, StreamEvent
from agentdb.runs.waiting import call_id, origin_of

_STAGES_THAT_ANSWER = ("research", "merge", "program")


class Position(NamedTuple):
    """How far a reader has got. An event's id is this, so any process can go on from there."""

    entry: int = 0  # the last one whose events it has
    called: int = 0  # the last step whose `tool_call` it has
    length: int = 0  # of the text that it has of the next reply
    checksum: int = 0  # of that text, which a retry may have replaced

    @classmethod
    def of(cls, id: str | None) -> "Position":
        parts = str(id).split(".") if id else ["0"] * 4
        if len(parts) != 4 or not all(p.isascii() and p.isdigit() and len(p) < 16 for p in parts):
            raise UsageError(f"{str(id)[:80]!r} is not the id of an event.")
        return cls(*map(int, parts))

    @property
    def id(self) -> str:
        return ".".join(map(str, self))


class Events:
    """Those of one run that is no other's child. Its threads may share it."""

    def __init__(
        self,
        journal: Journal,
        record: RunRecord,
        vault: Vault,
        emit: Callable[[StreamEvent], None],
        after: Position | None = None,
    ) -> None:
        """Without `after` it is the stream of the process that executes the run, from now on."""
        self._journal = journal
        self._record = record
        self._vault = vault
        self._emit = emit
        self._is_live = after is None
        self._at = after or Position(max(record.seqs))
        self._steps: dict[int, Entry] = dict(enumerate(record.steps))
        self._ids: dict[int, str] = {}  # of the calls that it has announced
        self._lock = threading.RLock()
        self._has_text = False  # of the latest reply
        setup, facts = record.setup, record.facts
        self._shows_replies = not (setup.handler or facts.mode == "iterate" or facts.distils)

    def text(self, delta: str) -> None:
        checksum = zlib.crc32(delta.encode(errors="replace"), self._at.checksum)
        self._at = self._at._replace(length=self._at.length + len(delta), checksum=checksum)
        self._has_text = True
        self._send("text", text=delta)

    def reasoning(self, delta: str) -> None:
        self._send("reasoning", text=delta)

    def retry(self) -> None:
        self._at, self._has_text = self._at._replace(length=0, checksum=0), False
        self._send("retry")

    def tool_call(self, step: int, id: str, tool: str, arguments: Any) -> None:
        with self._lock:
            self._ids[step] = id
            self._at, self._has_text = self._at._replace(called=max(step, self._at.called)), False
            shown = self._vault.restored(arguments) if isinstance(arguments, dict) else {}
            self._send("tool_call", call_id=id, tool=tool, arguments=shown)

    def catch_up(self) -> None:
        """Send the events of the entries that are new."""
        with self._lock:
            for entry in self._journal.of_run_since(self._record.id, self._at.entry):
                self._vault.add({} if entry.kind == "change" else entry.seals)
                if entry.step is not None:
                    self._steps[entry.step] = entry
                self._send_those_of(entry)
                self._at = self._at._replace(entry=entry.seq)

    def finish(self, result: RunResult) -> None:
        """A handler's answer, or one that an earlier process has recorded, was not streamed."""
        is_missing = not (self._has_text if self._is_live else self._shows_replies)
        if result.answer and is_missing:
            self._rest_of(result.answer)

    def _send_those_of(self, entry: Entry) -> None:
        match entry:
            case ModelEntry() if entry.step is not None:
                if not self._is_live and entry.body:
                    self._rest_of(self._reply_in(entry))
                self._at = self._at._replace(length=0, checksum=0)
            case ToolEntry() if entry.body and entry.step is not None:
                call = entry.payload.input
                id = self._announce(entry.step, entry.facts.asked_by, call.tool, call.arguments)
                result = result_message(entry, self._record.setup.wording)
                self._at = self._at._replace(entry=entry.seq)
                text = self._vault.restored(result.text)
                self._journal.store.sync()
                self._send(
                    "tool_result", call_id=id, tool=call.tool, text=text, is_error=result.is_error
                )
            case ValidationEntry(status="error") if self._shows_replies:
                self._at = self._at._replace(entry=entry.seq)
                self.retry()
            case IntentEntry() if not self._record.facts.program:
                self._announce_up_to(entry.facts.step)
            case PauseEntry() if entry.body:
                own = (c.step for c in entry.body.pending if c.run_id == self._record.id)
                self._announce_up_to(max(own, default=0))

    def _reply_in(self, entry: ModelEntry) -> str:
        reply = entry.payload.output.reply
        is_shown = self._shows_replies and entry.facts.stage in _STAGES_THAT_ANSWER
        if not (reply and is_shown) or reply.stop == "length":
            return ""
        return self._vault.restored(reply.message.text, fit=True)

    def _rest_of(self, text: str) -> None:
        had = text[: self._at.length].encode(errors="replace")
        if zlib.crc32(had) != self._at.checksum:
            self.retry()
        if rest := text[self._at.length :]:
            self.text(rest)

    def _announce_up_to(self, step: int) -> None:
        """The calls of the latest reply, which have no entries until they end."""
        asked_by = next((n for n in range(step - 1, 0, -1) if self._is_a_reply(n)), None)
        if asked_by and isinstance(asking := self._steps[asked_by], ModelEntry):
            for number, call in enumerate(asking.message.tool_calls, asked_by + 1):
                if number <= step:
                    self._announce(number, asked_by, call.name, call.arguments)

    def _is_a_reply(self, step: int) -> bool:
        return isinstance(entry := self._steps.get(step), ModelEntry) and entry.body is not None

    def _announce(self, step: int, asked_by: int | None, tool: str, arguments: Any) -> str:
        """Unless the reader has that call. Returns its id."""
        id = call_id(origin_of(self._steps, step, asked_by), step, tool, arguments)
        if step > self._at.called and not self._is_live:
            if asked_by and step - 1 > max(asked_by, self._at.called):  # they run beside it
                self._announce_up_to(step - 1)
            self.tool_call(step, id, tool, arguments)
        return self._ids.get(step, id)

    def _send(
        self, type: Literal["text", "reasoning", "tool_call", "tool_result", "retry"], **fields: Any
    ) -> None:
        self._emit(StreamEvent(type, self._record.id, id=self._at.id, **fields))
