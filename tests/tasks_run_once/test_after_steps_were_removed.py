"""A batch's second go at a failed task whose steps were pruned or erased."""

from pathlib import Path

import pytest
from support import cli, cli_json, configure, write
from support.server import call, fail

CLERK = """
import agentdb

@agentdb.tool(readonly={readonly})
def order() -> str:
    with open("calls", "a") as calls:
        calls.write("x")
    return "It went to Xantippe"
"""


def second_go(server, how, *, readonly):
    """The first task's outcome. Its model fails after the tool call, but only in the first go."""
    after_the_call = fail(400)

    def respond(request):
        if request.results:
            return after_the_call
        return "Rested" if "Rest" in request.body["messages"][-1]["content"] else call("order")

    server.respond = respond
    retention = {"maxEntries": 1} if how == "pruned" else {}
    configure(server.entry(), observability={"retention": retention})
    write("agents/clerk/SKILL.md", "Serve.")
    write("agents/clerk/agent.py", CLERK.format(readonly=readonly))
    write(
        "t.jsonl",
        '{"id": "a", "task": "Order", "agent": "clerk"}\n'
        '{"id": "b", "task": "Rest", "agent": "clerk"}\n',
    )
    cli("batch", "t.jsonl", "--jobs", 1, code=1)
    assert Path("calls").read_text() == "x"
    if how == "erased":
        cli("forget", "--matching", "xantippe", "--yes", code=1)  # its run may have repeated it
    after_the_call = "Done"
    return cli_json("batch", "t.jsonl", code=0 if readonly else 1)["tasks"][0]


@pytest.mark.parametrize("how", ["pruned", "erased"])
def test_a_task_that_has_had_effects_is_not_started_again(how, server):
    task = second_go(server, how, readonly=False)
    assert task["status"] == "failed" and "Give the line a new id" in task["error"]
    assert Path("calls").read_text() == "x"


def test_a_task_that_has_only_read_is_started_again(server):
    assert second_go(server, "pruned", readonly=True)["answer"] == "Done"
    assert Path("calls").read_text() == "xx"
