"""One workflow of steps that each give 1 KB of text, synced to disk. Median of five."""

import hashlib
import operator
import os
import sqlite3
import statistics
from contextlib import closing
from pathlib import Path
from typing import Annotated, TypedDict

import apsw

import agentdb
from bench.measure import NO_MODELS, in_fresh_process, table, target, timed

_AGENT = """
import os

def handle_message(message, context):
    for _ in range(int(message)):
        context.step("text", lambda: os.urandom(512).hex())
    return "Done"
"""


def write_agent() -> None:
    Path("agents/stepper").mkdir(parents=True)
    Path("agents/stepper/SKILL.md").write_text("---\ntools: []\n---\nTake steps.")
    Path("agents/stepper/agent.py").write_text(_AGENT)


def run(_: Path | None) -> None:
    write_agent()
    contenders = {
        "agentdb": time_agentdb,
        "LangGraph, keeping only the last text": _langgraph_last,
        "LangGraph, keeping a list of them": _langgraph_list,
        "LangGraph, with `@task`": _langgraph_tasks,
        "DBOS": _dbos,
        "Bare insert with a hash: the floor": _floor,
    }
    rows = []
    for name, work in contenders.items():
        ms = [in_fresh_process(_median_ms, work, steps)[0] for steps in (100, 1000)]
        rows.append((name, *ms, _megabytes(f"{work.__name__}-1000-4.db")))
    table(("", "ms a step, of 100", "ms a step, of 1,000", "MB after 1,000"), rows)
    for column, steps in ((1, "100"), (2, "1,000")):
        fastest = min(row[column] for row in rows[1:-1])
        target(f"A step of {steps}, to the fastest peer's", rows[0][column] / fastest, most=0.5)
    time_agentdb("long.db", 10_000)
    target("The file after 1,000 steps, to their text", rows[0][3] / 1.024, most=3)
    target("The file after 10,000, to that", _megabytes("long.db") / rows[0][3], most=11)


def _median_ms(work, steps: int) -> float:
    work(f"{work.__name__}-{steps}-warm.db", 10)
    seconds = [work(f"{work.__name__}-{steps}-{n}.db", steps) for n in range(5)]
    return 1000 * statistics.median(seconds) / steps


def _megabytes(path: str) -> float:
    with closing(apsw.Connection(path)) as connection:
        return connection.pragma("page_count") * connection.pragma("page_size") / 1e6


def _text() -> str:
    return os.urandom(512).hex()


def time_agentdb(path: str, steps: int) -> float:
    with agentdb.open(path, config=NO_MODELS) as db:
        seconds, result = timed(lambda: db.run(str(steps), agent="stepper", memory=False))
    assert result.answer == "Done"
    return seconds


def _langgraph_last(path: str, steps: int) -> float:
    return _langgraph(path, steps, list)


def _langgraph_list(path: str, steps: int) -> float:
    return _langgraph(path, steps, Annotated[list, operator.add])


def _langgraph(path: str, steps: int, texts: object) -> float:
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.graph import END, START, StateGraph

    builder = StateGraph(TypedDict("State", {"texts": texts, "done": int}))
    builder.add_node("step", lambda state: {"texts": [_text()], "done": state["done"] + 1})
    builder.add_edge(START, "step")
    builder.add_conditional_edges("step", lambda state: "step" if state["done"] < steps else END)
    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        saver = SqliteSaver(connection)
        saver.setup()
        assert connection.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL, like ours
        graph = builder.compile(saver)
        config = {"configurable": {"thread_id": "1"}, "recursion_limit": steps + 10}
        return timed(lambda: graph.invoke({"texts": [], "done": 0}, config, durability="sync"))[0]


def _langgraph_tasks(path: str, steps: int) -> float:
    from langgraph.checkpoint.sqlite import SqliteSaver
    from langgraph.func import entrypoint, task

    step = task(_text)

    def workflow(count: int) -> None:
        for _ in range(count):
            step().result()

    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        saver = SqliteSaver(connection)
        saver.setup()
        graph, config = entrypoint(saver)(workflow), {"configurable": {"thread_id": "1"}}
        return timed(lambda: graph.invoke(steps, config, durability="sync"))[0]


def _dbos(path: str, steps: int) -> float:
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}", "log_level": "ERROR"})
    step = DBOS.step()(_text)

    @DBOS.workflow()
    def workflow() -> None:
        for _ in range(steps):
            step()

    DBOS.launch()
    try:
        return timed(workflow)[0]
    finally:
        DBOS.destroy(destroy_registry=True)


def _floor(path: str, steps: int) -> float:
    def insert() -> None:
        for text in (_text() for _ in range(steps)):
            digest = hashlib.sha3_256(text.encode()).hexdigest()
            connection.execute("INSERT INTO steps VALUES (?, ?)", (text, digest))

    with closing(apsw.Connection(path)) as connection:
        connection.pragma("journal_mode", "wal")
        connection.execute("PRAGMA synchronous = FULL; CREATE TABLE steps (text, hash)")
        return timed(insert)[0]
