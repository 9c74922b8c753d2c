"""One run: its steps, its prompts, whether it holds up, and how it differs from another."""

import base64
from collections.abc import Iterator
from dataclasses import replace

from agentdb.base.records import Json, as_json
from agentdb.errors import UsageError
from agentdb.journal import Journal
from agentdb.journal.attachments import attachments_of
from agentdb.journal.kinds.entry import DamagedEntryError
from agentdb.journal.kinds.runs import (
    FindingEntry,
    OutcomeEntry,
    PauseEntry,
    ProvenanceEntry,
    ScoreEntry,
)
from agentdb.journal.kinds.steps import SetupEntry
from agentdb.journal.verify import first_altered
from agentdb.observe.listings import marks_of
from agentdb.runs.diff import differing_lines
from agentdb.runs.origin import arrival_of
from agentdb.runs.record import family_of, forks_of, load_record
from agentdb.runs.result import run_row, spend_of, status_now
from agentdb.runs.trace import trace_of
from agentdb.runs.waiting import calls_waiting_in
from agentdb.web.citations import citations_of
from agentdb.web.conversation import conversation_of
from agentdb.web.markdown_tree import markdown_tree
from agentdb.web.next_steps import shell_command
from agentdb.web.request import ApiCall
from agentdb.workspace.changes import changes_of


def run(request: ApiCall) -> Json:
    journal = request.journal
    run_id = journal.resolve_run(request.required("id"))
    with journal.store.transaction(write=False):
        record, row = load_record(journal, run_id), run_row(journal, run_id)
        trace = as_json(trace_of(journal, run_id, inherited_children=True))
        for tree in trees_in(trace):
            _fill_in(journal, tree)
        try:
            symptoms = as_json(request.db.explain(run_id))
        except UsageError:  # its steps were removed
            symptoms = []
        provenance, finding = record.last(ProvenanceEntry), record.last(FindingEntry)
        pause = record.last(PauseEntry) if record.status == "paused" else None
        setup = next((step.body for _, step in record.steps_of(SetupEntry)), None)
        own = {"state": status_now(journal, row), "own_cost_usd": row["cost_usd"]}
        return {
            "run": row | own | spend_of(journal, run_id),  # with its children, as `run` reports it
            "trace": trace,
            "symptoms": symptoms,
            "answer": markdown_tree(row["answer"] or ""),
            "is_typed": bool(setup and setup.output.output),
            "finding": finding and finding.body,
            "pause": pause and {"reason": pause.facts.reason, "since": pause.recorded_at},
            "pending": calls_waiting_in(journal, run_id),
            "arrival": arrival_of(journal, record),
            "changes": _changes(journal, run_id),
            "decision_id": provenance and provenance.facts.decision_id,
            "forks": [fork.id for fork in forks_of(journal, run_id)],
            "marks": trace["marks"],
            "ending_mark": ending_mark(journal, run_id),
            "scores": [as_json(e) for e in record.events if isinstance(e, ScoreEntry)],
            "progress": progress(request),
        }


def _changes(journal: Journal, run_id: str) -> Json:
    """An altered change is not shown, but the rest of the run still is."""
    try:
        return {"files": changes_of(journal, run_id), "problem": None}
    except DamagedEntryError as error:
        return {"files": [], "problem": str(error)}


def trees_in(trace: Json) -> Iterator[Json]:
    yield trace
    for event in trace["events"]:
        for child in event["children"]:
            yield from trees_in(child)


def ending_mark(journal: Journal, run_id: str) -> Json | None:
    """What has become of its answer or its error, if that is gone."""
    outcome = journal.last_of_run(run_id, OutcomeEntry)
    return marks_of(journal, [outcome.seq]).get(outcome.seq) if outcome else None


def progress(request: ApiCall) -> str:
    """A stamp that changes whenever the run's page would."""
    journal = request.journal
    run_id = journal.resolve_run(request.required("id"))
    last = max(journal.last_seq_of_run(id) for id in family_of(journal, run_id))
    return f"{status_now(journal, run_row(journal, run_id))} {last}"


def checks(request: ApiCall) -> Json:
    journal = request.journal
    run_id = journal.resolve_run(request.required("id"))
    records = [load_record(journal, id) for id in family_of(journal, run_id)]
    seqs = {seq for record in records for seq in record.seqs}
    setups = (step.body.output for r in records for _, step in r.steps_of(SetupEntry) if step.body)
    # A replay would execute the agent's own code, and the viewer only reads.
    has_code = any(setup.handler for setup in setups)
    return {
        "entries": len(seqs),
        "altered": first_altered(journal.store, seqs),
        "command": shell_command(request.core, "replay", run_id),
        "replays": None if has_code else request.db.replay(run_id).runs,
    }


def prompt(request: ApiCall) -> Json:
    sent = request.db.prompt(request.required("id"), request.number("step") or 0)
    messages = [{"role": "system", "text": sent.system}, *as_json(sent.messages)]
    return {"tools": [tool.name for tool in sent.tools], "messages": messages}


def compare(request: ApiCall) -> Json:
    ids = [request.required(side).strip() for side in ("left", "right")]
    difference = request.db.diff(*ids)
    return {
        "sides": [run(replace(request, query={"id": id})) for id in ids],
        "diverged_at": difference.diverged_at,
        "lines": differing_lines(difference),
        "is_removed": any(
            "removed" in (s["step"] or {}) for s in (difference.left, difference.right)
        ),
    }


def attachment(request: ApiCall) -> Json:
    """An attachment as base64, so that the browser never takes it for a page."""
    return {
        "base64": base64.b64encode(
            request.journal.attachments.read(request.required("digest"))
        ).decode()
    }


def _fill_in(journal: Journal, tree: Json) -> None:
    record = load_record(journal, tree["run_id"])
    entries = (*record.steps, *record.ahead.values(), *record.events)
    bodies, said = {entry.seq: entry.body for entry in entries}, conversation_of(record)
    read = {seq for step in record.steps for seq in step.reads}
    tree |= citations_of(journal, record)
    tree["marks"] = marks = marks_of(
        journal, [record.opening.seq, *bodies, *read, *(p["origin"] for p in tree["passages"])]
    )
    tree["mark"] = marks.get(record.opening.seq)
    tree["is_program"] = record.facts.program
    tree["lanes"] = said.lanes
    tree["attachments"] = as_json(attachments_of(record.opening.body))
    for event in tree["events"]:
        seq = event["entry"]
        turn = said.turns.get(seq)
        event |= {"body": as_json(bodies.get(seq)), "turn": turn, "mark": marks.get(seq)}
