"""Take a reply's tool calls: check the arguments, pass the gate, note the intent, and call."""

import dataclasses
import inspect
import time
import traceback
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple, cast

import msgspec
from msgspec.structs import replace

from agentdb.base.attachments import attach, blobs_of
from agentdb.base.compat import lazy
from agentdb.base.coroutines import OutOfTime, on_a_thread
from agentdb.base.passages import Passage, parse
from agentdb.base.records import Attached, Json, Message, ToolCall, ToolSpec, as_json
from agentdb.base.text import ERASED, brief, start_of
from agentdb.base.times import format_time
from agentdb.engine.run import Run
from agentdb.engine.steps import Done, side_by_side
from agentdb.errors import AgentDBError, StoreError, UsageError
from agentdb.host.listener import Listener
from agentdb.journal.kinds.runs import (
    IntentEntry,
    IntentFacts,
    PendingCall,
    Verdict,
    WaitsFor,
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
from agentdb.runs.messages import with_attachments
from agentdb.runs.stops import Paused, first_of
from agentdb.runs.waiting import CallHistory, begun_elsewhere, call_id, origin_of
from agentdb.tools.built_in.files import preview_of
from agentdb.tools.caller import CallingRun
from agentdb.tools.definition import Tool, ToolError, ToolResult, Wait
from agentdb.tools.gate import NotRun, pause_for, pause_for_a_grant
from agentdb.tools.parameters import ToolContext
from agentdb.tools.results import ResultWriter
from agentdb.tools.sources import Admission

_MAX_SHOWN_CHARS = 40_000
_EXPLOIT_BELOW = 0.4
_EDITED = "The approver changed the arguments, so it ran with these:"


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
            uses = [_ToolUse(run, request) for request in together]
            for use in uses:  # in order, which is how a reader that comes back knows its place
                use.announce()
            side_by_side(
                [use.take_ahead for use in uses],
                session.cancel,
                session.host.config.limits.parallel_tools,
            )
    except Paused as pause:
        if pause.facts.reason not in ("approval", "unknown_outcome", "result"):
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
                use.pause_if_it_must_wait()
        except Paused as pause:
            pauses.append(pause)
    return pauses


def _tool_of(run: Run, request: _Request) -> Tool | None:
    name = request.call.name
    return run.live.agent.tools.get(name) if name in request.offered else None


class _ToolUse:
    def __init__(self, run: Run, request: _Request) -> None:
        session, agent, start_child, _ = run.live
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
        self._history = CallHistory.of(run.record, request.step)
        self._edit = self._history.edit  # arguments in place of the model's

    def take_in_turn(self) -> None:
        atomic = bool(self.tool and self.tool.atomic)
        if atomic:  # the caller's code must not be waited for inside a transaction
            self.announce()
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
        self.announce()
        if run.start.result is not None and self._request.step == run.record.facts.fork_at:
            return self._done("replaced", run.start.result)
        if answer := self._history.answer:
            run.vault.add(answer.seals)
            return self._done("ok", (answer.body.result or "") if answer.body else ERASED)
        if denial := self._history.denial:
            before = " An earlier try of it may have had its effect." if self._may_have_run else ""
            reason = f" The reason: {why}" if (why := denial.body and denial.body.reason) else ""
            denied = f"Denied: this call was not approved.{before}{reason}"
            return self._done("denied", _worded_by_us(denied))
        self._pause_if_it_cannot_run_here()
        if tool is None:
            tools = (
                ", ".join(n for n in self._request.offered if n in run.live.agent.tools) or "none"
            )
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
            if wait := _wait_in(error):
                waiting = self._listing(self._id, "result", run.vault.text(wait.reason))
                raise pause_for(waiting) from None
            trace = "".join(traceback.format_exception(error)).rstrip()
            failure = f"The tool {tool.name} raised, in run {run.record.id}:\n{trace}"
            self._host.listener.exception(run.vault.text(failure, self._caller.source))
            return self._done("error", f"{type(error).__name__}: {error}")

    def announce(self) -> None:
        """Tell the run's stream, whose reader may then stop the run before the tool starts."""
        if not self._is_announced and (events := self._run.live.events):
            arguments = self._run.vault.value(self._call.arguments)
            events.tool_call(self._request.step, self._id, self._call.name, arguments)
        self._is_announced = True
        self._session.cancel.check()

    def _report(self, entry: ToolEntry) -> None:
        if entry.status == "error":
            self._host.listener.activity(f"  It failed: {brief(entry.payload.output.text)}")
        if events := self._run.live.events:
            events.catch_up()

    @property
    def has_verdict(self) -> bool:
        return bool(self._history.denial or self._history.answer or self._approval)

    def pause_if_it_must_wait(self) -> None:
        """It asks nobody, and runs nothing."""
        gate, tool = self._session.gate, self.tool
        self._pause_if_it_cannot_run_here()
        with suppress(Exception):  # the model hears of bad arguments when their turn comes
            if tool and self._is_in_doubt and not gate.retries_unknown_outcomes:
                raise pause_for(self._pending)
            if tool:
                arguments = self._arguments(tool)
                if not gate.is_granted(tool.name, arguments) and self._is_protected(
                    tool, arguments
                ):
                    raise pause_for_a_grant(self._pending, self._may_have_run)

    def _pause_if_it_cannot_run_here(self) -> None:
        """It goes on waiting if its result comes from outside, or its tool is gone."""
        if (listed := self._history.listed) and (listed.waits_for == "result" or self.tool is None):
            raise pause_for(listed)

    @property
    def _given(self) -> Any:
        return self._call.arguments if self._edit is None else self._edit

    def _shown_arguments(self) -> Json:
        arguments = self._run.vault.value(self._given)
        return arguments if isinstance(arguments, dict) else {}

    @lazy
    def _origin(self) -> str:
        return origin_of(self._run.steps.record, self._request.step, self._request.asked_by)

    @lazy
    def _id(self) -> str:
        """It stays the same in a retry, in a resumption and in a fork."""
        arguments = self._host.redactor.value(self._call.arguments)
        return call_id(self._origin, self._request.step, self._call.name, arguments)

    @lazy
    def _pending(self) -> PendingCall:
        return self._listing_after(self._ran_elsewhere)

    def _listing_after(self, elsewhere: list[str]) -> PendingCall:
        """Where an approval must mean more than it did, the call waits under another id."""
        tries = self._history.tries if self._is_in_doubt else 0
        notes = [f"It has run already, in run {id}." for id in elsewhere[:1]]
        notes += ["Its tool has changed since it was asked for."] if self._changed_spec else []
        id = self._id
        if tries or notes or self._history.edit is not None:  # an edit is what it would run with
            id = call_id(id, tries, elsewhere, self._changed_spec)
        return self._listing(id, "unknown_outcome" if tries else "approval", " ".join(notes))

    def _listing(self, id: str, waits_for: WaitsFor, reason: str) -> PendingCall:
        run, listed = self._run, self._history.listed
        is_as_before = listed and (listed.id, listed.waits_for) == (id, waits_for)
        since = listed.since if listed and is_as_before else format_time(run.core.journal.clock())
        return PendingCall(
            id,
            self._call.name,
            self._shown_arguments(),
            run.record.id,
            self._request.step,
            waits_for,
            reason or None,
            since,
            self._id,
        )

    @lazy
    def _changed_spec(self) -> ToolSpec | None:
        """Today's, if the arguments may mean something else by it than the model was told."""
        setup, now = self._run.setup, self.tool.spec if self.tool else None
        then = next((spec for spec in setup.tools if spec.name == self._call.name), None)
        is_comparable = setup.version > 1 and self.tool and not self.tool.built_in
        is_same = not is_comparable or self._run.steps.matcher.same(as_json(then), as_json(now))
        return None if is_same else now

    @lazy
    def _ran_elsewhere(self) -> list[str]:
        return self._forks_that_began_it()

    def _forks_that_began_it(self) -> list[str]:
        run, step = self._run, self._request.step
        asked = self._request.asked_by or step - 1
        return begun_elsewhere(run.core.journal, run.record.id, self._origin, asked, step)

    @lazy
    def _approval(self) -> Verdict | None:
        verdicts = self._session.verdicts
        if not verdicts:
            return None
        # Told to retry, the caller knows of the doubt, whichever id it names.
        is_retry = self._session.gate.retries_unknown_outcomes and not self._changed_spec
        first = verdicts.approval_of(self._id)
        # One that spells out its arguments holds whatever an earlier approver made of them.
        is_spelt_out = first and first.arguments is not None and not self._pending.reason
        holds = is_retry if self._is_in_doubt else is_spelt_out
        return verdicts.approval_of(self._pending.id) or (first if holds else None)

    @property
    def _may_have_run(self) -> bool:
        """Whether this step was begun before, and has no outcome."""
        return self._history.tries > 0

    @property
    def _is_in_doubt(self) -> bool:
        return self._may_have_run and not self._is_safe_to_repeat

    def _show_start(self, tool: Tool) -> None:
        if type(self._host.listener).activity is Listener.activity:
            return  # nobody looks, and wording it takes time
        given, spent = self._shown_arguments().values(), self._session.budget.spent
        cost = f", ${spent.usd:.4f}" if spent.usd else ""
        what = brief(" ".join(map(str, given)), 70)
        self._host.listener.activity(f"* {tool.name} {what} ({spent.tokens:,} tokens{cost} so far)")

    def _context(self) -> ToolContext:
        self._run.exactly(self._run.user)
        run = self._run
        return ToolContext(run.deps, run.user, run.record.id, self._id, run.core.face())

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
        approval, gate = self._approval, self._session.gate
        if approval and approval.arguments is not None:
            self._edit = approval.arguments
        arguments = self._arguments(tool)
        if self._is_in_doubt:
            self._facts = replace(self._facts, after_unknown_outcome="skip")
            if not approval:
                gate.settle_unknown_outcome(self._pending)
            self._facts = replace(self._facts, after_unknown_outcome="retry")
        if approval:
            self._facts = replace(self._facts, granted_by="approval")
        elif self._is_protected(tool, arguments):
            preview = partial(
                preview_of, self._caller, tool.name if tool.built_in else "", arguments
            )
            by = gate.require_grant(
                self._pending, arguments, preview, may_have_run=self._may_have_run
            )
            self._facts = replace(self._facts, granted_by=by)
        return arguments

    def _arguments(self, tool: Tool) -> Json:
        """A placeholder would take the place of the real value, so the tool must not get it."""
        given = self._given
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
        if (listed := self._history.listed) and listed.waits_for == "approval":
            return True  # whatever its rule says today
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
        self._session.check()
        # Were a granted call begun unnoted, a resume without the grant would say that it never ran.
        if not tool.is_safe_to_repeat or (self._facts.granted_by and not tool.readonly):
            self._note_intent(tool)
        if not (tool.readonly or tool.atomic):
            journal.store.sync()
        if tool.built_in:
            return tool.function(self._caller, **arguments)
        with journal.on_behalf_of(run_id) as self._reads:
            return self._call_users(tool, arguments | secrets)

    def _note_intent(self, tool: Tool) -> None:
        journal, facts = self._run.core.journal, IntentFacts(self._request.step)
        with journal.store.transaction():
            self._session.check()
            is_decided = self._facts.granted_by in ("approval", "user")
            if is_decided and (now := self._forks_that_began_it()) != self._ran_elsewhere:
                raise pause_for(self._listing_after(now))  # a fork was approved at the same time
            journal.append(IntentEntry(run_id=self._run.record.id, name=tool.name, facts=facts))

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
        cancel = self._session.cancel if tool.is_safe_to_repeat and not self._approval else None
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
        if self._edit is not None and self._request.asked_by is not None and status != "denied":
            edit = msgspec.json.encode(self._edit).decode()
            result = dataclasses.replace(result, text=f"{result.text}\n\n{_EDITED} {edit}")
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
            arguments=self._edit,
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


def _wait_in(error: BaseException) -> Wait | None:
    """A task group wraps whatever is raised inside it."""
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error if isinstance(error, Wait) else None


def _worded_by_us(text: str) -> ToolResult:
    """It holds no user's text but what the call's arguments or a verdict hold too."""
    return ToolResult(text, readings=())


def _query_among(arguments: Json) -> str | None:
    values = (arguments.get("query"), *arguments.values())
    return next((value for value in values if isinstance(value, str)), None)
