"""Commit a run's end in one transaction: finding, work log, outcome, decision and provenance."""

from collections import Counter

from msgspec.structs import replace

from agentdb.base.cancel import Cancelled
from agentdb.base.records import Json, new_id
from agentdb.base.text import shortened, start_of
from agentdb.base.words import content_words
from agentdb.engine.run import Run
from agentdb.journal import Entry, Journal
from agentdb.journal.kinds.knowledge import (
    Decided,
    DecisionEntry,
    DecisionFacts,
    DocumentEntry,
    MemoryEntry,
    MemoryFacts,
    MessageEntry,
)
from agentdb.journal.kinds.runs import (
    Citation,
    Ending,
    FindingEntry,
    OutcomeEntry,
    Provenance,
    ProvenanceEntry,
    ProvenanceFacts,
    WorkLog,
    WorkLogEntry,
)
from agentdb.journal.kinds.steps import StepFacts, ToolEntry
from agentdb.memory.decisions import Relation
from agentdb.memory.for_runs import preference_signals, topic_of
from agentdb.memory.recall import STATED
from agentdb.memory.tiers import NewValue
from agentdb.runs.findings import build_finding, sources_of
from agentdb.runs.record import children_of, forks_of, was_refused
from agentdb.runs.result import own_totals, spend_of
from agentdb.search.chunking import has_parts, place_of

_TASK_CHARS, _OUTCOME_CHARS = 400, 600  # of the copies in the decision and the episode
_COMPARED_CHARS = 10_000
_LOGGED = ("stage", "provider", "input_tokens", "output_tokens", "cost_usd", "duration_ms")


def commit_ending(run: Run, ending: Ending, failed_step: int | None) -> list[Citation]:
    """`ending` must be redacted already: parts of it are cut short."""
    journal, knowledge, record, answer = (
        run.core.journal,
        run.core.knowledge,
        run.record,
        ending.answer,
    )
    earlier = run.earlier_readings
    sources = [] if answer is None or run.abstained else sources_of(answer, run.readings, earlier)
    gist = f"Failed: {ending.error}" if answer is None else answer.strip() or "(no answer)"
    task, gist = shortened(run.start.task.strip(), _TASK_CHARS), shortened(gist, _OUTCOME_CHARS)
    finding = (
        None if answer is None else build_finding(run.start.task, answer, [*earlier, *run.readings])
    )
    status = "failed" if answer is None else "completed"
    columns: Json = {"run_id": record.id, "name": record.agent, "status": status}
    with journal.store.transaction():
        if journal.has_ended(record.id, "cancel"):
            raise Cancelled
        read = journal.fetch({seq for entry in run.steps.record for seq in entry.reads})
        sources = _with_places(journal, sources)
        if finding:
            claims = [replace(c, sources=_with_places(journal, c.sources)) for c in finding.claims]
            finding = replace(finding, claims=claims)
            journal.append(FindingEntry(run_id=record.id, facts=StepFacts("finding"), body=finding))
        log = _work_log(run)
        journal.append(WorkLogEntry(run_id=record.id, facts=StepFacts("worklog"), body=log))
        totals = replace(
            own_totals(journal, record.id),
            stage="stage",
            duration_ms=log.totals["duration_ms"],
            steps=run.steps.next,
            failed_step=failed_step,
        )
        journal.append(OutcomeEntry(**columns, facts=totals, body=ending))
        decided = Decided(task, gist, _rationale(run, sources), [], [record.facts.mode])
        facts = DecisionFacts(finding.confidence if finding else None, trial=record.facts.trial)
        decision = str(
            knowledge.decisions.put(DecisionEntry(**columns, facts=facts, body=decided)).id
        )
        _link(run, decision, read)
        if run.start.conversation and answer and not run.start.aside:
            content = start_of(answer, run.core.host.config.limits.text_bytes // 4)
            reply = {"role": "assistant", "content": content}
            knowledge.conversations.add(run.start.conversation, [reply], record.id)
        if record.facts.trial:
            for scratch in journal.of_run(record.id, MemoryEntry):
                journal.end(scratch.seq, "deleted")
        elif run.setup.memory and not was_refused(journal, record.id):
            _remember(run, f"Task: {task}\nOutcome: {gist}", _grounds(run, gist, read, sources))
        rests_on = ProvenanceFacts(decision, tuple(entry.seq for entry in read))
        journal.append(
            ProvenanceEntry(id=new_id(), **columns, facts=rests_on, body=Provenance(sources))
        )
    return sources


def _with_places(journal: Journal, sources: list[Citation]) -> list[Citation]:
    cited = {source.entry for source in sources if source.entry and has_parts(source.source)}
    texts = (
        {e.seq: e.body.text for e in journal.fetch(cited, DocumentEntry) if e.body} if cited else {}
    )
    return [
        replace(s, place=place_of(texts[s.entry], s.start_line)) if s.entry in texts else s
        for s in sources
    ]


def _work_log(run: Run) -> WorkLog:
    journal, run_id = run.core.journal, run.record.id
    steps: list[Json] = [
        {"step": entry.step, "kind": entry.kind, "name": entry.name, "status": entry.status}
        | {name: getattr(entry.facts, name) for name in _LOGGED if hasattr(entry.facts, name)}
        | ({} if entry.run_id == run_id else {"inherited": True})
        for entry in run.steps.record
    ]
    own = [step for step in steps if "inherited" not in step]
    totals = spend_of(journal, run_id) | {
        "duration_ms": sum(step["duration_ms"] or 0 for step in own),
        "tool_calls": Counter(step["name"] or "unknown" for step in own if step["kind"] == "tool"),
    }
    return WorkLog(totals, [str(child.id) for child in children_of(journal, run_id)], steps)


def _rationale(run: Run, sources: list[Citation]) -> str:
    kinds = Counter(entry.kind for entry in run.steps.record)
    cited = list(dict.fromkeys(s.source for s in sources if s.cited and s.verified))
    basis = f"Rests on {', '.join(cited[:10])}" if cited else "Cites nothing"
    return f"{basis}, after {kinds['model']} model and {kinds['tool']} tool calls."


def _link(run: Run, own: str, read: list[Entry]) -> None:
    """Add the edges to what the run's decision led to, and from what led to it."""
    decisions, journal, record = run.core.knowledge.decisions, run.core.journal, run.record
    # A fork is among them if it was made while this run lay unfinished.
    later_runs = [*children_of(journal, record.id), *forks_of(journal, record.id)]
    wrote = (entry.facts.wrote for entry in run.steps.record if isinstance(entry, ToolEntry))
    effects = [decisions.of_run(later.id) for later in later_runs]
    effects += [entry.id for entry in journal.fetch(filter(None, wrote), DecisionEntry)]
    for effect in filter(None, effects):
        decisions.connect(own, effect, "CAUSED")
    causes: list[tuple[str | None, Relation]] = [(decisions.of_run(record.facts.fork_of), "CAUSED")]
    # Of a conversation only the latest turn: its run has edges from those before it.
    latest_turn = [entry for entry in read if isinstance(entry, MessageEntry) and entry.run_id][-1:]
    for entry in [*(e for e in read if not isinstance(e, MessageEntry)), *latest_turn]:
        if isinstance(entry, DecisionEntry):
            causes.append((entry.id, "PRECEDENT_FOR"))
        elif entry.run_id and entry.step is None:
            relation: Relation = "PRECEDENT_FOR" if entry.name == "episodic" else "INFLUENCED"
            causes.append((decisions.of_run(entry.run_id), relation))
    for cause, relation in causes:
        if cause:
            decisions.connect(cause, own, relation)


def _grounds(run: Run, gist: str, read: list[Entry], sources: list[Citation]) -> list[int]:
    """The documents and memories that the answer repeats. Its episode lasts as long as they do."""
    said = set(content_words(gist)) - set(content_words(run.start.task[:_COMPARED_CHARS]))
    repeated = [
        entry
        for entry in read
        if isinstance(entry, MemoryEntry) and entry.body
        if said.intersection(content_words(entry.text[:_COMPARED_CHARS]))
    ]
    stated = [entry.seq for entry in repeated if entry.name in STATED]
    hearsay = [seq for entry in repeated if entry.name == "episodic" for seq in entry.reads]
    cited = [source.entry for source in sources if source.cited and source.entry]
    return sorted({*stated, *(cited or hearsay)})


def _remember(run: Run, episode: str, grounds: list[int]) -> None:
    tiers, id, agent = run.core.knowledge.tiers, run.record.id, run.record.agent
    facts = MemoryFacts(reads=tuple(grounds))
    tiers.episodic.put(NewValue(id, episode, agent, f"run {id}", run_id=id, facts=facts))
    if run.record.facts.parent_run:
        return  # a model worded that task, so it says nothing of the user
    for signal in preference_signals(run.start.task):
        tiers.residual.put(NewValue(signal, signal, run_id=id))
    if topic := topic_of(run.start.task):
        tiers.residual.put(NewValue(topic, topic, agent, run_id=id))
