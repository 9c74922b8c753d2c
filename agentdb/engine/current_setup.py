"""What a recorded run would be set up with today, and how that differs."""

import difflib
import json
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from agentdb.agents.code import AgentCode, load_code
from agentdb.agents.registry import find_agent
from agentdb.engine.live import Live
from agentdb.engine.parts import Parts
from agentdb.engine.session import Options, Session
from agentdb.engine.setup import equipped, judge_agent, set_up
from agentdb.redact import Matcher
from agentdb.runs.payloads import Mode, Setup
from agentdb.runs.record import RunRecord
from agentdb.tools.sources import Source


def todays_setup(
    parts: Parts,
    tools: Sequence[Callable[..., Any]] | None,
    sources: Sequence[Source] | None,
    record: RunRecord,
) -> Setup:
    """What a caller passed to the run, and passes no more, is taken to be as it was."""
    then, host = record.setup, parts.host
    is_judge = record.is_trial and record.agent == "judge"
    agent = judge_agent(host) if is_judge else find_agent(host, record.agent)
    code = load_code(agent.folder)
    live = equipped(Session(parts, Options(tools=tools or (), sources=sources or ())), agent, code)
    described = then.sources if sources is None else None
    now = set_up(live, code, record.mode, memory=then.memory, scope=then.scope, sources=described)
    if tools is None:
        now = _with_given_tools(now, then)
    # The run goes through the loop that it was recorded with, and has only that loop's wording.
    wording = {name: text for name, text in now.wording.items() if name in then.wording}
    now = replace(now, version=then.version, wording=wording)
    return _unless_redacted(now, then, parts.journal.matcher())


def has_changed(live: Live, code: AgentCode, mode: Mode, then: Setup) -> bool:
    """Whether today's prompt or tools are others than those of `then`."""
    now = set_up(live, code, mode, memory=then.memory, scope=then.scope, sources=then.sources)
    now = _unless_redacted(now, then, live.parts.journal.matcher())
    return (now.prompt, now.tools) != (then.prompt, then.tools)


def _with_given_tools(now: Setup, then: Setup) -> Setup:
    kept = [spec for spec in then.tools if spec.name in then.given and spec.name not in now.given]
    specs = {spec.name: spec for spec in (*now.tools, *kept)}
    readonly = [spec.name for spec in kept if spec.name in then.readonly_tools]
    return replace(
        now, tools=tuple(specs.values()), readonly_tools=(*now.readonly_tools, *readonly)
    )


def _unless_redacted(now: Setup, then: Setup, matcher: Matcher) -> Setup:
    """The record is redacted, and today's text is not. That alone is no difference."""
    same = {
        name: value
        for name, value in msgspec.structs.asdict(then).items()
        if matcher.same(*msgspec.to_builtins([value, getattr(now, name)]))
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
