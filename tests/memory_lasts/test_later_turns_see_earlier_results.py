"""A later turn of a conversation sees the tool results of earlier ones."""

import pytest
from support import assert_sound, bytes_on_disk, results
from support.server import call

import agentdb


def look_up(order: str) -> str:
    return f"{order} has shipped" + " ." * 600


@pytest.fixture
def turn(server):
    def turn(db, order=None, **options):
        server.script(*([call("look_up", order=order)] if order else []), "Noted.")
        agent = agentdb.Agent("a", tools=[look_up])
        run = db.run("Well?", agent=agent, conversation="c", memory=False, **options)
        turn.shown = [result.split()[0] for result in server.seen[-1].results]
        return run

    return turn


def test_they_are_in_their_place_and_the_prompt_can_be_rebuilt(db, server, turn, open_db):
    turn(db, "A1")
    run = turn(db, "A2")
    roles = ["user", "assistant", "tool", "assistant", "user", "assistant", "tool"]
    assert [message["role"] for message in server.seen[-1].body["messages"]] == roles
    assert [message.role for message in db.prompt(run.id, 4).messages] == roles
    assert turn.shown == ["A1", "A2"]
    assert_sound(db)
    db.snapshot("copy.db", run=run.id)
    assert open_db(path="copy.db").replay(run.id).identical


def test_a_turn_that_was_never_answered_shows_what_it_did(db, server, turn):
    assert turn(db, "A1", budget_turns=1).status == "paused"
    turn(db)
    assert turn.shown == ["A1"]


@pytest.mark.parametrize(
    ("memory", "provider", "shown"),
    [
        ({"historyToolTokens": 0}, {}, []),
        ({"historyToolTokens": 1}, {}, ["A3"]),
        ({}, {"contextWindow": 3300}, ["[This", "[This", "A3"]),
    ],
)
def test_they_stay_within_the_limit_and_the_window(memory, provider, shown, open_db, server, turn):
    db = open_db(server.entry(**provider), memory=memory)
    for order in ("A1", "A2", "A3", None):
        assert turn(db, order).status == "completed"
    assert turn.shown == shown
    assert_sound(db)


def test_they_can_be_cited_until_their_source_is_retracted_or_erased(db, server):
    db.add_documents([{"id": "menu", "text": "Lapsang is served at four."}])
    server.script(call("search", query="served"), "Soon.", "At four [menu:1].", "Who knows.")
    db.run("When?", conversation="c")
    second = db.run("When exactly?", conversation="c")
    assert second.sources[0].verified
    assert second.id in db.invalidate("menu", by="ops", reason="Old").runs
    db.run("Sure?", conversation="c")
    assert "Lapsang" not in server.seen[-1].text
    db.forget("menu")
    assert b"lapsang" not in bytes_on_disk() and results(db)[second.id] == "unavailable"


def test_pruning_keeps_them_for_as_long_as_a_later_turn_needs_them(open_db, server, turn):
    db = open_db(server.entry(), observability={"retention": {"maxEntries": 1}})
    first, second = turn(db, "A1"), turn(db)
    assert results(db) == {first.id: "identical", second.id: "identical"}
    server.script("Hi.")
    db.run("Something else")
    assert results(db)[first.id] == "unavailable"


def test_local_searches_again_in_each_turn(db):
    db.add_documents([{"id": "a", "text": "Tea is at four."}, {"id": "b", "text": "Soup is hot."}])
    db.run("When is tea?", conversation="c", provider="local")
    assert "Soup" in db.run("How is the soup?", conversation="c", provider="local").answer
