"""What each view of the page shows, as JSON data. Every list has a bound."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from agentdb.api import AgentDB
from agentdb.base.records import Json
from agentdb.base.times import parse_time
from agentdb.errors import UsageError
from agentdb.journal import json_list
from agentdb.observe.status import agents_with_runs, trend_of
from agentdb.runs.result import spend_of

Query = Mapping[str, str]

_RUNS, _DECISIONS, _EDGES, _MEMORIES, _ROWS, _ENTRIES = 50, 40, 150, 300, 1000, 25
_SQL_SECONDS = 10


def _runs(db: AgentDB, query: Query) -> Json:
    filters: Json = {name: query.get(name) for name in ("agent", "status", "since", "matching")}
    found = db.runs(**filters, before=_number(query, "before"), limit=_RUNS + 1)
    rows = [row | {"task": _start_of(row["task"]), "answer": None} for row in found[:_RUNS]]
    return {"runs": rows, "more": len(found) > _RUNS, "agents": agents_with_runs(db._journal)}


def run_view(db: AgentDB, query: Query) -> Json:
    trace = msgspec.to_builtins(db.trace(query["id"]))
    trees = [trace]
    for tree in trees:
        entries = db._journal.fetch(event["entry"] for event in tree["events"])
        bodies = {entry.seq: entry.body for entry in entries}
        for event in tree["events"]:
            event["body"] = bodies.get(event["entry"])
            trees += event["children"]
    try:
        symptoms = msgspec.to_builtins(db.explain(trace["run_id"]))
    except UsageError:  # its steps were removed
        symptoms = []
    (run,) = db.sql("SELECT * FROM runs WHERE id = ?", (trace["run_id"],))
    sources = db._store.value("SELECT sources FROM provenance WHERE run_id = ?", (run["id"],))
    cited = msgspec.json.decode(sources or "[]")
    run |= spend_of(db._journal, run["id"])  # with its children, as `agentdb run` reports it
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
        "agents": agents_with_runs(db._journal),
        "buckets": trend_of(db._journal, agent),
        "status": db.status(agent),
        "alerts": db.alerts(agent),
    }


def _decisions(db: AgentDB, query: Query) -> Json:
    found = db.decisions.latest(_DECISIONS)
    if id := query.get("id"):
        before, after = db.decisions.chain(id)[-_DECISIONS:], db.decisions.impact(id)[:_DECISIONS]
        found = [*before, db.decisions.get(id), *after]
    edges = db.sql(
        "SELECT facts ->> 'source' AS source, name AS relation, facts ->> 'target' AS target "
        "FROM json_each(?1) CROSS JOIN entries ON kind = 'link' AND facts ->> 'target' = value "
        "WHERE +(facts ->> 'source') IN (SELECT value FROM json_each(?1))",
        (json_list(decision.id for decision in found),),
    )
    return {"decisions": sorted(found, key=lambda decision: decision.recorded_at), "edges": edges}


def _knowledge(db: AgentDB, query: Query) -> Json:
    edges = db.sql("SELECT source, relation, target FROM graph_edges LIMIT ?", (_EDGES + 1,))
    ids = (
        db._store.rows("SELECT id FROM graph_nodes LIMIT ?", (_EDGES,))
        if not edges[_EDGES:]
        else []
    )
    if name := query.get("node"):
        edges = msgspec.to_builtins(db.graph.neighbours(name, depth=2).edges[: _EDGES + 1])
        ids = [(db.graph.node(name).id,)]
    ends = [edge[end] for edge in edges[:_EDGES] for end in ("source", "target")]
    nodes = db.sql(
        "SELECT id, type, label FROM graph_nodes WHERE id IN (SELECT value FROM json_each(?))",
        (json_list([*ends, *(id for (id,) in ids)]),),
    )
    return {"nodes": nodes, "edges": edges[:_EDGES], "more": len(edges) > _EDGES}


def _memory(db: AgentDB, query: Query) -> Json:
    then = parse_time(query.get("as_of") or db._journal.clock(), db._journal.clock())
    rows = db.sql(
        "SELECT * FROM memory_history WHERE valid_from <= ?1 AND coalesce(valid_to > ?1, 1) "
        "AND coalesce(expires_at > ?1, 1) AND coalesce(tier = ?2, 1) ORDER BY entry DESC LIMIT ?3",
        (then, query.get("tier"), _MEMORIES),
    )
    changes = db._store.rows(
        "SELECT DISTINCT recorded_at FROM entries WHERE kind IN ('memory', 'end', 'tombstone') "
        "AND step IS NULL ORDER BY seq DESC LIMIT ?",
        (_ROWS,),
    )
    return {
        "memories": [row | {"content": _start_of(row["content"])} for row in rows],
        "changes": [time for (time,) in reversed(changes)],
        "tiers": [tier.name for tier in db.memory.tiers],
    }


def _sql(db: AgentDB, query: Query) -> Json:
    columns, found = db._table(query["query"], most=_ROWS + 1, seconds=_SQL_SECONDS)
    rows = [[v.hex() if isinstance(v, bytes) else v for v in row] for row in found[:_ROWS]]
    return {"columns": columns, "rows": rows, "more": len(found) > _ROWS}


def _chain(db: AgentDB, _: Query) -> Json:
    latest = "SELECT * FROM entries ORDER BY seq DESC LIMIT ?"
    return {
        "verification": db.verify(),
        "file_id": db._journal.file_id(),
        "entries": db.sql(latest, (_ENTRIES,)),
    }


def _number(query: Query, name: str) -> int | None:
    text = query.get(name)
    if text is not None and not (text.isdecimal() and len(text) < 18):
        raise UsageError(f'"{name}" must be a number.')
    return None if text is None else int(text)


def _start_of(text: str | None) -> str | None:
    return text and text[:600]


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
