"""Take a model step: call the router, stream, compact if need be, and account for every attempt."""

import math
from collections.abc import Callable
from typing import Literal, cast

from msgspec.structs import replace

from agentdb.base.records import Completion, Json, Message
from agentdb.engine.run import Run, Transcript
from agentdb.engine.steps import Done
from agentdb.host.settings import CHOICES, Settings
from agentdb.journal.kinds.runs import PauseFacts
from agentdb.journal.kinds.steps import (
    Added,
    Compaction,
    ModelEntry,
    ModelFacts,
    ModelOutput,
    ModelStep,
)
from agentdb.providers.accounting import Call
from agentdb.providers.budget import Budget, BudgetExhausted
from agentdb.providers.router import CallFailed
from agentdb.redact import Audience, TextSource
from agentdb.redact.stream import StreamRestorer
from agentdb.runs.messages import compact_further, compacted
from agentdb.runs.stops import Paused, RunFailed
from agentdb.wire.requests import Request


def ask(run: Run, transcript: Transcript, *, stream: bool = False) -> Completion:
    if transcript.setup is not run.setup:
        transcript.use(run.setup)
    number = run.steps.next
    while run.instructions and run.instructions[0].at <= number:
        transcript.say(run.instructions.pop(0).text)
    prompt = transcript.prompt(run.steps.salt())
    entry = run.steps.step(ModelEntry, prompt, lambda: _ModelCall(run, transcript, stream).take())
    if run.steps.is_live and run.live.events:
        run.live.events.catch_up()
    output = entry.payload.output
    transcript.sent(number, output.compaction)
    if (reply := output.reply) is None:
        raise run.steps.blame_last(RunFailed(output.failure))
    if reply.message.text.strip() or reply.message.tool_calls:  # vendors refuse an empty one
        transcript.add(reply.message, Added(step=number))
    run.abstained = reply.stop == "abstained"
    return reply


class _ModelCall:
    def __init__(self, run: Run, transcript: Transcript, stream: bool) -> None:
        session, agent = run.live.session, run.live.agent.definition
        # It can name other models and addresses, so it is never taken from the file.
        extra_body = (agent.settings | session.settings).extra_body
        self._settings = _settings_of(run, transcript, extra_body)
        self._session = session
        self._events = run.live.events
        self._router = session.router(agent.model)
        self._run = run
        self._transcript = transcript
        self._listener = session.host.listener
        self._compaction = transcript.compaction
        self._streams = stream and not run.record.facts.parent_run
        self._stream: StreamRestorer | None = None
        self._thoughts: StreamRestorer | None = None
        self._call = Call(
            self._request(self._compaction),
            session.budget,
            self._on_text,
            lambda: self._end_stream(dropped=True),
            self._shrink,
            self._on_reasoning,
            session.cancel,
            run.core.journal.attachments.read,
        )

    def take(self) -> Done:
        try:
            with self._run.core.shared.knowledge.library.index.queue.waiting():
                reply = self._router.complete(self._call)
            is_cut = reply.stop == "length"
            self._end_stream(dropped=is_cut and self._transcript.setup.version >= 2)
            if is_cut:
                self._listener.notice("The reply was cut at the output cap (maxOutputTokens).")
        except CallFailed as failure:
            return self._done("error", ModelOutput(failure=str(failure)))
        except BudgetExhausted as exhausted:
            self._abandon()
            raise pause_for(exhausted, self._session.budget) from None
        except BaseException:  # a pause, Ctrl-C, or whatever the listener raises
            self._abandon()
            raise
        return self._done("ok", ModelOutput(self._redacted(reply)))

    def _redacted(self, reply: Completion) -> Completion:
        vault, reasoning = self._run.vault, reply.message.reasoning
        reply = vault.record(reply, TextSource.MODEL)
        if vault and vault.restored(reply.message.reasoning, Audience.MODEL) != reasoning:
            # The vendor would refuse a block whose signature no longer fits.
            return replace(reply, message=replace(reply.message, reasoning=None))
        return reply

    def _request(self, compaction: Compaction | None) -> Request:
        run, transcript = self._run, self._transcript
        request = Request(
            transcript.system,
            compacted(transcript.messages, transcript.task_at, compaction, run.setup.wording),
            transcript.tools,
            self._session.host.redactor.fingerprint(run.start.conversation)
            if run.start.conversation
            else run.record.id,
            transcript.purpose,
            transcript.subject,
            run.recalled.memories,
            self._settings,
            transcript.output.schema if transcript.output else None,
            may_be_empty="go_on" in run.setup.wording,
        )
        return _for_the_model(request, run)

    def _shrink(self, fits: Callable[[Request], bool]) -> Request | None:
        messages, task_at = self._transcript.messages, self._transcript.task_at
        chosen = compact_further(
            messages, task_at, self._compaction, lambda c: fits(self._request(c))
        )
        if chosen is None:
            return None
        self._compaction = chosen
        self._listener.notice("The history nears the model's window, so it was compacted.")
        return self._request(chosen)

    def _on_text(self, delta: str) -> None:
        self._session.cancel.check()
        if delta and self._streams:
            self._flush_thoughts()
            self._stream = self._stream or self._stream_of("text")
            self._stream.feed(delta)

    def _on_reasoning(self, delta: str) -> None:
        if self._streams and self._events:
            self._thoughts = self._thoughts or self._stream_of("reasoning")
            self._thoughts.feed(delta)

    def _stream_of(self, type: Literal["text", "reasoning"]) -> StreamRestorer:
        def send(text: str) -> None:
            if type == "text":
                self._listener.text(text)
            if self._events:
                (self._events.text if type == "text" else self._events.reasoning)(text)

        return StreamRestorer(self._run.vault, self._session.host.redactor, send)

    def _flush_thoughts(self) -> None:
        if self._thoughts:
            self._thoughts.flush()

    def _end_stream(self, *, dropped: bool) -> None:
        stream, thoughts, self._stream = self._stream, self._thoughts, None
        if not dropped:  # else what is held back may be the first half of a key
            self._flush_thoughts()
            if stream:
                stream.flush()
        elif (stream or thoughts) and self._events:
            self._events.retry()
        self._thoughts = None
        if stream:
            self._listener.end_text(dropped=dropped)

    def _done(self, status: str, output: ModelOutput) -> Done:
        attempts = self._call.attempts
        errors = tuple(self._call.errors) if any(self._call.errors) else ()
        facts = ModelFacts.from_attempts(attempts, self._router.counter.method)
        output = replace(output, errors=errors, compaction=self._compaction)
        return Done(output, facts, status, attempts[-1].model)

    def _abandon(self) -> None:
        """The step will be taken again on resume, but what it cost stays on the books."""
        if self._call.attempts:
            spent = self._done("abandoned", ModelOutput())
            self._run.core.journal.append(
                ModelEntry(
                    run_id=self._run.record.id,
                    status=spent.status,
                    name=spent.name,
                    facts=cast(ModelFacts, spent.facts),
                    body=ModelStep(output=spent.output),
                )
            )
        self._end_stream(dropped=True)  # last, since the listener may raise


def _for_the_model(request: Request, run: Run) -> Request:
    def signed_as_it_was(message: Message) -> Message:
        is_locked = message.reasoning and run.vault.locked_in(message.reasoning)
        return replace(message, reasoning=None) if is_locked else message

    if not run.vault:
        return request
    request = replace(request, messages=list(map(signed_as_it_was, request.messages)))
    return run.vault.restored(request, Audience.MODEL)


def _settings_of(run: Run, transcript: Transcript, extra_body: Json | None) -> Settings:
    settings = run.setup.settings or Settings()
    if settings.extra_body and not extra_body:
        run.core.host.notice_once(
            "This run had an extra_body, which is not taken from the file. Pass it again."
        )
    stop = settings.stop and run.vault.restored(settings.stop)
    choice = settings.tool_choice if transcript.may_call_tools else "none"
    if choice not in (None, *CHOICES, *transcript.offered):  # as while planning
        choice = None
    return replace(settings, stop=stop, tool_choice=choice, extra_body=extra_body)


def pause_for(exhausted: BudgetExhausted, own: Budget) -> Paused:
    name, budget = exhausted.ceiling, exhausted.budget
    budget.was_met = True
    ceiling, spent = getattr(budget.ceilings, name), getattr(budget.spent, name)
    more = 2 * max(ceiling, exhausted.needed)
    if name == "usd":
        state, more = f"${ceiling:g} (${spent:.4g} spent)", math.ceil(more * 100) / 100
    else:
        unit = name[:-1] if ceiling == 1 else name
        state, more = f"{ceiling:,} {unit} ({spent:,} used)", math.ceil(more)
    message = (
        f"The next model call could pass the {'' if budget is own else 'shared '}budget of {state}."
    )
    return Paused(message, PauseFacts("budget", ceiling=name, raise_to=more))
