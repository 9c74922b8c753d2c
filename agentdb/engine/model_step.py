"""Take a model step: call the router, stream, compact if need be, and account for every attempt."""

import math
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from agentdb.base.records import Usage, sum_costs
from agentdb.engine.run import Run
from agentdb.engine.session import Session
from agentdb.engine.transcript import Transcript
from agentdb.journal.steps import Outcome
from agentdb.providers.budget import Budget, BudgetExhausted
from agentdb.providers.call import Call, CallFailed
from agentdb.providers.exchange import Request
from agentdb.providers.router import Router
from agentdb.redact import StreamRedactor
from agentdb.runs.compaction import compact_further, compacted
from agentdb.runs.payloads import Compaction, ModelOutput
from agentdb.runs.stops import Paused


class ModelStep:
    def __init__(
        self, session: Session, router: Router, run: Run, transcript: Transcript, stream: bool
    ) -> None:
        self._session = session
        self._router = router
        self._run = run
        self._transcript = transcript
        self._listener = session.host.listener
        self._compaction = transcript.compaction
        self._streams = stream
        self._stream: StreamRedactor | None = None
        self._call = Call(
            self._request(self._compaction),
            session.budget,
            self._on_text,
            lambda: self._end_stream(dropped=True),
            self._shrink,
        )

    def take(self) -> Outcome[ModelOutput]:
        try:
            reply = self._router.complete(self._call)
            is_cut = reply.stop == "length"
            self._end_stream(dropped=is_cut and self._transcript.setup.version >= 2)
            if is_cut:
                self._listener.notice("The reply was cut at the output cap (maxOutputTokens).")
        except CallFailed as failure:
            return self._outcome("error", ModelOutput(failure=str(failure)))
        except BudgetExhausted as exhausted:
            self._abandon()
            raise _pause_for(exhausted, self._session.budget) from None
        except BaseException:  # a pause, Ctrl-C, or whatever the listener raises
            self._abandon()
            raise
        return self._outcome("ok", ModelOutput(reply))

    def _request(self, compaction: Compaction | None) -> Request:
        run, transcript = self._run, self._transcript
        return Request(
            transcript.system,
            compacted(transcript.messages, transcript.task_at, compaction, run.setup.wording),
            transcript.tools,
            self._session.host.redactor.fingerprint(run.start.conversation)
            if run.start.conversation
            else run.record.id,
            transcript.purpose,
            transcript.subject,
            run.recalled.facts,
        )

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
        self._session.stop_if_interrupted()
        if delta and self._streams:
            redactor = self._session.host.redactor
            self._stream = self._stream or StreamRedactor(
                redactor, lambda text: self._listener.text(redactor.restore(text))
            )
            self._stream.feed(delta)

    def _end_stream(self, *, dropped: bool) -> None:
        stream, self._stream = self._stream, None
        if stream:
            if not dropped:  # else what is held back may be the first half of a key
                stream.flush()
            self._listener.end_text(dropped=dropped)

    def _outcome(self, status: str, output: ModelOutput) -> Outcome[ModelOutput]:
        attempts = self._call.attempts
        errors = tuple(self._call.errors) if any(self._call.errors) else ()
        facts = {
            "provider": attempts[-1].provider,
            **msgspec.structs.asdict(sum((attempt.usage for attempt in attempts), Usage())),
            "cost_usd": sum_costs(attempt.cost_usd for attempt in attempts),
            "estimated": any(attempt.estimated for attempt in attempts),
            "counted_by": self._router.counter.method,
            "attempts": attempts,
        }
        output = replace(output, errors=errors, compaction=self._compaction)
        return Outcome(output, status, attempts[-1].model, facts)

    def _abandon(self) -> None:
        """The step will be taken again on resume, but what it cost stays on the books."""
        if self._call.attempts:
            spent = self._outcome("abandoned", ModelOutput())
            self._run.journal.append(
                "model",
                {"output": spent.output},
                run_id=self._run.record.id,
                status=spent.status,
                name=spent.name,
                facts=spent.facts,
            )
        self._end_stream(dropped=True)  # last, since the listener may raise


def _pause_for(exhausted: BudgetExhausted, own: Budget) -> Paused:
    name, budget = exhausted.ceiling, exhausted.budget
    budget.was_met = True
    ceiling, spent = getattr(budget.ceilings, name), getattr(budget.spent, name)
    more = 2 * max(ceiling, exhausted.needed)
    if name == "usd":
        state, amount = f"${ceiling:g} (${spent:.4g} spent)", f"{math.ceil(more * 100) / 100:.2f}"
    else:
        state, amount = (
            f"{ceiling:,} {name[:-1] if ceiling == 1 else name} ({spent:,} used)",
            str(math.ceil(more)),
        )
    message = (
        f"The next model call could pass the {'' if budget is own else 'shared '}budget of {state}."
    )
    return Paused("budget", message, f"--budget-{name}", amount)
