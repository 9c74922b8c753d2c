"""One recording, replay, resume or fork of a program, from its relay's start to its run's end."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from agentdb.base.records import as_list
from agentdb.core import Core
from agentdb.errors import AgentDBError, MismatchError, UsageError
from agentdb.host.authority import Authority, ceilings_of, check_authority
from agentdb.host.settings import Ceilings
from agentdb.journal.acting import acting_as
from agentdb.providers.budget import Budget
from agentdb.recording import lifetime
from agentdb.recording.accounts import Accounts
from agentdb.recording.comparing import Reducer
from agentdb.recording.decorator import VARIABLE, recording_into
from agentdb.recording.playback import Playback
from agentdb.recording.program import Live, Mode, Program
from agentdb.recording.relay import Relay
from agentdb.recording.upstreams import Upstreams
from agentdb.recording.writer import Writer
from agentdb.runs.record import RunRecord, add_seals
from agentdb.runs.result import spent_by
from agentdb.runs.stops import Paused, interrupted
from agentdb.tools.gate import Gate

_NAME = re.compile(r"\w[\w.-]{0,63}")
_NO_CEILING = 10**15
_NAMED_STEPS = 5
_NO_CALLS = (
    "The program made no call through agentdb. It must take its base URL from OPENAI_BASE_URL, "
    "ANTHROPIC_BASE_URL or OLLAMA_HOST, or be given {openai_base_url} or its like as an argument."
)


class Wish(NamedTuple):
    """What the caller asks for."""

    mode: Mode
    run: str | None = None
    at: int = 0
    name: str = "program"
    task: str = "A program that records itself"
    match: Literal["request", "order"] = "request"
    ignore: Sequence[str] = ()


def wish_for(
    name: str,
    replay: str | None,
    resume: str | None,
    fork: str | None,
    at: int | None,
    match: Literal["request", "order"],
    ignore: Sequence[str],
) -> Wish:
    runs: dict[Mode, str | None] = {"replay": replay, "resume": resume, "fork": fork}
    mode, *others = [mode for mode, run in runs.items() if run is not None] or ["record"]
    if others:
        raise UsageError("Give only one of replay, resume and fork.")
    if (mode == "fork") != (at is not None):
        raise UsageError("A fork needs `at`, and nothing else takes it.")
    return Wish(mode, runs.get(mode), at or 0, name, match=match, ignore=ignore)


@dataclass(frozen=True)
class Recording:
    """Give a client one of its base URLs, or give a process its `env` over its own."""

    run_id: str
    openai_base_url: str
    anthropic_base_url: str
    ollama_base_url: str
    env: dict[str, str] = field(repr=False)


class ProgramEnded(Exception):
    """For the caller to raise, if the program that it has run did not succeed."""


class Recorder:
    def __init__(self, core: Core, wish: Wish, authority: Authority) -> None:
        check_authority(authority)
        if not _NAME.fullmatch(wish.name):
            raise UsageError("A name is up to 64 letters, digits, dots and dashes.")
        if wish.match not in ("request", "order"):
            raise UsageError(f'"{wish.match}" is no way to match. Use request or order.')
        wish = wish._replace(ignore=as_list(wish.ignore))
        Reducer(
            core.journal.vaults.new(), wish.ignore
        )  # a bad pattern fails before a run is written
        self._run_id = None if wish.run is None else core.journal.resolve_run(wish.run)
        for opening in core.journal.with_ids([self._run_id]):
            core = core.for_owner(opening)
        self._core, self._wish, self._authority = core, wish, authority
        self._ceilings = _ceilings(core.host.config.budget, authority)
        self._upstreams = Upstreams(core.host)

    @contextmanager
    def opened(self) -> Iterator[Recording]:
        """A replay raises MismatchError. A run fails with the block, or pauses if interrupted."""
        with ExitStack() as held:
            if self._wish.mode != "replay":
                held.enter_context(self._core.writing())
            record = self._open(held)
            self.program = program = self._program_of(record)
            relay = Relay(program, self._upstreams)
            self.base_urls = self._upstreams.base_urls(relay.url)
            try:
                with (
                    recording_into(program, relay.url, is_private=bool(record.opening.user)),
                    acting_as(self._core.store, self._core.journal.user, vault=program.vault),
                ):
                    yield self._recording(record, relay)
            except BaseException as error:
                relay.close()
                self._end(record, error)
                raise
            relay.close()
            self._end(record, None)

    def problem(self) -> AgentDBError | None:
        """That the record and the program have parted, or that a step could not be written."""
        stopped, playback = self.program.stopped, self.program.playback
        if stopped or self._wish.mode not in ("replay", "resume") or not playback.unused:
            return stopped if isinstance(stopped, AgentDBError) else None
        unused = playback.unused
        named = ", ".join(map(playback.described, unused[:_NAMED_STEPS]))
        more = f" and {len(unused) - _NAMED_STEPS:,} more" * (len(unused) > _NAMED_STEPS)
        return MismatchError(f"Recorded calls went unused: {named}{more}.")

    def _open(self, locks: ExitStack) -> RunRecord:
        core, wish, run_id = self._core, self._wish, str(self._run_id)
        if wish.mode == "record":
            keys = self._upstreams.keys_set
            return lifetime.begin(core, locks, wish.name, wish.task, keys, self._ceilings)
        if wish.mode == "resume":
            return lifetime.go_on(core, locks, run_id, self._ceilings)
        if wish.mode == "fork":
            return lifetime.fork(core, locks, run_id, wish.at)
        return lifetime.load_program(core, run_id)

    def _program_of(self, record: RunRecord) -> Program:
        core, mode, live = self._core, self._wish.mode, None
        if mode == "resume" and record.has_ended:
            core.host.listener.info("That run is complete already, so this replays it.")
            mode = "replay"
        add_seals(vault := core.journal.vaults.new(), core.journal, record)
        if mode != "replay":
            budget = Budget(self._ceilings)
            budget.spent = spent_by(core.journal, record.id)
            accounts = Accounts(core.host, self._upstreams, budget)
            gate = Gate(core.host, self._authority, vault)
            live = Live(Writer(core.journal, record, vault), accounts, gate)
        playback = Playback(core, record, vault, self._wish.ignore)
        in_order = self._wish.match == "order"
        return Program(core, record, mode, playback, vault, live, in_order=in_order)

    def _recording(self, record: RunRecord, relay: Relay) -> Recording:
        env = self._upstreams.variables(relay.url) | {VARIABLE: relay.url}
        if self.program.live is None:
            env |= self._upstreams.stand_in_keys(record.start.keys)
        urls = {
            name: url for name, url in self.base_urls.items() if name in Recording.__match_args__
        }
        return Recording(record.id, env=env, **urls)

    def _end(self, record: RunRecord, error: BaseException | None) -> None:
        core, program = self._core, self.program
        is_interrupted = isinstance(error, Paused | KeyboardInterrupt | GeneratorExit)
        if not (program.calls or is_interrupted):
            core.host.listener.notice(_NO_CALLS)
        if program.playback.matcher.guessed:
            core.host.listener.notice(
                "Redacted values were compared by shape only, as this host lacks their key."
            )
        explains_it = error is not None and _is_own_failure(error) and not program.stopped
        if not explains_it and (problem := self.problem()):
            if program.live:
                lifetime.pause(core, record.id, interrupted(str(problem).partition("\n")[0]))
            raise problem from None
        if program.live is None:
            return
        if isinstance(program.stopped, Paused):
            lifetime.pause(core, record.id, program.stopped)
        elif is_interrupted:
            lifetime.pause(core, record.id, error if isinstance(error, Paused) else interrupted())
        else:
            lifetime.end(core, record.id, _failure_in(error))


def _is_own_failure(error: BaseException) -> bool:
    """Whether it says more than that calls went unused, which then only follows from it."""
    return not (isinstance(error, ProgramEnded) or _failure_in(error) is None)


def _failure_in(error: BaseException | None) -> str | None:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    return str(error) if isinstance(error, ProgramEnded) else f"{type(error).__name__}: {error}"


def _ceilings(configured: Ceilings, authority: Authority) -> Ceilings:
    """A whole program is one run, so the usual ceilings on a run's turns and tokens do not hold."""
    usual = Ceilings()
    tokens = _NO_CEILING if configured.tokens == usual.tokens else configured.tokens
    turns = _NO_CEILING if configured.turns == usual.turns else configured.turns
    return ceilings_of(
        Ceilings(usd=configured.usd, tokens=tokens, turns=turns),
        authority.get("budget_usd"),
        authority.get("budget_tokens"),
        authority.get("budget_turns"),
    )
