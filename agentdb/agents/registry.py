"""Find agents and read their SKILL.md. No agent's code is imported here."""

import re
from pathlib import Path
from typing import Any

from agentdb.agents.definition import Agent
from agentdb.base.files import read_text
from agentdb.errors import ConfigError, NotFoundError, UsageError
from agentdb.host import Host
from agentdb.host.model_settings import Settings
from agentdb.host.settings_file import suggest
from agentdb.providers.vendors import FAMILIES, Family

DEFAULT_AGENT = "researcher"
BUILT_IN = Path(__file__).with_name("built_in")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)
_FIELD = re.compile(r"^([\w-]+): +([^\s\"'\[{|>].*)$", re.MULTILINE)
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


class FolderAgent(Agent[str]):
    """One that was read from a SKILL.md. Only such an agent can be chosen by a task's words."""

    instructions: str
    folder: Path
    description = ""
    lists_tools = True  # if not, it has every built-in tool and every MCP server's
    # Its `allowed-tools`, which other hosts run unasked. Here a file grants nothing.
    wishes_for: tuple[str, ...] | None = None
    parallel = False  # its read-only calls run at once, as those of an agent in code do
    keywords: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    stages: tuple[str, ...] = ()
    bare = False  # its instructions are its whole system prompt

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
    agent.lists_tools = tools is not None
    agent.wishes_for = _tools_in(names("allowed-tools")) if tools is None else None
    agent.parallel = str(fields.get("parallel")).lower() in ("true", "yes")
    agent.keywords = names("keywords") or ()
    agent.files = names("files", "filePatterns", "file_patterns", "file-patterns") or ()
    agent.stages = names("stages") or ()
    return agent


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
    import json

    import yaml

    if len(front_matter) > _MAX_FRONT_MATTER:
        raise ConfigError(f"{path}: its front matter is over {_MAX_FRONT_MATTER:,} characters.")
    spaced = front_matter.replace("\xa0", " ")  # as copied from a web page
    # People write `description: Use when: ...` and `files: *.py`, which YAML forbids.
    quoted = _FIELD.sub(lambda m: f"{m[1]}: {json.dumps(m[2].strip())}", spaced)
    problem = "it is not a list of fields"
    for attempt in (spaced, quoted.replace("\t", "  ")):
        try:
            fields = yaml.load(attempt, yaml.BaseLoader)  # all text: the keyword `no` is no boolean
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = (
                f"line {mark.line + 2}: {getattr(error, 'problem', '')}" if mark else str(error)
            )
        except RecursionError:
            problem = "it is nested too deeply"
        else:
            if fields is None or isinstance(fields, dict):
                return {key: value for key, value in (fields or {}).items() if value != ""}
    raise ConfigError(f"{path}: cannot read its front matter; {problem}.")
