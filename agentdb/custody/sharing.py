"""Write a copy of the file, or a new file with one run or with one user's data."""

from pathlib import Path

from msgspec.structs import replace

from agentdb.base.text import brief
from agentdb.core import Core
from agentdb.errors import NotFoundError, StoreError
from agentdb.host.key import KEY_SUFFIX, keep
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.bookkeeping import BaseEntry, BaseFacts, TombstoneEntry
from agentdb.journal.kinds.runs import AlertEntry, CutEntry, RunEntry, ScoreEntry
from agentdb.journal.marks import own_keys
from agentdb.journal.users import NOBODY
from agentdb.journal.verify import Included, Verification, first_altered, verify
from agentdb.observe.copies import note_copies
from agentdb.redact import Redactor
from agentdb.store import Store
from agentdb.store.snapshot import write_snapshot


def snapshot(core: Core, target: Path, run_id: str | None, key: Path | None) -> Verification:
    """`key` is a private SSH key, with which to sign the copy's head."""
    included: list[Included] = []
    user = core.journal.user_id  # a user's copy holds nothing of anyone else's
    if user == NOBODY:
        raise NotFoundError(f'There is no user "{core.journal.user}".')
    is_whole = not (run_id or user)

    def edit(store: Store) -> None:
        from agentdb.journal.signing import sign

        # A broken file is not made to look sound by a signature.
        if key and not (found := verify(store if is_whole else core.store)).valid:
            raise StoreError(f"{core.store.path} does not verify: {found.reason}.")
        journal = Journal(store, lambda: Redactor(bytes))  # no user's text is added
        if not is_whole:
            included.extend(_fill(journal, core, run_id))
        if key:
            sign(journal, key)

    changes = edit if key or not is_whole else None
    result = write_snapshot(core.store, target, verify, changes, copied=is_whole)
    key_file, own_key = core.host.key_file, core.host.variable("AGENTDB_REDACTION_KEY")
    if is_whole and not (key_file.path or own_key) and own_keys(core.store):
        keep(Path(f"{target}{KEY_SUFFIX}"), core.host.key())  # a file in memory has no other home
    note_copies(core.journal, [target])
    return replace(result, included=included)


def _fill(copy: Journal, core: Core, run_id: str | None) -> list[Included]:
    from agentdb.custody.parcel import is_withheld, pack
    from agentdb.custody.unpacking import unpack
    from agentdb.memory.knowledge import Knowledge

    knowledge = core.shared.knowledge
    journal = knowledge.journal
    with journal.store.transaction(write=False):
        if run_id:
            own, inherited = _entries_of_run(journal, run_id)
            if is_withheld(journal, own[0]):
                raise NotFoundError(f"{core.store.path} withholds the text of run {run_id}.")
        else:
            own, inherited = journal.fetch(journal.users.entries_of(*core.journal.user_ids)), []
        # An alert holds the averages of other runs.
        parcel = pack(knowledge, (e for e in (*own, *inherited) if not isinstance(e, AlertEntry)))
        seqs = [entry.seq for entry in parcel.entries]
        # Its new chain would make an edited entry look sound.
        if seq := first_altered(
            journal.store, [*seqs, *(u.seq for u in journal.with_ids(parcel.users))]
        ):
            raise StoreError(f"{core.store.path} does not verify: entry {seq} was changed.")
        base = BaseFacts(journal.file_id(), journal.head())
        included = _listed(journal, journal.fetch(seqs), own, run_id)
    with copy.store.transaction():
        copy.append(BaseEntry(facts=base))
        # An empty file has nothing that these runs could disagree with.
        parcel = replace(parcel, earlier={}, inherited={})
        unpack(Knowledge(core.host, copy), parcel, as_current=True)
        for opening in (entry for entry in inherited if isinstance(entry, RunEntry)):
            copy.append(CutEntry(run_id=opening.id, status="partial", user=opening.user))
    return included


def _entries_of_run(journal: Journal, run_id: str) -> tuple[list[Entry], list[Entry]]:
    """Those of the run and its children, and those that they inherit as forks."""
    from agentdb.custody.selection import written_by
    from agentdb.runs.record import family_of, load_record

    family = family_of(journal, run_id)
    own = [entry for id in family for entry in (*journal.of_run(id), *written_by(journal, id))]
    inherited: dict[int, Entry] = {}
    for fork in (e for e in own if isinstance(e, RunEntry) and e.facts.fork_of):
        steps = load_record(journal, str(fork.id)).steps[: fork.facts.fork_at]
        while parent := journal.with_id(fork.facts.fork_of, RunEntry):
            steps.append(fork := parent)
        inherited |= {entry.seq: entry for entry in steps if entry.run_id not in family}
    return own, list(inherited.values())


def _listed(
    journal: Journal, sent: list[Entry], own: list[Entry], run_id: str | None
) -> list[Included]:
    """All the text that goes along, but for what was asked for."""
    from agentdb.custody.selection import preview_of
    from agentdb.custody.wording import texts_of

    asked = {entry.position for entry in own}
    # People said these about the run afterwards, so it never saw them.
    said = TombstoneEntry | ScoreEntry if run_id else ()
    others = [
        entry
        for entry in sent
        if isinstance(entry, said)
        or (entry.position not in asked and entry.id)
        or (entry.seq not in asked and entry.kind in ("graph", "model", "tool"))
        if entry.id or texts_of(entry)
    ]
    runs = {entry.id for entry in others if isinstance(entry, RunEntry)}
    found = [
        Included(e.kind, e.id, e.run_id, preview_of(e))
        for e in others
        if e.id in runs or e.run_id not in runs
    ]
    users = {entry.user for entry in sent} - (
        {entry.user for entry in own} if not run_id else set()
    )
    found += [
        Included("user", u.id, None, preview_of(u)) for u in journal.with_ids(users) if u.body
    ]
    for fork in (e for e in others if isinstance(e, RunEntry) and e.body):
        told = [*(each.text for each in fork.payload.instructions), fork.payload.result]
        found += [
            Included("instruction", fork.id, fork.id, brief(text, 80)) for text in told if text
        ]
    child = journal.with_id(run_id, RunEntry)
    if child and child.body and child.body.original_task:
        parent = child.facts.parent_run
        found.append(Included("run", parent, parent, brief(child.body.original_task, 80)))
    return found
