"""Commit a run's end in one transaction: finding, work log, outcome, decision and provenance."""

from collections import Counter

from agentdb.base.records import Json, new_id
from agentdb.base.words import content_words
from agentdb.engine.parts import Parts
from agentdb.engine.run import Run
from agentdb.journal import Entry
from agentdb.memory.decisions import Relation
from agentdb.memory.signals import preference_signals, topic_of
from agentdb.runs.findings import build_finding, sources_of
from agentdb.runs.payloads import Citation, Ending
from agentdb.runs.record import children_of, forks_of
from agentdb.runs.result import spend_of

_TASK_CHARS, _OUTCOME_CHARS = 400, 600  # of the copies in the decision and the episode
_LOGGED = ("stage", "provider", "input_tokens", "output_tokens", "cost_usd", "duration_ms")


def end_run(parts: Parts, run: Run, ending: Ending) -> list[Citation]:
    """`ending` must be redacted already: parts of it are cut short."""
    journal, record, answer = parts.journal, run.record, ending.answer
    status = "failed" if answer is None else "completed"
    sources = [] if answer is None or run.abstained else sources_of(answer, run.readings)
    read = journal.fetch(
        {seq for entry in run.steps.record for seq in entry.facts.get("reads", ())}
    )
    gist = f"Failed: {ending.error}" if answer is None else answer.strip() or "(no answer)"
    task, gist = run.start.task.strip()[:_TASK_CHARS], gist[:_OUTCOME_CHARS]
    finding = None if answer is None else build_finding(run.start.task, answer, run.readings)
    with journal.store.transaction():
        if finding:
            journal.append("finding", finding, run_id=record.id, facts={"stage": "finding"})
        journal.append(
            "worklog", _work_log(parts, run), run_id=record.id, facts={"stage": "worklog"}
        )
        facts = {"stage": "stage", "steps": run.steps.next, **_own_totals(parts, run)}
        journal.append(
            "outcome", ending, run_id=record.id, status=status, name=record.agent, facts=facts
        )
        decision = parts.decisions._put(
            task,
            gist,
            {"rationale": _rationale(run, sources), "alternatives": [], "tags": [record.mode]},
            finding.confidence if finding else None,
            run_id=record.id,
            name=record.agent,
            status=status,
            facts={"trial": True} if record.is_trial else {},
        )
        _link(parts, run, decision, read)
        if run.start.conversation and answer and not run.start.aside:
            reply = {
                "role": "assistant",
                "content": answer[: parts.host.config.limits.text_bytes // 4],
            }
            parts.conversations.add(run.start.conversation, [reply], record.id)
        if record.is_trial:
            for scratch in journal.select("run_id = ? AND +kind = 'memory'", record.id):
                journal.end(scratch.seq, "deleted")
        elif run.setup.memory:
            _remember(
                parts,
                run,
                f"Task: {task}\nOutcome: {gist}",
                _grounds(parts, run, gist, read, sources),
            )
        journal.append(
            "provenance",
            {"sources": sources},
            id=new_id(),
            run_id=record.id,
            name=record.agent,
            status=status,
            facts={"decision_id": decision.id, "reads": [entry.seq for entry in read]},
        )
    return sources


def _own_totals(parts: Parts, run: Run) -> Json:
    own = (entry for entry in run.steps.record if entry.run_id == run.record.id)
    return parts.journal.store.records(
        "SELECT input_tokens + output_tokens AS tokens, cost_usd, ? AS duration_ms, "
        "(SELECT quality FROM baselines WHERE agent = runs.agent ORDER BY entry DESC) AS baseline "
        "FROM runs WHERE id = ?",
        (sum(entry.facts.get("duration_ms", 0) for entry in own), run.record.id),
    )[0]


def _work_log(parts: Parts, run: Run) -> Json:
    steps: list[Json] = [
        {"step": entry.step, "kind": entry.kind, "name": entry.name, "status": entry.status}
        | {name: entry.facts[name] for name in _LOGGED if name in entry.facts}
        | ({} if entry.run_id == run.record.id else {"inherited": True})
        for entry in run.steps.record
    ]
    own = [step for step in steps if "inherited" not in step]
    totals = spend_of(parts.journal, run.record.id) | {
        "duration_ms": sum(step.get("duration_ms", 0) for step in own),
        "tool_calls": Counter(step["name"] or "unknown" for step in own if step["kind"] == "tool"),
    }
    return {"totals": totals, "children": children_of(parts.journal, run.record.id), "steps": steps}


def _rationale(run: Run, sources: list[Citation]) -> str:
    kinds = Counter(entry.kind for entry in run.steps.record)
    cited = list(dict.fromkeys(s.source for s in sources if s.cited and s.verified))
    work = f"{kinds['model']} model and {kinds['tool']} tool calls"
    return (
        f"Rests on {', '.join(cited[:10])}, after {work}."
        if cited
        else f"Cites nothing, after {work}."
    )


def _link(parts: Parts, run: Run, decision: Entry, read: list[Entry]) -> None:
    decisions, journal, record, own = parts.decisions, parts.journal, run.record, str(decision.id)
    effects = children_of(journal, record.id)
    effects += forks_of(journal, record.id)  # made while it lay unfinished
    wrote = journal.fetch(
        entry.facts["wrote"] for entry in run.steps.record if "wrote" in entry.facts
    )
    for effect in [
        *map(decisions._of_run, effects),
        *(e.id for e in wrote if e.kind == "decision"),
    ]:
        if effect:
            decisions._connect(own, effect, "CAUSED")
    causes: list[tuple[str | None, Relation]] = []
    if parent := record.opening.facts.get("fork_of"):
        causes.append((decisions._of_run(parent), "CAUSED"))
    # Of a conversation only the latest turn: its run has edges from those before it.
    latest_turn = [entry for entry in read if entry.kind == "message" and entry.run_id][-1:]
    for entry in [e for e in read if e.kind != "message"] + latest_turn:
        if entry.kind == "decision":
            causes.append((entry.id, "PRECEDENT_FOR"))
        elif entry.run_id:
            relation: Relation = "PRECEDENT_FOR" if entry.name == "episodic" else "INFLUENCED"
            causes.append((decisions._of_run(entry.run_id), relation))
    for cause, relation in causes:
        if cause:
            decisions._connect(cause, own, relation)


def _grounds(
    parts: Parts, run: Run, gist: str, read: list[Entry], sources: list[Citation]
) -> list[int]:
    """The documents and facts that the answer repeats. Its episode is stale once one has ended."""
    said = set(content_words(gist)) - set(content_words(run.start.task[:10_000]))
    facts = [
        entry.seq
        for entry in read
        if entry.kind == "memory" and entry.name in ("long_term", "short_term", "project")
        if entry.body and said.intersection(content_words(entry.body["text"][:10_000]))
    ]
    hearsay = [
        seq
        for entry in read
        if entry.name == "episodic" and entry.body
        if said.intersection(content_words(entry.body["text"]))
        for seq in entry.facts.get("reads", ())
    ]
    cited = [source.entry for source in sources if source.cited and source.entry]
    return sorted({*facts, *(cited or hearsay)})


def _remember(parts: Parts, run: Run, episode: str, grounds: list[int]) -> None:
    memory, record = parts.memory, run.record
    memory.episodic._put(
        record.id,
        episode,
        record.agent,
        source=f"run {record.id}",
        run_id=record.id,
        facts={"reads": grounds},
    )
    if "parent_run" in record.opening.facts:
        return  # a model worded that task, so it says nothing of the user
    for signal in preference_signals(run.start.task):
        memory.residual._put(signal, signal, run_id=record.id)
    if topic := topic_of(run.start.task):
        memory.residual._put(topic, topic, record.agent, run_id=record.id)
