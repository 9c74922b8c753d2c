import json
from pathlib import Path

import pytest
from support import SUITE, assert_sound, cli, cli_json, column, configure, write
from support.server import call, fail

from agentdb.errors import ConfigError
from agentdb.evals.grading import read_score

EVAL = ("eval", "researcher", "--suite")


def suite(metrics=("relevance",), **task):
    tasks = [{"input": "Which colour?", "expectedOutput": "Blue", **task}]
    return write("suite.json", json.dumps({"name": "s", "metrics": metrics, "tasks": tasks}))


def test_the_suite_passes_and_then_fails_when_the_agent_is_made_worse():
    first = cli(*EVAL, SUITE, "--update-baseline", "--export-baseline", "baseline.json")
    assert first.stdout.count("not measured") == 3
    assert json.loads(Path("baseline.json").read_text())["metrics"]["answer_correctness"] > 0.7
    assert cli_json(*EVAL, SUITE)["passed"]
    write("agents/researcher/SKILL.md", "---\ntools: [list_files]\n---\nGuess.")
    assert "answer_correctness fell from" in cli(*EVAL, SUITE, code=1).stdout
    elsewhere = cli(*EVAL, SUITE, "--baseline", "baseline.json", "--db", "ci.db", code=1).stdout
    assert "answer_correctness fell from" in elsewhere and 'lacks "thirty days"' in elsewhere


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        *(("8/10", 0.8), ("0.8", 0.8), ("Score: **0.75**", 0.75), ("80%", 0.8), ("Score: 1", 1)),
        *(("4 out of 5", 0.8), ('{"score": 0.3}', 0.3), ("2 of 3 claims hold. Score: 0,7", 0.7)),
        *(("Good.", None), ("Score: 85", None), ("-0.5", None), ("3 or 4", None), ("3/0", None)),
    ],
)
def test_a_judges_reply_is_read_or_refused(reply, score):
    assert read_score(reply) == score


def test_a_judge_that_is_down_never_passes_the_gate(db, server):
    server.script("Blue.", "8/10")
    assert db.evaluate("researcher", suite(), update_baseline=True).metrics == {"relevance": 0.8}
    server.script("Blue.", "Score: 0.7")
    assert db.evaluate("researcher", suite()).passed
    server.script("Blue.", "Score: 0.69")
    assert db.evaluate("researcher", suite()).failures == ["relevance fell from 0.80 to 0.69"]
    for update in (False, True):
        server.script("Blue.", fail(400, "down"))
        result = db.evaluate("researcher", suite(), update_baseline=update)
        assert not result.passed and result.metrics == {"relevance": None}
    assert column(db, "SELECT quality FROM baselines") == [0.8]
    assert "not measured" in db.evaluate("researcher", suite(), provider="local").failures[0]
    assert_sound(db)


def test_evals_leave_nothing_in_memory_and_give_later_runs_a_baseline(db, server):
    server.script(call("remember", text="The colour is blue"), "Blue colour.", "1.0", "Red.")
    db.evaluate("researcher", suite(), update_baseline=True)
    assert db.recall("colour blue") == [] and db.decisions.search("colour") == []
    run = db.run("Which colour?")
    assert "lue" not in server.seen[-1].text.replace("value", "")
    quality = "SELECT quality || ' ' || quality_source FROM runs WHERE agent = 'researcher'"
    assert column(db, quality) == ["1.0 eval", "1.0 baseline"]
    db.feedback(run.id, 0.9)
    assert column(db, quality)[-1] == "0.9 feedback"


def test_assertions_need_no_judge(db, server):
    server.script("Red.")
    wanted = {"contains": "blue", "toolCalled": "search", "costAtMost": 1}
    assert db.evaluate("researcher", suite([], assertions=wanted)).failures == [
        'Task 1: the answer lacks "blue"',
        "Task 1: search was not called, or not with success",
        "Task 1: its cost is unknown, and may be at most $1",
    ]
    assert "Nothing was checked" in db.evaluate("researcher", suite(), provider="local").failures[0]
    with pytest.raises(ConfigError, match="switch checks off"):
        db.evaluate("researcher", suite(assertion=wanted))
    with pytest.raises(ConfigError, match="contain"):
        db.evaluate("researcher", suite(assertions={"contain": "blue"}))


def test_replay_asks_again_with_protected_tools_denied_and_reports_drift(server):
    configure(server.entry())
    server.script(call("write_file", path="a.txt", content="a"), "Written.", "Blue.")
    cli("run", "Write it", "--grant", "write_file")
    cli("run", "Which colour?")
    Path("a.txt").unlink()
    server.script("Blue.", call("write_file", path="a.txt", content="a"), "I may not.")
    cli("eval", "researcher", "--replay", "--limit", 2, "--out", "drift.json")
    report = json.loads(Path("drift.json").read_text())
    assert [task["drifted"] for task in report["tasks"]] == [False, True]
    assert not Path("a.txt").exists()
    assert "no --grant" in cli("eval", "researcher", "--replay", "--grant", "shell", code=2).stderr


@pytest.mark.parametrize(
    ("text", "problem"),
    [("name: a\nname: b", '"name" is set twice'), ("name: a\ntasks: [", "line 2"), ("", "`name`")],
)
def test_a_bad_suite_is_refused_with_its_fault(text, problem, db):
    with pytest.raises(ConfigError, match=problem):
        db.evaluate("researcher", write("suite.yaml", text))
