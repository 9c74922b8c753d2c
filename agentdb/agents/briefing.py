"""What an agent is told besides its instructions: its servers', and what lies beside its folder."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from agentdb.base.files import decode_text
from agentdb.base.text import start_of
from agentdb.base.walk import Walk
from agentdb.host import Host

_INSTRUCTION_FILES = ("AGENTS.md", "CLAUDE.md")
_MOST_CHARS = 32_000  # of one file, or one server's instructions
_MOST_FILES = 50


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
            text = (decode_text(real.read_bytes()) or "").strip() if real.suffix == ".md" else ""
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
