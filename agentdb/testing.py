"""Use a recorded file as a regression test. It needs no key, network or model."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from agentdb.agents.definition import Agent
from agentdb.database import AgentDB
from agentdb.providers.scripted import ScriptedModel
from agentdb.tools.sources import Source

__all__ = ["ScriptedModel", "assert_replays"]


def assert_replays(
    path: str | os.PathLike[str],
    run: str | None = None,
    *,
    tools: Sequence[Callable[..., Any]] | None = None,
    sources: Sequence[Source] | None = None,
    agent: Agent | Sequence[Agent] = (),
    deps: Any = None,
) -> None:
    """Fail unless today's agents would send the model exactly what the recorded runs sent it.

    Runs that a snapshot withholds are passed over. Any other that cannot be executed fails, and
    so does a file without runs.
    """
    __tracebackhide__ = True
    with AgentDB(path, readonly=True) as db:
        runs = db.replay(
            run, current=True, tools=tools, sources=sources, agent=agent, deps=deps
        ).runs
    runs = [run for run in runs if not run.is_withheld]
    if not runs:
        raise AssertionError(f"{path} holds no run.")
    if faults := [run for run in runs if run.result != "identical"]:
        raise AssertionError(
            f"{len(faults)} of {len(runs)} runs would not replay. The first:\n{faults[0].summary}"
        )
