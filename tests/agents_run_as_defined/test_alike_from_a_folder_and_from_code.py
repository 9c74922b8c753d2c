"""A folder only loads an agent, and the library does what the commands do."""

import pytest
from support import assert_sound, write
from support.server import call

import agentdb


@pytest.mark.parametrize("tools", [[], ["search", "list_files"], ["shell"]])
def test_a_folder_and_a_program_send_the_same_request(tools, db, server):
    write("agents/clerk/SKILL.md", f"---\ntools: {tools}\n---\nKeep the books.")
    server.script("Done.", "Done.")
    db.run("Go", agent="clerk")
    db.run("Go", agent=agentdb.Agent("clerk", "Keep the books.", tools=tools))
    first, second = ((seen.body["messages"], seen.body.get("tools")) for seen in server.seen)
    assert first == second


@pytest.mark.parametrize("agent", ["researcher", agentdb.Agent("a", tools=["shell"])])
def test_a_call_keeps_waiting_through_a_plain_resume(agent, db, server):
    server.script(call("shell", command="true"), "Done.")
    run = db.run("Go", agent=agent, on_denied="pause")
    again = db.resume(run.id, agent=agent)
    assert again.pending == run.pending and again.resume_options == {"grants": ["shell"]}
    assert db.resume(run.id, agent=agent, **again.resume_options).answer == "Done."


def test_a_batch_of_an_agent_in_code_goes_on_where_its_budget_stopped_it(db, server):
    server.respond = lambda request: request.body["messages"][-1]["content"].upper()
    tasks, agent = ["a", {"task": "b", "user": "ann"}, "c", {"id": 1}], agentdb.Agent("shouter")
    first = db.batch(tasks, agent=agent, jobs=1, budget_turns=2)
    assert (first.completed, first.invalid, first.met_budget) == (2, 1, True)
    second = db.batch(tasks, agent=agent)
    assert [task.answer for task in second.tasks] == ["A", "B", "C", None]
    assert len(server.seen) == 3 == second.spent.turns
    assert_sound(db)
