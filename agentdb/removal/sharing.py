"""Write a copy of the file: all of it, or only what one run needs."""

from pathlib import Path

from msgspec.structs import replace

from agentdb.base.roles import Role, values_in
from agentdb.base.text import brief
from agentdb.core import Core
from agentdb.errors import NotFoundError, StoreError
from agentdb.export.copies import note_copies
from agentdb.host import Host
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.bookkeeping import SignatureEntry, TombstoneEntry
from agentdb.journal.kinds.runs import RunEntry, ScoreEntry
from agentdb.journal.kinds.steps import RecallEntry
from agentdb.journal.users import NOBODY
from agentdb.journal.verify import Included, Verification, verify
from agentdb.redact import Redactor
from agentdb.store import Store
from agentdb.store.snapshot import write_snapshot


def snapshot(core: Core, target: Path, run_id: str | None, key: Path | None) -> Verification:
    """`key` is a private SSH key, with which to sign the copy's head."""
    included: list[Included] = []
    user = core.journal.user_id  # a user's copy holds nothing of anyone else's
    if user == NOBODY:
        raise NotFoundError(f'There is no user "{core.journal.user}".')

    def edit(store: Store) -> None:
        from agentdb.journal.signing import sign

        # A broken file is not made to look sound, by a signature or by losing the evidence.
        if not (found := verify(store)).valid:
            raise StoreError(f"{core.store.path} does not verify: {found.reason}.")
        journal = Journal(store, lambda: Redactor(bytes))  # no user's text is added
        if run_id:
            included.extend(_withhold_all_but(core.host, journal, run_id))
        elif user:
            _withhold(
                core.host,
                journal,
                _with_needs(journal, journal.fetch(journal.users.entries_of(user))),
            )
        if key:
            sign(journal, key)

    result = write_snapshot(core.store, target, verify, edit if run_id or key or user else None)
    note_copies(core.journal, [target])
    return replace(result, included=included)


def _withhold_all_but(host: Host, journal: Journal, run_id: str) -> list[Included]:
    """The run, its children and its fork ancestors keep their payloads."""
    from agentdb.removal.targets import preview_of, written_by
    from agentdb.removal.texts import texts_in
    from agentdb.runs.record import family_of

    own = family_of(journal, run_id)
    runs = list(own)
    for member in runs:
        if (opening := journal.with_id(member, RunEntry)) and opening.facts.fork_of:
            runs += [id for id in family_of(journal, opening.facts.fork_of) if id not in runs]
    entries = [entry for id in runs for entry in (*journal.of_run(id), *written_by(journal, id))]
    kept = _with_needs(journal, entries)
    # What a step was shown is in that step's own text, even though its source is withheld.
    shown = {seq for entry in entries if entry.step is not None for seq in entry.reads}
    shown |= {seq for e in entries if isinstance(e, RecallEntry) for seq in e.facts.hints}
    included = [
        Included(entry.kind, entry.id, entry.run_id, preview_of(entry))
        for entry in (*journal.with_ids(runs), *journal.fetch(shown))
        if entry.run_id not in own
    ]
    # What people said about the run afterwards goes along, though the run never saw it.
    included += [
        Included(entry.kind, entry.id, entry.run_id, brief(" ".join(texts_in(entry.body)), 80))
        for entry in journal.fetch(kept)
        if isinstance(entry, TombstoneEntry | ScoreEntry) and any(texts_in(entry.body))
    ]
    _withhold(host, journal, kept)
    return included


def _with_needs(journal: Journal, entries: list[Entry]) -> set[int]:
    """These, what a replay of them reads, their users' names, their retractions and signatures."""
    needed = {seq for e in entries for role, seq in values_in(e.body) if role is Role.NEEDED}
    users = journal.with_ids({entry.user for entry in entries})
    kept = {entry.seq for entry in (*entries, *users, *journal.of_kind(SignatureEntry))} | needed
    return kept | {e.seq for e in journal.endings_of(kept) if isinstance(e, TombstoneEntry)}


def _withhold(host: Host, journal: Journal, kept: set[int]) -> None:
    from agentdb.index.embedder_pin import PIN_KEY
    from agentdb.memory.knowledge import Knowledge
    from agentdb.store.additions import drop_additions

    for table in drop_additions(journal.store):
        host.listener.notice(f"The table {table} is not agentdb's, so it is left out of the copy.")
    knowledge = Knowledge(host, journal)
    with journal.store.transaction():
        journal.remove_payloads(set(journal.with_payloads()) - kept, "withheld")
        knowledge.rebuild_keywords()
        knowledge.remove_orphaned_vectors()
        journal.store.clear_cache(
            but=[PIN_KEY, *(i.keywords.version_key for i in knowledge.indexes)]
        )
