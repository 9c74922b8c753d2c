"""Gather what a run is made of from the host: its agent's code, its tools and its prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

from agentdb.agents.code import AgentCode, load_code
from agentdb.agents.registry import Agent, agent_folders
from agentdb.base.files import decode_text
from agentdb.errors import ConfigError
from agentdb.host import Host
from agentdb.journal.kinds.runs import Mode
from agentdb.journal.kinds.steps import Setup
from agentdb.runs.record import LOOP_VERSION
from agentdb.tools.built_in import MEMORY_TOOLS, built_in_tools
from agentdb.tools.definition import Tool, tool
from agentdb.tools.mcp_servers import McpServers
from agentdb.tools.sources import Source

PROMPTS = Path(__file__).with_name("prompts")
_WORDING = ("repeated", "cleared", "dropped", "cut", "cut_off")
_WORDING_BY_MODE = {
    "plan": ("plan", "carry_out"),
    "explore": ("plan", "merge"),
    "iterate": ("critique", "revise"),
}


@dataclass(frozen=True)
class LoadedAgent:
    definition: Agent
    code: AgentCode
    tools: dict[str, Tool]
    given: tuple[str, ...]  # the tools that the caller passed
    sources: Sequence[Source]


def load_agent(
    host: Host,
    mcp: McpServers,
    agent: Agent,
    tools: Sequence[Callable[..., Any]],
    sources: Sequence[Source],
) -> LoadedAgent:
    """The agent's own tools and the caller's come on top of the built-in ones that it lists."""
    code, listed = load_code(agent.folder), agent.tools
    built_in = [
        t for t in built_in_tools(agent_folders(host.root)) if listed is None or t.name in listed
    ]
    given = [t if isinstance(t, Tool) else tool(t) for t in ([tools] if callable(tools) else tools)]
    given += [t for source in sources for t in source.tools]
    by_name = {t.name: t for t in (*built_in, *mcp.tools(listed), *code.tools, *given)}
    if missing := [
        n for n in listed or () if n not in by_name and n not in host.config.mcp_servers
    ]:
        host.notice_once(f"{agent.name} lists tools that are not here: {', '.join(missing)}.")
    variables = (variable for t in by_name.values() for variable in t.secrets.values())
    host.redactor.learn(*filter(None, map(host.variable, variables)))
    return LoadedAgent(agent, code, by_name, tuple(t.name for t in given), sources)


def set_up(
    host: Host,
    loaded: LoadedAgent,
    mode: Mode,
    *,
    memory: bool,
    scope: Sequence[str],
    sources: str | None = None,
) -> Setup:
    """`sources` replaces the description of the agent's own."""
    agent = loaded.definition
    tools = [t for t in loaded.tools.values() if memory or t.name not in MEMORY_TOOLS]
    if sources is None:
        sources = "\n".join(
            f"- {source.name} ({', '.join(t.name for t in source.tools)}): {source.description}"
            for source in loaded.sources
        )
    prompt = Template(template(host, "system")).safe_substitute(
        agent=agent.name,
        instructions=agent.instructions or agent.description,
        sources=sources and f"\n## Sources\n\n{sources}",
    )
    names = (*_WORDING, *_WORDING_BY_MODE.get(mode, ()))
    return Setup(
        version=LOOP_VERSION,
        prompt=agent.instructions if agent.bare else prompt.strip(),
        wording={name: template(host, name) for name in names},
        tools=tuple(t.spec for t in tools),
        readonly_tools=tuple(t.name for t in tools if t.readonly and not t.protected),
        sub_questions=host.config.limits.sub_questions,
        revisions=host.config.limits.revisions,
        memory=memory,
        scope=tuple(scope),
        handler=loaded.code.digest,
        given=loaded.given,
        sources=sources,
    )


def judge_agent(host: Host) -> Agent:
    return Agent("judge", "", template(host, "judge"), PROMPTS, (), None, (), (), (), bare=True)


def template(host: Host, name: str) -> str:
    """Read again for each run. Not Jinja: a replay renders templates that came with a file."""
    folders = (host.root / ".agentdb" / "prompts", PROMPTS)
    path = next(folder / f"{name}.md" for folder in folders if (folder / f"{name}.md").is_file())
    if not (text := (decode_text(path.read_bytes()) or "").strip()):
        raise ConfigError(f"The prompt template {path} is empty or not text.")
    return text
