"""Check that shared or merged entries are as the file that they came from has them."""

from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from agentdb.base.roles import Role, changed
from agentdb.custody.lookups import Originals
from agentdb.custody.parcel import PROGRESS, excerpt_of, references_in, without_metadata
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.runs import (
    AlertEntry,
    CutEntry,
    PublicationEntry,
    RemainderEntry,
    RunEntry,
    ScoreEntry,
)
from agentdb.journal.verify import Verification, verify
from agentdb.redact import Redactor
from agentdb.redact.placeholders import placeholders_in
from agentdb.store import Store

_WITHOUT_REFERENCES = dict.fromkeys((Role.REFERENCE, Role.NEEDED), lambda _: None)
_REMARKS = (ScoreEntry, AlertEntry, PublicationEntry, CutEntry)  # any file may add these to a run


class _Differs(Exception):
    def __init__(self, seq: int | None, how: str) -> None:
        self.seq = seq
        self.how = how


def check_against(journal: Journal, path: Path, result: Verification) -> Verification:
    with (
        closing(Store(path, readonly=True, notice=lambda _: None)) as store,
        store.transaction(write=False),
    ):
        if not result.valid:
            return result
        if not (found := verify(store)).valid:
            return replace(result, valid=False, reason=f"{path} does not verify: {found.reason}")
        try:
            runs = _Comparison(journal, Journal(store, lambda: Redactor(bytes))).run()
        except _Differs as differs:
            reason = differs.how.format(entry=f"entry {differs.seq}", file=path)
            return replace(result, valid=False, broken_at=differs.seq, reason=reason)
    return replace(result, compared_runs=runs)


class _Comparison:
    def __init__(self, copy: Journal, original: Journal) -> None:
        self._copy = copy
        self._original = original
        self._here, self._there = Originals(copy), Originals(original)

    def run(self) -> int:
        """Returns how many runs the two have in common."""
        sql = "SELECT seq FROM entries WHERE facts ->> '$.origin.file' = ?"
        seqs = set(self._copy.store.column(sql, (self._original.file_id(),)))
        runs = [id for id in self._copy.run_ids() if self._original.with_id(id, RunEntry)]
        if not (seqs or runs):
            raise _Differs(None, "it has nothing that came from {file}")
        for run_id in runs:
            entries = self._copy.of_run(run_id)
            seqs.difference_update(entry.seq for entry in entries)
            self._require_same_run(run_id, entries)
        for seq in sorted(seqs):
            self._twin_of(self._copy.get(seq, Entry))
        return len(runs)

    def _require_same_run(self, run_id: str, entries: list[Entry]) -> None:
        added = (e for e in entries if isinstance(e, _REMARKS) or self._adds_nothing(e))
        remarks = {
            entry.seq for entry in added if entry.is_revision or not self._number_there(entry.seq)
        }
        twins = {self._twin_of(entry) for entry in entries if entry.seq not in remarks}
        sql = f"SELECT seq FROM entries WHERE run_id = ? AND seq < ? AND {PROGRESS}"
        is_whole = twins.issuperset(self._original.store.column(sql, (run_id, max(twins))))
        if not (is_whole or isinstance(entries[-1], CutEntry)):
            raise _Differs(entries[0].seq, f"run {run_id} lacks entries that {{file}} has")

    def _adds_nothing(self, entry: Entry) -> bool:
        """What a score has taught, or history that was made current."""
        first = self._copy.get(entry.position, Entry)
        return entry.name == "pattern" or (entry.is_revision and entry.body == first.body)

    def _number_there(self, seq: int) -> int | None:
        if (origin := self._here.origins_of([seq]).get(seq)) is None:
            return None
        found = self._there.find(origin, seq) or max(self._there.excerpts(origin), default=None)
        # A shard of format 1 or 2 and its base know a document by its id alone.
        same = [] if found else self._original.with_ids([self._copy.get(seq, Entry).id])
        return same[0].seq if same else found

    def _twin_of(self, entry: Entry) -> int:
        """Its number in the original, if it says the same there."""
        if not (seq := self._number_there(entry.seq)):
            is_cut = entry.is_revision or isinstance(entry, RemainderEntry)
            how = (
                "cannot be compared, since a text was cut out of it here"
                if is_cut
                else "is not in {file}"
            )
            raise _Differs(entry.seq, f"{{entry}} {how}")
        twin = self._original.get(seq, Entry)
        if entry.body is not None and twin.body is None:
            raise _Differs(
                entry.seq, "{entry} cannot be compared, since {file} has removed its text"
            )
        if entry.origin and entry.is_excerpt:
            twin = excerpt_of(twin, entry.origin, is_needed=True)
            twin = twin if getattr(entry.body, "metadata", None) else without_metadata(twin)
        if entry.body is None:
            twin = replace(twin, body=None)
        owners = (self._copy.users.name_of(entry.user), self._original.users.name_of(twin.user))
        is_same = _content(entry) == _content(twin) and bool(entry.user) == bool(twin.user)
        # A merge redacts a name anew, under its own file's key.
        is_same &= None in owners or owners[0] == owners[1] or bool(placeholders_in(owners[1]))
        if entry.step is not None:
            needed, then = (references_in(each.body, Role.NEEDED) for each in (entry, twin))
            is_same &= list(map(self._number_there, [*entry.reads, *needed])) == [
                *twin.reads,
                *then,
            ]
        if not is_same:
            raise _Differs(entry.seq, "{entry} is not as {file} has it")
        return seq


def _content(entry: Entry) -> Entry:
    """Without what differs from file to file."""
    facts, body = (changed(part, _WITHOUT_REFERENCES) for part in (entry.facts, entry.body))
    entry = replace(entry, seq=0, ends=None, user="", origin=None, salt="", seals={})
    return replace(entry, facts=facts, body=body)
