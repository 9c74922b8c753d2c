"""What each view of the page shows, as JSON data. Every list has a bound."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from agentdb.base.records import Json, as_json
from agentdb.base.text import shortened
from agentdb.base.times import parse_time
from agentdb.database import AgentDB, core_of
from agentdb.errors import UsageError
from agentdb.journal.kinds.runs import ProvenanceEntry
from agentdb.memory.decisions import Link
from agentdb.observe.overviews import (
    graph_overview,
    latest_rows,
    memories_at,
    nodes_with_ids,
    times_of_memory_changes,
)
from agentdb.observe.status import agents_with_runs, trend_of
from agentdb.runs.result import run_row, spend_of

Query = Mapping[str, str]

_RUNS, _DECISIONS, _EDGES, _MEMORIES, _ROWS, _ENTRIES = 50, 40, 150, 300, 1000, 25
_SQL_SECONDS = 10


def _runs(db: AgentDB, query: Query) -> Json:
    filters: Json = {name: query.get(name) for name in ("agent", "status", "since", "matching")}
    found = db.runs(**filters, before=_number(query, "before"), limit=_RUNS + 1)
    rows = [row | {"task": _start_of(row["task"]), "answer": None} for row in found[:_RUNS]]
    return {
        "runs": rows,
        "more": len(found) > _RUNS,
        "agents": agents_with_runs(core_of(db).journal),
    }


def run_view(db: AgentDB, query: Query) -> Json:
    trace = as_json(db.trace(query["id"]))
    trees = [trace]
    for tree in trees:
        entries = core_of(db).journal.fetch(event["entry"] for event in tree["events"])
        bodies = {entry.seq: entry.body for entry in entries}
        for event in tree["events"]:
            event["body"] = as_json(bodies.get(event["entry"]))
            trees += event["children"]
    try:
        symptoms = msgspec.to_builtins(db.explain(trace["run_id"]))
    except UsageError:  # its steps were removed
        symptoms = []
    journal, run_id = core_of(db).journal, trace["run_id"]
    provenance = journal.last_of_run(run_id, ProvenanceEntry)
    cited = as_json(provenance.body.sources) if provenance and provenance.body else []
    # With its children, as `agentdb run` reports it.
    run = run_row(journal, run_id) | spend_of(journal, run_id)
    return {"run": run, "trace": trace, "symptoms": symptoms, "sources": cited}


def prompt_view(db: AgentDB, query: Query) -> Json:
    request = db.prompt(query["id"], _number(query, "step") or 0)
    messages = [{"role": "system", "text": request.system}, *msgspec.to_builtins(request.messages)]
    return {"tools": [tool.name for tool in request.tools], "messages": messages}


def _compare(db: AgentDB, query: Query) -> Json:
    sides = [run_view(db, {"id": query[side]}) for side in ("left", "right")]
    return {"sides": sides, "diverged_at": db.diff(query["left"], query["right"]).diverged_at}


def _trends(db: AgentDB, query: Query) -> Json:
    agent = query.get("agent")
    return {
        "agents": agents_with_runs(core_of(db).journal),
        "buckets": trend_of(core_of(db).journal, agent),
        "status": db.status(agent),
        "alerts": db.alerts(agent),
    }


def _decisions(db: AgentDB, query: Query) -> Json:
    found = db.decisions.latest(_DECISIONS)
    if id := query.get("id"):
        before, after = db.decisions.chain(id)[-_DECISIONS:], db.decisions.impact(id)[:_DECISIONS]
        found = [*before, db.decisions.get(id), *after]
    ids = {decision.id for decision in found}
    edges = [
        Link(link.facts.source, str(link.name), link.facts.target)
        for link in core_of(db).knowledge.decisions.links_into(ids)
        if link.facts.source in ids
    ]
    return {"decisions": sorted(found, key=lambda decision: decision.recorded_at), "edges": edges}


def _knowledge(db: AgentDB, query: Query) -> Json:
    journal = core_of(db).journal
    edges, ids = graph_overview(journal, _EDGES)
    if name := query.get("node"):
        edges = as_json(db.graph.neighbours(name, depth=2).edges[: _EDGES + 1])
        ids = [db.graph.node(name).id]
    ends = [edge[end] for edge in edges[:_EDGES] for end in ("source", "target")]
    nodes = nodes_with_ids(journal, [*ends, *ids])
    return {"nodes": nodes, "edges": edges[:_EDGES], "more": len(edges) > _EDGES}


def _memory(db: AgentDB, query: Query) -> Json:
    journal = core_of(db).journal
    then = parse_time(query.get("as_of") or journal.clock(), journal.clock())
    rows = memories_at(journal, then, query.get("tier"), _MEMORIES)
    return {
        "memories": [row | {"content": _start_of(row["content"])} for row in rows],
        "changes": times_of_memory_changes(journal, _ROWS),
        "tiers": [tier.name for tier in db.memory.tiers],
    }


def _sql(db: AgentDB, query: Query) -> Json:
    columns, found = core_of(db).query(query["query"], most=_ROWS + 1, seconds=_SQL_SECONDS)
    rows = [[v.hex() if isinstance(v, bytes) else v for v in row] for row in found[:_ROWS]]
    return {"columns": columns, "rows": rows, "more": len(found) > _ROWS}


def _chain(db: AgentDB, _: Query) -> Json:
    return {
        "verification": db.verify(),
        "file_id": core_of(db).journal.file_id(),
        "entries": latest_rows(core_of(db).journal, _ENTRIES),
    }


def _number(query: Query, name: str) -> int | None:
    text = query.get(name)
    if text is not None and not (text.isdecimal() and len(text) < 18):
        raise UsageError(f'"{name}" must be a number.')
    return None if text is None else int(text)


def _start_of(text: str | None) -> str | None:
    return text and shortened(text, 600)


VIEWS: dict[str, Callable[[AgentDB, Query], Any]] = {
    "runs": _runs,
    "run": run_view,
    "prompt": prompt_view,
    "compare": _compare,
    "trends": _trends,
    "decisions": _decisions,
    "knowledge": _knowledge,
    "memory": _memory,
    "sql": _sql,
    "chain": _chain,
}
