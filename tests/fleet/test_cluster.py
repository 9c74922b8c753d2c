"""A real Dask scheduler and real worker processes on loopback, each in a folder of its own."""

import json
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

SHARDS = ("--db", ".agentdb/shards")


def test_a_task_whose_result_has_arrived_is_not_repeated_when_its_worker_dies(cluster, server):
    flags, processes = cluster(server.entry(price=PRICE))
    asked = Counter()

    def respond(request):
        asked[task := request.body["messages"][1]["content"]] += 1
        time.sleep(1.5)  # so that a wait for the result times out, and its error keeps the future
        if task == "Task 4" and asked[task] == 1:  # the first four went to both workers
            while len(cli_json("sql", "SELECT * FROM shards")) < 4:
                time.sleep(0.1)
            processes[1].kill()
            time.sleep(1.5)
        return "Done."

    server.respond = respond
    script = "import gc, agentdb.cli; gc.disable(); agentdb.cli.main()"
    batch = ("batch", write_tasks(5), *flags)
    subprocess.run([sys.executable, "-c", script, *batch], check=True, timeout=120)
    assert [asked[f"Task {n}"] for n in range(4)] == [1] * 4


def test_two_hundred_tasks_each_end_once_though_a_worker_is_killed(cluster, server):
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
    query = (
        "SELECT count(*) AS runs, count(DISTINCT task) AS tasks, count(DISTINCT file) AS files "
        "FROM runs"
    )
    assert cli_json("sql", query, *SHARDS) == [{"runs": 200, "tasks": 200, "files": 2}]
    assert "3 of 3 files are valid" in cli("verify", "--db", ".agentdb").stdout
    assert "200 identical" in cli("replay", "--all", *SHARDS).stdout
    assert cli_json("status", *SHARDS)[0]["windows"]["all"]["runs"] == 200

    shard = result["tasks"][-1]["shard"]
    assert b"quokka" not in bytes_on_disk(shard) and b"at noon" not in bytes_on_disk(shard)
    (base,) = cli_json("sql", "SELECT * FROM bases", "--db", shard)
    assert cli_json("verify", "--head", base["head"])["valid"] and base["head"] != head
    cited = (
        "SELECT DISTINCT d.source FROM provenance JOIN documents d ON d.entry = sources ->> "
        "'$[0].entry'"
    )
    assert cli_json("sql", cited, "--db", shard) == [{"source": f"{HANDBOOK}/backups.md"}]
    assert cli_json("search", "backups kept", "--db", shard)

    assert result["spent"]["tokens"] == 200 * 240
    assert Path(shard).name in cli("trace", result["tasks"][-1]["run_id"], code=2).stderr
    everywhere = ("--db", ".agentdb")
    found = cli_json(
        "invalidate", HANDBOOK / "backups.md", "--by", "me", "--reason", "Old", *everywhere
    )
    assert sum(len(retraction["runs"]) for retraction in found.values()) == 200
    said = cli("forget", "--matching", "twenty minutes", "--dry-run")
    assert shard in said.stdout and "leaves out the file's shards" in said.stderr
    cli("forget", "--matching", "twenty minutes", "--yes", *everywhere)
    assert (
        b"twenty minutes" not in bytes_on_disk(shard) and cli_json("verify", *everywhere)["valid"]
    )

    calls = len(server.seen)
    again = cli_json(*command)
    assert len(server.seen) == calls and again["tasks"][0]["answer"].startswith("Thirty")
    Path(shard).unlink()
    assert cli_json("verify", *everywhere)["missing_shards"] == [Path(shard).name]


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
    (total,) = cli_json("sql", "SELECT sum(cost_usd) AS usd FROM runs", *SHARDS)
    assert 0.045 < total["usd"] <= 0.06 and result["spent"]["usd"] == pytest.approx(total["usd"])
    assert result["completed"] and result["waiting"]
    assert cli_json("batch", tasks, *flags)["completed"] == 12
    assert list(tmp_path.glob("[ab]/made")) and not Path("made").exists()

    evaluation = cli_json("eval", "researcher", "--suite", SUITE, *flags, code=1)
    assert evaluation["metrics"]["relevance"] == 0.9
    assert evaluation["failures"] == ["Task 1: search was not called, or not with success"]
    assert cli_json("replay", "--all", *SHARDS)["identical"]
    assert cli_json("verify", "--db", ".agentdb")["valid"]
    assert not list(tmp_path.glob("[ab]/**/agent.db"))

    shard = max(Path(SHARDS[1]).iterdir(), key=lambda path: path.stat().st_size)
    cut = "DELETE FROM payloads WHERE seq = (SELECT max(seq) FROM entries); "
    cut += "DELETE FROM entries WHERE seq = (SELECT max(seq) FROM entries)"
    subprocess.run([sys.executable, "-m", "apsw", shard, cut], check=True)
    assert "lacks the head" in cli("verify", "--db", ".agentdb", code=1).stdout


def test_a_lost_scheduler_and_a_bad_folder_are_named(cluster, server):
    flags, processes = cluster(server.entry())
    tasks = write_tasks(8)
    assert (
        "Cannot write shards" in cli("batch", tasks, *flags, "--shards", tasks / "x", code=2).stderr
    )
    assert server.seen == []
    server.respond = lambda _: processes[0].kill() or "Ok"
    assert "Lost the scheduler" in cli("batch", tasks, *flags, code=1).stderr


def test_users_stay_apart_in_shards_and_are_erased_from_them(cluster, server):
    flags, _ = cluster(server.entry())
    server.respond = lambda request: request.system.partition("fact, ")[2][:40] or "Nothing"
    cli("remember", "Ann drinks lapsang", "--user", "ann")
    lines = [{"task": "Who drinks it, the tea?", "user": user} for user in ("ann", "bob")]
    cli("batch", write("tasks.jsonl", "\n".join(map(json.dumps, lines))), *flags)
    rows = cli_json("sql", "SELECT user, answer FROM runs ORDER BY user", *SHARDS)
    assert [(row["user"], "lapsang" in row["answer"]) for row in rows] == [
        ("ann", True),
        ("bob", False),
    ]
    cli("forget", "--user", "ann", "--yes", "--db", ".agentdb")
    assert not any(b"lapsang" in bytes_on_disk(file) for file in Path(".agentdb").rglob("*.db"))
    assert "1 identical" in cli("replay", "--all", *SHARDS).stdout
