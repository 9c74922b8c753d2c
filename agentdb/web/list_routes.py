"""Lists of runs, decisions, memories and documents; the graph; and figures by day."""

from difflib import get_close_matches
from typing import Any

from agentdb.base.records import Json, as_json
from agentdb.base.times import format_time
from agentdb.errors import NotFoundError, UsageError
from agentdb.journal.users import SHARED
from agentdb.memory.decisions import Link
from agentdb.observe import listings
from agentdb.observe.words import Words
from agentdb.runs.result import spend_of, status_now
from agentdb.web.request import ApiCall
from agentdb.web.run_routes import ending_mark

_RUNS, _DECISIONS, _RELATIVES, _EDGES, _MEMORIES, _ROWS, _CHANGES = 50, 40, 200, 150, 300, 50, 1000
_MAX_SIZE = 10_000
Holders = list[int] | None  # a search reads the payloads once, for all of its lists


def runs(request: ApiCall, holders: Holders = None) -> Json:
    journal = request.journal
    page = _page(request, "runs", _RUNS, holders, equal={"status": request.query.get("status")})
    for row in page["runs"]:
        if row["ended_at"] and not (row["mark"] or row["answer"] or row["error"]):
            mark = ending_mark(journal, row["id"])
            row["mark"] = mark and mark | {"how": f"answer {mark['how']}"}
        row |= {
            "answer": None,
            "state": status_now(journal, row),
            "all": spend_of(journal, row["id"]),
        }
    return page


def decisions(request: ApiCall, holders: Holders = None) -> Json:
    """A page of them or, for an id, that one between its nearest ancestors and descendants."""
    journal, log = request.journal, request.core.knowledge.decisions
    if id := request.query.get("id"):
        chosen, most = log.resolve(id.strip()), request.number("size") or _RELATIVES
        before, after = log.reach(chosen, "target"), log.reach(chosen, "source")
        ids = [*before[:most][::-1], chosen, *after[:most]]
        page: Json = {"chosen": chosen, "ancestors": len(before), "descendants": len(after)}
    else:
        page = _page(request, "decisions", _DECISIONS, holders)
        ids = [row["id"] for row in page["decisions"][::-1]]
    seqs = {entry.id: entry.seq for entry in journal.with_ids(ids)}
    users = {r["id"]: r["user"] for r in listings.rows_at(journal, "decisions", seqs.values())}
    found = [
        as_json(request.db.decisions.get(id)) | {"entry": seqs[id], "user": users[id]} for id in ids
    ]
    links = [Link(e.facts.source, str(e.name), e.facts.target) for e in log.links_into(ids)]
    return page | {
        "decisions": _marked(request, found),
        "edges": [link for link in links if link.source in seqs],
        "other_edges": [link for link in links if link.source not in seqs],
    }


def memory(request: ApiCall, holders: Holders = None) -> Json:
    journal = request.journal
    then = request.time("as_of") or format_time(journal.clock())
    equal = {name: request.query.get(name) for name in ("tier", "namespace")}
    return _page(request, "memories", _MEMORIES, holders, as_of=then, equal=equal) | {
        "as_of": then,
        "changes": listings.times_of_memory_changes(journal, _CHANGES),
        "tiers": [tier.name for tier in request.db.memory.tiers],
    }


def messages(request: ApiCall, holders: Holders = None) -> Json:
    equal = {"conversation_id": request.query.get("conversation")}
    return _page(request, "messages", _ROWS, holders, equal=equal)


def documents(request: ApiCall, holders: Holders = None) -> Json:
    return _page(
        request, "documents", _ROWS, holders, equal={"collection": request.query.get("collection")}
    )


def knowledge(request: ApiCall) -> Json:
    journal, user, start = request.journal, request.query.get("user"), request.number("start") or 0
    db = request.db.for_user(user) if user and listings.user_ids_of(journal, user) else request.db
    if name := request.query.get("node"):
        try:
            chosen = db.graph.node(name).id
        except NotFoundError:
            names = listings.node_names(journal, user)
            near = [node.id for node in db.graph.search(name, limit=5)]
            near += [names[close] for close in get_close_matches(name, names, 5, 0.5)]
            hint = f" Near matches: {', '.join(dict.fromkeys(near))}." if near else ""
            raise NotFoundError(f'No one node is called "{name}".{hint}') from None
        edges = as_json(db.graph.neighbours(chosen, depth=request.number("depth") or 2).edges)
        page = {"edges": edges[start : start + _EDGES], "edge_count": len(edges), "chosen": chosen}
        page |= {"lone": [] if edges else [chosen], "lone_count": int(not edges)}
    else:
        page = listings.graph_page(journal, user, start, _EDGES)
    ends = [edge[end] for edge in page["edges"] for end in ("source", "target")]
    return page | {
        "nodes": listings.nodes_with_ids(journal, user, [*ends, *page["lone"]]),
        "more": start + _EDGES < page["edge_count"] + page["lone_count"],
    }


def days(request: ApiCall) -> Json:
    """`edges` are the Unix times of the browser's midnights."""
    journal, edges = request.journal, request.required("edges").split(",")
    if not all(edge.isdecimal() for edge in edges):
        raise UsageError("Choose dates from 1970 on.")
    users = listings.user_ids_of(journal, name) if (name := request.query.get("user")) else [SHARED]
    rows = request.tallies.by_day(journal, sorted(map(int, edges)), users)
    agent = request.query.get("agent")
    rows = [row for row in rows if agent in (None, row["agent"])]
    if agent and not rows:
        listings.require_agent(journal, agent)
    return {
        "rows": rows,
        "alerts": (request.db.for_user(name) if name else request.db).alerts(
            agent, (request.number("alerts") or 20) + 1
        ),
    }


def filters_of(request: ApiCall, **narrower: Any) -> listings.Filters:
    query, typed = request.query, request.query.get("matching", "")
    words = Words(typed, request.core.host.redactor) if typed.strip() else None
    times = (request.time("since"), request.time("until"))
    return listings.Filters(words, query.get("user"), query.get("agent"), *times, **narrower)


def paging_of(request: ApiCall, size: int) -> Json:
    return {
        "size": min(request.number("size") or size, _MAX_SIZE),
        "before": request.number("before"),
        "count_all": "count" in request.query,
    }


def _page(
    request: ApiCall, listed: listings.Listed, size: int, holders: Holders, **narrower: Any
) -> Json:
    filters = filters_of(request, holders=holders, **narrower)
    page = listings.page_of(request.journal, listed, filters, **paging_of(request, size))
    counts = {"more": page.more, "total": page.total, "is_total_exact": page.is_total_exact}
    return {listed: _marked(request, page.rows)} | counts


def _marked(request: ApiCall, rows: list[Json]) -> list[Json]:
    marks = listings.marks_of(request.journal, (row["entry"] for row in rows))
    return [row | {"mark": marks.get(row["entry"])} for row in rows]
