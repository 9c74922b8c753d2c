"""LangGraph's threads and items go along with a merge, and an item lasts while it is read."""

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from support import bytes_on_disk, cli, column
from support.billing import making

import agentdb
from agentdb.langgraph import Saver, Store
from agentdb.langgraph.values import CODEC

THREAD = {"configurable": {"thread_id": "t"}}
SECRET = "ghp_" + "Zx81Lq0vTn53Kd7RbW2mYc94HsPe6AuJf0Gi"


def graph_in(db):
    def reply(state):
        return {"messages": [("ai", interrupt("?") if said_in(state)[-1] == "Ask" else "Ok")]}

    builder = StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
    return builder.compile(Saver(db.for_user("ann")))


def said_in(state):
    return [message.content for message in state.get("messages", [])]


def say(db, *texts):
    for text in texts:
        graph_in(db).invoke({"messages": [text]}, THREAD)


def said(db):
    return said_in(graph_in(db).get_state(THREAD).values)


@pytest.fixture(autouse=True)
def one_key(monkeypatch):
    monkeypatch.setenv("AGENTDB_REDACTION_KEY", "5d" * 32)


@pytest.fixture
def old(open_db):
    return open_db(path="old.db")


@pytest.mark.parametrize("is_trimmed", [False, True])
def test_a_user_moves_and_the_graph_goes_on(db, old, is_trimmed):
    say(old, f"Quokka {SECRET}", "Ask")
    Store(old.for_user("ann")).put(("facts",), "pet", {"name": "Rex"})
    if is_trimmed:
        old.forget(matching="Quokka")
        Saver(old.for_user("ann")).prune(["t"])
    db.for_user("ann").remember("She is here already")
    before = said(old)
    old.snapshot("ann.db", user="ann")
    assert db.merge("ann.db", knowledge=True).threads == ["t"]
    assert db.merge("ann.db", knowledge=True).entries == 0
    graph_in(db).invoke(Command(resume="Yes"), THREAD)
    assert said(db) == [*before, "Yes"] and SECRET in before[0]
    assert Store(db.for_user("ann")).get(("facts",), "pet").value == {"name": "Rex"}
    Saver(db.for_user("ann")).prune(["t"])
    assert old.merge(db.path, knowledge=True).threads == ["t"] and said(old) == said(db)
    assert db.verify().valid and old.verify().valid


def test_a_thread_that_went_another_way_here_is_left_as_it_is(db, old):
    say(old, "Hi")
    db.merge("old.db", knowledge=True)
    say(db, "Here")
    assert db.merge("old.db", knowledge=True).diverged_threads == []
    say(old, "There")
    assert "Threads left out" in cli("merge", "old.db", "--knowledge", code=1).stdout
    assert said(db) == ["Hi", "Ok", "Here", "Ok"]


@pytest.mark.parametrize("how", ["matching", "delete", "user", "user, unseen"])
def test_what_was_removed_here_does_not_come_back_with_later_turns(db, old, how):
    say(old, "A quokka")
    db.for_user("ann").remember("She is here already")
    if "unseen" not in how:
        db.merge("old.db", knowledge=True)
    if how == "delete":
        Saver(db.for_user("ann")).delete_thread("t")
    else:
        db.forget(**{"matching": "quokka"} if how == "matching" else {"user": "ann"})
    before = said(db)
    say(old, "That quokka again")
    assert db.merge("old.db", knowledge=True).diverged_threads == ["t"]
    assert said(db) == before and b"quokka" not in bytes_on_disk()


def test_a_ttl_counts_from_the_last_read(open_db, clock):
    db = open_db(clock=clock)
    store, ann = Store(db), Store(db.for_user("ann"))
    for key in ("got", "found", "peeked", "left"):
        store.put((key,), key, {"token": SECRET}, ttl=10)
        clock.advance(seconds=1)
    first = store.get(("got",), "got", refresh_ttl=False)
    for _ in range(3):
        clock.advance(minutes=9)
        assert ann.search(("found",)) and ann.get(("got",), "got").dict() == first.dict()
        store.get(("peeked",), "peeked", refresh_ttl=False)
    length = db.verify().entries
    assert [item.key for item in store.search(())] == ["found", "got"]
    assert Store(open_db(clock=clock, readonly=True)).get(("got",), "got")
    assert db.verify().entries == length  # a read need not write each time
    clock.advance(minutes=12)
    assert store.search(()) == [] and db.prune().memories
    assert column(db, "SELECT key FROM memory_history") == []


def test_a_read_does_not_outrank_a_write_in_another_file(open_db, clock):
    db, old = open_db(clock=clock), open_db(path="old.db", clock=clock)
    for file, value in ((old, "stale"), (db, "fresh")):
        Store(file).put(("n",), "k", {"is": value}, ttl=10)
        clock.advance(minutes=1)
    Store(old).get(("n",), "k")
    db.merge("old.db", knowledge=True)
    assert Store(db).get(("n",), "k").value == {"is": "fresh"}


def test_an_item_that_was_read_still_goes_with_the_run_that_wrote_it(open_db, clock):
    def note() -> str:
        return str(Store(db).put(("n",), "k", {"pet": "quokka"}, ttl=10))

    db = open_db(clock=clock)
    run = db.run("Go", agent=agentdb.Agent("a", "Help.", tools=[note], model=making(("note", {}))))
    for _ in range(2):
        clock.advance(minutes=5)
        assert Store(db).get(("n",), "k")
    db.invalidate(run.id, by="me", reason="Wrong")
    assert Store(db).get(("n",), "k") is None
    db.forget(run.id)
    assert b"quokka" not in bytes_on_disk()


def test_and_keeps_the_rest_of_its_text_when_a_word_is_erased(open_db, clock):
    store = Store(db := open_db(clock=clock))
    store.put(("n",), "k", {"pets": "a quokka, a wombat and a cat"}, ttl=10)
    for word in ("quokka", "wombat"):
        clock.advance(minutes=6)
        assert store.get(("n",), "k") and db.forget(matching=word).complete
    assert store.get(("n",), "k").value == {"pets": "a [erased], a [erased] and a cat"}


def test_a_memoryview_comes_back_equal():
    for view in (memoryview(b"a\xffbc")[::2], memoryview(b""), memoryview(b"abcdefgh").cast("i")):
        assert CODEC.decode(CODEC.encode(view)) == view


@pytest.mark.parametrize("reads", [1, 3])
@pytest.mark.parametrize("how", ["key", "matching", "delete", "invalidate"])
def test_reads_in_another_file_do_not_bring_an_item_back(open_db, clock, how, reads):
    def item_in(file, **options):
        return Store(file.for_user("ann")).get(("n",), "k", **options)

    def read_there_and_merge():
        for _ in range(reads):
            clock.advance(minutes=6)
            assert item_in(old)
        db.merge("old.db", knowledge=True)

    db, old = open_db(clock=clock), open_db(path="old.db", clock=clock)
    Store(old.for_user("ann")).put(("n",), "k", {"pet": "a quokka"}, ttl=20)
    for _ in range(4):
        read_there_and_merge()
    assert item_in(db, refresh_ttl=False)
    ann = db.for_user("ann")
    {
        "key": lambda: ann.forget("k"),
        "matching": lambda: db.forget(matching="quokka"),
        "delete": lambda: Store(ann).delete(("n",), "k"),
        "invalidate": lambda: ann.invalidate("k", by="me", reason="Wrong"),
    }[how]()
    before = item_in(db, refresh_ttl=False)
    read_there_and_merge()
    assert item_in(db, refresh_ttl=False) == before
    assert how in ("delete", "invalidate") or b"quokka" not in bytes_on_disk()
    Store(old.for_user("ann")).put(("n",), "k", {"pet": "a cat"}, ttl=20)
    read_there_and_merge()
    assert item_in(db).value == {"pet": "a cat"} and db.verify().valid


def test_a_thread_of_an_erased_user_stays_out_under_another_key_too(open_db, monkeypatch):
    monkeypatch.delenv("AGENTDB_REDACTION_KEY")
    private = {"redaction": {"enabled": True, "rules": ["ann"]}}
    db, old = open_db(observability=private), open_db(path="old.db", observability=private)
    say(old, "Hi"), say(db, "Hello")
    db.forget(user="ann")
    say(old, "Again")
    assert db.merge("old.db", knowledge=True).diverged_threads == ["t"] and said(db) == []
