"""Take a reply's tool calls: check the arguments, pass the gate, note the intent, and call."""

import inspect
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any, Literal, NamedTuple, cast

from msgspec.structs import replace

from agentdb.base.attachments import attach, blobs_of
from agentdb.base.compat import lazy
from agentdb.base.coroutines import OutOfTime, on_a_thread
from agentdb.base.passages import Passage, parse
from agentdb.base.records import Attached, Json, Message, ToolCall
from agentdb.base.text import brief, start_of
from agentdb.engine.run import Run
from agentdb.engine.steps import Done, side_by_side
from agentdb.errors import AgentDBError, StoreError, UsageError
from agentdb.host.listener import Listener
from agentdb.journal.kinds.runs import (
    IntentEntry,
    IntentFacts,
    PendingCall,
    VerdictEntry,
)
from agentdb.journal.kinds.steps import (
    ModelEntry,
    Reading,
    ToolEntry,
    ToolFacts,
    ToolInput,
    ToolOutput,
)
from agentdb.redact import Audience, TextSource
from agentdb.redact.placeholders import placeholders_in
from agentdb.runs.messages import result_message, with_attachments
from agentdb.runs.result import StreamEvent
from agentdb.runs.stops import Paused, first_of
from agentdb.tools.built_in.files import preview_of
from agentdb.tools.caller import CallingRun
from agentdb.tools.definition import Tool, ToolError, ToolResult
from agentdb.tools.gate import NotRun, call_id
from agentdb.tools.parameters import ToolContext
from agentdb.tools.results import ResultWriter
from agentdb.tools.sources import Admission

_MAX_SHOWN_CHARS = 40_000
_EXPLOIT_BELOW = 0.4


class _Request(NamedTuple):
    step: int
    call: ToolCall
    offered: Sequence[str]
    asked_by: int | None  # the model step

    @property
    def input(self) -> ToolInput:
        return ToolInput(self.call.name, self.call.arguments, self.call.id)


def use_tools(
    run: Run, calls: Sequence[ToolCall], offered: Sequence[str], asked_by: int | None = None
) -> Iterator[ToolEntry]:
    """The steps of one reply's calls, in the order of the calls, whenever each has ended."""
    steps = run.steps
    requests = [_Request(steps.next + n, call, offered, asked_by) for n, call in enumerate(calls)]
    for position, request in enumerate(requests):
        if steps.is_live and steps.is_past_record:
            _take_next(run, [later for later in requests[position:] if not steps.has(later.step)])
        if steps.next == request.step:  # it was recorded earlier, or taken beside others
            steps.recorded(ToolEntry, request.input)
        entry = cast(ToolEntry, steps.record[request.step])
        run.readings += entry.payload.output.readings
        yield entry


def _take_next(run: Run, waiting: Sequence[_Request]) -> None:
    """Take the first of these calls, and those that run beside it."""
    session, agent = run.live.session, run.live.agent
    together = list(takewhile(lambda r: agent.runs_beside_others(_tool_of(run, r)), waiting))
    try:
        if len(together) < 2:
            _ToolUse(run, waiting[0]).take_in_turn()
        else:
            uses = [_ToolUse(run, request).take_ahead for request in together]
            side_by_side(uses, session.cancel, session.host.config.limits.parallel_tools)
    except Paused as pause:
        if pause.facts.reason not in ("approval", "unknown_outcome"):
            raise
        raise first_of([pause, *_settle(run, waiting[max(len(together), 1) :])]) from None


def _settle(run: Run, later: Sequence[_Request]) -> list[Paused]:
    """Before a pause: carry out the verdicts on later calls, and list those that need one.

    An approval lasts only as long as this process, so it cannot wait for its call's turn.
    """
    pauses = []
    for use in (_ToolUse(run, request) for request in later):
        try:
            if use.has_verdict:
                use.take_ahead()
            else:
                use.pause_if_it_needs_approval()
        except Paused as pause:
            pauses.append(pause)
    return pauses


def _tool_of(run: Run, request: _Request) -> Tool | None:
    name = request.call.name
    return run.live.agent.tools.get(name) if name in request.offered else None


class _ToolUse:
    def __init__(self, run: Run, request: _Request) -> None:
        session, agent, start_child = run.live
        self.tool = tool = _tool_of(run, request)
        self._is_safe_to_repeat = bool(tool and tool.is_safe_to_repeat)
        self._session = session
        self._host = session.host
        self._run = run
        self._request = request
        self._call = request.call
        self._window = session.router(agent.definition.model).window
        self._source = next((s for s in agent.sources if tool in s.tools), None)
        source = TextSource.GIVEN
        if tool and tool.in_workspace:  # a handler gets a file as it is: it may write it elsewhere
            source = TextSource.DOCUMENT if request.asked_by is None else TextSource.WORKSPACE
        self._caller = CallingRun(
            run.core.knowledge,
            run.record.opening,
            run.setup,
            self._admission,
            lambda agent, task: start_child(run, 0, agent, task, ()),
            session.cancel,
            agent.definition.folder,
            run.vault,
            source,
        )
        self._facts = ToolFacts(asked_by=request.asked_by)
        self._reads: set[int] = set()
        self._writer = ResultWriter(self._host.config.limits.tool_result_bytes)
        self._is_announced = False

    def take_in_turn(self) -> None:
        atomic = bool(self.tool and self.tool.atomic)
        if atomic:  # the caller's code must not be waited for inside a transaction
            self._announce()
        steps, given, repeatable = self._run.steps, self._request.input, self._is_safe_to_repeat
        self._report(steps.step(ToolEntry, given, self._take, atomic=atomic, repeatable=repeatable))

    def take_ahead(self) -> None:
        steps, number, given = self._run.steps, self._request.step, self._request.input
        self._report(
            steps.take_ahead(number, ToolEntry, given, self._take, self._is_safe_to_repeat)
        )

    def _take(self) -> Done:
        """Whatever goes wrong in the tool goes back to the model, as its result."""
        run, tool = self._run, self.tool
        self._announce()
        if run.start.result is not None and self._request.step == run.record.facts.fork_at:
            return self._done("replaced", run.start.result)
        if tool is None:
            tools = ", ".join(self._request.offered) or "none"
            lack = f'There is no tool "{self._call.name}" here. Tools: {tools}.'
            return self._done("error", _worded_by_us(lack))
        arguments = None
        try:
            arguments = self._admitted_arguments(tool)
            self._show_start(tool)
            return self._done_with(self._execute(tool, arguments), arguments)
        except NotRun as refusal:
            return self._done(refusal.status, _worded_by_us(str(refusal)))
        except OutOfTime:
            effect = "" if tool.readonly else " It may have had its effect, or may still have it."
            return self._done(
                "error", f"{tool.name} did not finish within {tool.timeout:g} seconds.{effect}"
            )
        except StoreError:
            raise
        except (ToolError, AgentDBError) as error:
            is_ours = arguments is None or (tool.built_in and tool.readonly and not tool.protected)
            return self._done("error", _worded_by_us(str(error)) if is_ours else str(error))
        except (Exception, SystemExit) as error:
            return self._done("error", f"{type(error).__name__}: {error}")

    def _announce(self) -> None:
        """Tell the run's stream, whose reader may then stop the run before the tool starts."""
        if not self._is_announced and self._is_streamed:
            arguments = self._run.vault.restored(self._pending.arguments)
            self._emit("tool_call", arguments=arguments)
        self._is_announced = True
        self._session.cancel.check()

    def _report(self, entry: ToolEntry) -> None:
        if entry.status == "error":
            self._host.listener.activity(f"  It failed: {brief(entry.payload.output.text)}")
        if self._is_streamed:
            result = result_message(entry, self._run.setup.wording)
            text = self._run.vault.restored(result.text)
            self._emit("tool_result", text=text, is_error=result.is_error)

    @property
    def has_verdict(self) -> bool:
        return self._is_approved or self._denial is not None

    @property
    def _is_approved(self) -> bool:
        return bool(self._session.verdicts) and self._session.verdicts.approves(self._pending.id)

    @property
    def _denial(self) -> VerdictEntry | None:
        return self._run.record.denial_of(self._request.step)

    def pause_if_it_needs_approval(self) -> None:
        """It asks nobody, and runs nothing."""
        gate = self._session.gate
        with suppress(Exception):  # the model hears of bad arguments when their turn comes
            if tool := self.tool:
                arguments = self._arguments(tool)
                if not gate.is_granted(tool.name, arguments) and self._is_protected(
                    tool, arguments
                ):
                    raise gate.pause_for(self._pending, self._may_have_run)

    @lazy
    def _pending(self) -> PendingCall:
        call, step = self._call, self._request.step
        # Not this run's own id: a resumption that takes the step again must give it the same id.
        origin = self._run.steps.record[self._request.asked_by or step - 1].run_id
        id = call_id(str(origin), step, call.name, self._host.redactor.value(call.arguments))
        arguments = self._run.vault.value(call.arguments)
        shown = arguments if isinstance(arguments, dict) else {}
        return PendingCall(id, call.name, shown, self._run.record.id, step)

    @property
    def _is_streamed(self) -> bool:
        return self._session.emit is not None and not self._run.record.facts.parent_run

    @property
    def _may_have_run(self) -> bool:
        """Whether this step was begun before, and has no outcome."""
        return self._request.step in self._run.open_intents

    def _show_start(self, tool: Tool) -> None:
        if type(self._host.listener).activity is Listener.activity:
            return  # nobody looks, and wording it takes time
        given, spent = self._pending.arguments.values(), self._session.budget.spent
        cost = f", ${spent.usd:.4f}" if spent.usd else ""
        what = brief(" ".join(map(str, given)), 70)
        self._host.listener.activity(f"* {tool.name} {what} ({spent.tokens:,} tokens{cost} so far)")

    def _emit(self, type: Literal["tool_call", "tool_result"], **fields: Any) -> None:
        assert self._session.emit is not None
        call = self._pending
        self._session.emit(
            StreamEvent(type, call.run_id, call_id=call.id, tool=call.tool, **fields)
        )

    def _context(self) -> ToolContext:
        self._run.exactly(self._run.user)
        run = self._run
        return ToolContext(run.deps, run.user, run.record.id, self._pending.id, run.core.face())

    def _admission(self) -> Admission:
        run, settings = self._run, self._session.host.config.admission
        left = self._session.budget.share_left
        calls = (entry for entry in reversed(run.steps.record) if isinstance(entry, ModelEntry))
        if self._window and (last := next(calls, None)):
            left = min(left, 1 - last.facts.attempts[-1].usage.total / self._window)
        task = run.start.original_task or run.start.task
        exploit = settings.exploit or left <= _EXPLOIT_BELOW
        return Admission(run.core.knowledge.models.scorer_for(task), task, settings.tokens, exploit)

    def _admitted_arguments(self, tool: Tool) -> Json:
        arguments = self._arguments(tool)
        if denial := self._denial:
            before = " An earlier try of it may have had its effect." if self._may_have_run else ""
            reason = f" The reason: {why}" if (why := denial.body and denial.body.reason) else ""
            raise NotRun("denied", f"Denied: this call was not approved.{before}{reason}")
        if self._may_have_run and not tool.is_safe_to_repeat:
            self._facts = replace(self._facts, after_unknown_outcome="skip")
            self._session.gate.settle_unknown_outcome(self._pending, self._request.step)
            self._facts = replace(self._facts, after_unknown_outcome="retry")
        if self._is_approved:
            self._facts = replace(self._facts, granted_by="approval")
        elif self._is_protected(tool, arguments):
            preview = partial(
                preview_of, self._caller, tool.name if tool.built_in else "", arguments
            )
            by = self._session.gate.require_grant(
                self._pending, arguments, preview, may_have_run=self._may_have_run
            )
            self._facts = replace(self._facts, granted_by=by)
        return arguments

    def _arguments(self, tool: Tool) -> Json:
        """A placeholder would take the place of the real value, so the tool must not get it."""
        given = self._call.arguments
        if tool.placeholders == "kept" or not placeholders_in(given):
            return tool.parse(given)
        audience = Audience.MODEL if tool.placeholders == "own" else Audience.CALLER
        arguments = self._run.exactly(given, audience, fit=True)
        if (left := placeholders_in(arguments)) and tool.placeholders == "refused":
            self._host.notice_once(f"{tool.name} was not run: {left[0]} cannot be restored.")
            raise ToolError(
                f"Refused: {left[0]} stands for a value that no tool is given. Leave that part as "
                "it is, for example with edit_file."
            )
        return tool.parse(arguments)

    def _is_protected(self, tool: Tool, arguments: Json) -> bool:
        """It fails closed: only a clear no from the tool's own rule lets a call through."""
        as_written = self._run.vault.restored(self._call.arguments, Audience.MODEL)
        if tool.placeholders != "kept" and placeholders_in(as_written):
            return True  # only a granted tool is trusted with values that the model was not
        try:
            verdict = self._session.awaiter.resolve(tool.protection_for(arguments, self._context))
            return bool(verdict) or (verdict is None and callable(tool.protected))
        except Exception as error:
            why = self._run.vault.text(f"{type(error).__name__}: {error}")
            self._host.notice_once(f"The rule of {tool.name} failed, so it is protected: {why}")
            return True

    def _execute(self, tool: Tool, arguments: Json) -> Any:
        journal, run_id = self._run.core.journal, self._run.record.id
        secrets = {name: self._secret(variable) for name, variable in tool.secrets.items()}
        self._session.cancel.check()
        # Were a granted call begun unnoted, a resume without the grant would say that it never ran.
        if not tool.is_safe_to_repeat or (self._facts.granted_by and not tool.readonly):
            facts = IntentFacts(self._request.step)
            journal.append(IntentEntry(run_id=run_id, name=tool.name, facts=facts))
        if tool.built_in:
            return tool.function(self._caller, **arguments)
        with journal.on_behalf_of(run_id) as self._reads:
            return self._call_users(tool, arguments | secrets)

    def _call_users(self, tool: Tool, values: Json) -> Any:
        def call() -> Any:
            result = tool.call(values, self._context)
            return self._writer.items_of(result) if inspect.isgenerator(result) else result

        started = time.monotonic()
        result = on_a_thread(call, tool.timeout) if tool.timeout else call()
        if inspect.isasyncgen(result):
            result = self._writer.async_items_of(result)
        seconds = tool.timeout and tool.timeout - (time.monotonic() - started)
        # A tool with effects is left to end, so that its outcome is known.
        cancel = self._session.cancel if tool.is_safe_to_repeat else None
        return self._session.awaiter.resolve(result, seconds, cancel)

    def _secret(self, variable: str) -> str:
        if (value := self._host.variable(variable)) is None:
            raise ToolError(f"This tool needs the variable {variable}, which the host has not set.")
        self._host.redactor.add_secrets(value)
        return value

    def _done_with(self, result: Any, arguments: Json) -> Done:
        if self._source and isinstance(result, list | tuple):
            prefix = f"{self._source.name}/{self._request.step}"
            query = _query_among(arguments) or self._run.start.task
            items = [r if isinstance(r, Passage) else self._writer.text_of(r) for r in result]
            result = self._caller.admission().admit_results(
                query, items, prefix, self._source.floor
            )
        try:
            if not isinstance(result, ToolResult):
                result = self._writer.text_of(result)
            limit = self._host.config.limits.attachment_bytes
            attached = [attach(attachment, limit) for attachment in self._writer.attachments]
        except (TypeError, ValueError, RecursionError, UsageError) as error:
            raise ToolError(f"The tool ran, but its result cannot be shown: {error}") from error
        return self._done("ok", result, attached)

    def _done(
        self, status: str, result: str | ToolResult, attached: Sequence[tuple[Attached, bytes]] = ()
    ) -> Done:
        if isinstance(result, str):
            result = ToolResult(result, readings=(), quotes=False)
        # Texts become part of the result, so that its limits hold for them too.
        message = with_attachments(Message("tool", result.text), [item for item, _ in attached])
        # Redact first, cut after.
        whole = self._run.vault.text(message.text, self._caller.source) or "(no output)"
        limit = self._host.config.limits.tool_result_bytes
        text = start_of(whole, len(whole[:limit].encode()[:limit].decode(errors="ignore")))
        # A token is about four characters, so this keeps a result to a quarter of the window.
        shown = self._most_to_show(text, min(_MAX_SHOWN_CHARS, self._window or _MAX_SHOWN_CHARS))
        if shown < len(whole) and (line_end := text.rfind("\n", shown // 2, shown)) > 0:
            shown = line_end
        readings = result.readings
        if readings is None:
            readings = [Reading(p.span, result.entries.get(p.source)) for p in parse(text[:shown])]
        reads = {*self._reads, *result.reads, *(r.entry for r in readings if r.entry)}
        output = ToolOutput(
            text,
            readings=tuple(readings),
            scores=tuple(result.scores),
            attachments=message.attachments,
        )
        if shown < len(whole):
            output = replace(output, shown=shown, total=len(whole))
        quotes = result.quotes and not attached
        facts = replace(self._facts, reads=tuple(sorted(reads)), wrote=result.wrote, quotes=quotes)
        name = self.tool.name if self.tool else None
        return Done(output, facts, status, name, blobs=blobs_of(attached))

    def _most_to_show(self, text: str, limit: int) -> int:
        """The limit is on what the model gets, in which values are longer than placeholders."""

        def seen(end: int) -> int:
            return len(self._run.vault.restored(text[:end], Audience.MODEL))

        end = min(len(text), limit)
        if seen(end) <= limit:
            return end
        return len(start_of(text, bisect_right(range(end), limit, key=seen) - 1))


def _worded_by_us(text: str) -> ToolResult:
    """It holds no user's text but what the call's arguments or a verdict hold too."""
    return ToolResult(text, readings=())


def _query_among(arguments: Json) -> str | None:
    values = (arguments.get("query"), *arguments.values())
    return next((value for value in values if isinstance(value, str)), None)
