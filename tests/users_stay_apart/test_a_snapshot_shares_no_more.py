from contextlib import closing

import apsw
import pytest
from msgspec.structs import replace
from support import assert_sound, bytes_on_disk, cli, cli_json, column, configure, results, write
from support.server import Say, call

from agentdb.errors import StoreError, UsageError


def test_a_snapshot_of_one_run_holds_nothing_of_the_others(open_db, server):
    db = open_db(server.entry(), models=True)
    db.add_documents(["Quokkas smile"])
    db.graph.add_edge("quokka", "eats", "leaves")
    db.add_messages("c", [{"content": "Earlier words"}])
    server.script(call("remember", text="A quokka bit me"), "Quokka noted.")
    other = db.run(
        "Tell me of the quokka", agent="architect", tools=[], conversation="other", memory=True
    )
    server.script(
        call("delegate", agent="auditor", task="Count the invoices"),
        "Three.",
        "Three invoices.",
        "Trois.",
    )
    parent = db.run("How many invoices?", conversation="c", memory=False)
    fork = db.fork(parent.id, 4)
    made = cli_json("snapshot", "one.db", "--run", "last")
    assert made["valid"] and b"quokka" not in bytes_on_disk("one.db")
    assert other.id.encode() not in bytes_on_disk("one.db")
    assert {(item["kind"], item["preview"]) for item in made["included"]} == {
        ("run", "How many invoices?"),
        ("message", "Earlier words"),
    }
    assert b"three invoices" not in bytes_on_disk("one.db")  # the fork was never shown that
    copy = open_db(path="one.db")
    assert results(copy) == {parent.id: "identical", fork.id: "identical"}
    assert copy.replay(fork.id).runs[0].answer == "Trois."
    assert [(run["status"], run["origin"]) for run in copy.runs()] == [
        (status, column(db, "SELECT id FROM entries")[0]) for status in ("completed", "partial")
    ]
    assert column(copy, "SELECT head FROM bases") == [db.verify().head]
    assert copy.verify(against=db.path).compared_runs == 2
    with pytest.raises(UsageError, match="only the start"):
        copy.resume(parent.id)


def test_a_users_export_holds_nothing_of_anyone_else_not_even_counts(db, open_db):
    def export(name):
        db.snapshot(name, user="ann")
        return open_db(path=name, readonly=True)

    db.add_documents([{"id": "terms", "text": "Refunds take a week.\n\n" + "Other words. " * 999}])
    ann = db.for_user("ann")
    ann.remember("Ann lives in Leeds", key="home")
    ann.remember("Ann lives in York", key="home")
    run = ann.run("How long do refunds take?", conversation="c", provider="local")
    before = export("before.db")
    others = [db.for_user("bob").run(f"Bob asks {n}", provider="local").id for n in range(20)]
    ann.feedback(run.id, 0.5)
    after = export("after.db")
    assert after.verify().entries == before.verify().entries + 1
    data = bytes_on_disk("after.db")
    assert b"bob" not in data and not any(id.encode() in data for id in others)
    assert column(after, "SELECT count(*) FROM document_versions") == [0]
    assert column(after, "SELECT content FROM memories WHERE key = 'home'") == ["Ann lives in York"]
    assert [m.content for m in after.for_user("ann").memory.messages("c")] == [
        m.content for m in ann.memory.messages("c")
    ]
    assert_sound(after)
    with pytest.raises(UsageError, match="user is None"):
        db.snapshot("all.db", user=None)


def test_a_shared_child_run_lists_its_user_and_its_parents_task(db, server):
    configure()
    server.script(call("delegate", agent="auditor", task="Count them"), "Three.", "Three it is.")
    parent = db.for_user("ann").run("How many invoices has Acme?", memory=False)
    (child,) = column(db, "SELECT id FROM runs WHERE parent_run = ?", parent.id)
    listed = {(item.kind, item.preview) for item in db.snapshot("child.db", run=child).included}
    assert listed == {("user", "ann"), ("run", "How many invoices has Acme?")}
    assert "Three." in cli("replay", "--db", "child.db").stdout


def test_a_later_turn_goes_with_what_it_was_shown_of_the_earlier_and_no_more(db, server, open_db):
    thinking = Say(calls=[("list_files", {"glob": "*.none"})], thinking="A private thought")
    server.script(thinking, "None.", "Still none.")
    first = db.run("Any files?", conversation="c")
    second = db.run("And now?", conversation="c")
    included = db.snapshot("one.db", run=second.id).included
    assert {"message", "model", "tool"} <= {item.kind for item in included}
    copy = open_db(path="one.db")
    assert b"private thought" not in bytes_on_disk("one.db")
    assert column(copy, "SELECT DISTINCT run_id FROM model_calls") == [second.id]
    assert copy.prompt(second.id, 2) == db.prompt(second.id, 2)
    assert copy.verify(against=db.path).valid
    assert copy.merge(db.path).runs == [first.id]
    assert_sound(copy)
    copy.forget(first.id, derived=True)
    assert b"any files" not in bytes_on_disk("one.db")


def test_an_edited_run_is_not_shared_under_a_new_chain(db):
    run = db.run("Name a colour", provider="local")
    with closing(apsw.Connection(str(db.path))) as connection:
        connection.execute("UPDATE payloads SET body = replace(body, 'colour', 'flower')")
    with pytest.raises(StoreError, match="does not verify"):
        db.snapshot("one.db", run=run.id)


@pytest.mark.parametrize("forgery", ["answer", "cost", "step", "origin"])
def test_a_forgery_with_a_sound_chain_fails_against_the_original(forgery, db, server, open_db):
    server.script(call("list_files"), "Blue.")
    run = db.run("Name a colour")
    db.snapshot("one.db", run=run.id)
    assert "1 run" in cli("verify", "one.db", "--against", db.path).stdout
    forged, shared = open_db(path="forged.db")._journal, open_db(path="one.db")._journal
    for entry in shared.fetch(range(2, shared.length() + 1)):
        if entry.kind == "outcome" and forgery in ("answer", "origin"):
            entry = replace(entry, body=replace(entry.body, answer="Red."))
        elif entry.kind == "model" and forgery == "cost":
            entry = replace(entry, facts=replace(entry.facts, cost_usd=99.0))
        elif entry.kind == "tool" and forgery == "step":
            entry = replace(entry, run_id=None, step=None, origin=None)
        forged.copy(replace(entry, origin=None) if forgery == "origin" else entry)
    assert cli_json("verify", "forged.db")["valid"]
    assert "BROKEN" in cli("verify", "forged.db", "--against", db.path, code=1).stdout
    assert "nothing that came from" in db.verify(against=open_db(path="other.db").path).reason


def test_a_path_in_a_received_file_is_never_followed(open_db, tmp_path):
    from agentdb.host.settings import Chunking
    from agentdb.search.readers import Document

    write(tmp_path / "private.txt", "swordfish")
    write("docs/.secret", "swordfish")
    db = open_db()
    planted = [
        Document(name, "harmless", origin=name)
        for name in ("docs/../../private.txt", "docs/.secret")
    ]
    db._core.knowledge.library.put(planted, "default", Chunking())
    db.index("docs")
    assert b"swordfish" not in bytes_on_disk()


def test_text_in_a_received_file_cannot_drive_the_terminal(history):
    db, _ = history
    db.snapshot("received.db")
    connection = apsw.Connection("received.db")
    connection.execute(
        "UPDATE entries SET name = name || char(27) || '[2J' WHERE kind IN ('run', 'tool')"
    )
    connection.close()
    for command in (["runs"], ["trace", "last"], ["sql", "SELECT * FROM tool_calls"]):
        said = cli(*command, "--db", "received.db").stdout
        assert "\x1b" not in said and "\\x1b[2J" in said


def test_each_kind_of_run_replays_once_it_is_shared(history, open_db):
    db, runs = history
    for name, run in runs.items():
        db.snapshot(f"{name}.db", run=run.id)
        copy = open_db(path=f"{name}.db", readonly=True)
        assert results(copy)[run.id] == results(db)[run.id]
        assert copy.verify(against=db.path).valid, name
        for command in ("trace", "explain", "why")[: 2 + (run.status != "paused")]:
            getattr(copy, command)(run.id)
    assert "Thirty days" in cli("replay", "--db", "cited.db").stdout


@pytest.mark.parametrize("what", ["memory", "message"])
def test_metadata_that_the_model_was_not_shown_is_not_shared(what, db, server):
    server.script("At nine")
    text, metadata = "The gate opens at nine", {"told_by": "Zorblat"}
    if what == "memory":
        db.remember(text, metadata=metadata)
    else:
        db.add_messages("chat", [{"content": text, "metadata": metadata}])
    db.snapshot("shared.db", run=db.run("When does the gate open?", conversation="chat").id)
    assert text in server.seen[-1].text and b"zorblat" not in bytes_on_disk("shared.db")


def test_the_instruction_of_a_fork_that_it_was_forked_from_is_listed(db, server):
    server.respond = lambda request: "Done" if request.results else call("list_files")
    first = db.fork(db.run("Go", memory=False).id, 3, instruction="Tell Zorblat")
    shared = db.snapshot("shared.db", run=db.fork(first.id, 1).id)
    assert "Zorblat" in repr(shared.included)
