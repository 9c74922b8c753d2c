"""LangGraph's checkpointer and store."""

import asyncio
import enum
import json
import operator
import re
import subprocess
import sys
import threading
import time
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict
from zoneinfo import ZoneInfo

import pydantic
import pydantic.v1
import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Send, interrupt
from support import QUICK_PYTHON, bytes_on_disk, column, write

from agentdb.errors import UsageError
from agentdb.langgraph import Saver, Store
from agentdb.langgraph.values import CODEC

THREAD = {"configurable": {"thread_id": "t"}}
SECRET = "ghp_" + "Zx81Lq0vTn53Kd7RbW2mYc94HsPe6AuJf0Gi"


def graph_of(db, node, state=MessagesState):
    return StateGraph(state).add_node("node", node).add_edge(START, "node").compile(Saver(db))


def echo(db):
    return graph_of(db, lambda state: {"messages": [AIMessage(f"Turn {len(state['messages'])}")]})


def said(graph, config=THREAD):
    return [message.content for message in graph.get_state(config).values.get("messages", [])]


def test_it_conforms(open_db):
    @checkpointer_test(name="agentdb")
    async def saver():
        db = open_db(path=":memory:")
        yield Saver(db)
        assert db.verify().valid

    results = asyncio.run(validate(saver)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81


REFUNDS = """
import sys, agentdb
from typing import TypedDict
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from agentdb.langgraph import Saver

class State(TypedDict):
    cents: int
    verdict: str

def quote(state):
    print("quoting")
    return {"cents": 500}

def ask(state):
    return {"verdict": interrupt({"cents": state["cents"]})}

graph = StateGraph(State).add_sequence([quote, ask]).add_edge(START, "quote")
graph, config = graph.compile(Saver(agentdb.open())), {"configurable": {"thread_id": 7}}
if sys.argv[1] == "start":
    print(graph.invoke({"cents": 0}, config)["__interrupt__"][0].value)
elif sys.argv[1] == "resume":
    print(graph.get_state(config).interrupts[0].value, graph.invoke(Command(resume="yes"), config))
else:
    past = next(s for s in graph.get_state_history(config) if s.next == ("ask",))
    graph.invoke(None, graph.update_state(past.config, {"cents": 9}))
    print(graph.invoke(Command(resume="no"), config), graph.get_state(past.config).values)
"""


def test_a_graph_interrupts_resumes_in_a_new_process_and_travels_in_time():
    def run(word):
        return subprocess.check_output([*QUICK_PYTHON, write("graph.py", REFUNDS), word], text=True)

    assert run("start") == "quoting\n{'cents': 500}\n"
    assert run("resume") == "{'cents': 500} {'cents': 500, 'verdict': 'yes'}\n"
    assert run("travel") == "{'cents': 9, 'verdict': 'no'} {'cents': 500}\n"


def test_sends_errors_and_async_graphs(db):
    class State(TypedDict):
        done: Annotated[list, operator.add]

    async def work(number):
        calls.append(number)
        if calls.count(2) == 1 and number == 2:
            await asyncio.sleep(0.2)
            raise KeyError("busy")
        return {"done": [number]}

    calls, builder = [], StateGraph(State).add_node("work", work)
    builder.add_conditional_edges(START, lambda _: [Send("work", n) for n in range(3)])
    with pytest.raises(KeyError):
        asyncio.run(builder.compile(Saver(db)).ainvoke({"done": []}, THREAD))
    graph = builder.compile(Saver(db))
    assert isinstance(graph.get_state(THREAD).tasks[2].error, KeyError)
    assert asyncio.run(graph.ainvoke(None, THREAD)) == {"done": [0, 1, 2]} and len(calls) == 4


def test_a_list_is_stored_by_what_was_added_however_it_changes(db):
    def edit(state):
        first, last = state["messages"][0], state["messages"][-1]
        if last.content == "edit":
            first.content = "Edited in place"
        return {"messages": [RemoveMessage(first.id)] if last.content == "drop" else [last]}

    graph = graph_of(db, edit)
    for text in ["First", "Second", "edit", "More", "drop", "Last"]:
        result = graph.invoke({"messages": [text]}, THREAD)
        assert echo(db).get_state(THREAD).values == graph.get_state(THREAD).values == result
    assert said(graph) == ["Second", "edit", "More", "drop", "Last"]
    sql = "SELECT data ->> '$[0].content' FROM thread_values WHERE keeps = 4 AND data != '[]'"
    assert column(db, sql) == ["drop", "Last"]


@pytest.mark.parametrize("how", ["prune", "copy"])
def test_what_stays_needs_nothing_that_goes(how, db):
    graph = echo(db)
    for text in "abc":
        graph.invoke({"messages": [text]}, THREAD)
    before, config = said(graph), THREAD
    if how == "prune":
        graph.checkpointer.prune(["t"])
        assert len(db.sql("SELECT * FROM thread_checkpoints")) == 1
    else:
        graph.checkpointer.copy_thread("t", "u")
        db.forget(conversation="t")
        assert said(graph) == []
        config = {"configurable": {"thread_id": "u"}}
    graph.invoke({"messages": ["d"]}, config)
    assert said(echo(db), config) == [*before, "d", "Turn 7"] and db.verify().valid


def test_threads_are_their_users_and_go_on_after_an_erasure(db):
    ann, bob = echo(db.for_user("ann")), echo(db.for_user("bob"))
    for text in ("I am Zorblat, of Quillon", f"My key is {SECRET}"):
        ann.invoke({"messages": [text]}, THREAD)
    bob.invoke({"messages": ["Hello"]}, THREAD)
    assert f"My key is {SECRET}" in said(ann) and SECRET.lower().encode() not in bytes_on_disk()
    assert said(echo(db)) == [] and len(list(bob.checkpointer.list(None))) == 3
    for word in ("zorblat", "quillon"):
        assert db.forget(matching=word).complete and word.encode() not in bytes_on_disk()
    ann.invoke({"messages": ["More"]}, THREAD)
    assert said(ann)[:2] == ["I am [erased], of [erased]", "Turn 1"] and len(said(ann)) == 6
    assert db.snapshot("bob.db", user="bob").valid and b"my key" not in bytes_on_disk("bob.db")
    db.forget(user="ann")
    assert said(ann) == [] and said(bob) == ["Hello", "Turn 1"]
    assert db.forget(matching="branch:to:node").erased == 0 and db.verify().valid


class Colour(enum.Enum):
    RED = 1


class Pair(NamedTuple):
    left: object
    right: object = None


@dataclass(frozen=True, slots=True)
class Box:
    content: object


class Order(pydantic.BaseModel, extra="allow"):
    item: object
    notes: list = []
    size: int = 3


simple = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary()),
    *(st.dates(), st.times(), st.timedeltas(), st.uuids(), st.decimals(allow_nan=False)),
    st.datetimes(timezones=st.sampled_from([None, ZoneInfo("Europe/Oslo")])),
    st.sampled_from(["$type", Colour.RED, Path("a/b")]),
)
values = st.recursive(
    simple,
    lambda inner: st.one_of(
        *(st.lists(inner), st.tuples(inner), st.sets(simple), st.dictionaries(simple, inner)),
        *(inner.map(Pair), inner.map(Box), inner.map(lambda item: Order(item=item, more=item))),
        *(st.lists(inner).map(deque), inner.map(lambda item: OrderedDict(a=item))),
        inner.map(lambda item: defaultdict(list, a=item)),
    ),
    max_leaves=6,
)


@given(values)
def test_a_value_comes_back_equal(value):
    back = CODEC.decode(json.loads(json.dumps(CODEC.encode(value), allow_nan=False)))
    assert back == value and type(back) is type(value)


def test_what_would_not_is_refused_and_a_row_runs_nothing(db):
    class State(TypedDict):
        held: object

    with pytest.raises(UsageError, match='channel "held" was not written: a lock'):
        graph_of(db, lambda _: {"held": threading.Lock()}, State).invoke({"held": 1}, THREAD)
    for name in ("subprocess:Popen", "os:system", "this:s", "builtins:eval"):
        with pytest.raises(UsageError, match=name):
            CODEC.decode({"$type": name, "args": "true"})
    assert "this" not in sys.modules


def test_the_store_answers_as_langgraphs_own_does(db):
    def answers(store):
        for n, namespace in enumerate([("a",), ("a", "b"), ("a", "b", "c"), ("a-", "b"), ("ab",)]):
            store.put(namespace, "k", {"n": n, "at": datetime.min, "deep": {"odd": n % 2}})  # noqa: DTZ901
        store.put(("a",), "k", {"n": 9, "deep": {}})
        store.put(("ab",), "kept", {"n": 0, "deep": {}})
        store.delete(("ab",), "k")
        filters = [None, {"n": {"$gte": 2}}, {"deep": {"odd": 1}}, {"n": {"$ne": 9}}]
        searches = (store.search(p, filter=f) for p in [(), ("a",), ("a", "b")] for f in filters)
        options = [{}, {"max_depth": 1}, {"prefix": ("*", "b")}, {"suffix": ("b",)}, {"offset": 2}]
        return [
            [sorted((item.namespace, repr(item.value)) for item in found) for found in searches],
            [store.list_namespaces(**each) for each in options],
            [store.get(("ab",), "k"), asyncio.run(store.aget(("a",), "k")).value],
        ]

    assert answers(Store(db)) == answers(InMemoryStore())


def test_items_are_found_by_meaning_are_their_users_and_expire(open_db, clock):
    db = open_db(models=True, clock=clock)
    ann, shared = Store(db.for_user("ann")), Store(db)
    for key, text in enumerate(["I love pizza", "My bicycle is blue", "I work as a nurse"]):
        ann.put(("facts",), key, {"text": text})
    ann.put(("facts",), "pin", {"text": "Food is 4711"}, index=False, ttl=5)
    found = ann.search(("facts",), query="What do I like to eat?")
    assert (found[0].key, found[-1].key, found[-1].score) == ("0", "pin", None)
    assert shared.search(()) == [] and db.for_user("ann").recall("pizza") == []
    clock.advance(minutes=6)
    assert ann.get(("facts",), "pin") is None and db.prune().memories == 1
    assert db.forget(matching="pizza").complete and b"pizza" not in bytes_on_disk()
    assert ann.get(("facts",), "0").value == {"text": "I love [erased]"} and db.verify().valid


class Holder(TypedDict):
    held: object


def test_an_item_that_only_compares_equal_is_stored_anew(db):
    graph = graph_of(db, lambda _: {}, Holder)
    for item in ({"ok": 1}, {"ok": True}, {"a": 1, "b": 2}, {"b": 2, "a": 1}):
        graph.invoke({"held": [item]}, THREAD)
        assert repr(graph.get_state(THREAD).values) == repr({"held": [item]})


def test_typed_values_are_erased_and_the_thread_goes_on(db):
    graph, name = graph_of(db, lambda _: {}, Holder), "Zeld\u00e4"
    kept = [re.I | re.M, pydantic.HttpUrl("https://example.org/")]
    graph.invoke({"held": [date(1985, 3, 2), name.encode() + b"\xff", *kept]}, THREAD)
    for text in ("1985-03-02", name):
        db.forget(matching=text)
    assert graph.get_state(THREAD).values == {"held": ["[erased]", b"[erased]\xff", *kept]}
    assert db.forget(matching="RegexFlag").erased == 0


def test_a_running_graph_does_not_write_erased_text_again(db):
    echo(db).invoke({"messages": ["I am Ottokar"]}, THREAD)
    erasing = graph_of(db, lambda _: db.forget(matching="ottokar") and {"messages": ["Done"]})
    with pytest.raises(UsageError, match="erased while"):
        erasing.invoke({"messages": ["Go"]}, THREAD, durability="sync")
    assert b"ottokar" not in bytes_on_disk()
    assert echo(db).invoke({"messages": ["On"]}, THREAD)["messages"][0].content == "I am [erased]"


def test_what_langgraphs_own_saver_takes_comes_back_equal(open_db):
    class State(TypedDict):
        values: list

    class Old(pydantic.v1.BaseModel):
        key: pydantic.v1.SecretStr
        tries: int = 3

    (store := Store(db := open_db())).put(("notes",), "k", {"text": "Hello"})
    values = [
        *(store.search(("notes",)), store.get(("notes",), "k")),
        *(pydantic.SecretStr("quokka one"), pydantic.SecretBytes(b"quokka two")),
        *(ip_address("8.8.4.4"), ip_address("2001:db8::1"), ip_network("10.0.0.0/8")),
        Old(key="quokka three"),
    ]
    graph_of(db, lambda _: {"values": values}, State).invoke({"values": []}, THREAD)
    kept = graph_of(db, lambda _: {}, State).get_state(THREAD).values["values"]
    assert kept == values and list(map(type, kept)) == list(map(type, values))
    assert kept[-1].__fields_set__ == {"key"} and b"quokka" not in bytes_on_disk()


class Steps(TypedDict):
    done: Annotated[list, operator.add]


def _graph_that(ends):
    def work(state):
        return {"done": [len(state["done"])]}

    def slowly(state):
        time.sleep(0.02)
        return work(state)

    def fail(state):
        raise ZeroDivisionError

    last = {"asks": lambda state: interrupt("May I?"), "fails": fail}.get(ends.split()[0], work)
    if "subgraph" in ends:
        last = StateGraph(Steps).add_node("inner", last).add_edge(START, "inner").compile()
    graph = StateGraph(Steps).add_sequence([("a", work), ("b", work), ("last", last)])
    if "beside" in ends:
        graph.add_node(slowly).add_edge("b", "slowly")
    return graph.add_edge(START, "a")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "ends",
    [
        "well",
        "before a node",
        "asks",
        "asks beside a slow task",
        "asks in a subgraph",
        "fails",
    ],
)
def test_a_plain_copy_holds_the_turn_that_just_ended(ends, is_async, db, open_db):
    stops = ["last"] if ends == "before a node" else []
    graph = _graph_that(ends).compile(Saver(db), interrupt_before=stops)
    for turn, durability in enumerate(["async", "async", "async", "sync", "exit"]):
        with suppress(ZeroDivisionError):
            if is_async:
                asyncio.run(graph.ainvoke({"done": []}, THREAD, durability=durability))
            else:
                graph.invoke({"done": []}, THREAD, durability=durability)
        subprocess.run(["cp", db.path, f"{turn}.db"], check=True)
        sql = "SELECT count(*) FROM thread_entries"
        assert column(open_db(path=f"{turn}.db"), sql) == column(db, sql) != [0]
