import signal
import subprocess
import threading

import pytest
from support import COMMAND, cli, cli_json, configure, write, write_tasks
from support.history import PRICE
from support.server import Say, call, fail


def count(query):
    return cli_json("sql", f"SELECT count(*) AS n FROM {query}")[0]["n"]


def test_it_survives_bad_lines_and_failures_and_then_does_only_what_is_left(server):
    configure(server.entry())
    lines = ['{"task": "One", "id": 1}', "{oops", '{"task": "Two"}', "", '{"task": "Two"}']
    lines += ['{"task": "Bad"}', '{"task": "x", "agent": "nobody"}', '{"task": "Again", "id": "1"}']
    write("t.jsonl", "\r\n".join(lines))
    server.respond = lambda r: fail(400) if r.body["messages"][-1]["content"] == "Bad" else "Ok"
    first = cli_json("batch", "t.jsonl", "--jobs", 3, code=1)
    assert [(task["line"], task["status"]) for task in first["tasks"]] == [
        *((1, "completed"), (2, "invalid"), (3, "completed"), (5, "completed")),
        *((6, "failed"), (7, "invalid"), (8, "invalid")),
    ]
    write("t.jsonl", "\n".join(['{"task": "New"}', lines[5], lines[0], lines[2], lines[4]]))
    server.respond, calls = (lambda _: "Ok"), len(server.seen)
    second = cli("batch", "t.jsonl")
    assert len(server.seen) == calls + 2 and "5 completed; 3 had been done" in second.stderr
    assert "[5/5]" in second.stderr and count("runs WHERE correlation_id = '1'") == 1
    assert "5 completed. " in cli("batch", "t.jsonl", "--name", "afresh").stderr
    assert cli_json("replay", "--all")["identical"] and count("alerts") == 0


def test_one_budget_holds_over_all_jobs_and_over_a_second_go(server):
    configure(server.entry(price=PRICE, maxOutputTokens=100))
    server.respond = lambda r: Say("Ok", usage=(len(r.text) // 5, 20))
    tasks = write_tasks(30)
    for most in (0.03, 0.06):
        result = cli_json("batch", tasks, "-j", 4, "--budget-usd", most, code=3)
        (total,) = cli_json("sql", "SELECT sum(cost_usd) AS usd FROM runs")
        assert most - 0.012 < total["usd"] <= most and result["waiting"] > 0
    assert "has met its budget" in cli("batch", tasks, "--budget-turns", 1, code=3).stderr
    assert cli_json("batch", tasks)["completed"] == count("runs") == len(server.seen) == 30


def test_ctrl_c_pauses_what_is_under_way_and_a_twin_is_refused(server):
    configure(server.entry())
    asked, go_on = threading.Event(), threading.Event()
    server.respond = lambda _: (asked.set(), go_on.wait(60), call("list_files"))[-1]
    tasks = write_tasks(6)
    with subprocess.Popen([COMMAND, "batch", tasks, "-j", "1"]) as process:
        assert asked.wait(60)
        assert "being executed right now" in cli("batch", tasks, code=2).stderr
        process.send_signal(signal.SIGINT)
        threading.Timer(1, go_on.set).start()
    assert process.returncode == 130 and count("runs WHERE status = 'paused'") == count("runs") == 1
    server.respond = lambda _: "Ok"
    assert cli_json("batch", tasks)["completed"] == count("runs") == 6


def test_a_fault_that_would_hit_every_task_stops_it():
    configure({"name": "groq"})
    assert "GROQ_API_KEY not set" in cli("batch", write_tasks(3), code=2).stderr
    assert "Cannot read" in cli("batch", "absent.jsonl", code=2).stderr


@pytest.mark.parametrize(
    "text",
    [
        '[\n  {"task": "One"},\n  {"task": "Café"}\n]',
        '# tasks\n```jsonl\n{"task": "One",}\n{"task": "Café"},\n```\n',
        '{"task": "One"}\r\n{"task": "Café"}'.encode("utf-16"),
    ],
)
def test_task_files_as_people_save_them(text):
    configure()
    cli("batch", write("tasks.jsonl", text), "-j", 1)
    assert [run["task"] for run in cli_json("runs")] == ["Café", "One"]


def test_an_erased_task_is_not_run_again():
    configure()
    write("t.jsonl", '{"id": "a", "task": "Mail Xantippe"}\n{"id": "b", "task": "Rest"}')
    cli("batch", "t.jsonl")
    cli("forget", "--matching", "xantippe", "--derived", "--yes")
    assert [task["status"] for task in cli_json("batch", "t.jsonl")["tasks"]] == [
        "erased",
        "completed",
    ]
    assert count("runs") == 2
