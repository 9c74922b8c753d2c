"""A user's handle."""

import json

import pytest
from support import assert_sound, bytes_on_disk, cli, cli_json, column, configure, write
from support.server import call

from agentdb.errors import NotFoundError, UsageError


def test_their_key_hides_a_shared_one_and_cannot_change_it(db):
    ann = db.for_user("ann")
    shared = db.remember("Tea", key="drink")
    db.add_documents([{"id": "menu", "text": "Tea is free"}])
    assert not ann.memory.long_term.delete("drink") and not ann.remove_documents("menu")
    for change in (ann.forget, lambda id: ann.invalidate(id, by="ann", reason="No")):
        with pytest.raises(NotFoundError, match="is shared"):
            change(shared.id)
    ann.remember("Iced tea", key="drink")
    ann.add_documents([{"id": "menu", "text": "Tea is dear"}])
    for handle, found in ((ann, ["Iced tea", "Tea is dear"]), (db, ["Tea", "Tea is free"])):
        assert [hit.content for hit in handle.recall("tea") + handle.search("tea")] == found
    assert ann.memory.long_term.delete("drink") and ann.memory.long_term.get("drink") == "Tea"


def test_another_users_run_is_not_found_and_goes_on_as_theirs(db, server):
    server.script(call("list_files"), call("remember", text="Ann likes tea"), "Done.")
    run = db.for_user("ann").run("Go", budget_turns=1)
    for id in (run.id, "last"):
        with pytest.raises(NotFoundError):
            db.for_user("bob").resume(id)
    with pytest.raises(NotFoundError, match="no other user"):
        db.for_user("bob").for_user("ann")
    db.resume(run.id)
    assert column(db, "SELECT DISTINCT user FROM memories") == ["ann"]
    assert [len(handle.status()) for handle in (db, db.for_user("ann"), db.for_user("bob"))] == [
        1,
        1,
        0,
    ]
    assert_sound(db)


@pytest.mark.parametrize("name", ["", " ", None, 7, "a\nb"])
def test_a_name_that_is_none_is_refused(name, db):
    with pytest.raises(UsageError, match="user's name"):
        db.for_user(name)


def test_erasing_one_conversation_takes_nothing_of_another_user(db, server):
    server.respond = lambda _: "The lapsang is ready."
    runs = [
        db.for_user(name).run("Is the lapsang ready?", conversation="c") for name in ("ann", "bob")
    ]
    with pytest.raises(NotFoundError, match="name that user"):
        db.forget(conversation="c")
    assert db.forget(conversation="c", user="ann").unreplayable_runs == [runs[0].id]
    assert db.for_user("ann").forget(matching="lapsang").erased == 0
    assert (
        db.replay(runs[1].id).identical and column(db, "SELECT user FROM messages") == ["bob"] * 2
    )


def test_a_word_erased_from_all_leaves_each_rest_with_its_user(db):
    for name in ("ann", "bob"):
        db.for_user(name).add_documents([{"id": "d", "text": f"Zorblat met {name}"}])
        db.for_user(name).add_messages("c", [{"content": f"Zorblat met {name}"}])
    db.forget(matching="zorblat")
    assert b"zorblat" not in bytes_on_disk() and db.search("met") == db.recall("met") == []
    assert [hit.content for hit in db.for_user("ann").search("met")] == ["[erased] met ann"]
    assert db.forget(matching="bob").names == ["bob"]


def test_an_erased_user_starts_afresh_even_through_an_old_handle(open_db):
    ann = open_db().for_user("ann@shop.test")
    ann.remember("Old")
    redacting = open_db(observability={"redaction": {"enabled": True}})
    with pytest.raises(NotFoundError, match='no user "nobody"'):
        redacting.forget(user=["ann@shop.test", "nobody"])
    redacting.forget(user="ann@shop.test")
    assert b"shop.test" not in bytes_on_disk()
    ann.remember("New")
    assert redacting.sql("SELECT user, content FROM memories") == [
        {"user": "ann@shop.test", "content": "New"}
    ]


def test_indexed_files_are_theirs_and_leave_no_trace(db):
    write("zorblat/notes.md", "# Notes\nTea")
    db.for_user("ann").index("zorblat")
    assert db.index("zorblat").added == 1 and db.for_user("ann").index("zorblat").unchanged == 1
    db.forget("zorblat/notes.md")
    assert column(db, "SELECT user FROM documents") == ["ann"]
    db.forget(user="ann")
    assert b"zorblat" not in bytes_on_disk()
    assert column(db, "SELECT key FROM cache_info WHERE key GLOB 'folder *'") == []


def test_others_texts_do_not_change_a_users_ranking(open_db):
    def ranking(crowd):
        db = open_db(path=f"{crowd}.db")
        db.for_user("bob").add_documents([f"rare tea {n}" for n in range(crowd)] or ["other"])
        texts = ["rare bird", "tea tea tea", *(f"tea cup{n}" for n in range(8))]
        db.for_user("ann").add_documents(texts)
        return [hit.content for hit in db.for_user("ann").search("rare teas", 2)]

    assert ranking(0) == ranking(300) == ["rare bird", "tea tea tea"]


def test_the_commands_know_users(server):
    configure(server.entry())
    server.respond = lambda request: request.system.partition("fact, ")[2][:40] or "Nothing"
    cli("remember", "Ann drinks lapsang", "--user", "ann")
    lines = [{"id": "1", "task": "Who drinks lapsang?", "user": user} for user in ("ann", 7)]
    write("tasks.jsonl", "\n".join(map(json.dumps, lines)))
    for _ in range(2):
        cli("batch", "tasks.jsonl")
    answers = {row["user"]: row["answer"] for row in cli_json("runs")}
    assert "Ann drinks" in answers["ann"] and answers["7"] == "Nothing" and len(server.seen) == 2
    assert len(cli_json("runs", "--user", "7")) == 1 and cli_json("recall", "lapsang") == []
    cli("snapshot", "seven.db", "--user", "7")
    assert b"ann drinks" not in bytes_on_disk("seven.db")
    cli("remember", "Lost", "--user", "", code=2)
    cli("forget", "--user", "ann", "--user", "7", "--yes")
    assert b"lapsang" not in bytes_on_disk() and cli_json("verify")["valid"]


def test_no_users_is_not_everybody_and_two_are_not_one(db):
    db.for_user("\u5c71\u7530\u3000\u592a\u90ce").remember("An apple")
    with pytest.raises(UsageError, match="empty"):
        db.forget(user=[], matching="apple")
    assert "one user" in cli("snapshot", "s.db", "--user", "a", "--user", "b", code=2).stderr


def test_a_burst_is_one_users_runs(open_db, server):
    db = open_db(server.entry(), observability={"alerts": {"burstThreshold": 2}})
    server.respond = lambda _: "Yes"
    for name in ("ann", "ann", "bob", "ann"):
        db.for_user(name).run("Go")
    assert len(db.for_user("ann").alerts()) == 1 and db.for_user("bob").alerts() == []
