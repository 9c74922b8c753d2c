"""Keep the project tier and the graph in step with conventions, ADRs and agent definitions."""

import hashlib
from pathlib import Path

from agentdb.base.files import decode_text
from agentdb.documents.folders import Folders
from agentdb.memory.graph import Graph
from agentdb.memory.links import describe
from agentdb.memory.tiers import Tier
from agentdb.memory.versions import Shelf

_PATTERNS = (
    *("CONVENTIONS.md", "CONTRIBUTING.md", "AGENTS.md", "CLAUDE.md", "STYLE.md"),
    *("conventions/*.md", "docs/conventions/*.md", "docs/conventions.md"),
    *("adr/*.md", "doc/adr/*.md", "docs/adr/*.md", "docs/adrs/*.md", "docs/decisions/*.md"),
    *("docs/architecture/decisions/*.md", "agents/*/SKILL.md", ".agentdb/agents/*/SKILL.md"),
)
_STAMP = "project files"
_MAX_BYTES = 200_000
_FROM_FILE = {"file": True}


def refresh_project(shelf: Shelf, tier: Tier, graph: Graph) -> None:
    """When nothing has changed, this costs one `stat` for each of those files."""
    root = shelf.host.root
    found = {path for pattern in _PATTERNS for path in root.glob(pattern) if _usable(path, root)}
    stats = [(str(p), p.stat().st_size, p.stat().st_ctime_ns) for p in sorted(found)]
    stamp = hashlib.sha256(repr((root, stats)).encode()).hexdigest()
    if shelf.store.cached(_STAMP) == stamp:
        return
    read = {p.relative_to(root).as_posix(): decode_text(p.read_bytes()) for p in sorted(found)}
    texts = {name: text for name, text in read.items() if text and text.strip()}
    with shelf.store.transaction():
        stored = {str(item.key): item for item in tier.items() if item.metadata == _FROM_FILE}
        redacted = {name: shelf.host.redactor.text(text) for name, text in texts.items()}
        unchanged = [name for name, item in stored.items() if redacted.get(name) == item.content]
        folders = Folders(shelf.store, root)
        others = folders.of_other_projects(stored, unchanged)
        for name, text in texts.items():
            if name not in others and not _is_retracted(shelf, name, text):
                node, edges = describe(name, redacted[name])
                namespace = "agents" if node.type == "agent" else "default"
                tier._put(name, text, namespace, source=name, metadata=_FROM_FILE)
                graph._put(name, [node], edges)
        for name in stored.keys() - texts.keys() - others:
            shelf.journal.end(stored[name].entry, "deleted")
            graph._put(name, [], [])
        folders.note(texts.keys() - others)
        clashes = sorted(others.intersection(texts).difference(unchanged))
        shelf.store.cache(_STAMP, None if clashes else stamp)
    for name in clashes:
        shelf.host.notice_once(
            f"{shelf.store.path} remembers another project's {name}, so the one here is not read. "
            f"To replace it: agentdb memory delete {name} --namespace {stored[name].namespace}"
        )


def _is_retracted(shelf: Shelf, name: str, text: str) -> bool:
    where = (
        "seq IN (SELECT ends FROM entries WHERE kind = 'tombstone' AND step IS NULL) AND "
        "name = 'project' AND body ->> 'key' = ? AND body ->> 'text' = ?"
    )
    return bool(shelf.journal.select(where, name, shelf.host.redactor.text(text)))


def _usable(path: Path, root: Path) -> bool:
    """A link that leaves the project could put any file of the host into a prompt."""
    inside = path.is_file() and path.resolve().is_relative_to(root)
    return inside and path.resolve().suffix == ".md" and path.stat().st_size <= _MAX_BYTES
