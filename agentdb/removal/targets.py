"""Find the entry that a person means."""

from agentdb.engine.parts import Parts
from agentdb.errors import NotFoundError
from agentdb.journal import Entry
from agentdb.memory.versions import EXPERIENCE

_KINDS = ("run", "decision", "memory", "message", "document")


def entries_named(parts: Parts, name: str) -> list[Entry]:
    """By id or `last`; else the current documents with that source, or memories with that key."""
    journal = parts.journal
    text = parts.host.redactor.text(name)
    seqs = parts.library.current(("source = ?", [text.removeprefix("./")]))
    seqs = seqs or parts.shelf.valid(f"key = :key AND tier NOT IN {EXPERIENCE}", {"key": text})
    if seqs:
        return journal.fetch(seqs)
    try:  # a search hit's id ends in the number of its chunk
        id = (
            journal.resolve_run(name)
            if name == "last"
            else journal.resolve(name.partition(":")[0], *_KINDS)
        )
    except NotFoundError:
        raise NotFoundError(
            f'Nothing is called "{name}". Give the id of a run, decision, memory, message or '
            "document, a document's path, or a memory's key."
        ) from None
    return [journal.revised(entry) for entry in journal.select("id = ?", id)]


def written_by(parts: Parts, run_id: str) -> list[Entry]:
    """What a run left for others to find, the user's own message included."""
    journal = parts.journal
    where = "run_id = ? AND (+kind IN ('memory', 'message', 'decision') OR facts ->> 'wrote')"
    own = journal.select(where, run_id)
    through_tools = journal.fetch(entry.facts["wrote"] for entry in own if entry.step)
    revised = (journal.revised(entry) for entry in (*own, *through_tools) if not entry.step)
    return list({entry.seq: entry for entry in revised if entry.body}.values())


def graph_of(parts: Parts, entry: Entry) -> list[int]:
    """The graph entries that were read from a document or a project file."""
    owner = (
        (entry.body or {}).get("source")
        if entry.kind == "document" or entry.name == "project"
        else None
    )
    sql = "SELECT DISTINCT entry FROM node_versions WHERE owner = ?"
    return [seq for (seq,) in parts.journal.store.rows(sql, (owner,))]


def readers_by_entry(parts: Parts, since: int) -> dict[int, list[tuple[int, str]]]:
    """For each entry from `since` on, the steps that read it, with their runs."""
    readers: dict[int, list[tuple[int, str]]] = {}
    rows = parts.journal.store.rows(
        "SELECT value, seq, run_id FROM entries, json_each(facts, '$.reads') "
        "WHERE seq > ?1 AND step IS NOT NULL AND value >= ?1 UNION ALL "
        "SELECT value, seq, run_id FROM entries, json_each(facts, '$.hints') "
        "WHERE seq > ?1 AND kind = 'recall' AND value >= ?1",
        (since,),
    )
    for read, step, run_id in rows:
        readers.setdefault(read, []).append((step, run_id))
    return readers
