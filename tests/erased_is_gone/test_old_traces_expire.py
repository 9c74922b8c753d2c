import json
from pathlib import Path

from support import bytes_on_disk, cli, cli_json, column, configure, results, write
from support.server import call

COST = "SELECT sum(cost_usd) FROM runs"


def keeping(**retention):
    return {"observability": {"retention": retention}}


def test_old_traces_go_and_everything_else_stays(history, open_db, clock):
    db, runs = history
    kept = [
        COST,
        "SELECT count(*) FROM memories WHERE tier != 'residual'",
        "SELECT group_concat(decision) FROM decisions",
    ]
    before = [column(db, query) for query in kept]
    later = open_db(clock=clock, **keeping(ttlDays=30, exportEnabled=True, exportPath="out"))
    assert later.prune().runs == 0
    clock.advance(days=31)
    pruned = later.prune()
    assert pruned.runs == 6 and later.prune().runs == 0
    assert [id for id, result in results(db).items() if result == "identical"] == [
        runs["paused"].id
    ]
    assert [column(db, query) for query in kept] == before
    assert db.verify().valid and db.verify().pruned == pruned.payloads + pruned.memories
    assert (
        db.export(runs["cited"].id, "report")
        and "text removed" in cli("trace", runs["cited"].id).stdout
    )
    lines = [json.loads(line) for line in Path(pruned.exported_to).read_text().splitlines()]
    assert sum(line["type"] == "run" for line in lines) == 6
    assert any(
        line.get("name") == "search" and "thirty days" in line["body"]["output"]["text"]
        for line in lines
    )


def test_the_end_of_a_run_prunes_and_spares_ancestors_while_they_are_needed(open_db, server):
    db = open_db(server.entry(), **keeping(maxEntries=1))
    server.respond = lambda _: "Ok"
    first = db.run("One")
    fork = db.fork(first.id, 2)
    assert results(db) == {first.id: "identical", fork.id: "identical"}
    db.run("Three")
    assert list(results(db).values()) == ["unavailable", "unavailable", "identical"]


def test_an_unfinished_run_is_pruned_once_it_has_ended(open_db, server):
    db = open_db(server.entry(), **keeping(maxEntries=1))
    server.script(call("list_files"), "Two.", "One.")
    paused = db.run("One", budget_turns=1)
    db.run("Two")
    assert db.resume(paused.id).answer == "One." and results(db)[paused.id] == "unavailable"


def test_space_is_given_back(open_db, server):
    def dump() -> str:
        return "zebra " * 150_000

    server.script(call("dump"), "Ok")
    open_db(server.entry()).run("Go", tools=[dump])
    size = Path(".agentdb/agent.db").stat().st_size
    configure(**keeping(maxEntries=1))
    cli("run", "Again")
    assert Path(".agentdb/agent.db").stat().st_size < size - 800_000


def test_nothing_is_pruned_that_could_not_be_exported(open_db, heard):
    write("out", "a file where the folder should be")
    db = open_db(**keeping(maxEntries=0, exportEnabled=True, exportPath="out"))
    assert db.run("Go").status == "completed" and "Old traces were not pruned" in heard
    assert db.verify().pruned == 0


def test_the_command_without_settings_prunes_only_hidden_memories():
    configure()
    cli("run", "Go")
    cli("remember", "aardvark", "--ttl", "0.001s")
    assert "Traces are kept" in cli("prune").stderr and b"aardvark" not in bytes_on_disk()
    assert cli_json("verify")["pruned"] == 1
