"""Where merging meets erasure, retraction, pruning and redaction."""

import json

import pytest
from support import assert_sound, bytes_on_disk, results
from support.server import call

STEM = b"zorblat"
GATE = "The gate code is 4711"


@pytest.fixture
def other(open_db, server):
    return open_db(server.entry(), path="other.db")


@pytest.fixture
def copy_of(open_db, server):
    def copy_of(db):
        db.snapshot("copy.db")
        return open_db(server.entry(), path="copy.db")

    return copy_of


@pytest.mark.parametrize("how", ["matching", "id", "user", "conversation"])
def test_what_another_erasure_left_of_a_task_does_not_bring_it_back(how, db, server, copy_of):
    server.respond = lambda _: "Noted"
    run = db.for_user("ann").run("Zorblat has diabetes, call 555 0134", conversation="chat")
    copy = copy_of(db)
    copy.forget(matching="555 0134")
    name = {"matching": "Zorblat", "id": run.id, "user": "ann", "conversation": "chat"}[how]
    assert db.forget(**{"user": "ann", how: name}, derived=True).complete
    db.merge(copy.path)
    assert STEM not in bytes_on_disk()


def test_another_files_cut_changes_nothing_that_is_current_here(db, server, copy_of):
    server.script("Noted", call("search", query="gate code"), "Noted")
    db.remember(GATE, key="gate")
    db.add_documents([GATE])
    run = db.run("Is 4711 right?", memory=False)
    copy = copy_of(db)
    copy.forget(matching="4711")
    later = copy.run("What is the gate code?")
    db.merge(copy.path)
    assert db.memory.long_term.get("gate") == db.search("gate")[0].content == GATE
    assert db.trace(run.id).task == "Is 4711 right?" and results(db)[later.id] == "identical"


@pytest.mark.parametrize("as_history", [False, True])
@pytest.mark.parametrize("what", ["memory", "document", "message"])
def test_after_the_same_cut_in_both_files_later_runs_come_whole(
    what, as_history, db, other, server
):
    text = "The depot opens at nine, says Zorblat"
    {
        "memory": lambda: other.remember(text),
        "document": lambda: other.add_documents([text]),
        "message": lambda: other.add_messages("chat", [{"content": text}]),
    }[what]()

    def ask():
        server.script(call("search", query="depot"), "At nine")
        return other.run("When does the depot open?", conversation="chat")

    if as_history:
        ask()
    db.merge(other.path, knowledge=not as_history)
    for file in (db, other):
        file.forget(matching="Zorblat", derived=True)
    run = ask()
    assert "says [erased]" in server.seen[-1].text
    assert not db.merge(other.path).kept_out and results(db)[run.id] == "identical"
    assert STEM not in bytes_on_disk() and db.verify().valid


@pytest.mark.parametrize("via", ["whole", "shared, then whole"])
@pytest.mark.parametrize("what", ["key", "document", "conversation", "user", "matching"])
def test_what_was_merged_is_erased_and_stays_out(what, via, db, other, server):
    ann, text = other.for_user("ann"), "The patient is Zorblat"
    if what == "document":
        ann.add_documents([{"id": "chart", "text": text}])
    elif what == "conversation":
        ann.add_messages("chat", [{"content": text}])
    else:
        ann.remember(text, key="chart")
    server.script(call("search", query="patient"), "Zorblat")
    run = ann.run("Who is the patient?", conversation="chat" if what == "conversation" else None)
    if via != "whole":
        other.snapshot("shared.db", run=run.id)
        db.merge("shared.db")
    db.merge(other.path, knowledge=via != "whole")
    names = {"conversation": {what: "chat"}, "user": {}, "matching": {what: "Zorblat"}}
    db.forget(**names.get(what, {"id": "chart"}), user="ann", derived=True)
    assert STEM not in bytes_on_disk()
    db.merge(other.path, knowledge=True)
    assert STEM not in bytes_on_disk() and db.verify().valid


def test_a_text_erased_from_a_shared_run_keeps_its_source_out(db, other, server):
    server.script("Perhaps")
    other.remember("Zorblat is ill")
    other.snapshot("shared.db", run=other.run("Is Zorblat ill?").id)
    db.merge("shared.db")
    assert db.forget(matching="Zorblat", derived=True).complete
    db.merge(other.path)
    assert STEM not in bytes_on_disk()


def test_a_shared_run_does_not_bring_passages_of_an_erased_document(db, other, server):
    for file in (db, other):
        file.add_documents([{"id": "chart", "text": "The patient is Zorblat"}])
    server.script(call("search", query="patient"), "Zorblat")
    other.snapshot("shared.db", run=other.run("Who?").id)
    db.forget("chart")
    assert db.merge("shared.db").kept_out and STEM not in bytes_on_disk()


def test_a_fork_of_a_pruned_run_does_not_bring_back_what_that_was_shown(
    db, open_db, server, copy_of
):
    server.script("I will not say", "Zorblat", "Fine")
    db.remember("The patient is Zorblat", key="patient")
    run = db.run("Who is the patient?")
    copy = copy_of(db)
    assert copy.fork(run.id, 2, instruction="Say it").answer == "Zorblat"
    db.run("Another thing", memory=False)
    open_db(observability={"retention": {"maxEntries": 1}}).prune()
    assert db.forget("patient", derived=True).complete
    db.merge(copy.path)
    assert STEM not in bytes_on_disk()


def test_a_distilled_fact_goes_with_its_merged_conversation(db, other, server):
    other.add_messages("chat", [{"content": "I am allergic to Zorblat"}])
    server.script(json.dumps({"facts": [{"text": "Allergic to Zorblat", "messages": [1]}]}))
    other.distill("chat")
    db.merge(other.path, knowledge=True)
    assert_sound(db)
    assert db.forget(conversation="chat").complete and STEM not in bytes_on_disk()


@pytest.mark.parametrize("how", ["invalidate", "delete"])
def test_a_memory_that_ended_here_is_not_revived_by_its_way_back(how, db, other):
    memory = db.remember(GATE, key="gate")
    other.merge(db.path, knowledge=True)
    if how == "invalidate":
        db.invalidate(memory.id, by="ops", reason="wrong")
    else:
        db.memory.long_term.delete("gate")
    db.merge(other.path, knowledge=True)
    assert db.memory.long_term.get("gate") is None


@pytest.mark.parametrize("what", ["memory", "run"])
def test_history_that_was_retracted_here_does_not_become_current(what, db, other, server):
    server.script(call("remember", text=GATE, key="gate"), "Kept")
    run = other.run("Keep the gate code", grants=["remember"])
    db.merge(other.path)
    id = run.id if what == "run" else other.memory.long_term.items()[0].id
    db.invalidate(id, by="ops", reason="wrong")
    db.merge(other.path, knowledge=True)
    assert db.memory.long_term.get("gate") is None


def test_a_run_that_a_copy_retracted_can_be_retracted_here(db, server, copy_of):
    server.script(call("remember", text=GATE, key="gate"), "Kept")
    run = db.run("Keep the gate code", grants=["remember"])
    copy = copy_of(db)
    copy.invalidate(run.id, by="ops", reason="wrong")
    db.merge(copy.path)
    assert db.memory.long_term.get("gate") == GATE
    db.invalidate(run.id, by="ops", reason="wrong")
    assert not db.recall("gate code")
