"""Read from a Markdown file the node that it is, and its edges to other files and ADRs."""

import posixpath
import re
from collections.abc import Iterator
from urllib.parse import unquote

from agentdb.base.text import start_of
from agentdb.journal.kinds.knowledge import Edge, Node

_ADR = re.compile(r"\bADR[-_ ]?(\d{1,5})\b", re.IGNORECASE)
_ADR_FOLDERS = ("adr", "adrs", "decisions")
_CONVENTIONS = ("conventions.md", "contributing.md", "agents.md", "claude.md", "style.md")
_LINK = re.compile(r"(?<!!)\[[^\[\]]*\]\(<?([^()\s<>]+)|^ {0,3}\[[^\[\]]+\]: +<?([^\s<>]+)")
# Only where a line or a field begins with it. In mid-sentence the subject is often another.
_FIELD = r"^[\W_]*(?:status[\W_]*+(?:\w+[,.;] +)?|this (?:adr|decision|record) (?:is )?)?"
_SUPERSEDES = re.compile(_FIELD + r"(?:super[sc]edes|replaces)\b", re.IGNORECASE)
_SUPERSEDED = re.compile(_FIELD + r"(?:super[sc]eded|replaced)[ _-]by\b", re.IGNORECASE)


def identify(path: str) -> tuple[str, str]:
    """The id and the type of a file's node."""
    *folders, name = path.split("/")
    folder = folders[-1] if folders else ""
    numbered = re.match(r"(\d{1,5})[-_ ]", name) if folder.lower() in _ADR_FOLDERS else None
    if number := _ADR.match(name.replace("_", "-")) or numbered:
        return _adr_id(number[1]), "adr"
    if name == "SKILL.md" and folder:
        return f"agent:{folder}", "agent"
    is_convention = name.lower() in _CONVENTIONS or folder.lower() == "conventions"
    return path, "convention" if is_convention else "document"


def describe(path: str, text: str) -> tuple[Node, list[Edge]]:
    id, type = identify(path)
    title = None
    edges: dict[tuple[str, str, str], Edge] = {}
    for number, line in _prose_lines(text):
        if title is None and line.startswith("# "):
            title = start_of(line[2:].strip(), 200)
        supersedes, is_superseded = _SUPERSEDES.match(line), _SUPERSEDED.match(line)
        for other in _targets(path, line):
            ends = (id, "references", other)
            if supersedes:
                ends = (id, "supersedes", other)
            elif is_superseded:
                ends = (other, "supersedes", id)
            if other != id:
                edges.setdefault(ends, Edge(*ends, path, number))
    stronger = {frozenset((a, b)) for a, relation, b in edges if relation == "supersedes"}
    kept = [
        edge
        for (a, relation, b), edge in edges.items()
        if relation == "supersedes" or frozenset((a, b)) not in stronger
    ]
    return Node(id, type, title or posixpath.basename(id), {"path": path}), kept


def _prose_lines(text: str) -> Iterator[tuple[int, str]]:
    fenced = False
    for number, line in enumerate(text.split("\n"), 1):
        if line.lstrip().startswith(("```", "~~~")):
            fenced = not fenced
        elif not fenced:
            yield number, line


def _targets(path: str, line: str) -> list[str]:
    targets = [_adr_id(number) for number in _ADR.findall(line)]
    for inline, reference in _LINK.findall(line):
        target = unquote(re.split(r"[#?]", inline or reference)[0])
        if target and ":" not in target and not target.startswith("/"):
            resolved = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
            targets.append(identify(resolved)[0])
    return targets


def _adr_id(number: str) -> str:
    return f"ADR-{int(number):03d}"
