"""Choose an agent for a task, from its words, the stage and the changed files."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from agentdb.agents.definition import Agent
from agentdb.agents.registry import DEFAULT_AGENT, FolderAgent, all_agents, find_agent
from agentdb.host import Host

_PER_KEYWORD, _FOR_STAGE, _FOR_FILES = 2, 3, 1


class Match(msgspec.Struct, frozen=True):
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
) -> list[Match]:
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
        matches.append(Match(agent.name, sum(n for n, _ in points), [why for _, why in points]))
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
