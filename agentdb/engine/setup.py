"""Gather what a run is made of from the host: its tools and its prompts."""

from collections.abc import Sequence
from pathlib import Path
from string import Template

from agentdb.agents.code import AgentCode
from agentdb.agents.registry import BUILT_IN, Agent
from agentdb.base.files import decode_text
from agentdb.engine.live import Live
from agentdb.engine.session import Session
from agentdb.errors import ConfigError
from agentdb.host import Host
from agentdb.runs.payloads import LOOP_VERSION, Mode, Setup
from agentdb.tools.built_in import MEMORY_TOOLS, built_in_tools
from agentdb.tools.definition import Tool, tool

_WORDING = ("repeated", "cleared", "dropped", "cut", "cut_off")
_WORDING_BY_MODE = {
    "plan": ("plan", "carry_out"),
    "explore": ("plan", "merge"),
    "iterate": ("critique", "revise"),
}


def equipped(session: Session, agent: Agent, code: AgentCode) -> Live:
    """The agent's own tools and the caller's come on top of the built-in ones that it lists."""
    live, host = Live(session, agent), session.host
    built_in = [t for t in built_in_tools(live) if agent.tools is None or t.name in agent.tools]
    remote = session.parts.mcp.tools(agent.tools)
    live.tools = {t.name: t for t in (*built_in, *remote, *code.tools, *_given(session))}
    known = {*live.tools, *host.config.mcp_servers}
    if missing := [name for name in agent.tools or () if name not in known]:
        host.notice_once(f"{agent.name} lists tools that are not here: {', '.join(missing)}.")
    variables = (variable for t in live.tools.values() for variable in t.secrets.values())
    host.redactor.learn(*filter(None, map(host.variable, variables)))
    return live


def set_up(
    live: Live,
    code: AgentCode,
    mode: Mode,
    *,
    memory: bool,
    scope: Sequence[str],
    sources: str | None = None,
) -> Setup:
    host, agent = live.session.host, live.agent
    tools = [t for t in live.tools.values() if memory or t.name not in MEMORY_TOOLS]
    if sources is None:
        sources = "\n".join(
            f"- {source.name} ({', '.join(t.name for t in source.tools)}): {source.description}"
            for source in live.session.options.sources
        )
    prompt = Template(template(host, "system")).safe_substitute(
        agent=agent.name,
        instructions=agent.instructions or agent.description,
        sources=sources and f"\n## Sources\n\n{sources}",
    )
    return Setup(
        LOOP_VERSION,
        agent.instructions if agent.bare else prompt.strip(),
        {name: template(host, name) for name in (*_WORDING, *_WORDING_BY_MODE.get(mode, ()))},
        tuple(t.spec for t in tools),
        tuple(t.name for t in tools if t.readonly and not t.protected),
        host.config.limits.sub_questions,
        host.config.limits.revisions,
        memory,
        tuple(scope),
        code.digest,
        tuple(t.name for t in _given(live.session)),
        sources,
    )


def judge_agent(host: Host) -> Agent:
    prompt, folder = template(host, "judge"), Path(__file__).parent
    return Agent("judge", "", prompt, folder, (), None, (), (), (), bare=True)


def _given(session: Session) -> list[Tool]:
    given = session.options.tools
    own = [t if isinstance(t, Tool) else tool(t) for t in ([given] if callable(given) else given)]
    return own + [t for source in session.options.sources for t in source.tools]


def template(host: Host, name: str) -> str:
    """Read again for each run. Not Jinja: a replay renders templates that came with a file."""
    folders = (host.root / ".agentdb" / "prompts", BUILT_IN.with_name("prompts"))
    path = next(folder / f"{name}.md" for folder in folders if (folder / f"{name}.md").is_file())
    if not (text := (decode_text(path.read_bytes()) or "").strip()):
        raise ConfigError(f"The prompt template {path} is empty or not text.")
    return text
