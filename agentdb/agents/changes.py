"""How an agent's prompt and tools today differ from those that a run recorded."""

import difflib
import json

import msgspec
from msgspec.structs import replace

from agentdb.agents.setup import LoadedAgent, set_up
from agentdb.base.records import as_json
from agentdb.host import Host
from agentdb.journal.kinds.runs import Mode
from agentdb.journal.kinds.steps import Setup
from agentdb.redact import Matcher


def as_set_up_today(
    host: Host,
    loaded: LoadedAgent,
    mode: Mode,
    then: Setup,
    matcher: Matcher,
    *,
    keep_tools: bool = False,
    keep_sources: bool = True,
) -> Setup:
    """Tools or sources that the run's caller passed can be kept, and so count as unchanged."""
    sources = then.sources if keep_sources else None
    now = set_up(host, loaded, mode, memory=then.memory, scope=then.scope, sources=sources)
    if keep_tools:
        kept = [
            spec for spec in then.tools if spec.name in then.given and spec.name not in now.given
        ]
        specs = {spec.name: spec for spec in (*now.tools, *kept)}
        readonly = (*now.readonly_tools, *(s.name for s in kept if s.name in then.readonly_tools))
        now = replace(now, tools=tuple(specs.values()), readonly_tools=readonly)
    # The run goes through the loop that it was recorded with, and has only that loop's wording.
    wording = {name: text for name, text in now.wording.items() if name in then.wording}
    now = replace(now, version=then.version, wording=wording)
    # The record is redacted, and today's text is not. That alone is no difference.
    same = {
        name: value
        for name, value in msgspec.structs.asdict(then).items()
        if matcher.same(as_json(value), as_json(getattr(now, name)))
    }
    return replace(now, **same)


def changes_between(then: Setup, now: Setup) -> str:
    """A unified diff of the system prompt, each tool and the loop's wording."""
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
    return {"system prompt": setup.prompt, "list of tools": order, **tools, **wording}
