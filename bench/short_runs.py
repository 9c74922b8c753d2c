"""A model call, a call of a tool with effects and a model call, against an instant loopback server.

Each side has a process of its own, and they take turns. Median of three rounds. The slow disk is a
preloaded library that adds 2 ms to each sync, as a cloud's block storage does.
"""

import itertools
import multiprocessing
import os
import random
import sqlite3
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest.mock import patch

import agentdb
from bench.datasets import scifact_sentences
from bench.measure import table, target, timed
from bench.turns import page, serving

Run = Callable[[str, str], str]  # of a user and a task

_ROUNDS, _RUNS, _USERS, _FACTS = 3, 64, 16, 10
_TOLD = "Read the page, and then answer."
_SLOW_DISK = """
#define _GNU_SOURCE
#include <unistd.h>
#include <sys/syscall.h>
int fsync(int file) { usleep(2000); return syscall(SYS_fsync, file); }
int fdatasync(int file) { usleep(2000); return syscall(SYS_fdatasync, file); }
"""
_numbers = itertools.count()


def run(data: Path) -> None:
    compiler = ["cc", "-shared", "-fPIC", "-o", "slow.so", "-x", "c", "-"]
    subprocess.run(compiler, input=_SLOW_DISK, text=True, check=True)
    sides = {
        "agentdb": _agentdb,
        "LangGraph": _langgraph,
        "pydantic-ai, storing nothing": _pydantic_ai,
        "DBOS with pydantic-ai": _dbos,
    }
    with serving(1) as url:
        texts = scifact_sentences(data)[:5000]
        rows = _compare(sides, url, texts, (1, 32), "")
        with patch.dict(os.environ, LD_PRELOAD=str(Path("slow.so").resolve())):
            rows += _compare(sides, url, texts, (1, 32), ", slow disk")
        table(("ms a run, without memory", *sides), rows)
        target("One thread, to LangGraph", rows[0][1] / rows[0][2], most=0.5)
        target("One thread, to pydantic-ai", rows[0][1] / rows[0][3], most=1)
        target("32 threads on a slow disk, to LangGraph", rows[3][1] / rows[3][2], most=0.25)

        sides = {
            "agentdb": _agentdb_with_memory,
            "LangGraph with mem0": _langgraph_with_mem0,
            "LangGraph without memory": _langgraph,
            "LangGraph with mem0, by vectors alone": _langgraph_with_bare_mem0,
        }
        table(
            ("ms a run, with a user's memory", *sides),
            rows := _compare(sides, url, texts, (1,), ""),
        )
        target("To LangGraph with mem0", rows[0][1] / rows[0][2], most=0.5)
        target("To mem0 by vectors alone", rows[0][1] / rows[0][4], most=0.5)
        target("To LangGraph without memory", rows[0][1] / rows[0][3], most=2)


def _compare(sides: dict, url: str, texts: list[str], threads: tuple[int, ...], note: str) -> list:
    spawning, rows, chance = multiprocessing.get_context("spawn"), [], random.Random(1)
    facts = tuple(chance.sample(texts, _USERS * _FACTS))
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawning)) for _ in sides]
        for count in threads:
            rounds = []
            for _ in range(_ROUNDS + 1):  # the first warms up
                tasks = chance.sample(texts, _RUNS)
                rounds.append(
                    [
                        pool.submit(_ms_a_run, side, url, facts, tasks, count).result()
                        for pool, side in zip(pools, sides.values(), strict=True)
                    ]
                )
            name = ("One thread" if count == 1 else f"{count} threads") + note
            rows.append((name, *map(statistics.median, zip(*rounds[1:], strict=True))))
        for pool in pools:
            pool.submit(os._exit, 0)  # DBOS's threads would keep it alive
    return rows


@cache
def _built(side: Callable[..., Run], url: str, facts: tuple[str, ...]) -> Run:
    owned = [(f"user-{number % _USERS}", fact) for number, fact in enumerate(facts)]
    return side(url, f"{os.urandom(4).hex()}.db", owned)


def _ms_a_run(side: Callable, url: str, facts: tuple, tasks: list[str], threads: int) -> float:
    run, users = _built(side, url, facts), (f"user-{n % _USERS}" for n in range(len(tasks)))
    with ThreadPoolExecutor(threads) as pool:
        seconds, answers = timed(lambda: set(pool.map(run, users, tasks)))
    assert answers == {"Done"}, answers
    busy = -1.0
    while time.process_time() - busy > 0.02:  # work that it has put off must not slow the next side
        busy = time.process_time()
        time.sleep(0.1)
    return 1000 * seconds / len(tasks)


def _agentdb(url: str, file: str, facts: list, memory: bool | None = False) -> Run:
    provider = {"name": "custom-local", "baseUrl": url, "price": {"input": 0, "output": 0}}
    db, agent = (
        agentdb.open(file, config={"providers": [provider]}),
        agentdb.Agent("reader", _TOLD, tools=[page]),
    )
    for user, fact in facts if memory is None else ():
        db.for_user(user).remember(fact)
    return lambda user, task: db.for_user(user).run(task, agent=agent, memory=memory).answer


def _agentdb_with_memory(url: str, file: str, facts: list) -> Run:
    return _agentdb(url, file, facts, None)


def _langgraph(url: str, file: str, _: list) -> Run:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite import SqliteSaver

    saver = SqliteSaver(sqlite3.connect(file, check_same_thread=False))
    model = ChatOpenAI(model="m", base_url=url, api_key="unused")
    agent = create_agent(model, [page], system_prompt=_TOLD, checkpointer=saver)

    def run(user: str, task: str) -> str:
        config = {"configurable": {"thread_id": f"{user} {next(_numbers)}"}}
        return agent.invoke({"messages": [task]}, config, durability="sync")["messages"][-1].content

    return run


def _langgraph_with_bare_mem0(url: str, file: str, facts: list) -> Run:
    """As it is without its optional packages, which makes it quicker."""
    os.environ |= {"MEM0_TELEMETRY": "False", "MEM0_DIR": f"{file}-mem0"}  # read on import
    from mem0.utils import spacy_models

    spacy_models._load_failed_full = spacy_models._load_failed_lemma = True
    return _langgraph_with_mem0(url, file, facts, has_keywords=False)


def _langgraph_with_mem0(url: str, file: str, facts: list, has_keywords: bool = True) -> Run:
    """It searches before a run and stores the exchange after it, with no model call of mem0's."""
    from bench.locomo import new_mem0

    memory, plain = new_mem0(f"{file}-mem0"), _langgraph(url, file, facts)
    if not has_keywords:
        memory.vector_store._bm25_encoder = False
    for user, fact in facts:
        memory.add(fact, user_id=user, infer=False)

    def run(user: str, task: str) -> str:
        found = memory.search(task, top_k=10, filters={"user_id": user})["results"]
        answer = plain(user, "\n".join([*(hit["memory"] for hit in found), task]))
        memory.add(f"Task: {task}\nOutcome: {answer}", user_id=user, infer=False)
        return answer

    return run


def _pydantic_agent(url: str, **options: object):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("m", provider=OpenAIProvider(url, "none"))
    return Agent(model, instructions=_TOLD, name="reader", **options)


def _on_one_loop(run: Callable) -> Run:
    """As a service would, since its client belongs to one event loop."""
    import asyncio
    import threading

    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    return lambda _, task: asyncio.run_coroutine_threadsafe(run(task), loop).result()


def _pydantic_ai(url: str, *_: object) -> Run:
    agent = _pydantic_agent(url, tools=[page])

    async def run(task: str) -> str:
        return (await agent.run(task)).output

    return _on_one_loop(run)


def _dbos(url: str, file: str, _: list) -> Run:
    from dbos import DBOS
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{file}", "log_level": "ERROR"})
    agent = _pydantic_agent(url, tools=[DBOS.step()(page)], capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def run(task: str) -> str:
        return (await agent.run(task)).output

    DBOS.launch()
    return _on_one_loop(run)
