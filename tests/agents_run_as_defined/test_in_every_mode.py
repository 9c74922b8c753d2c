import shutil
import threading

import pytest
from support import HANDBOOK, assert_sound, cli, cli_json, column, configure
from support.server import Say, call, fail

from agentdb.errors import UsageError

TASK = "How long are backups kept, and when does the on-call shift change?"


def asked(request):
    return [m["content"] for m in request.body["messages"] if m["role"] == "user"][-1]


def test_each_mode_works_with_local_and_replays_from_a_copy(tmp_path):
    for mode in ("standard", "plan", "explore", "iterate"):
        done = cli("run", TASK, "--source", HANDBOOK, "--mode", mode, code=3 * (mode == "plan"))
        if mode == "plan":
            assert (
                "2. when does the on-call shift change?" in done.stdout
                and "Estimate" in done.stdout
            )
            done = cli("resume", "last")
        assert "thirty days" in done.stdout
        assert "Tuesday" in done.stdout or mode != "explore"
    cli("fork", "last", "--at", 3, "--result", "Nothing.")
    shutil.copy(".agentdb/agent.db", tmp_path / "copy.db")
    replay = cli_json("replay", "--all", "--db", "copy.db", cwd=tmp_path)
    assert [run["result"] for run in replay["runs"]] == ["identical"] * 7


def test_a_standard_run_passes_through_its_stages_with_one_call(db, server):
    server.script("Done.")
    db.run("Go")
    stages = column(db, "SELECT stage FROM session_checkpoints")
    assert stages == ["setup", "recall", "research", "finding", "worklog", "stage"]
    assert db.sql("SELECT status, stage FROM research_sessions") == [
        {"status": "completed", "stage": "stage"}
    ]


def test_planning_is_read_only_even_with_a_grant(open_db, server, project):
    db = open_db(server.entry(price={"input": 1, "output": 1}))
    write = call("write_file", path="a", content="x")
    server.script(write, "1. First?\n2. Second?", write, "Carried out.")
    paused = db.run("Do it", mode="plan", grants=["write_file"])
    assert (paused.status, paused.pause_reason) == ("paused", "plan") and not (
        project / "a"
    ).exists()
    assert paused.plan.questions == ("First?", "Second?") and paused.plan.cost_usd > 0
    assert_sound(db)
    assert db.resume(paused.id, grants=["write_file"]).answer == "Carried out."
    assert "- Second?" in asked(server.seen[2]) and (project / "a").exists()
    assert_sound(db)


def test_explore_runs_children_at_once_and_merges_in_launch_order(db, server):
    together, second_done = threading.Barrier(2, timeout=30), threading.Event()

    def respond(request):
        if asked(request) == "A?":
            together.wait()
            second_done.wait(30)
            return "Alpha."
        if asked(request) == "B?":
            together.wait()
            second_done.set()
            return fail(400, "no")
        return "Merged." if "Merge the results" in asked(request) else "- A?\n- B?"

    server.respond = respond
    run = db.run("Both", mode="explore")
    assert "## A?\nAlpha.\n\n## B?\n(This research failed" in asked(server.seen[-1])
    assert (run.answer, run.input_tokens) == ("Merged.", 300)
    assert len(db.decisions.impact(run.id)) == 2
    assert_sound(db)


def test_parallel_children_share_one_ceiling(db, server):
    def respond(request):
        used = (len(request.text) // 5, request.body["max_tokens"])
        return "- A?\n- B?\n- C?" if len(server.seen) == 1 else Say("Long.", usage=used)

    server.respond = respond
    paused = db.run("All three", mode="explore", budget_tokens=10_000)
    assert paused.pause_reason == "budget" and paused.input_tokens + paused.output_tokens <= 10_000
    finished = column(db, "SELECT count(*) FROM runs WHERE status = 'completed'")[0]
    calls = len(server.seen)
    assert db.resume(paused.id).status == "completed"
    assert 0 < finished < 3 and len(server.seen) - calls == 3 - finished + 1
    assert len(db.runs()) == 4
    assert_sound(db)


def test_iterate_revises_until_the_critique_passes(db, server, heard):
    server.script("Draft.", "FAIL: no source", "Better.", "**PASS**")
    assert db.run("Write", mode="iterate").answer == "Better." and heard.pieces == []
    assert "no source" in asked(server.seen[2])
    assert_sound(db)


def test_iterate_stops_at_its_limit(open_db, server):
    server.script("One.", "FAIL", "Two.")
    assert (
        open_db(server.entry(), limits={"revisions": 1}).run("Write", mode="iterate").answer
        == "Two."
    )


def test_an_unknown_mode_starts_nothing(db):
    with pytest.raises(UsageError, match="is no mode"):
        db.run("Go", mode="turbo")


def test_a_child_shares_the_budget_and_is_resumed_with_its_parent(server):
    configure(server.entry())
    server.script(call("delegate", agent="auditor", task="Check the lock"), call("list_files"))
    server.script("The lock is fine.", "All is well.")
    parent = cli_json("run", "Is the door safe?", "--budget-turns", 2, code=3)
    child = cli_json("runs", "--member", "auditor")[0]
    assert (child["status"], child["parent_run"]) == ("paused", parent["run_id"])
    assert "Resume that one" in cli("resume", child["id"], code=2).stderr
    assert "unfinished" in cli("trace", "last").stdout
    done = cli("resume", "last")
    assert done.stdout == "All is well.\n" and "400 tokens in" in done.stderr
    assert f"      | Run {child['id'][:8]} auditor, completed" in cli("trace", "last").stdout
    assert "2 identical" in cli("replay", "--all").stdout


def test_delegation_has_a_depth_limit(db, server):
    def respond(request):
        deeper = call("delegate", agent="researcher", task=f"Level {len(server.seen)}")
        return request.results[0] if request.results else deeper

    server.respond = respond
    assert "may go 3 deep" in db.run("Start").answer and len(db.runs()) == 4
    assert_sound(db)


@pytest.mark.parametrize(
    ("task", "doubt"),
    [
        ("Find a recipe for lentil soup", "off the run's original task"),
        ("how long are backups kept", "only echoes"),
    ],
)
def test_a_doubtful_delegation_is_warned_of_or_refused(task, doubt, open_db, server, heard):
    for policy, runs in (("warn", 2), ("refuse", 3)):
        db = open_db(server.entry(), models=True, admission={"offTaskDelegation": policy})
        server.script(call("delegate", agent="researcher", task=task), *["Ok"] * (4 - runs))
        db.run("How long are backups kept?")
        assert doubt in server.seen[-1].results[0] and len(db.runs()) == runs
    assert doubt in heard
