"""Append the entries of a parcel that this file lacks, and keep out what was erased here."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from agentdb.base.roles import Role, changed
from agentdb.custody.keeping_out import KeepingOut
from agentdb.custody.lookups import Originals, removals_among
from agentdb.custody.parcel import PROGRESS, PROGRESS_KINDS, Parcel, excerpt_of, references_in
from agentdb.custody.retraction import is_a_conclusion
from agentdb.custody.revision import revise
from agentdb.journal import Entry
from agentdb.journal.attachments import attachments_of
from agentdb.journal.kinds.bookkeeping import (
    HISTORY,
    EndEntry,
    RedactionKeyEntry,
    TombstoneEntry,
    UserEntry,
)
from agentdb.journal.kinds.entry import Origin
from agentdb.journal.kinds.knowledge import (
    DistilledEntry,
    DocumentEntry,
    GraphEntry,
    GraphPart,
    LinkEntry,
    Recallable,
    Remembered,
    Version,
    is_renewal,
)
from agentdb.journal.kinds.runs import (
    AuthorshipEntry,
    CutEntry,
    OutcomeEntry,
    RemainderEntry,
    RunEntry,
    ScoreEntry,
)
from agentdb.journal.kinds.steps import ModelEntry
from agentdb.journal.users import NOBODY
from agentdb.memory.imported_twice import Imports
from agentdb.memory.knowledge import Knowledge
from agentdb.runs.record import load_record

Findable = Recallable | DocumentEntry | GraphEntry
_CURRENT = "user_id = ? AND NOT EXISTS (SELECT 1 FROM entries WHERE ends = m.entry)"


@dataclass
class Unpacked:
    written: list[Entry] = field(default_factory=list)
    diverged: list[str] = field(default_factory=list)  # runs that went another way here
    kept_out: list[Entry] = field(default_factory=list)  # written without their text


def unpack(
    knowledge: Knowledge,
    parcel: Parcel,
    *,
    as_current: bool,
    is_busy: Callable[[str], bool] = lambda _: False,
) -> Unpacked:
    """All of it, or nothing. If any was kept out, call `erasure.finish` afterwards.

    as_current: memories and documents are found here as they were there, and not mere history.
    is_busy: whether a run is being executed here, so that nothing may be added to it.
    """
    with knowledge.journal.store.transaction():
        return _Unpacking(knowledge, parcel, as_current).run(is_busy)


class _Unpacking:
    def __init__(self, knowledge: Knowledge, parcel: Parcel, as_current: bool) -> None:
        self._journal = knowledge.journal
        self._parcel = parcel
        self._originals = Originals(self._journal)
        self._origins = parcel.outside | {e.seq: e.origin for e in parcel.entries if e.origin}
        self._length = self._journal.length()
        self._arrivals = Arrivals(knowledge, self._length, as_current)
        self._keeping_out = KeepingOut(knowledge, parcel, self._originals)
        self._numbers: dict[int, int] = {}  # from the parcel's to this file's
        self._removed: dict[str, list[int]] = {}  # the new entries without text, by the reason
        self._erased: list[int] = []  # here, of the entries that the parcel has or refers to
        self._result = Unpacked()

    def run(self, is_busy: Callable[[str], bool]) -> Unpacked:
        parcel, journal, result, numbers = self._parcel, self._journal, self._result, self._numbers
        self._find_known()
        self._erased = self._keeping_out.erased_among(list(numbers.values()))
        result.diverged = self._diverged(is_busy)
        for entry in parcel.entries:
            if entry.seq in numbers:
                self._arrivals.meet_again(numbers[entry.seq], entry, parcel.ended.get(entry.seq))
            elif entry.run_id in result.diverged:
                self._write_excerpt_of(entry, entry.origin)
            elif entry.is_revision and 0 < numbers.get(entry.position, 0) <= self._length:
                self._meet_revision(entry)
            elif (copy := self._renumbered(entry)) is not None:
                self._write(entry, copy)
            if entry.is_excerpt and entry.ends and entry.seq in numbers:
                numbers.setdefault(entry.ends, numbers[entry.seq])
        self._arrivals.settle()
        for how, seqs in self._removed.items():
            journal.note_removal(seqs, how, copied=True)
        journal.note_removal([entry.seq for entry in result.kept_out], "erased")
        if result.written and (erased := [*journal.fetch(self._erased), *result.kept_out]):
            result.kept_out += self._keeping_out.remove_copies_of(erased)
        return result

    def _find_known(self) -> None:
        parcel, journal, find = self._parcel, self._journal, self._originals.find
        for seq, origin in parcel.outside.items():
            if known := find(origin, seq) or max(self._originals.excerpts(origin), default=0):
                self._numbers[seq] = known
        for entry in parcel.entries:
            assert entry.origin is not None
            own = find(entry.origin, entry.seq)
            if entry.is_excerpt:
                forms = journal.fetch(filter(None, [own, *self._originals.excerpts(entry.origin)]))
                erased = self._keeping_out.erased_among([form.seq for form in forms])
                usable = (f for f in forms if f.body or not entry.body or f.seq in erased)
                own = next((form.seq for form in usable), None)
                self._numbers.pop(entry.seq, None)
            elif not (own or entry.is_revision or isinstance(entry, RunEntry)) and entry.id:
                # A shard of format 1 or 2 does not say where the documents in it came from.
                same = journal.with_id(entry.id, type(entry))
                own = same.seq if same else None
            if own:
                self._numbers[entry.seq] = own

    def _diverged(self, is_busy: Callable[[str], bool]) -> list[str]:
        """The runs whose new entries do not follow on from what this file has of them."""
        parcel, found = self._parcel, list[str]()
        progress = {run_id: list(seqs) for run_id, seqs in parcel.earlier.items()}
        openings = {e.id: e for e in parcel.entries if isinstance(e, RunEntry)}
        for entry in parcel.entries:
            if entry.run_id and (entry.step is not None or entry.kind in PROGRESS_KINDS):
                progress.setdefault(entry.run_id, []).append(entry.seq)
        coming = {entry.seq: entry.run_id for entry in parcel.entries if not entry.is_excerpt}
        sql = f"SELECT count(*) FROM entries WHERE run_id = ? AND {PROGRESS}"
        for run_id in sorted(progress, key=lambda id: min(progress[id], default=0)):
            if all(seq in self._numbers for seq in progress[run_id]):
                continue
            known = sum(seq in self._numbers for seq in progress[run_id])
            before = [*parcel.earlier.get(run_id, ()), *parcel.inherited.get(run_id, ())]
            opening = openings.get(run_id)
            if (
                known != self._journal.store.value(sql, (run_id,))
                or not all(
                    s in self._numbers or (s in coming and coming[s] not in found) for s in before
                )
                or (opening and opening.facts.parent_run in found)
                or (known and is_busy(run_id))
            ):
                found.append(run_id)
        return found

    def _meet_revision(self, entry: Entry) -> None:
        """Of an entry that is here already. What another file has cut out changes nothing here."""
        journal, original = self._journal, self._numbers[entry.position]
        forms = journal.with_revisions(journal.get(original, Entry))
        origin = self._origins[entry.position]
        excerpts = journal.fetch(self._originals.excerpts(origin))
        if same := [form for form in (*forms, *excerpts) if entry.body and form.body == entry.body]:
            self._numbers[entry.seq] = same[0].seq
            self._arrivals.meet_again(same[0].seq, entry, self._parcel.ended.get(entry.seq))
        elif entry.body and journal.marks.counts([journal.marks.of_rest(entry.body)]):
            self._write_excerpt_of(entry, entry.origin)  # the same was cut here, out of history
        elif erased := self._keeping_out.erased_among([form.seq for form in forms]):
            self._numbers[entry.seq] = erased[0]
            self._erased += erased
        else:  # under the original's hash, so that it is erased with that
            self._write_excerpt_of(entry, origin)

    def _write_excerpt_of(self, entry: Entry, origin: Origin | None) -> None:
        """For an entry that stays out, if a run that comes in was shown it."""
        staying_out = self._result.diverged
        steps = (e for e in self._parcel.entries if e.step and e.run_id not in staying_out)
        if origin and (readers := [step for step in steps if entry.seq in step.reads]):
            needed = any(entry.seq in references_in(step.body, Role.NEEDED) for step in readers)
            excerpt = excerpt_of(entry, origin, is_needed=needed)
            self._write(excerpt, self._renumbered(excerpt) or excerpt)

    def _renumbered(self, entry: Entry) -> Entry | None:
        """None if it is about something that is not here.

        A reference to an entry that this file lacks is left out, or is 0 in a payload.
        """
        numbers, roles, journal = self._numbers, (Role.REFERENCE, Role.NEEDED), self._journal
        ends = None if entry.is_excerpt else numbers.get(entry.ends or 0)
        if entry.is_revision and not ends:
            return None
        if isinstance(entry, ScoreEntry):
            ends = journal.store.value("SELECT entry FROM scores WHERE run_id = ?", (entry.run_id,))
        elif ends and not self._arrivals.may_end(ends, entry, self._parcel.ended.get(entry.seq)):
            ends = None
        if isinstance(entry, ModelEntry) and (chosen := self._forms_in_its_record(entry)):
            numbers = numbers | chosen
        copy = replace(
            entry,
            ends=ends,
            facts=changed(entry.facts, dict.fromkeys(roles, numbers.get)),
            body=changed(entry.body, dict.fromkeys(roles, lambda seq: numbers.get(seq, 0))),
        )
        return copy if self._has_its_subject(copy) else None

    def _forms_in_its_record(self, step: ModelEntry) -> dict[int, int]:
        """Its run's recall may have come earlier, with an excerpt of an entry that is whole now."""
        needed = references_in(step.body, Role.NEEDED)
        forms = {
            seq: self._originals.excerpts(o) for seq in needed if (o := self._origins.get(seq))
        }
        if not (step.run_id and any(forms.values())):
            return {}
        earlier = load_record(self._journal, step.run_id).steps
        named = {seq for each in earlier for seq in references_in(each.body, Role.NEEDED)}
        return {seq: form for seq, some in forms.items() for form in some if form in named}

    def _has_its_subject(self, entry: Entry) -> bool:
        journal = self._journal
        match entry:
            case EndEntry() | TombstoneEntry():
                return entry.ends is not None
            case AuthorshipEntry():
                return entry.facts.wrote is not None
            case DistilledEntry():
                return entry.facts.message is not None
            case LinkEntry():
                return len(journal.with_ids([entry.facts.source, entry.facts.target])) == 2
            case RemainderEntry():  # of a task or an answer that this file has in its own way
                kind = RunEntry if entry.name == "run" else OutcomeEntry
                return any(e.seq > self._length for e in journal.of_run(str(entry.run_id), kind))
            case CutEntry():
                return journal.last_seq_of_run(str(entry.run_id)) > self._length
            case RedactionKeyEntry():
                return all(key.facts != entry.facts for key in journal.of_kind(RedactionKeyEntry))
        return True

    def _write(self, entry: Entry, copy: Entry) -> None:
        journal, parcel = self._journal, self._parcel
        how = None if entry.is_excerpt else parcel.removed.get(entry.seq)
        stays_out = copy.body is not None and self._keeping_out.knows(entry)
        copy = replace(copy, body=None) if stays_out else copy
        copy = replace(copy, user=self._owner_of(copy))
        files = (item.digest for item in attachments_of(copy.body))
        journal.attachments.add({digest: parcel.blobs[digest] for digest in files if digest})
        self._arrivals.before(copy)
        copy = journal.copy(copy, parcel.digests.get(entry.seq) if how or stays_out else None)
        self._numbers[entry.seq] = copy.seq
        self._arrivals.after(copy, parcel.ended.get(entry.seq))
        self._result.written.append(copy)
        self._result.kept_out += [copy] if stays_out else []
        if how:
            self._removed.setdefault(how, []).append(copy.seq)

    def _owner_of(self, entry: Entry) -> str:
        """A user of the same name is the same user. A new one is enrolled with their first text."""
        journal, user = self._journal, self._parcel.users.get(entry.user)
        if user is None or journal.with_id(entry.user, UserEntry):
            return entry.user
        name = journal.vaults.new(user.seals).restored(user.payload.name)
        if (id := journal.users.id_of(name)) != NOBODY:
            return id
        if entry.body is not None:
            journal.copy(
                UserEntry(id=entry.user, user=entry.user, body=user.body, seals=user.seals)
            )
        return entry.user


class Arrivals:
    """`length` is the chain's before they came. Unless `as_current`, all of them are history."""

    def __init__(self, knowledge: Knowledge, length: int, as_current: bool) -> None:
        self._knowledge = knowledge
        self._journal = knowledge.journal
        self._length = length
        self._as_current = as_current
        self._ended: set[int] = set()  # in the other file
        self._imports = Imports(knowledge.journal)

    def may_end(self, seq: int, by: Entry, ended: str | None) -> bool:
        """Whether a new entry, which has `ended` in that way there, may end this one here."""
        if seq > self._length or (self._as_current and ended != HISTORY):
            return True
        entry = self._journal.get(seq, Entry)
        retracts_a_copy = by.status == "invalidated" and entry.origin is not None
        return retracts_a_copy or entry.body is None or bool(self._journal.how_ended(seq))

    def before(self, entry: Entry) -> None:
        """Call it before the entry is appended."""
        if entry.ends and entry.ends not in self._ended:  # else it has never been indexed
            self._knowledge.library.unindex(e for e in self._journal.fetch([entry.ends]) if e.body)

    def after(self, entry: Entry, ended: str | None) -> None:
        if not isinstance(entry, Findable) or entry.body is None:
            return
        if entry.is_excerpt or not self._as_current:
            self._journal.end(entry.seq, HISTORY)
        elif ended:
            self._ended.add(entry.seq)
        elif self._was_retracted(entry):
            self._journal.end(entry.seq, "invalidated")
        elif (
            self._imports.have_already(entry)
            or self._renews_what_has_ended(entry)
            or not self._displaces_rivals(entry)
        ):
            self._journal.end(entry.seq, "superseded")
        versions = self._knowledge.versions
        if ended or self._journal.how_ended(entry.seq):
            if pieces := versions.in_context(entry):  # as any memory that has ended, for `as_of`
                versions.index.keywords.add(entry.seq, pieces)
        elif isinstance(entry, DocumentEntry):
            self._knowledge.library.make_findable(entry)
        else:
            versions.make_findable(entry)

    def meet_again(self, seq: int, there: Entry, ended: str | None) -> None:
        """One that came as history becomes current, as a revision, when that is asked for."""
        journal = self._journal
        if not self._as_current or ended or there.is_excerpt or not isinstance(there, Findable):
            return
        entry = journal.get(seq, Entry)
        is_history = (
            journal.how_ended(seq) == HISTORY and journal.with_revisions(entry)[-1].seq == seq
        )
        loss, current = removals_among(journal, [seq]).get(seq), replace(entry, body=there.body)
        if not (is_history and there.body) or (loss and loss.how == "erased") or entry.is_excerpt:
            return
        if not self._was_retracted(current) and self._displaces_rivals(current):
            revise(self._knowledge.of_owner(entry), entry, there.body)

    def settle(self) -> None:
        """What ended them there may not have come along."""
        for seq in sorted(self._ended):
            self._journal.end(seq, HISTORY)

    def _was_retracted(self, entry: Entry) -> bool:
        """Here: the same text of that document, or the run that concluded it."""
        if isinstance(entry.body, Version):
            return bool(self._knowledge.of_owner(entry).library.retraction_of_text(entry.body))
        run = self._journal.with_id(entry.run_id, RunEntry) if entry.run_id else None
        return bool(run and self._journal.how_ended(run.seq) and is_a_conclusion(entry))

    def _renews_what_has_ended(self, entry: Entry) -> bool:
        """A read in another file does not bring back an item that was deleted or retracted here."""
        if not (is_renewal(entry) and isinstance(item := entry.body, Remembered)):
            return False
        journal, length = self._journal, self._length
        seqs = journal.store.column(
            "SELECT entry FROM memory_versions "
            "WHERE user_id = ? AND tier = ? AND namespace = ? AND key = ? AND entry <= ?",
            (entry.user, entry.name, item.namespace, item.key, length),
        )
        ended = {e.ends: e.status for e in journal.endings_of(seqs) if e.seq <= length}
        if not (had := {seq for seq in seqs if ended.get(seq) != HISTORY}) or had - ended.keys():
            return False
        return any(version.occurred_at >= entry.occurred_at for version in journal.fetch(had))

    def _displaces_rivals(self, entry: Entry) -> bool:
        """Of several values of one key, the latest is current, in whatever order they came."""
        rivals = self._journal.fetch(set(self._rivals_of(entry)) - self._ended - {entry.seq})
        if any(self._rank(rival) > self._rank(entry) for rival in rivals):
            return False
        self._knowledge.library.unindex(rivals)
        for rival in rivals:
            self._journal.end(rival.seq, "superseded")
        return True

    def _rank(self, entry: Entry) -> tuple[str, str, str]:
        original = self._journal.get(entry.position, Entry)
        return original.occurred_at, original.recorded_at, entry.id or ""

    def _rivals_of(self, entry: Entry) -> list[int]:
        values: tuple[str | None, ...]
        match entry.body:
            case Version(source=source, collection=collection):
                where, values = (
                    "document_versions AS m WHERE source = ? AND collection = ?",
                    (source, collection),
                )
            case GraphPart(owner=str(owner)):
                where, values = "node_versions AS m WHERE owner = ?", (owner,)
            case Remembered(key=str(key), namespace=namespace):
                where = "memory_versions AS m WHERE key = ? AND tier = ? AND namespace = ?"
                values = (key, entry.name, namespace)
            case Remembered(fingerprint=fingerprint, namespace=namespace):
                where = "memory_versions AS m WHERE fingerprint = ? AND +key IS NULL "
                where += "AND +tier = ? AND +namespace = ?"
                values = (fingerprint, entry.name, namespace)
            case _:
                return []
        return self._journal.store.column(
            f"SELECT entry FROM {where} AND {_CURRENT}", (*values, entry.user)
        )
