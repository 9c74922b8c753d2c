"""Take a tool step. The gate is here, below the CLI and the API, and it fails closed."""

from collections.abc import Callable
from typing import Any

import msgspec

from agentdb.base.coroutines import resolved
from agentdb.base.passages import parse
from agentdb.base.records import Json, ToolCall
from agentdb.engine.run import Run
from agentdb.engine.session import Session
from agentdb.errors import AgentDBError, StoreError
from agentdb.journal.steps import Outcome
from agentdb.redact import PLACEHOLDER
from agentdb.runs.payloads import Reading, ToolOutput
from agentdb.runs.stops import Paused
from agentdb.tools.definition import Tool, ToolError
from agentdb.tools.sources import Found

_SKIPPED = (
    "The process stopped while this call was running, so whether it took effect is unknown. "
    "The user chose not to run it again."
)


class _NotRun(Exception):
    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status


class ToolStep:
    def __init__(self, session: Session, run: Run, call: ToolCall, max_shown: int) -> None:
        self._session = session
        self._host = session.host
        self._run = run
        self._call = call
        self._max_shown = max_shown
        self._facts: Json = {}

    def take(self, tool: Tool, refine: Callable[[Json, Any], Any]) -> Outcome[ToolOutput]:
        """Whatever goes wrong in the tool goes back to the model, as its result."""
        try:
            return self.outcome("ok", refine(*self._execute(tool)), tool.name)
        except _NotRun as refusal:
            return self.outcome(refusal.status, str(refusal), tool.name)
        except StoreError:
            raise
        except (ToolError, AgentDBError) as error:
            return self.outcome("error", str(error), tool.name)
        except (Exception, SystemExit) as error:
            return self.outcome("error", f"{type(error).__name__}: {error}", tool.name)

    def outcome(self, status: str, result: Any, name: str | None) -> Outcome[ToolOutput]:
        found = result if isinstance(result, Found) else Found(_as_text(result), readings=())
        whole = self._host.redactor.text(found.text) or "(no output)"  # redact first, cut after
        limit = self._host.config.limits.tool_result_bytes
        text = whole[:limit].encode()[:limit].decode(errors="ignore")
        shown = min(len(text), self._max_shown)
        if shown < len(whole) and (line_end := text.rfind("\n", shown // 2, shown)) > 0:
            shown = line_end
        readings = found.readings
        if readings is None:
            readings = [Reading(p.span, found.entries.get(p.source)) for p in parse(text[:shown])]
        reads = {*found.reads, *(reading.entry for reading in readings if reading.entry)}
        self._facts |= {"reads": sorted(reads)} if reads else {}
        self._facts |= {"wrote": found.wrote} if found.wrote else {}
        output = ToolOutput(text, readings=tuple(readings), scores=tuple(found.scores))
        if shown < len(whole):
            output = msgspec.structs.replace(output, shown=shown, total=len(whole))
        return Outcome(output, status, name, self._facts)

    def _execute(self, tool: Tool) -> tuple[Json, Any]:
        arguments = tool.parse(self._call.arguments)
        unsettled = not tool.is_safe_to_repeat and self._has_intent()
        if unsettled:
            self._settle_unknown_outcome()
        if tool.protected:
            self._require_grant(tool, unsettled)
        if not tool.takes_placeholders and PLACEHOLDER.search(_as_json(self._call.arguments)):
            arguments = tool.parse(self._restored(tool))
        secrets = {name: self._secret(variable) for name, variable in tool.secrets.items()}
        if not tool.is_safe_to_repeat:
            facts = {"step": self._run.steps.next}
            self._run.journal.append(
                "intent", run_id=self._run.record.id, name=tool.name, facts=facts
            )
        return arguments, resolved(tool.function(**arguments, **secrets))

    def _restored(self, tool: Tool) -> Json:
        """A placeholder would take the place of the real value, so none may reach the tool."""
        arguments: Json = self._host.redactor.restore(self._call.arguments)
        if left := PLACEHOLDER.search(_as_json(arguments)):
            raise ToolError(
                f"Refused: {left[0]} is a credential, or a value that this process has not seen, "
                "so it cannot be restored. Leave that part as it is, for example with edit_file."
            )
        if not tool.protected:
            self._require_grant(tool, unsettled=False)
        return arguments

    def _has_intent(self) -> bool:
        """Only the first live step can have one: the process died while taking it."""
        intent = self._run.record.last("intent")
        return intent is not None and intent.facts["step"] == self._run.steps.next

    def _settle_unknown_outcome(self) -> None:
        problem = (
            f"The outcome of step {self._run.steps.next}, {self._described()}, is unknown: the "
            "process stopped while it ran."
        )
        choice: str | None = self._session.options.on_unknown
        if choice == "ask":
            choice = self._session.ask(f"{problem} Run it again?", ("retry", "skip"))
        if choice not in ("retry", "skip"):
            message = f"{problem} Check what it did, then choose: retry, or skip."
            raise Paused("unknown_outcome", message, "--on-unknown", "retry|skip")
        self._facts["after_unknown_outcome"] = choice
        if choice == "skip":
            raise _NotRun("skipped", _SKIPPED)

    def _require_grant(self, tool: Tool, unsettled: bool) -> None:
        grants, policy = self._session.grants, self._session.options.on_denied
        try:
            held = grants is not None and grants.has(tool.name) is True
        except Exception as error:
            self._host.listener.notice(f"The grant store failed, so {tool.name} is denied: {error}")
            grants, held = None, False
        answer = None
        if not held and grants is not None and policy == "ask":
            answer = self._session.ask(f"Allow {self._described()}?", ("no", "yes", "always"))
            if answer == "always":
                grants.grant(tool.name)
        if held or answer in ("yes", "always"):
            self._facts["granted_by"] = "grant" if held else "user"
        elif policy == "pause" or unsettled:  # "denied" would say that a call which began never ran
            flags = ("--on-unknown", "retry") if unsettled else ()
            raise Paused(
                "approval", f"{self._described()} needs a grant.", "--grant", tool.name, *flags
            )
        else:
            if answer is None:
                self._host.notice_once(f"Denied {tool.name}. To allow it, add --grant {tool.name}.")
            raise _NotRun("denied", f"Denied: the user has not granted {tool.name} to this run.")

    def _secret(self, variable: str) -> str:
        if (value := self._host.variable(variable)) is None:
            raise ToolError(f"This tool needs the variable {variable}, which the host has not set.")
        self._host.redactor.learn(value)
        return value

    def _described(self) -> str:
        redactor = self._host.redactor
        arguments = _as_json(redactor.restore(self._call.arguments))
        return redactor.credentials(f"{self._call.name} {arguments}")


def _as_json(value: Any) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()


def _as_text(result: Any) -> str:
    if isinstance(result, str):
        return str(result)
    if isinstance(result, bytes):
        return result.decode(errors="replace")
    return "Done." if result is None else _as_json(result)
