"""Keep the project tier and the graph in step with conventions, ADRs and agent definitions."""

import hashlib
from pathlib import Path

from agentdb.base.files import decode_settings
from agentdb.journal import Journal
from agentdb.journal.kinds.bookkeeping import TombstoneEntry
from agentdb.journal.kinds.knowledge import FROM_A_FILE, MemoryEntry
from agentdb.memory.graph import GraphTables
from agentdb.memory.links import describe
from agentdb.memory.tiers import NewValue, TierStore
from agentdb.redact import TextSource
from agentdb.search.indexer import Folders

_PATTERNS = (
    *("CONVENTIONS.md", "CONTRIBUTING.md", "AGENTS.md", "CLAUDE.md", "STYLE.md"),
    *("conventions/*.md", "docs/conventions/*.md", "docs/conventions.md"),
    *("adr/*.md", "doc/adr/*.md", "docs/adr/*.md", "docs/adrs/*.md", "docs/decisions/*.md"),
    *("docs/architecture/decisions/*.md", "agents/*/SKILL.md", ".agentdb/agents/*/SKILL.md"),
)
_STAMP = "project files"
_MAX_BYTES = 200_000


def refresh_project(tier: TierStore, graph: GraphTables) -> None:
    """When nothing has changed, this costs one `stat` for each of those files."""
    versions = tier.versions
    root = versions.host.root
    found = {path for pattern in _PATTERNS for path in root.glob(pattern) if _usable(path, root)}
    stats = [(str(p), p.stat().st_size, p.stat().st_ctime_ns) for p in sorted(found)]
    stamp = hashlib.sha256(repr((root, stats)).encode()).hexdigest()
    if versions.store.cached(_STAMP) == stamp:
        return
    read = {p.relative_to(root).as_posix(): decode_settings(p.read_bytes()) for p in sorted(found)}
    texts = {name: text for name, text in read.items() if text and text.strip()}
    with versions.store.transaction():
        stored = {str(item.key): item for item in tier.items() if item.metadata == FROM_A_FILE}
        vaults = {name: versions.journal.vaults.new() for name in texts}
        redacted = {name: vaults[name].text(texts[name], TextSource.DOCUMENT) for name in texts}
        unchanged = [name for name, item in stored.items() if redacted.get(name) == item.content]
        folders = Folders(versions.store, root)
        others = folders.of_other_projects(stored, unchanged)
        for name, text in redacted.items():
            if name not in others and not _must_stay_out(versions.journal, name, text):
                node, edges = describe(name, text)
                namespace = "agents" if node.type == "agent" else "default"
                seals = vaults[name].seals_for(text)
                tier.put(NewValue(name, text, namespace, name, FROM_A_FILE, seals=seals))
                graph.put(name, [node], edges, seals)
        for name in stored.keys() - texts.keys() - others:
            versions.journal.end(stored[name].entry, "deleted")
            graph.put(name, [], [])
        folders.note(texts.keys() - others)
        clashes = sorted(others.intersection(texts).difference(unchanged))
        versions.store.cache(_STAMP, None if clashes else stamp)
    for name in clashes:
        versions.host.notice_once(
            f"{versions.store.path} remembers another project's {name}, "
            "so the one here is not read. "
            f"To replace it: agentdb memory delete {name} --namespace {stored[name].namespace}"
        )


def _must_stay_out(journal: Journal, name: str, text: str) -> bool:
    marks = journal.marks
    was_erased = marks.exist() and marks.counts([marks.of_project_file(name, text)])
    return bool(was_erased) or _is_retracted(journal, name, text)


def _is_retracted(journal: Journal, name: str, text: str) -> bool:
    retracted = journal.fetch((t.ends or 0 for t in journal.of_kind(TombstoneEntry)), MemoryEntry)
    return any(
        entry.name == "project" and entry.body and (entry.body.key, entry.text) == (name, text)
        for entry in retracted
    )


def _usable(path: Path, root: Path) -> bool:
    """A link that leaves the project could put any file of the host into a prompt."""
    inside = path.is_file() and path.resolve().is_relative_to(root)
    return inside and path.resolve().suffix == ".md" and path.stat().st_size <= _MAX_BYTES
