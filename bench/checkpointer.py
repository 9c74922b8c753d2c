"""The same LangGraph graphs on our checkpointer and on SqliteSaver. Both sync as they go."""

import random
import sqlite3
import statistics
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from langchain_core.messages import AIMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph

import agentdb
from agentdb.langgraph import Saver
from bench.datasets import scifact_sentences
from bench.measure import NO_MODELS, table, target, timed

_MESSAGES = 1000


class _Count(TypedDict):
    count: int


def run(data: Path) -> None:
    sentences = random.Random(1).sample(scifact_sentences(data)[:20_000], _MESSAGES)

    def reply(state: MessagesState) -> Any:
        return {"messages": [AIMessage(sentences[len(state["messages"])])]}

    chat = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
    counter = StateGraph(_Count).add_node("add", lambda state: {"count": state["count"] + 1})
    counter.add_edge(START, "add")
    counter.add_conditional_edges("add", lambda state: "add" if state["count"] < 20 else END)
    turns = [({"messages": [text]}, "t") for text in sentences[::2]]
    times, sizes = _measure("chat", chat, turns)
    rows = [
        (f"A turn, on the way to {_MESSAGES:,} messages", *_each(statistics.mean, times)),
        ("One of its first 20 turns", *_each(lambda some: statistics.median(some[:20]), times)),
    ]
    steps = [({"count": 0}, f"t{n}") for n in range(60)]
    times, _ = _measure("count", counter, steps)
    rows.append(("20 steps with one number as their state", *_each(statistics.median, times)))
    times, _ = _measure("sync", counter, steps, durability="sync")
    synced = ('The same with `durability="sync"`', *_each(statistics.median, times))
    table(("Work", "Ours, ms", "SqliteSaver, ms"), [*rows, synced])
    table(("", "Ours, MB", "SqliteSaver, MB"), [(f"The file of {_MESSAGES:,} messages", *sizes)])
    for what, ours, theirs in rows:
        target(what, ours / theirs, most=1)
    target("The file", sizes[0] / sizes[1], most=0.02)


def _each(summary: Callable[[list[float]], float], times: list[list[float]]) -> list[float]:
    return [1000 * summary(own) for own in times]


def _measure(
    name: str, graph: Any, calls: list[Any], **options: Any
) -> tuple[list[list[float]], list[float]]:
    """The two take turns. Returns their seconds for each call, and their files' megabytes."""
    files, times = [Path(f"{name}-{side}.db") for side in ("ours", "theirs")], [[], []]
    connection = sqlite3.connect(files[1], check_same_thread=False)
    with agentdb.open(files[0], config=NO_MODELS) as db, closing(connection):
        sides = [graph.compile(Saver(db)), graph.compile(SqliteSaver(connection))]
        for given, thread in calls:
            config = {"configurable": {"thread_id": thread}}
            for side, own in zip(sides, times, strict=True):
                own.append(timed(partial(side.invoke, **options), given, config)[0])
    return times, [file.stat().st_size / 1e6 for file in files]
