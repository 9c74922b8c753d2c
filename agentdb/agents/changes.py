"""How an agent's prompt and tools today differ from those that a run recorded."""

import dataclasses
import difflib
import inspect
import json
from typing import Any, get_type_hints

import msgspec
from msgspec.structs import replace

from agentdb.agents.setup import Choices, LoadedAgent, set_up
from agentdb.base.records import ToolSpec, as_json
from agentdb.host import Host
from agentdb.host.settings import Settings
from agentdb.journal.kinds.steps import Setup, SetupEntry
from agentdb.providers.choice import settings_of
from agentdb.redact import Matcher
from agentdb.runs.record import RunRecord
from agentdb.tools.definition import Tool

_TYPED = ("output", "invalid")  # the wording that comes with an output type


def as_set_up_today(
    host: Host,
    loaded: LoadedAgent,
    record: RunRecord,
    then: Setup,
    matcher: Matcher,
    *,
    instructions: str | None = None,
    keep_tools: bool = False,
    keep_sources: bool = True,
) -> Setup:
    """What the run's caller passed is kept, and so counts as unchanged.

    instructions: what the agent's function gives today. Without them its prompt is kept too.
    """
    choices = dataclasses.replace(
        choices_of(record, then),
        instructions=instructions,
        provider_settings=_provider_settings_today(host, record, then),
        sources=then.sources if keep_sources else None,
        version=then.version,
    )
    now = set_up(host, loaded, choices)
    if instructions is None and callable(loaded.definition.instructions):
        now = replace(now, prompt=then.prompt)
    if then.version == 1:
        now = replace(now, tools=tuple(_spec_in_version_1(loaded.tools[s.name]) for s in now.tools))
    if keep_tools:
        kept = [
            spec for spec in then.tools if spec.name in then.given and spec.name not in now.given
        ]
        specs = {spec.name: spec for spec in (*now.tools, *kept)}
        readonly = (*now.readonly_tools, *(s.name for s in kept if s.name in then.readonly_tools))
        now = replace(now, tools=tuple(specs.values()), readonly_tools=readonly)
        still = (spec.name for spec in kept if spec.name in then.protected)
        now = replace(now, protected=(*now.protected, *still))
    # The run goes through the loop that it was recorded with, and has only that loop's wording.
    wording = {
        name: text for name, text in now.wording.items() if name in then.wording or name in _TYPED
    }
    now = replace(now, version=then.version, wording=wording)
    # The record is redacted, and today's text is not. That alone is no difference.
    same = {
        name: value
        for name, value in msgspec.structs.asdict(then).items()
        if matcher.same(as_json(value), as_json(getattr(now, name)))
    }
    return replace(now, **same)


def choices_of(record: RunRecord, setup: Setup) -> Choices:
    """Those that a set-up was made with."""
    output = setup.output if setup.output and setup.output.given else None
    return Choices(
        record.facts.mode,
        setup.memory,
        setup.scope,
        settings=setup.given_settings,
        provider_settings=setup.provider_settings,
        output=output,
        is_child=record.facts.parent_run is not None,
        distils=record.facts.distils is not None,
        only=setup.only,
        barred=setup.barred,
    )


def _provider_settings_today(host: Host, record: RunRecord, then: Setup) -> Settings | None:
    """A host that lacks the run's provider has nothing to compare."""
    provider = record.step(0, SetupEntry).facts.primary[0]
    if (entry := next((e for e in host.config.chain if e.name == provider), None)) is None:
        return then.provider_settings
    settings = settings_of(entry)
    # Version 1 had that one setting, and did not record it.
    return replace(settings, max_output_tokens=None) if then.version == 1 else settings


def _spec_in_version_1(tool: Tool) -> ToolSpec:
    """It read no bounds and no list of parameters. That we read them is not the user's change."""
    if not inspect.isroutine(tool.function):  # such as an MCP server's
        return tool.spec
    try:
        hints = get_type_hints(tool.function, include_extras=True)
        fields: list[Any] = [
            (name, hints.get(name, Any), *([] if p.default is p.empty else [p.default]))
            for name, p in inspect.signature(tool.function).parameters.items()
            if name in tool.spec.parameters["properties"]
        ]
        struct = msgspec.defstruct("_Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        definitions = msgspec.json.schema(struct)["$defs"]
    except (TypeError, NameError):  # version 1 refused such a tool
        return tool.spec
    own = {
        k: v for k, v in definitions.pop("_Arguments").items() if k not in ("title", "description")
    }
    description = tool.description or inspect.getdoc(tool.function) or tool.name
    return ToolSpec(tool.name, description, own | ({"$defs": definitions} if definitions else {}))


def changes_between(then: Setup, now: Setup) -> str:
    """A unified diff of the prompts, each tool, the settings and the output schema."""
    before, after = _texts(then), _texts(now)
    lines = [
        line
        for name in before | after
        for line in difflib.unified_diff(
            before.get(name, "").splitlines(),
            after.get(name, "").splitlines(),
            f"{name}, recorded",
            f"{name}, today",
            n=2,
            lineterm="",
        )
    ]
    return "\n".join(lines)


def _texts(setup: Setup) -> dict[str, str]:
    tools = {
        f"tool {t.name}": f"{t.description}\n{json.dumps(t.parameters, indent=2)}"
        for t in setup.tools
    }
    wording = {f"prompts/{name}.md": text for name, text in setup.wording.items()}
    order = "\n".join(tool.name for tool in setup.tools)
    data = {
        "settings": setup.settings,
        "provider's settings": setup.provider_settings,
        "output": setup.output and setup.output.schema,
    }
    texts = {name: json.dumps(as_json(value), indent=2) for name, value in data.items() if value}
    return {"system prompt": setup.prompt, "list of tools": order, **tools, **wording, **texts}
