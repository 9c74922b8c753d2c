"""Find the agents that are folders, choose one for a task, and load an agent's code."""

import hashlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec

from agentdb.agents.definition import Agent
from agentdb.base.files import read_text
from agentdb.base.parsing import parse_yaml
from agentdb.errors import ConfigError, NotFoundError, UsageError
from agentdb.host import Host
from agentdb.host.settings import Settings, suggest
from agentdb.providers.vendors import FAMILIES, Family
from agentdb.tools.definition import Tool
from agentdb.tools.parameters import original

DEFAULT_AGENT = "researcher"
BUILT_IN = Path(__file__).with_name("built_in")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_MAX_FRONT_MATTER = 64_000
# What the same tools are called in skills that were written for other hosts.
_TOOL_ALIASES = {
    "Read": "read_file",
    "Write": "write_file",
    "Edit": "edit_file",
    "Glob": "list_files",
    "Grep": "grep",
    "Bash": "shell",
    "WebFetch": "fetch_url",
    "Task": "delegate",
}


_PER_KEYWORD, _FOR_STAGE, _FOR_FILES = 2, 3, 1


class FolderAgent(Agent[str]):
    """One that was read from a SKILL.md. Only such an agent can be chosen by a task's words."""

    instructions: str
    folder: Path
    description = ""
    keywords: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    stages: tuple[str, ...] = ()

    def __init__(self, name: str, folder: Path, instructions: str, **options: Any) -> None:
        super().__init__(name, instructions, **options)
        self.folder = folder

    def _check(self, name: str, instructions: object, handler: object) -> None:
        """A folder may have any name."""


def agent_folders(root: Path) -> dict[str, Path]:
    """A project's agent replaces a built-in one of the same name."""
    places = (BUILT_IN, root / "agents", root / ".agentdb" / "agents")
    return {f.parent.name: f.parent for place in places for f in sorted(place.glob("*/SKILL.md"))}


def all_agents(host: Host) -> list[FolderAgent]:
    agents = []
    for folder in agent_folders(host.root).values():
        try:
            agents.append(read_agent(folder))
        except ConfigError as error:
            host.notice_once(f"Skipping an agent: {error}")
    return agents


def find_agent(host: Host, name: str) -> FolderAgent:
    if not isinstance(name, str):
        raise UsageError(f"An agent is a name or an agentdb.Agent, not {type(name).__name__}.")
    folders = agent_folders(host.root)
    if name not in folders:
        for place in ("agents", ".agentdb/agents"):
            if re.fullmatch(r"[\w-]{1,80}", name) and (host.root / place / name).is_dir():
                raise NotFoundError(f"{place}/{name} needs a SKILL.md to be an agent.")
        raise NotFoundError(
            f'There is no agent "{name[:80]}". {suggest(name[:80], list(folders))} '
            f"All of them: {', '.join(folders)}."
        )
    return read_agent(folders[name])


def read_agent(folder: Path) -> FolderAgent:
    path = folder / "SKILL.md"
    text = read_text(path, ConfigError)
    match = _FRONT_MATTER.match(text)
    if match is None and re.match(r"\s*---[ \t]*\n[\w-]+:", text):
        raise ConfigError(f'{path}: its front matter has no closing "---" line.')
    fields = _parse(match[1] or "", path) if match else {}

    def names(*keys: str) -> tuple[str, ...] | None:
        value = next((fields[key] for key in keys if fields.get(key) is not None), None)
        items = value.split(",") if isinstance(value, str) else value
        if items is None:
            return None
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise ConfigError(f'{path}: "{keys[0]}" must be a list of words, such as [a, b].')
        return tuple(item.strip() for item in items if item.strip())

    tools = _tools_in(names("tools", "tool"))
    model = ", ".join(names("model") or ())
    description = fields.get("description")
    try:
        agent = FolderAgent(
            folder.name,
            folder,
            text[match.end() if match else 0 :].strip(),
            tools=tools or (),
            model=None
            if model in ("", "inherit")
            else Family(model)
            if model in FAMILIES
            else model,
            settings=_settings_in(fields),
        )
    except UsageError as error:
        raise ConfigError(f"{path}: {error}") from None
    agent.description = " ".join(description.split()) if isinstance(description, str) else ""
    agent.instructions = agent.instructions or agent.description
    agent.lists_tools = tools is not None
    agent.allowed_tools = _tools_in(names("allowed-tools")) if tools is None else None
    agent.parallel = str(fields.get("parallel")).lower() not in ("false", "no")
    agent.keywords = names("keywords") or ()
    agent.files = names("files", "filePatterns", "file_patterns", "file-patterns") or ()
    agent.stages = names("stages") or ()
    return agent


class AgentMatch(msgspec.Struct, frozen=True):
    agent: str
    score: int
    reasons: list[str]


def choose_agent(
    host: Host, name: str | Agent | None, task: str, stage: str | None = None
) -> Agent:
    if isinstance(name, Agent):
        return name
    if name is None:
        best = rank_agents(all_agents(host), task, stage, host.root)[0]
        name = best.agent if best.score else DEFAULT_AGENT
        host.listener.info(f"Agent: {name} ({', '.join(best.reasons) or 'the default'})")
    return find_agent(host, name)


def rank_agents(
    agents: Sequence[FolderAgent], task: str, stage: str | None, root: Path
) -> list[AgentMatch]:
    """Best first. A score above zero qualifies, since files count only beside another sign."""
    matches, changed = [], None
    for agent in agents:
        words = [word for word in dict.fromkeys(map(str.lower, agent.keywords)) if _has(task, word)]
        points = [(_PER_KEYWORD, f'"{word}"') for word in words]
        if stage and stage.lower() in map(str.lower, agent.stages):
            points.append((_FOR_STAGE, f"stage {stage}"))
        if points and agent.files:
            changed = changed_files(root) if changed is None else changed
            if file := next((f for f in changed for p in agent.files if _fits(f, p)), None):
                points.append((_FOR_FILES, f"changed {file}"))
        matches.append(
            AgentMatch(agent.name, sum(n for n, _ in points), [why for _, why in points])
        )
    return sorted(matches, key=lambda match: (-match.score, match.agent))


def changed_files(root: Path) -> list[str]:
    """What git sees as modified or new; nothing outside a repository."""
    import subprocess

    command = ["git", "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all"]
    try:
        output = subprocess.run(
            command, cwd=root, capture_output=True, timeout=10, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [line[3:] for line in output.decode(errors="replace").split("\0") if line]


def _has(task: str, keyword: str) -> bool:
    phrase = r"\s+".join(map(re.escape, keyword.split()))
    return bool(re.search(rf"(?<!\w){phrase}(?!\w)", task, re.IGNORECASE))


def _fits(file: str, pattern: str) -> bool:
    pattern = pattern.replace("**/", "*")
    return fnmatchcase(file, pattern) or fnmatchcase(file.rpartition("/")[2], pattern)


def _tools_in(listed: tuple[str, ...] | None) -> tuple[str, ...] | None:
    if listed is None:
        return None
    words = re.sub(r"\([^()]*\)", "", " ".join(listed)).split()  # "Bash(git:*)" is Bash
    return tuple(dict.fromkeys(_TOOL_ALIASES.get(w, w.removeprefix("mcp__")) for w in words))


def _settings_in(fields: dict[str, Any]) -> dict[str, Any]:
    """A skill for another host may mean something else by `settings`, and then has none of ours."""
    given = fields["settings"] if isinstance(fields.get("settings"), dict) else {}
    named = {re.sub("(?=[A-Z])", "_", name).lower(): value for name, value in given.items()}
    if "extra_body" in named:
        raise UsageError("a skill cannot set extra_body. Put it in the provider's entry.")
    return named if named.keys() & Settings.__struct_fields__ else {}


def _parse(front_matter: str, path: Path) -> dict[str, Any]:
    if len(front_matter) > _MAX_FRONT_MATTER:
        raise ConfigError(f"{path}: its front matter is over {_MAX_FRONT_MATTER:,} characters.")
    try:
        fields = parse_yaml(front_matter, first_line=2) or {}
        if not isinstance(fields, dict):
            raise ValueError("it is not a list of fields")
    except ValueError as error:
        raise ConfigError(f"{path}: cannot read its front matter; {error}.") from None
    return {key: value for key, value in fields.items() if value not in (None, "")}


@dataclass(frozen=True)
class AgentCode:
    tools: tuple[Tool, ...] = ()
    handler: Callable[..., Any] | None = None
    digest: str | None = None  # of the handler's source, or of all of an agent.py that has one


def code_of(agent: Agent) -> AgentCode:
    if agent.folder:
        return load_code(agent.folder)
    tools = tuple(item for item in agent.tools if isinstance(item, Tool))
    if agent.handler is None:
        return AgentCode(tools)
    try:
        source = inspect.getsource(original(agent.handler))
    except (OSError, TypeError):  # as when it was typed at a prompt
        source = original(agent.handler).__qualname__
    return AgentCode(tools, agent.handler, hashlib.sha256(source.encode()).hexdigest()[:16])


def load_code(folder: Path) -> AgentCode:
    path = folder / "agent.py"
    if not path.is_file():
        return AgentCode()
    # As a package, so that `from . import helpers` finds the files beside it.
    name = f"agentdb_agent_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(
        name, path, submodule_search_locations=[str(folder)]
    )
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        source = path.read_bytes()
        # Not through the bytecode cache, which misses an edit made within the same second.
        exec(compile(source, path, "exec"), module.__dict__)
    except Exception as error:
        raise ConfigError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    tools = tuple(value for value in vars(module).values() if isinstance(value, Tool))
    handler = getattr(module, "handle_message", None)
    digest = hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16]
    return AgentCode(tools, handler, digest if handler else None)
