"""Every call and command, on a file and on one a hundred times as large. Median of five.

Commands run in this process, since starting Python would hide the difference. The models are off.
"""

import itertools
import shlex
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from click.testing import CliRunner
from langgraph.graph import START, MessagesState, StateGraph

import agentdb
from agentdb.cli import cli
from agentdb.langgraph import Saver, Store
from agentdb.testing import ScriptedModel
from bench.many_runs import copy_runs
from bench.measure import NO_MODELS, table, target, timed

_SMALL, _LARGE, _WORST = 200, 20_000, 15
_CONFIG = '{"embedder": {"provider": "none"}, "reranker": {"model": "none"}}'
_numbers = itertools.count()

_COMMANDS = """
runs; runs --status interrupted; runs --status running; runs --status paused; runs --status failed;
runs --status cancelled; runs --agent rare; runs --since 1h; runs --user ann; trace; trace last;
trace {run} --explain; trace {run} --prompt 2; trace {run} --html {n}.html; status; status --alerts;
status --learner; status --user ann; pending; resume --interrupted; changes {run}; replay {run};
undo {run} --yes; diff {run} {other}; why {run}; export {run} --out out{n}; feedback {run} 1;
run 'Where do wombats live?' --provider local; fork {run} --at 1 --provider local; search wombats;
search wombats --where topic=rare; index docs; recall wombats; remember 'Fact {n}'; prefs list;
prefs set tone terse{n}; memory get wombat; memory messages rare; memory list --namespace rare;
decisions list; decisions list --agent rare; decisions search wombats;
decisions show {decision}; decisions chain {decision}; decisions impact {decision};
decisions record task{n} choice; graph add node{n}; graph link a{n} knows b; graph search wombat;
graph neighbours wombat; graph path wombat burrow; sql 'SELECT 1'; agents;
snapshot run{n}.db --run {run}; snapshot user{n}.db --user ann; merge few.db;
forget --user ann --dry-run; forget --conversation rare --dry-run
"""
_OF_THE_WHOLE_FILE = """
verify; health; check; snapshot all{n}.db; forget --matching wombats --dry-run;
forget {memory} --dry-run; memory list; memory stats; memory prune; prune; graph export
"""


def run(_: Path | None) -> None:
    Path("docs").mkdir()
    Path("docs/wombats.md").write_text("Wombats live in burrows.")
    Path("config.json").write_text(_CONFIG)
    small, large = (_times(Path(f"{size}.db"), size) for size in (_SMALL, _LARGE))
    rows = [(f"`{name}`", small[name], large[name], large[name] / small[name]) for name in small]
    rows.sort(key=lambda row: -row[3])
    whole = [row for row in rows if row[0].strip("`") in _each(_OF_THE_WHOLE_FILE)]
    rest = [row for row in rows if row not in whole]
    columns = (f"{_SMALL:,} of each, ms", f"{_LARGE:,} of each, ms", "Ratio")
    table((f"The worst of {len(rest)}", *columns), rest[:_WORST])
    table(("What reads the whole file", *columns), whole)
    target("The worst ratio", rest[0][3], most=3)


def _each(commands: str) -> list[str]:
    return [command.strip() for command in commands.split(";")]


@agentdb.tool(protected=True)
def refund() -> str:
    """Pay it back."""
    return "Paid."


def _clerk(name: str = "clerk") -> Any:
    model = ScriptedModel(lambda asked: "Done." if len(asked.messages) > 2 else ("refund", {}))
    return agentdb.Agent(name, "Refund it.", tools=[refund], model=model)


def _fill(path: Path, size: int) -> None:
    """Half of the runs had to wait for an approval."""
    with agentdb.open(path, config=NO_MODELS) as db:
        waited = db.run("Refund", agent=_clerk(), memory=False, on_denied="pause")
        db.resume(waited.id, agent=_clerk(), approve=[waited.pending[0].id])
        copy_runs(db, waited.id, size // 2 - 1)
        copy_runs(db, db.run("Go", agent="auditor", memory=False).id, size // 2 - 1)
        texts = [f"Parcel {n} went to depot {n % 97} on day {n % 365}." for n in range(size)]
        db.add_documents({"text": text, "topic": "post"} for text in texts)
        db.graph.add_edges((f"parcel {n}", "went to", f"depot {n // 10}") for n in range(size))
        store = Store(db)
        with db._core.store.transaction():
            for n, text in enumerate(texts):
                db.remember(text, key=str(n))
                if n % 10 == 0:
                    db.add_messages(str(n), [{"content": text} for text in texts[n : n + 10]])
                    db.for_user(f"user {n}").remember(text)
                    store.put(("parcels",), str(n), {"text": text})
        for n in range(size // 10):
            _graph(db).invoke({"messages": ["Hi"]}, _thread(n), durability="exit")


def _graph(db: agentdb.AgentDB) -> Any:
    graph = StateGraph(MessagesState).add_node("reply", lambda state: {"messages": ["Hello"]})
    return graph.add_edge(START, "reply").compile(Saver(db))


def _thread(id: object) -> Any:
    return {"configurable": {"thread_id": id}}


def _plant(db: agentdb.AgentDB) -> dict[str, str]:
    """What is looked for. There is as much of it in either file."""
    text, ann = "Wombats live in burrows.", db.for_user("ann")
    db.index("docs")
    db.add_documents([{"text": text, "topic": "rare"}])
    db.add_messages("rare", [{"content": text}])
    db.graph.add_edge("wombat", "lives in", "burrow")
    db.remember(text, namespace="rare")
    ann.run("Go", agent="auditor")
    db.run("Refund", agent=_clerk("rare"), on_denied="pause")
    first, second = (db.run("Where do wombats live?", provider="local").id for _ in range(2))
    if not Path("few.db").exists():
        db.snapshot("few.db", run=first)
    decision, memory = db.decisions.record("Wombats", "Keep"), db.remember(text, key="wombat")
    return {"run": first, "other": second, "decision": decision.id, "memory": memory.id}


def _calls(db: agentdb.AgentDB, ids: dict[str, str]) -> dict[str, Callable[[int], object]]:
    run, decision, clerk, ann = ids["run"], ids["decision"], _clerk(), db.for_user("ann")
    graph, store = _graph(db), Store(db)

    def paused() -> Any:
        return db.run("Refund", agent=clerk, memory=False, on_denied="pause")

    def approve(result: Any) -> None:
        db.resume(result.id, agent=clerk, approve=[result.pending[0].id])

    return {
        "open": lambda n: agentdb.open(db.path, config=NO_MODELS).close(),
        "run": lambda n: db.run("Where do wombats live?", provider="local"),
        "run, of a user": lambda n: ann.run("Where do wombats live?", provider="local"),
        "run, with a key": lambda n: db.run("Go", agent="auditor", key=f"key {n}"),
        "run, in a conversation": lambda n: db.run("Go", agent="auditor", conversation="talk"),
        "run and resume": lambda n: approve(paused()),
        "run and cancel": lambda n: db.cancel(paused().id),
        "batch": lambda n: db.batch([f"Task {n}"], name=f"batch {n}", agent="auditor"),
        "pending": lambda n: db.pending(),
        "pending, of a user": lambda n: ann.pending(),
        "recover": lambda n: db.recover(clerk),
        "runs": lambda n: db.runs(),
        "runs, matching": lambda n: db.runs(matching="wombats"),
        "result": lambda n: db.result(run),
        "trace": lambda n: db.trace(run),
        "explain": lambda n: db.explain(run),
        "changes": lambda n: db.changes(run),
        "replay": lambda n: db.replay(run),
        "why": lambda n: db.why(run),
        "status": lambda n: db.status(),
        "alerts": lambda n: db.alerts(),
        "learning": lambda n: db.learning(),
        "feedback": lambda n: db.feedback(run, n % 2),
        "search": lambda n: db.search("wombats"),
        "recall": lambda n: db.recall("wombats"),
        "add_documents": lambda n: db.add_documents([f"Note {n}"]),
        "add_documents and remove_documents": lambda n: (
            db.add_documents([{"id": f"note {n}", "text": "A note"}]),
            db.remove_documents([f"note {n}"]),
        ),
        "add_messages": lambda n: db.add_messages("talk", [{"content": f"Line {n}"}]),
        "remember": lambda n: db.remember(f"Fact {n}"),
        "remember and invalidate": lambda n: db.invalidate(
            db.remember(f"Fact {n}").id, by="me", reason="Wrong"
        ),
        "forget, a user": lambda n: (
            db.for_user(f"guest {n}").remember("A fact"),
            db.forget(user=f"guest {n}"),
        ),
        "memory.messages": lambda n: db.memory.messages("rare"),
        "memory.preferences": lambda n: db.memory.preferences(),
        "decisions.latest": lambda n: db.decisions.latest(),
        "decisions.record": lambda n: db.decisions.record(f"Task {n}", "Yes", caused_by=decision),
        "decisions.edges": lambda n: db.decisions.edges(decision),
        "graph.node": lambda n: db.graph.node("wombat"),
        "graph.search": lambda n: db.graph.search("wombat"),
        "graph.neighbours": lambda n: db.graph.neighbours("wombat"),
        "graph.add_edge and remove_edge": lambda n: (
            db.graph.add_edge("a", "knows", "c"),
            db.graph.remove_edge("a", "knows", "c"),
        ),
        "Saver, a turn": lambda n: graph.invoke({"messages": ["Hi"]}, _thread(f"new {n}")),
        "Saver.list": lambda n: list(graph.checkpointer.list(_thread(0))),
        "Saver.list, of all threads": lambda n: list(graph.checkpointer.list(None, limit=5)),
        "Store.put": lambda n: store.put(("rare",), "key", {"text": f"Wombat {n}"}),
        "Store.get": lambda n: store.get(("rare",), "key"),
        "Store.search": lambda n: store.search(("parcels",), limit=5),
        "Store.search, by a query": lambda n: store.search(("rare",), query="wombat"),
        "Store.list_namespaces": lambda n: store.list_namespaces(),
    }


def _times(path: Path, size: int) -> dict[str, float]:
    def command(line: str, n: int) -> None:
        words = shlex.split(line.format(n=n, **ids))
        result = CliRunner().invoke(cli, [*words, "--db", str(path), "--config", "config.json"])
        assert result.exit_code == 0, (line, result.output)

    def median(work: Callable[[int], object], times: int = 5) -> float:
        return 1000 * statistics.median(timed(work, next(_numbers))[0] for _ in range(times))

    _fill(path, size)
    with agentdb.open(path, config=NO_MODELS) as db:
        ids = _plant(db)
    times = {line: median(partial(command, line)) for line in _each(_COMMANDS)}
    times |= {line: median(partial(command, line), 1) for line in _each(_OF_THE_WHOLE_FILE)}
    with agentdb.open(path, config=NO_MODELS) as db:
        times |= {f"db: {name}": median(call) for name, call in _calls(db, ids).items()}
    return times
