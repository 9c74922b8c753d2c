import pytest
from support import assert_sound, cli, cli_json, column, write
from support.server import call

from agentdb.errors import NotFoundError

WHY = {"by": "ops", "reason": "Out of date"}


def test_a_document_leaves_search_for_good_and_its_dependents_are_listed(history, server, heard):
    db, runs = history
    server.script("As before: thirty days.")
    hearsay = db.run("How long are backups kept?", memory=True)
    hit = db.search("backups kept")[0]
    result = db.invalidate(hit.id, **WHY)
    assert {runs["cited"].id, runs["fork"].id, hearsay.id} <= set(result.runs)
    assert hearsay.decision_id in result.decisions and runs["denied"].id not in result.runs
    db.index("docs")
    assert "docs/backups.md" not in {hit.source for hit in db.search("backups kept")}
    assert "was invalidated" in heard and db.recall("thirty days") == []
    assert db.graph.neighbours("docs/deploys.md").edges == []
    db.index(write("docs/backups.md", "Backups are kept for a week."))
    assert "a week" in db.search("backups kept")[0].content
    assert_sound(db)


def test_dependence_runs_through_what_runs_wrote_and_through_parents(db, server):
    db.remember("The gate code is 1111", key="gate")
    server.script(call("remember", text="Couriers dial four ones"), "Noted.")
    reader = db.run("What is the gate code?", memory=True)
    server.script(
        "Unrelated.",
        call("delegate", agent="auditor", task="What do couriers dial?"),
        "Ones.",
        "Ok",
    )
    db.run("Name a colour", memory=True)
    parent = db.run("Look into parcels", agent="architect", memory=True)
    follow_up = db.decisions.record("Parcels", "Print a sign", caused_by=parent.id)
    child = db.runs(agent="auditor")[0]["id"]
    result = cli_json("invalidate", "gate", "--by", "ops", "--reason", "Changed")
    assert (
        result["runs"] == [reader.id, parent.id, child] and result["decisions"][-1] == follow_up.id
    )
    assert db.memory.long_term.get("gate") is None
    assert "(invalidated since)" in cli("why", reader.id).stdout


def test_a_run_takes_what_it_wrote_with_it_and_twice_is_once(db, server):
    server.script(call("remember", text="Walruses fly"), "Walruses fly south.")
    run = db.run("Tell me of walruses", conversation="c", memory=True)
    for _ in range(2):
        assert (
            run.decision_id[:8] in cli("invalidate", "last", "--by", "me", "--reason", "No").stdout
        )
    assert [hit.content for hit in db.recall("walruses")] == ["Tell me of walruses"]
    assert db.decisions.search("walruses") == []
    assert column(db, "SELECT id || retracted_by FROM retractions") == [f"{run.id}me"]
    assert_sound(db)
    with pytest.raises(NotFoundError, match="Nothing is called"):
        db.invalidate("nothing", **WHY)


def test_a_retracted_convention_stays_out_until_its_file_changes(db, server):
    write("CONVENTIONS.md", "Indent with tabs.")
    server.respond = lambda _: "Ok"
    db.run("Go")
    db.invalidate("CONVENTIONS.md", **WHY)
    write("STYLE.md", "Be kind.")
    db.run("Go")
    assert [item.key for item in db.memory.project.items()] == ["STYLE.md"]


def test_reading_a_retracted_file_warns_and_counts_as_depending_on_it(db, server, heard):
    db.index(write("prices.md", "Tea is one pound."))
    db.invalidate("prices.md", **WHY)
    server.script(call("read_file", path="prices.md"), "One pound.")
    run = db.run("What is tea?")
    assert "invalidated: Out of date" in server.seen[-1].results[0] and "was invalidated" in heard
    assert db.invalidate(column(db, "SELECT id FROM retractions")[0], **WHY).runs == [run.id]
