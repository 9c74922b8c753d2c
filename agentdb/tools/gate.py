"""Decide whether a tool call may run: by a grant, a verdict or a question. It fails closed."""

import os
import re
import shlex
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec

from agentdb.base.records import Json, plain
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.host.options import Grants, RunOptions, scopes_granted
from agentdb.journal.kinds.runs import PauseFacts, PendingCall
from agentdb.redact import Vault
from agentdb.runs.stops import Paused

SKIPPED = (
    "The process stopped while this call was running, so whether it took effect is unknown. "
    "The user chose not to run it again."
)
NARROWABLE = ("shell", "write_file", "edit_file", "fetch_url")
# Words that a shell passes on as they stand: nothing is substituted, redirected or escaped.
_PLAIN_WORD = r"""(?:[\w./:=@%+,*?~^-]|'[^'\n]*'|"[^"$`\\\n!]*")"""
_COMMAND = re.compile(
    rf"[ \t]*((?>(?:(?! 2>&1)(?:{_PLAIN_WORD}|[ \t]))+))(?: 2>&1[ \t]*)?(&&|\|\||[;|]|\Z)"
)


class NotRun(Exception):
    """The message is what the model is told."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status


class Gate:
    def __init__(self, host: Host, options: RunOptions, vault: Vault) -> None:
        given = options.get("grants", ())
        self._grants = Grants(given) if isinstance(given, Sequence | set | frozenset) else given
        for grant in given if isinstance(given, Sequence | set | frozenset) else ():
            check_grant(given if isinstance(given, str) else str(grant))
        self._host = host
        self._vault = vault
        self._on_denied = options.get("on_denied", "ask")
        self._is_told_what_to_do = "on_denied" in options
        self._on_unknown = options.get("on_unknown", "ask")
        self._asking = threading.Lock()

    def pause_by_default(self) -> None:
        """Unless the caller chose `on_denied`, a call without a grant waits, and is not denied."""
        if not self._is_told_what_to_do:
            self._on_denied = "pause"

    @property
    def retries_unknown_outcomes(self) -> bool:
        return self._on_unknown == "retry"

    def settle_unknown_outcome(self, call: PendingCall) -> None:
        """For a call that a crash cut short. Returns if it is to be run again."""
        choice: str | None = self._on_unknown
        if choice == "ask":
            choice = self._ask(f"{_unknown(call)} Run it again?", ("retry", "skip"))
        if choice == "skip":
            raise NotRun("skipped", SKIPPED)
        if choice != "retry":
            raise pause_for(call)

    def is_granted(self, tool: str, arguments: Json) -> bool | None:
        """None if there are no grants to ask or to add to."""
        if (grants := self._grants) is None:
            return None
        try:
            scopes = scopes_granted(grants, tool) if tool in NARROWABLE else []
            return grants.has(tool) is True or is_within(tool, arguments, scopes, self._host.root)
        except Exception as error:
            self._host.listener.notice(f"The grant store failed, so {tool} is denied: {error}")
            return None

    def require_grant(
        self,
        call: PendingCall,
        arguments: Json,
        preview: Callable[[], str | None],
        *,
        may_have_run: bool,
    ) -> str:
        """Returns what allows it: a `grant`, or the `user`."""
        if granted := self.is_granted(call.tool, arguments):
            return "grant"
        grants = None if granted is None else self._grants
        answer = None
        if grants is not None and self._on_denied == "ask":
            question = f"{call.reason or ''} Allow {_described(call)}?".lstrip()
            answer = self._ask(question, ("no", "yes", "always"), preview() or "")
            if answer == "always":
                grants.grant(call.tool)
        if answer in ("yes", "always"):
            return "user"
        if self._on_denied == "pause" or may_have_run:  # "denied" would say that it never ran
            raise pause_for_a_grant(call, may_have_run)
        if answer is None:
            self._host.notice_once(
                f"Denied {call.tool}. To allow it, add --grant {call.tool}, or name it in "
                "grants= in Python."
            )
        if reason := (answer or "").partition(":")[2].strip():
            raise NotRun("denied", f"Denied by the user. The reason: {reason}")
        if scopes := ", ".join(scopes_granted(grants, call.tool) if grants else ()):
            plainly = ", with no redirection or substitution" if call.tool == "shell" else ""
            raise NotRun("denied", f"Denied: {call.tool} is granted only for {scopes}{plainly}.")
        raise NotRun("denied", f"Denied: the user has not granted {call.tool} to this run.")

    def _ask(self, question: str, choices: Sequence[str], shown: str = "") -> str | None:
        with self._asking:  # parallel children share one terminal
            if shown:
                self._host.listener.preview(shown)
            return self._host.listener.ask(self._vault.restored(question), choices)


def pause_for(call: PendingCall) -> Paused:
    if call.waits_for == "approval":
        return pause_for_a_grant(call, may_have_run=False)
    if call.waits_for == "result":
        message = f"{_described(call)} waits for its result: {call.reason}"
    else:
        message = f"{_unknown(call)} Check what it did, then choose: retry, or skip."
    return Paused(message, PauseFacts(call.waits_for), pending=(call,))


def pause_for_a_grant(call: PendingCall, may_have_run: bool) -> Paused:
    facts = PauseFacts("approval", grant=call.tool, unknown_outcome=may_have_run)
    message = f"{_described(call)} needs a grant. {call.reason or ''}".rstrip()
    return Paused(message, facts, pending=(call,))


def _unknown(call: PendingCall) -> str:
    return (
        f"The outcome of step {call.step}, {_described(call)}, is unknown: the process stopped "
        "while it ran."
    )


def _described(call: PendingCall) -> str:
    return f"{call.tool} {msgspec.json.encode(call.arguments, enc_hook=plain).decode()}"


def check_grant(grant: str) -> None:
    tool, colon, scope = grant.partition(":")
    if colon and tool not in NARROWABLE:
        raise UsageError(f'"{grant}": only {", ".join(NARROWABLE)} can be narrowed with a colon.')
    if colon and not (scope.strip() and (tool != "shell" or len(_commands_in(scope)) == 1)):
        raise UsageError(f'"{grant}" needs a path, an address or the start of one command.')


def is_within(tool: str, arguments: Json, scopes: Iterable[str], root: Path) -> bool:
    if tool == "shell":
        prefixes = [words for scope in scopes for words in _commands_in(scope)[:1]]
        commands = _commands_in(str(arguments.get("command", "")))
        return bool(commands) and all(
            any(words[: len(prefix)] == prefix for prefix in prefixes) for words in commands
        )
    if tool == "fetch_url":
        return any(_is_under_url(str(arguments.get("url")), scope) for scope in scopes)
    if not isinstance(path := arguments.get("path"), str) or "\0" in path:
        return False
    real = Path(os.path.realpath(root / path))  # so no link leads out
    return any(real.is_relative_to(os.path.realpath(root / scope)) for scope in scopes)


def _commands_in(line: str) -> list[list[str]]:
    """The words of each command in a chain. None at all if it has anything else."""
    commands, at, line = [], 0, line.strip()
    while at < len(line):
        if not (match := _COMMAND.match(line, at)) or not match[1].strip():
            return []
        commands.append(shlex.split(match[1], posix=os.name != "nt"))
        at = match.end()
    return commands


def _is_under_url(url: str, scope: str) -> bool:
    try:
        given, allowed = urlsplit(url), urlsplit(scope if "://" in scope else f"https://{scope}")
    except ValueError:
        return False
    parts, first = unquote(given.path).split("/"), allowed.path.rstrip("/").split("/")
    return given[:2] == allowed[:2] and parts[: len(first)] == first and ".." not in parts
