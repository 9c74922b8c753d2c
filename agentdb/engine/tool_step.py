"""Take a tool step: check the arguments, pass the gate, note the intent, and call the tool."""

from typing import Any

import msgspec
from msgspec.structs import replace

from agentdb.base.coroutines import resolved
from agentdb.base.passages import parse
from agentdb.base.records import Json, ToolCall
from agentdb.base.text import start_of
from agentdb.engine.run import Run
from agentdb.engine.session import Session
from agentdb.engine.steps import Done
from agentdb.errors import AgentDBError, StoreError
from agentdb.journal.kinds.runs import IntentEntry, IntentFacts
from agentdb.journal.kinds.steps import Reading, ToolFacts, ToolOutput
from agentdb.redact.placeholders import placeholders_in
from agentdb.tools.caller import Caller
from agentdb.tools.definition import Tool, ToolError, ToolResult
from agentdb.tools.gate import NotRun
from agentdb.tools.sources import Source


class ToolUse:
    def __init__(
        self, session: Session, run: Run, call: ToolCall, name: str | None, max_shown: int
    ) -> None:
        """`name` is the tool's, if the run has it."""
        self._session = session
        self._host = session.host
        self._run = run
        self._call = call
        self._name = name
        self._max_shown = max_shown
        self._facts = ToolFacts()
        self._reads: set[int] = set()

    def take(self, tool: Tool, caller: Caller, source: Source | None) -> Done:
        """Whatever goes wrong in the tool goes back to the model, as its result."""
        try:
            arguments = self._admitted_arguments(tool)
            result = self._execute(tool, caller, arguments)
            if source and isinstance(result, list | tuple):
                prefix = f"{source.name}/{self._run.steps.next}"
                query = _query_among(arguments) or self._run.start.task
                result = caller.admission().admit_results(query, result, prefix, source.floor)
            return self.done("ok", result)
        except NotRun as refusal:
            return self.done(refusal.status, str(refusal))
        except StoreError:
            raise
        except (ToolError, AgentDBError) as error:
            return self.done("error", str(error))
        except (Exception, SystemExit) as error:
            return self.done("error", f"{type(error).__name__}: {error}")

    def done(self, status: str, result: Any) -> Done:
        if not isinstance(result, ToolResult):
            result = ToolResult(_as_text(result), readings=())
        whole = self._host.redactor.text(result.text) or "(no output)"  # redact first, cut after
        limit = self._host.config.limits.tool_result_bytes
        text = start_of(whole, len(whole[:limit].encode()[:limit].decode(errors="ignore")))
        shown = min(len(text), self._max_shown)
        if shown < len(whole) and (line_end := text.rfind("\n", shown // 2, shown)) > 0:
            shown = line_end
        readings = result.readings
        if readings is None:
            readings = [Reading(p.span, result.entries.get(p.source)) for p in parse(text[:shown])]
        reads = {*self._reads, *result.reads, *(r.entry for r in readings if r.entry)}
        output = ToolOutput(text, readings=tuple(readings), scores=tuple(result.scores))
        if shown < len(whole):
            output = replace(output, shown=shown, total=len(whole))
        facts = replace(self._facts, reads=tuple(sorted(reads)), wrote=result.wrote)
        return Done(output, facts, status, self._name)

    def _admitted_arguments(self, tool: Tool) -> Json:
        gate, step = self._session.gate, self._run.steps.next
        arguments = tool.parse(self._call.arguments)
        # Only the first live step can have an intent: the process died while taking it.
        intent = self._run.record.last(IntentEntry)
        may_have_run = not tool.is_safe_to_repeat and bool(intent and intent.facts.step == step)
        if may_have_run:
            self._facts = ToolFacts(after_unknown_outcome="skip")
            gate.settle_unknown_outcome(self._call, step)
            self._facts = ToolFacts(after_unknown_outcome="retry")
        if tool.protected:
            self._require_grant(may_have_run)
        if tool.placeholders != "kept" and placeholders_in(self._call.arguments):
            return tool.parse(self._restored(tool))
        return arguments

    def _execute(self, tool: Tool, caller: Caller, arguments: Json) -> Any:
        journal = self._run.core.journal
        secrets = {name: self._secret(variable) for name, variable in tool.secrets.items()}
        if not tool.is_safe_to_repeat:
            facts = IntentFacts(self._run.steps.next)
            journal.append(IntentEntry(run_id=self._run.record.id, name=tool.name, facts=facts))
        if tool.built_in:
            return tool.function(caller, **arguments)
        with journal.on_behalf_of(self._run.record.id) as self._reads:
            return resolved(tool.function(**arguments, **secrets))

    def _require_grant(self, may_have_run: bool) -> None:
        granted_by = self._session.gate.require_grant(self._call, may_have_run=may_have_run)
        self._facts = replace(self._facts, granted_by=granted_by)

    def _restored(self, tool: Tool) -> Json:
        """A placeholder would take the place of the real value, so the tool must not get it."""
        made_up, call = self._session.written_by_model, self._call
        arguments: Json = self._host.redactor.restore(call.arguments, lambda p, _: p in made_up)
        if (left := placeholders_in(arguments)) and tool.placeholders == "refused":
            self._host.notice_once(f"{call.name} was not run: {left[0]} cannot be restored.")
            raise ToolError(
                f"Refused: {left[0]} is a credential, or a value that this process has not seen, "
                "so it cannot be restored. Leave that part as it is, for example with edit_file."
            )
        # Only a granted tool is trusted with values that the model was not.
        if not (tool.protected or made_up.issuperset(placeholders_in(call.arguments))):
            self._require_grant(may_have_run=False)
        return arguments

    def _secret(self, variable: str) -> str:
        if (value := self._host.variable(variable)) is None:
            raise ToolError(f"This tool needs the variable {variable}, which the host has not set.")
        self._host.redactor.learn(value)
        return value


def _query_among(arguments: Json) -> str | None:
    values = (arguments.get("query"), *arguments.values())
    return next((value for value in values if isinstance(value, str)), None)


def _as_text(result: Any) -> str:
    if isinstance(result, str):
        return str(result)
    if isinstance(result, bytes):
        return result.decode(errors="replace")
    return "Done." if result is None else msgspec.json.encode(result, enc_hook=str).decode()
