"""A real Dask scheduler and real worker processes on loopback, each in a folder of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from support import HANDBOOK, SUITE, bytes_on_disk, cli, cli_json, write, write_tasks
from support.history import PRICE
from support.server import Say, call


def test_a_task_whose_result_has_arrived_is_not_repeated_when_its_worker_dies(cluster, server):
    flags, processes = cluster(server.entry(price=PRICE))
    asked = Counter()

    def respond(request):
        asked[task := request.body["messages"][1]["content"]] += 1
        time.sleep(1.5)  # so that a wait for the result times out, and its error keeps the future
        if task == "Task 4" and asked[task] == 1:  # the first four went to both workers
            while len(cli_json("sql", "SELECT 1 FROM runs WHERE status = 'completed'")) < 4:
                time.sleep(0.1)
            processes[1].kill()
            time.sleep(1.5)
        return "Done."

    server.respond = respond
    script = "import gc, agentdb.cli; gc.disable(); agentdb.cli.main()"
    batch = ("batch", write_tasks(5), *flags)
    subprocess.run([sys.executable, "-c", script, *batch], check=True, timeout=120)
    assert [asked[f"Task {n}"] for n in range(4)] == [1] * 4


@pytest.mark.untraced
def test_two_hundred_tasks_end_in_one_file_and_once_each_though_a_worker_is_killed(cluster, server):
    flags, processes = cluster(server.entry(price=PRICE))
    answered, counting = Counter(), threading.Lock()

    def respond(request):
        if not request.results:
            return call("search", query="backups kept")
        with counting:
            answered[request.body["messages"][1]["content"]] += 1
            if answered.total() == 80:
                processes[1].kill()
        return f"Thirty days. [{HANDBOOK}/backups.md:7]"

    server.respond = respond
    cli("remember", "The quokka is our mascot")
    head = cli_json("verify")["head"]
    command = ("batch", write_tasks(200), *flags, "--source", HANDBOOK, "--budget-usd", 5)
    result = cli_json(*command)
    assert result["completed"] == len(answered) == 200 and answered.total() <= 202
    query = "SELECT count(*) AS runs, count(DISTINCT task) AS tasks FROM runs"
    assert cli_json("sql", query) == [{"runs": 200, "tasks": 200}]
    assert [path.name for path in Path(".agentdb").rglob("*.db")] == ["agent.db"]
    assert cli_json("verify", "--head", head)["valid"]
    assert "200 identical" in cli("replay", "--all").stdout
    assert cli_json("status")[0]["windows"]["all"]["runs"] == 200
    cited = (
        "SELECT DISTINCT d.source FROM provenance JOIN documents d ON d.entry = sources ->> "
        "'$[0].entry'"
    )
    assert cli_json("sql", cited) == [{"source": f"{HANDBOOK}/backups.md"}]
    assert result["spent"]["tokens"] == 200 * 240
    found = cli_json("invalidate", HANDBOOK / "backups.md", "--by", "me", "--reason", "Old")
    assert len(found["runs"]) == 200

    calls = len(server.seen)
    again = cli_json(*command)
    assert len(server.seen) == calls and again["tasks"][0]["answer"].startswith("Thirty")


@pytest.mark.parametrize("moment", ["in the tool", "after the tool"])
def test_a_worker_that_dies_after_an_effect_does_not_have_it_repeated(
    moment, cluster, server, tmp_path
):
    flags, _ = cluster(server.entry(), grants="shell")
    ledger, pid = tmp_path / "ledger", tmp_path / "pid"

    def respond(request):
        task = request.body["messages"][1]["content"]
        command = f"echo {task} >> {ledger}"
        if task == "Task 2" and not request.results:
            command += "; kill -9 $PPID" if moment == "in the tool" else f"; echo $PPID > {pid}"
        elif task == "Task 2" and pid.exists():
            os.kill(int(pid.read_text()), signal.SIGKILL)
            pid.unlink()
        return "Done." if request.results else call("shell", command=command)

    server.respond = respond
    write("agents/doer/SKILL.md", "---\ntools: shell\n---\nDo it.")
    for worker in "ab":
        shutil.copytree("agents", tmp_path / worker / "agents")
    lines = (json.dumps({"task": f"Task {n}", "agent": "doer"}) for n in range(8))
    batch = ("batch", write("tasks.jsonl", "\n".join(lines)), *flags, "--jobs", 1)
    if moment == "in the tool":
        (waiting,) = [task for task in cli_json(*batch, code=3)["tasks"] if task["error"]]
        assert waiting["status"] == "paused" and "is unknown" in waiting["error"]
        assert cli_json(*batch, code=3)["paused"] == 1
        batch += ("--on-unknown", "skip")
    assert cli_json(*batch)["completed"] == 8
    assert sorted(ledger.read_text().splitlines()) == [f"Task {n}" for n in range(8)]
    assert "8 identical" in cli("replay", "--all").stdout and cli_json("verify")["valid"]


def test_the_budget_holds_grants_are_the_workers_and_evals_run_there(cluster, server, tmp_path):
    flags, _ = cluster(server.entry(price=PRICE, maxOutputTokens=100), grants="write_file")

    def respond(request):
        usage = (len(request.text) // 5, 20)
        if "You grade" in request.system:
            return "Score: 0.9"
        calls = [] if request.results else [("write_file", {"path": "made", "content": "x"})]
        return Say("Thirty days, Tuesday." * (not calls), calls, usage)

    server.respond = respond
    tasks = write_tasks(12)
    assert "AGENTDB_GRANTS" in cli("batch", tasks, *flags, "--grant", "shell", code=2).stderr
    result = cli_json("batch", tasks, *flags, "--budget-usd", 0.06, code=3)
    (total,) = cli_json("sql", "SELECT sum(cost_usd) AS usd FROM runs")
    assert 0.045 < total["usd"] <= 0.06 and result["spent"]["usd"] == pytest.approx(total["usd"])
    assert result["completed"] and result["waiting"]
    assert cli_json("batch", tasks, *flags)["completed"] == len(cli_json("runs")) == 12
    assert list(tmp_path.glob("[ab]/made")) and not Path("made").exists()

    evaluation = cli_json("eval", "researcher", "--suite", SUITE, *flags, code=1)
    assert evaluation["metrics"]["relevance"] == 0.9
    assert evaluation["failures"] == ["Task 1: search was not called, or not with success"]
    assert cli_json("replay", "--all")["identical"] and cli_json("verify")["valid"]
    assert not list(tmp_path.glob("[ab]/**/agent.db"))


def test_a_lost_scheduler_is_named(cluster, server):
    flags, processes = cluster(server.entry())
    server.respond = lambda _: processes[0].kill() or "Ok"
    assert "Lost the scheduler" in cli("batch", write_tasks(8), *flags, code=1).stderr


def test_users_stay_apart_and_what_their_runs_remember_comes_home(cluster, server):
    flags, _ = cluster(server.entry())

    def respond(request):
        known = request.system.partition("fact, ")[2][:40] or "Nothing"
        return known if request.results else call("remember", text=f"Told {known}", key="told")

    server.respond = respond
    cli("remember", "Ann drinks lapsang", "--user", "ann")
    lines = [{"task": "Who drinks it, the tea?", "user": user} for user in ("ann", "bob")]
    cli("batch", write("tasks.jsonl", "\n".join(map(json.dumps, lines))), *flags)
    for query in (
        "user, answer AS text FROM runs",
        "user, content AS text FROM memories WHERE key = 'told'",
    ):
        rows = cli_json("sql", f"SELECT {query} ORDER BY user")
        assert [(r["user"], "lapsang" in r["text"]) for r in rows] == [
            ("ann", True),
            ("bob", False),
        ]
    cli("forget", "--user", "ann", "--yes")
    assert b"lapsang" not in bytes_on_disk() and "1 identical" in cli("replay", "--all").stdout
