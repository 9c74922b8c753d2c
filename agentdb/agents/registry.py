"""Find agents and read their SKILL.md. No agent's code is imported here."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentdb.base.files import read_text
from agentdb.errors import ConfigError, NotFoundError
from agentdb.host import Host
from agentdb.host.settings_file import suggest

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


@dataclass(frozen=True)
class Agent:
    name: str
    description: str
    instructions: str
    folder: Path
    tools: tuple[str, ...] | None  # None: every built-in tool
    model: str | None
    keywords: tuple[str, ...]
    files: tuple[str, ...]
    stages: tuple[str, ...]
    bare: bool = False  # its instructions are its whole system prompt


def agent_folders(root: Path) -> dict[str, Path]:
    """A project's agent replaces a built-in one of the same name."""
    places = (BUILT_IN, root / "agents", root / ".agentdb" / "agents")
    return {f.parent.name: f.parent for place in places for f in sorted(place.glob("*/SKILL.md"))}


def all_agents(host: Host) -> list[Agent]:
    agents = []
    for folder in agent_folders(host.root).values():
        try:
            agents.append(read_agent(folder))
        except ConfigError as error:
            host.notice_once(f"Skipping an agent: {error}")
    return agents


def find_agent(host: Host, name: str) -> Agent:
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


def read_agent(folder: Path) -> Agent:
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

    tools = names("tools", "allowed-tools", "tool")
    if tools is not None:  # "Bash(git:*)" is Bash
        words = re.sub(r"\([^()]*\)", "", " ".join(tools)).split()
        tools = tuple(
            dict.fromkeys(_TOOL_ALIASES.get(word, word.removeprefix("mcp__")) for word in words)
        )
    model = ", ".join(names("model") or ())
    description = fields.get("description")
    return Agent(
        folder.name,
        " ".join(description.split()) if isinstance(description, str) else "",
        text[match.end() if match else 0 :].strip(),
        folder,
        tools,
        None if model in ("", "inherit") else model,
        names("keywords") or (),
        names("files", "filePatterns", "file_patterns", "file-patterns") or (),
        names("stages") or (),
    )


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
