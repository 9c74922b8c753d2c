"""Gather what a run is made of from the host: its agent's code, its tools and its prompts."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from string import Template
from typing import Any, Literal

from msgspec.structs import replace

from agentdb.agents.definition import Agent, as_tools
from agentdb.agents.registry import (
    BUILT_IN,
    AgentCode,
    agent_folders,
    code_of,
    find_agent,
    read_agent,
)
from agentdb.base.files import decode_settings
from agentdb.base.shapes import with_root_inlined
from agentdb.base.text import start_of
from agentdb.base.walk import Walk
from agentdb.errors import ConfigError, UsageError
from agentdb.host import Host
from agentdb.host.settings import CHOICES, Settings, suggest
from agentdb.journal.kinds.runs import Mode
from agentdb.journal.kinds.steps import DocumentFilter, Output, Setup, UsersParts
from agentdb.journal.rows import ranges_of
from agentdb.runs.record import LOOP_VERSION, RunRecord
from agentdb.tools.built_in import MEMORY_TOOLS, built_in_tools
from agentdb.tools.definition import Tool, as_tool
from agentdb.tools.mcp_servers import McpServers
from agentdb.tools.sources import Source

DELEGATE_TO = "delegate:"  # in a list of tools, before the name of an agent
_WORDING = ("repeated", "cleared", "dropped", "cut", "cut_off", "go_on")
_WORDING_BY_MODE = {
    "plan": ("plan", "carry_out"),
    "explore": ("plan", "merge"),
    "iterate": ("critique", "revise"),
}


_EVIDENCE = ("search", "read_file", "grep")  # their results come with lines to cite
_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md")
_MOST_CHARS = 32_000  # of one file, or one server's instructions
_MOST_FILES = 50
PROMPTS = Path(__file__).with_name("prompts")


@dataclass(frozen=True)
class LoadedAgent:
    definition: Agent
    code: AgentCode
    tools: dict[str, Tool]
    given: tuple[str, ...]  # the tools that the caller passed
    sources: Sequence[Source]
    servers: Mapping[str, str]  # the instructions of the MCP servers that it has tools of

    def runs_beside_others(self, tool: Tool | None) -> bool:
        if tool is None:
            return False
        return (
            tool.readonly and self.definition.parallel if tool.parallel is None else tool.parallel
        )


@dataclass(frozen=True)
class Choices:
    """What a run's caller and host add to its agent."""

    mode: Mode
    memory: bool
    scope: Sequence[str] = ()
    instructions: str | None = None  # what the agent's function gave
    settings: Settings | None = None
    provider_settings: Settings | None = None
    output: Output | None = None  # in place of the agent's
    sources: str | None = None  # a description in place of that of the agent's sources
    is_child: bool = False  # its answer is for its parent's model, so it has no output type
    distils: bool = False
    version: int = LOOP_VERSION
    only: DocumentFilter | None = None
    barred: tuple[str, ...] = ()


def load_agent(
    host: Host,
    mcp: McpServers,
    agent: Agent,
    tools: Sequence[Callable[..., Any]],
    sources: Sequence[Source],
) -> LoadedAgent:
    """The agent's own tools and the caller's come on top of the built-in ones that it lists."""
    code, names = code_of(agent), tuple(item for item in agent.tools if isinstance(item, str))
    agents = [name.removeprefix(DELEGATE_TO) for name in names if name.startswith(DELEGATE_TO)]
    for name in agents:
        find_agent(host, name)
    reachable = agents if "delegate" not in names else []
    names = tuple("delegate" if name.startswith(DELEGATE_TO) else name for name in names)
    listed = names if agent.lists_tools else None
    offered = built_in_tools(reachable or agent_folders(host.root)) if listed != () else []
    built_in = [t for t in offered if listed is None or t.name in listed]
    given = as_tools(tools)
    given += [as_tool(t) for source in sources for t in source.tools]
    by_name = {t.name: t for t in (*built_in, *mcp.tools(listed), *code.tools, *given)}
    if missing := [n for n in names if n not in by_name and n not in host.config.mcp_servers]:
        problem = f"{agent.name} lists tools that are not here: {', '.join(missing)}."
        if not agent.folder:  # a skill may have been written for another host
            raise UsageError(f"{problem} {suggest(missing[0], [t.name for t in offered])}")
        host.notice_once(problem)
    variables = (variable for t in by_name.values() for variable in t.secrets.values())
    host.redactor.add_secrets(*filter(None, map(host.variable, variables)))
    return LoadedAgent(
        agent, code, by_name, tuple(t.name for t in given), sources, mcp.instructions_for(by_name)
    )


def set_up(host: Host, loaded: LoadedAgent, choices: Choices) -> Setup:
    agent, limits, sources = loaded.definition, host.config.limits, choices.sources
    barred = (*choices.barred, *(() if choices.memory else MEMORY_TOOLS))
    tools = [t for t in loaded.tools.values() if t.name not in barred]
    if choices.version < 3 and (only := agent.allowed_tools) is not None:
        own = (*only, *loaded.given, *(t.name for t in loaded.code.tools))  # as it was read then
        tools = [t for t in tools if t.name in own or t.name.partition("__")[0] in only]
    if sources is None:
        sources = "\n".join(
            f"- {s.name} ({', '.join(as_tool(t).name for t in s.tools)}): {s.description}"
            for s in loaded.sources
        )
    output = None if choices.is_child else choices.output
    if output is None and agent.output and not choices.is_child:
        output = Output(with_root_inlined(agent.output.schema), limits.output_retries)
    names = [*_WORDING, *_WORDING_BY_MODE.get(choices.mode, ())]
    names += ["extract", "compare"] if choices.distils else []
    names += [] if output is None else ["output", "invalid"]
    settings = agent.settings | (choices.settings or Settings())
    if choices.is_child:
        settings = replace(settings, tool_choice=None)
    if settings.tool_choice not in (None, *CHOICES, *(t.name for t in tools)):
        raise UsageError(
            f'tool_choice is "{settings.tool_choice}", which is no tool of {agent.name}, nor one '
            f"of {', '.join(CHOICES)}."
        )
    prompt, is_bare = choices.instructions, _is_bare(loaded, sources, choices.version)
    if prompt is None:
        prompt = agent.instructions if isinstance(agent.instructions, str) else ""
    if not is_bare:
        listed = sources and f"\n## Sources\n\n{sources}"
        system = Template(template(host, "system"))
        prompt = system.safe_substitute(
            agent=agent.name, instructions=prompt, sources=listed
        ).strip()
    if choices.version >= (3 if agent.folder else 4):
        can_read = any(t.name == "read_file" for t in tools)
        prompt += briefing(host, agent.folder, loaded.servers, can_read)
    setup = Setup(
        version=choices.version,
        prompt=prompt,
        wording={name: template(host, name) for name in names},
        tools=tuple(t.spec for t in tools),
        readonly_tools=tuple(t.name for t in tools if t.readonly and not t.protected),
        sub_questions=limits.sub_questions,
        revisions=limits.revisions,
        memory=choices.memory,
        scope=tuple(choices.scope),
        handler=loaded.code.digest,
        given=loaded.given,
        sources=sources,
        in_code=agent.folder is None,
        protected=tuple(t.name for t in tools if t.protected),
        is_bare=is_bare,
        output=output,
        settings=_unless_empty(settings),
        given_settings=_unless_empty(choices.settings),
        provider_settings=_unless_empty(choices.provider_settings),
        only=choices.only,
        barred=tuple(dict.fromkeys(choices.barred)),
    )
    return replace(setup, theirs=users_parts(setup))


def _is_bare(loaded: LoadedAgent, sources: str, version: int) -> bool:
    """An agent is told only its instructions, unless it has evidence to cite."""
    if version < 4 and loaded.definition.folder:
        return False
    return not (sources or any(t.built_in and t.name in _EVIDENCE for t in loaded.tools.values()))


def _unless_empty(settings: Settings | None) -> Settings | None:
    return settings if settings and settings.given else None


def own_agent(host: Host, name: Literal["distiller", "judge"]) -> Agent:
    """One that agentdb runs for a purpose of its own."""
    return Agent(name, template(host, name))


def own_agent_of(host: Host, record: RunRecord) -> Agent | None:
    if record.facts.distils:
        return own_agent(host, "distiller")
    return own_agent(host, "judge") if record.facts.trial and record.agent == "judge" else None


def template(host: Host, name: str) -> str:
    """Read again for each run. Not Jinja: a replay renders templates that came with a file."""
    own = f"{host.root}/.agentdb/prompts/{name}.md"
    if not os.access(own, os.F_OK):
        return _built_in_template(name)
    if not (text := (decode_settings(Path(own).read_bytes()) or "").strip()):
        raise ConfigError(f"The prompt template {own} is empty or not text.")
    return text


@cache
def _built_in_template(name: str) -> str:
    return (PROMPTS / f"{name}.md").read_text("utf-8").strip()


def briefing(host: Host, folder: Path | None, servers: Mapping[str, str], can_read: bool) -> str:
    """`servers` are the instructions of the MCP servers whose tools it has."""
    sections = [*_project_instructions(host)] if folder else []
    sections += (
        f"## What the server {name} says of its tools\n\n{_bounded(host, name, text)}"
        for name, text in servers.items()
    )
    if folder and can_read and (files := _bundled_files(host, folder)):
        sections.append(files)
    return "".join(f"\n\n{section}" for section in sections)


def _project_instructions(host: Host) -> Iterator[str]:
    """A link that leaves the project could put any file of the host into a prompt."""
    seen = {"", "@AGENTS.md"}
    for name in _INSTRUCTION_FILES:
        path = host.root / name
        if path.is_file() and (real := path.resolve()).is_relative_to(host.root.resolve()):
            text = (
                (decode_settings(real.read_bytes()) or "").strip() if real.suffix == ".md" else ""
            )
            if text not in seen:
                seen.add(text)
                yield f"## The project's instructions, from {name}\n\n{_bounded(host, name, text)}"


def _bundled_files(host: Host, folder: Path) -> str | None:
    names = (file.relative_to(folder).as_posix() for file in Walk(folder))
    own = (
        name for name in names if name not in ("SKILL.md", "agent.py") and "__pycache__" not in name
    )
    if not folder.is_relative_to(host.root) or not (files := list(islice(own, _MOST_FILES + 1))):
        return None
    listed = ", ".join(files[:_MOST_FILES]) + ", and more" * (len(files) > _MOST_FILES)
    place = folder.relative_to(host.root).as_posix()
    return f"## Your own files\n\nThese are in {place}, and read_file reads them: {listed}."


def _bounded(host: Host, name: str, text: str) -> str:
    text = host.redactor.credentials(text)  # first, so that no cut goes through a key
    if len(text) <= _MOST_CHARS:
        return text
    host.notice_once(f"Only the first {_MOST_CHARS:,} characters of {name} go into the prompt.")
    return f"{start_of(text, _MOST_CHARS)}\n(The rest is left out.)"


def users_parts(setup: Setup) -> UsersParts:
    """Whatever this version does not ship. A run records it, since later versions ship others."""
    lines, descriptions = _shipped_lines(), _shipped_descriptions()
    numbers = (n for n, line in enumerate(setup.prompt.split("\n")) if line not in lines)
    return UsersParts(
        tuple(ranges_of(numbers)),
        tuple(name for name, text in setup.wording.items() if set(text.split("\n")) - lines),
        tuple(
            tool.name
            for tool in setup.tools
            if not tool.description.startswith(descriptions.get(tool.name, ()))
        ),
    )


def built_in_names() -> set[str]:
    """Of agents and tools."""
    return {*(folder.name for folder in BUILT_IN.iterdir()), *_shipped_descriptions()}


@cache
def _shipped_lines() -> frozenset[str]:
    texts = [path.read_text("utf-8") for path in PROMPTS.glob("*.md")]
    texts += [read_agent(folder).instructions for folder in BUILT_IN.iterdir()]
    return frozenset(line for text in texts for line in text.split("\n"))


@cache
def _shipped_descriptions() -> dict[str, tuple[str, ...]]:
    """How each starts. That of `delegate` goes on with the names of the project's agents."""
    return {tool.name: (tool.spec.description.removesuffix("."),) for tool in built_in_tools(())}
