"""One recording, replay, resume or fork of a program, from its relay's start to its run's end."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import msgspec
from msgspec.structs import replace

from agentdb.base.cancel import Cancelled
from agentdb.base.records import as_list
from agentdb.core import Core
from agentdb.engine import lifecycle
from agentdb.engine.run import Run
from agentdb.errors import AgentDBError, MismatchError, UsageError
from agentdb.host.options import NO_CEILING, BudgetOptions, ceilings_of, check_options
from agentdb.host.settings import BudgetSettings, Ceilings
from agentdb.journal.kinds.files import Surroundings, SurroundingsEntry
from agentdb.journal.kinds.runs import Ending, Rewrite, RunEntry, RunFacts, Start
from agentdb.journal.kinds.steps import ModelEntry, SettingsFacts, Setup
from agentdb.journal.users import acting_as
from agentdb.providers.budget import Budget
from agentdb.recording.accounts import Accounts
from agentdb.recording.comparing import Reducer
from agentdb.recording.decorator import recording_into, variables_for
from agentdb.recording.playback import Playback
from agentdb.recording.program import Live, Mode, Program, ToolUse
from agentdb.recording.relay import Relay
from agentdb.recording.repeats import require_leave
from agentdb.recording.rewriting import rewrite_of
from agentdb.recording.surroundings import Translation, recorded_surroundings, surroundings_of
from agentdb.recording.upstreams import Upstreams
from agentdb.recording.writer import Writer
from agentdb.runs.record import LOOP_VERSION, RunRecord, load_record, require_unaltered, vault_of
from agentdb.runs.result import spent_on
from agentdb.runs.stops import Paused, interrupted
from agentdb.tools.gate import Gate

_NAME = re.compile(r"\w[\w.-]{0,63}")
_NAMED_STEPS = 5
NO_CALLS = (
    "The program made no call through agentdb. It must take its base URL from OPENAI_BASE_URL, "
    "ANTHROPIC_BASE_URL or OLLAMA_HOST, or be given {openai_base_url} or its like as an argument."
)


class RecordOptions(BudgetOptions, total=False):
    match: Literal["request", "order"]
    ignore: Iterable[str]
    on_unknown: Literal["ask", "retry", "skip"]
    repeat: Iterable[str]
    model: str | None  # these three are for a fork
    instruction: str | None
    result: str | None


@dataclass(frozen=True)
class Recording:
    """Give a client one of its base URLs, or give a process its `env` over its own."""

    run_id: str
    openai_base_url: str
    anthropic_base_url: str
    ollama_base_url: str
    env: dict[str, str] = field(repr=False)
    tool_calls: Sequence[ToolUse] = field(repr=False)  # so far, each with `tool` and `arguments`


class ProgramEnded(Exception):
    """For the caller to raise, if the program that it has run did not succeed."""


class Recorder:
    is_alone = False  # it sends one step again, and no program asks for those before it

    def __init__(
        self,
        core: Core,
        mode: Mode,
        options: RecordOptions,
        name: str = "program",
        task: str = "A program that records itself",
        *,
        run: str | None = None,
        at: int = 0,
    ) -> None:
        """`name` and `task` are a new recording's. The others have a `run`, and a fork `at`."""
        check_options(options, RecordOptions)
        if not _NAME.fullmatch(name):
            raise UsageError("A name is up to 64 letters, digits, dots and dashes.")
        if (match := options.get("match", "request")) not in ("request", "order"):
            raise UsageError(f'"{match}" is no way to match. Use request or order.')
        self._in_order, self._ignore = match == "order", as_list(options.get("ignore", ()))
        Reducer(core.journal.vaults.new(), self._ignore)  # a bad pattern fails before any write
        self.run_id = ""
        self._own_rewrites: tuple[Rewrite, ...] = ()
        if run is not None:
            core, opening = core.for_run(run)
            if not opening.facts.program:
                raise UsageError(
                    f"Run {opening.id} is no recording of a program, so it takes no command."
                )
            self.run_id = str(opening.id)
        self.core, self.mode, self._name, self._task, self._at = core, mode, name, task, at
        self._on_unknown = options.get("on_unknown", "ask")
        self._ceilings = ceilings_of(_for_a_program(core.host.config.budget), options)
        self._upstreams = Upstreams(core.host)
        self._repeat = as_list(options.get("repeat", ()))
        given = [options.get("model"), options.get("instruction"), options.get("result")]
        if mode != "fork" and given != [None] * 3:
            raise UsageError("Only a fork takes --model, --instruction or --result.")
        self._changes = [text and core.host.accept_text(text, "change") for text in given]

    @contextmanager
    def opened(self, place: Surroundings | None = None) -> Iterator[Recording]:
        """A replay raises MismatchError. A run fails with the block, or pauses if interrupted.

        place: of a program that is not this one.
        """
        with ExitStack() as held:
            if self.mode != "replay":
                held.enter_context(self.core.writing())
            record = self._open(held)
            self.program = program = self._program_of(record, place)
            relay = Relay(program, self._upstreams)
            self.base_urls = self._upstreams.base_urls(relay.url)
            try:
                with (
                    recording_into(program, relay.url, is_private=bool(record.opening.user)),
                    acting_as(self.core.store, self.core.journal.user, vault=program.vault),
                ):
                    yield self._recording(record, relay)
            except BaseException as error:
                relay.close()
                self._end(record, error)
                raise
            relay.close()
            self._end(record, None)

    def replayed(self) -> Program:
        """Without a relay of its own, for a new recording to take steps over from."""
        return self._program_of(self._open(ExitStack()), None)

    def problem(self) -> AgentDBError | None:
        """That the record and the program have parted, or that a step could not be written."""
        stopped, playback = self.program.stopped, self.program.playback
        if stopped or self.mode == "record" or not playback.unused:
            return stopped if isinstance(stopped, AgentDBError) else None
        unused = playback.unused
        named = ", ".join(map(playback.described, unused[:_NAMED_STEPS]))
        more = f" and {len(unused) - _NAMED_STEPS:,} more" if len(unused) > _NAMED_STEPS else ""
        return MismatchError(f"Recorded calls went unused: {named}{more}.")

    def _open(self, locks: ExitStack) -> RunRecord:
        core, settings = self.core, SettingsFacts(budget=self._ceilings)
        if self.mode == "record":
            task, keys = core.host.accept_text(self._task, "command"), self._upstreams.keys_set
            opening = RunEntry(
                id=lifecycle.claim_new_id(core, locks),
                name=self._name,
                facts=RunFacts("standard", program=True),
                body=Start(task, keys=tuple(keys)),
            )
            setup = Setup(LOOP_VERSION, "", {}, (), (), 0, 0, memory=False)
            return lifecycle.open_run(core, opening, setup, settings, core.journal.vaults.new())
        if self.mode == "resume":
            record = lifecycle.latest_attempt(core, locks, self.run_id)
        else:
            record = load_record(core.journal, self.run_id)
        if lost := record.first_removed(self._at or None):
            raise UsageError(
                f"Run {record.id} needs entry {lost.seq}, whose text has been removed."
            )
        require_unaltered(core.journal, record)
        if self.mode == "fork":
            start = lifecycle.start_of_fork(record, self._at)
            self._own_rewrites = tuple(filter(None, [rewrite_of(record, self._at, *self._changes)]))
            rewrites = (*(r for r in start.rewrites if r.at <= self._at), *self._own_rewrites)
            require_leave(core.host, record, self._at, self._repeat)
            id, start = lifecycle.claim_new_id(core, locks), replace(start, rewrites=rewrites)
            return lifecycle.open_fork(core.journal, record, self._at, id, start)
        if self.mode == "resume":
            require_leave(core.host, record, len(record.steps), self._repeat)
            if record.status != "completed":
                return lifecycle.go_on(core, locks, record, settings)
        return record

    def _program_of(self, record: RunRecord, place: Surroundings | None) -> Program:
        core, mode, live = self.core, self.mode, None
        if mode == "resume" and record.has_ended:
            core.host.listener.info("That run is complete already, so this replays it.")
            mode = "replay"
        vault = vault_of(core.journal, record)
        here = surroundings_of(core.host.root.resolve(), {})
        then = [*recorded_surroundings(core.journal, record.id), here]
        if mode != "replay" and not self.is_alone:
            core.journal.append(SurroundingsEntry(run_id=record.id, body=place or here), vault)
        translation = Translation(record, then, place or here)
        playback = Playback(core, record, vault, self._ignore, translation)
        if mode != "replay":
            budget = Budget(self._ceilings)
            budget.spent = spent_on(core.journal, record.id)
            accounts = Accounts(core.host, self._upstreams, budget, record.steps)
            gate = Gate(core.host, {"on_unknown": self._on_unknown}, vault)
            live = Live(Writer(core.journal, record, vault, playback), accounts, gate)
        mode = "record" if self.is_alone else mode
        # A request that is sent again from the file has the changes of earlier forks already.
        rewrites = self._own_rewrites if self.is_alone else record.start.rewrites
        return Program(
            core, record, mode, playback, vault, live, in_order=self._in_order, rewrites=rewrites
        )

    def _recording(self, record: RunRecord, relay: Relay) -> Recording:
        set_then = None if self.program.live else record.start.keys
        env = self._upstreams.variables(relay.url, set_then) | variables_for(relay.url)
        urls = {
            name: url for name, url in self.base_urls.items() if name in Recording.__match_args__
        }
        return Recording(record.id, env=env, tool_calls=self.program.tool_calls, **urls)

    def _end(self, record: RunRecord, error: BaseException | None) -> None:
        core, program = self.core, self.program
        pause = partial(lifecycle.pause, core.journal, record.id, vault=program.vault)
        is_interrupted = isinstance(error, Paused | KeyboardInterrupt | GeneratorExit)
        failure = _failure_in(error)
        if not (program.calls or is_interrupted):
            core.host.listener.notice(NO_CALLS)
            failure = failure or "The program made no call through agentdb."
        if program.playback.matcher.guessed:
            core.host.listener.notice(
                "Redacted values were compared by shape only, as this host lacks their key."
            )
        explains_it = error is not None and _is_own_failure(error) and not program.stopped
        if not explains_it and (problem := self.problem()):
            if program.live:
                pause(interrupted(str(problem).partition("\n")[0]))
            raise problem from None
        if program.live is None:
            return
        if isinstance(program.stopped, Paused):
            pause(program.stopped)
        elif is_interrupted:
            pause(error if isinstance(error, Paused) else interrupted())
        else:
            with suppress(Cancelled):
                _end_run(
                    core, load_record(core.journal, record.id), failure, with_calls=self.is_alone
                )


def _end_run(core: Core, record: RunRecord, error: str | None, *, with_calls: bool) -> None:
    """Its answer is the last thing that a model said or, `with_calls`, asked for."""
    said = [step.message for _, step in record.steps_of(ModelEntry) if step.status == "ok"]
    answer = next((message.text for message in reversed(said) if message.text), "")
    if said and said[-1].tool_calls and not said[-1].text and with_calls:
        calls = (
            (call.name, msgspec.json.encode(call.arguments).decode())
            for call in said[-1].tool_calls
        )
        answer = "\n".join(map(" ".join, calls))
    run = Run(core, record, None)
    run.steps.next = len(record.steps)
    lifecycle.end(run, Ending(error=run.vault.text(error)) if error else Ending(answer))


def _is_own_failure(error: BaseException) -> bool:
    """Whether it says more than that calls went unused, which then only follows from it."""
    return not (isinstance(error, ProgramEnded) or _failure_in(error) is None)


def _failure_in(error: BaseException | None) -> str | None:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    return str(error) if isinstance(error, ProgramEnded) else f"{type(error).__name__}: {error}"


def _for_a_program(configured: BudgetSettings) -> Ceilings:
    """A whole program is one run, so the usual ceilings on a run do not hold."""
    usual = Ceilings()
    tokens = NO_CEILING if configured.tokens == usual.tokens else configured.tokens
    turns = NO_CEILING if configured.turns == usual.turns else configured.turns
    usd = NO_CEILING if configured.usd is None else configured.usd
    return Ceilings(usd=usd, tokens=tokens, turns=turns)
