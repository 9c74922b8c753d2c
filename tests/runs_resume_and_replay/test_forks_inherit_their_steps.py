import pytest
from support import assert_sound, cli, cli_json, column, configure
from support.server import call, fail

from agentdb.errors import UsageError

PRICE = {"input": 1, "output": 0}


@pytest.fixture
def ticks():
    return []


@pytest.fixture
def tick(ticks):
    def tick() -> str:
        ticks.append(1)
        return f"tick {len(ticks)}"

    return tick


def test_inherited_steps_repeat_no_effect_and_cost_nothing(open_db, server, tick, ticks):
    db = open_db(server.entry(price=PRICE))
    server.script(call("tick"), "One.", "Un.")
    parent = db.run("Tick", tools=[tick])
    fork = db.fork(parent.id, 4, instruction="In French", model="other", tools=[tick])
    assert (fork.answer, fork.model, fork.cost_usd, ticks) == ("Un.", "other", 0.0001, [1])
    assert [m["content"] for m in server.seen[2].body["messages"][-2:]] == ["tick 1", "In French"]
    assert column(db, "SELECT round(sum(cost_usd), 6) FROM runs") == [0.0003]
    assert column(db, "SELECT step FROM traces WHERE run_id = ? AND step", fork.id) == [4]
    assert db.diff(parent.id, fork.id).diverged_at == 4
    assert [decision.run_id for decision in db.decisions.chain(fork.id)] == [parent.id]
    assert_sound(db)


def test_a_fork_of_a_fork_keeps_the_replaced_result(db, server, tick, ticks):
    server.script(call("tick"), "One.", call("tick"), "Two.", "Three.")
    parent = db.run("Tick", tools=[tick])
    first = db.fork(parent.id, 3, result="tick 99", tools=[tick])
    second = db.fork(first.id, 6, instruction="Again", tools=[tick])
    assert server.seen[-1].results == ["tick 99", "tick 2"] and len(ticks) == 2
    assert [event.inherited for event in db.trace(second.id).events] == [True] * 6 + [False] * 2
    assert_sound(db)


def test_live_steps_see_todays_memory(db, server):
    db.remember("The gate code is 1111", key="gate")
    server.script("1111", "1111", "2222")
    parent = db.run("What is the gate code?")
    db.remember("The gate code is 2222", key="gate")
    db.fork(parent.id, 2)
    db.fork(parent.id, 1)
    assert ["2222" in request.system for request in server.seen] == [False, False, True]
    assert_sound(db)


def test_resuming_a_failed_run_forks_it_before_the_failure(db, server, tick, ticks):
    server.script(call("tick"), fail(400, "bad day"), "Recovered.")
    failed = db.run("Tick", tools=[tick])
    with pytest.raises(UsageError, match="needs the tool tick"):
        db.resume(failed.id)
    again = db.resume(failed.id, tools=[tick])
    assert (again.answer, ticks) == ("Recovered.", [1])
    assert db.sql("SELECT status, fork_at FROM runs") == [
        {"status": "failed", "fork_at": None},
        {"status": "completed", "fork_at": 4},
    ]
    assert db.resume(again.id).id == again.id and len(db.runs()) == 2
    assert_sound(db)


def test_diff_shows_where_two_runs_part(server):
    configure(server.entry())
    server.script(call("list_files"), "Empty.", "Full.")
    parent = cli_json("run", "Look")["run_id"]
    assert "steps 1 to 5" in cli("fork", "last", "--at", 9, code=2).stderr
    assert "Tool steps: 3" in cli("fork", "last", "--at", 2, "--result", "x", code=2).stderr
    cli("fork", "last", "--at", 3, "--result", "a.txt")
    said = cli("diff", parent[:6], "last").stdout
    assert "part at step 3" in said and "-result: No files." in said and "+result: a.txt" in said
    assert "same 5 steps" in cli("diff", parent, parent).stdout


def test_a_run_of_a_real_model_is_never_continued_by_local_unasked(open_db, server):
    server.script(call("list_files"))
    paused = open_db(server.entry()).run("Go", budget_turns=1)
    with pytest.raises(UsageError, match="no provider is set up here"):
        open_db().resume(paused.id)


def test_compaction_keeps_the_task_and_every_result_with_its_call(open_db, server, heard):
    def page(n: int) -> str:
        return f"page {n} " + "lorem ipsum " * 150

    server.respond = lambda _: (
        call("page", n=len(server.seen)) if len(server.seen) < 40 else "Read."
    )
    db = open_db(server.entry(contextWindow=4000, maxOutputTokens=200))
    run = db.run("Read the whole book", agent="auditor", tools=[page])
    assert run.answer == "Read." and "compacted" in heard
    for request in server.seen:
        messages = request.body["messages"]
        assert (
            messages[1]["content"].startswith("Read the whole book") and len(request.text) < 20_000
        )
        calls = [call["id"] for message in messages for call in message.get("tool_calls", ())]
        assert calls == [
            message["tool_call_id"] for message in messages if message["role"] == "tool"
        ]
    assert server.seen[-1].results[-1].startswith("page 39 ")
    rebuilt = db.prompt(run.id, 80)
    assert [m.text for m in rebuilt.messages] == [
        m["content"] or "" for m in server.seen[-1].body["messages"][1:]
    ]
    assert_sound(db)
