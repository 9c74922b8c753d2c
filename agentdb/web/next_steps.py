"""The commands by which a reader goes on with a run. A page that is shared has none of them."""

import json
import shlex
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from agentdb.base.command_lines import command_line
from agentdb.base.records import Json
from agentdb.core import Core
from agentdb.errors import ConfigError
from agentdb.host.options import NO_CEILING
from agentdb.host.settings import BudgetSettings, Ceilings
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import PauseEntry, PendingCall, ResumeEntry
from agentdb.journal.kinds.steps import SetupEntry
from agentdb.providers.scripted import SCRIPTED
from agentdb.runs.record import RunRecord, load_record, outermost
from agentdb.runs.result import result_of
from agentdb.runs.waiting import calls_waiting_in
from agentdb.web.request import ApiCall

_ITS_COMMAND = " -- COMMAND"


def next_steps(request: ApiCall) -> Json:
    """`resume` is None if the run's text is gone. `decide` is by the ids of the calls that wait."""
    core, journal = request.core, request.journal
    run_id = journal.resolve_run(request.required("id"))
    with journal.store.transaction(write=False):
        record = load_record(journal, outermost(journal, run_id))
        steps: Json = {"fork": shell_command(core, "fork", run_id, at="STEP"), "resume": None}
        if record.first_removed() or not record.steps:
            return steps | {"decide": {}, "needs": []}
        needs = [] if record.facts.program else _code_needed(record)

        repeated = _options_it_had(core, record)

        def resuming(title: str, own: Json) -> Json:
            options = repeated | own
            shell = None if needs else shell_command(core, "resume", record.id, **options)
            if record.facts.program:
                return {"title": title, "shell": f"{shell}{_ITS_COMMAND}", "python": None}
            given = [f"{name}={name}" for name in needs]
            given += [f"{name}={json.dumps(value)}" for name, value in options.items()]
            python = f"db.resume({', '.join([json.dumps(record.id), *given])})"
            return {"title": title, "shell": shell, "python": python}

        return steps | {
            "needs": needs,
            "resume": [resuming(*way) for way in _ways_on(journal, record).items()],
            "decide": {
                call.id: [resuming(title, o | {"by": "WHO"}) for title, o in _verdicts_on(call)]
                for call in calls_waiting_in(journal, run_id)
            },
        }


def shell_command(core: Core, command: str, run_id: str, **options: Any) -> str:
    """It works from any folder: agents, tools and providers are found from the project's."""
    path, config = core.store.path.absolute(), core.host.config_path
    project = path.parent.parent if path.parent.name == ".agentdb" else core.host.root
    if config == core.host.root / ".agentdb" / "config.json":
        config = None  # nobody has named it, so the project's own counts
    files = {
        "db": _as_seen_from(project, path),
        "config": config and _as_seen_from(project, config),
    }
    return f"cd {shlex.quote(str(project))} && {command_line(command, run_id, options | files)}"


def _as_seen_from(folder: Path, path: Path) -> Path:
    return path.relative_to(folder) if path.is_relative_to(folder) else path


def _ways_on(journal: Journal, record: RunRecord) -> dict[str, Json]:
    """For a run in which no call waits."""
    result, pause = result_of(journal, record.id), record.last(PauseEntry)
    if pause and pause.body and pause.body.pending and result.pause_reason != "budget":
        return {"Go on": {}}  # its calls have been decided, so it needs no grant
    if result.pause_reason == "unknown_outcome":
        return {"Run it again": {"on_unknown": "retry"}, "Skip it": {"on_unknown": "skip"}}
    # The names come from the file, and stand unquoted in a line of Python.
    return {"Go on": {n: v for n, v in result.resume_options.items() if n.isidentifier()}}


def _options_it_had(core: Core, record: RunRecord) -> Json:
    """Its caller's provider, model and ceilings, for the reader to give again. Never its grants."""
    facts = (record.last(ResumeEntry) or record.step(0, SetupEntry)).facts
    chosen = zip(("provider", "model"), facts.primary, strict=False)
    options: Json = {name: value for name, value in chosen if name in facts.named}
    try:
        configured = core.host.config.budget
    except ConfigError:
        configured = BudgetSettings()
    is_program = record.facts.program
    usual = Ceilings(NO_CEILING, NO_CEILING, NO_CEILING) if is_program else configured.ceilings
    for name, most in asdict(facts.budget or usual).items():
        if most != getattr(usual, name):
            options[f"budget_{name}"] = most
    return options


def _verdicts_on(call: PendingCall) -> list[tuple[str, Json]]:
    approve, answer = {"approve": [call.id]}, {"results": {call.id: "TEXT"}}
    ways: dict[str, list[tuple[str, Json]]] = {
        "approval": [("Approve", approve)],
        "result": [("Give its result", answer)],
        "unknown_outcome": [("Run it again", approve), ("Give its result", answer)],
    }
    return [*ways[call.waits_for], ("Deny", {"deny": [call.id]})]


def _code_needed(record: RunRecord) -> list[str]:
    """The options of `resume` whose values only the caller's program has."""
    setup = record.setup
    needs = {
        "agent": setup.in_code,
        "tools": setup.given,
        "sources": setup.sources,
        "output": setup.output and setup.output.is_type,
        "model": not setup.in_code and SCRIPTED in record.step(0, SetupEntry).facts.primary,
    }
    return [name for name, is_needed in needs.items() if is_needed]
