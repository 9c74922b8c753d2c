"""Tools from any callable: their schemas, their arguments and their results."""

import asyncio
import collections
import dataclasses
import functools
import itertools
import json
import time
from pathlib import Path
from typing import Annotated

import httpx
import msgspec
import numpy
import pydantic
import pytest
from support import assert_sound, column
from support.server import Say, call

import agentdb
from agentdb.agents import setup


class Address(pydantic.BaseModel):
    city: str = pydantic.Field(min_length=2)


@dataclasses.dataclass
class Parcel:
    to: Address


class Plain:
    def __init__(self):
        self.colour, self._hidden = "red", 1


@pytest.fixture
def use(db, server):
    """Has the model call the tool with each set of arguments, and returns what it is told."""

    def use(function, *arguments, **options):
        agent = agentdb.Agent("a", tools=[function])
        server.script(Say(calls=[(agent.tools[0].name, a) for a in arguments or [{}]]), "Done.")
        assert db.run("Go", agent=agent, memory=False, **options).status == "completed"
        assert_sound(db)
        use.spec = server.seen[-1].body["tools"][0]["function"]
        return server.seen[-1].results

    return use


def by_field(cents: Annotated[int, pydantic.Field(gt=0, le=5000, description="How many.")]):
    return cents


def by_default(cents: int = pydantic.Field(gt=0, le=5000, description="How many.")):
    return cents


def by_meta(cents: Annotated[int, msgspec.Meta(gt=0, le=5000), "How many."]):
    return cents


def by_google(cents: Annotated[int, msgspec.Meta(gt=0, le=5000)]):
    """Pay.

    Args:
        cents: How
            many.
    """
    return cents


def by_sphinx(cents: "Annotated[int, pydantic.Field(gt=0, le=5000)]"):
    """Pay.

    :param cents: How many.
    """
    return cents


@pytest.mark.parametrize("function", [by_field, by_default, by_meta, by_google, by_sphinx])
def test_bounds_and_descriptions_are_sent_and_enforced(function, use):
    low, fine, high, missing = use(function, {"cents": 0}, {"cents": 5000}, {"cents": 999_999}, {})
    assert fine == "5000" and "`$.cents`" in low and "5000" in high and "missing" in missing
    bounds = {"type": "integer", "exclusiveMinimum": 0, "maximum": 5000, "description": "How many."}
    assert use.spec["parameters"]["properties"] == {"cents": bounds}
    assert "many" not in use.spec["description"]


def test_a_recording_from_before_bounds_were_read_still_matches(db, server, monkeypatch):
    def pay(cents: Annotated[int, pydantic.Field(gt=0)]):
        """Pay.

        Args:
            cents: How many.
        """

    then = agentdb.tool(pay)
    schema = {"type": "object", "properties": {"cents": {"type": "integer"}}}
    vars(then)["spec"] = msgspec.structs.replace(
        then.spec,
        description="Pay.\n\nArgs:\n    cents: How many.",
        parameters=schema | {"required": ["cents"], "additionalProperties": False},
    )
    with monkeypatch.context() as release:
        release.setattr(
            "agentdb.engine.runner.Choices", functools.partial(setup.Choices, version=1)
        )
        server.script("Done.")
        db.run("Go", tools=[then])
    assert db.replay(current=True, tools=[pay]).identical
    pay.__doc__ = "Pay twice."
    assert not db.replay(current=True, tools=[pay]).identical


def test_models_paths_and_default_lists_work(use):
    def send(parcel: Parcel, copy: Address, label: Path, tags: list[str] = ["new"], /):  # noqa: B006
        tags.append("sent")
        return {"to": parcel.to, "label": label.with_suffix(".pdf"), "tags": tags}

    good = {"parcel": {"to": {"city": "Ulm"}}, "copy": {"city": "Rio"}, "label": "a.txt"}
    first, second, bad = use(
        send, good, good | {"label": "b"}, good | {"parcel": {"to": {"city": ""}}}
    )
    assert json.loads(first) == {"to": {"city": "Ulm"}, "label": "a.pdf", "tags": ["new", "sent"]}
    assert json.loads(second)["tags"] == ["new", "sent"] and "`$.parcel.to.city`" in bad


def test_arguments_are_coerced_only_where_one_reading_exists(use):
    def take(
        items: list[int], either: str | list[int] = "", limit: int = 3, note: str | None = "n"
    ):
        return [items, either, limit, note]

    sent = {"items": "[1, 2]", "either": "[1]", "limit": None, "note": None}
    coerced, wrong, null = use(take, sent, {"items": "1, 2"}, {"items": None})
    assert json.loads(coerced) == [[1, 2], "[1]", 3, None]
    assert wrong.startswith("Bad arguments") and null.startswith("Bad arguments")


async def counting():
    for number in range(2):
        await asyncio.sleep(0)
        yield number


@pytest.mark.parametrize(
    ("make", "shown"),
    [
        (lambda: (n for n in range(2)), [0, 1]),
        (counting, [0, 1]),
        (lambda: {"rows": map(str, range(2))}, {"rows": ["0", "1"]}),
        (lambda: numpy.arange(2000), list(range(2000))),
        (lambda: collections.deque([numpy.float32(0.5)]), [0.5]),
        (lambda: [Plain()], [{"colour": "red"}]),
    ],
)
def test_a_result_is_its_data(make, shown, use):
    assert json.loads(use(agentdb.tool(make, name="make"))[0]) == shown


def test_a_result_without_data_or_without_an_end_says_so(open_db, server):
    db = open_db(server.entry(), limits={"toolResultBytes": 1000})
    tools = [
        agentdb.tool(lambda: object(), name="bare"),
        agentdb.tool(lambda: itertools.count(), name="all"),
    ]
    server.script(Say(calls=[("bare", {}), ("all", {})]), "Done.")
    db.run("Go", tools=tools)
    bare, endless = server.seen[1].results
    assert "The tool ran, but" in bare and "0x" not in bare
    assert endless.startswith("[0,1,2,") and "cut" in endless.lower()


class Shop:
    """Count the stock."""

    stock = 4

    @agentdb.tool(readonly=True)
    def count(self, extra: int) -> int:
        return self.stock + extra

    def plain(self, extra: int) -> int:
        return self.stock + extra

    async def __call__(self, extra: int) -> int:
        return self.stock + extra


def add(stock: int, extra: int, token: str = "") -> int:
    return stock + extra


@pytest.mark.parametrize(
    "function", [Shop().count, Shop().plain, Shop(), functools.partial(add, 4, token="hidden")]
)
def test_any_callable_works(function, use):
    assert use(function, {"extra": 1}) == ["5"]
    assert list(use.spec["parameters"]["properties"]) == ["extra"]


def test_a_partial_of_a_protected_tool_is_protected(use):
    assert "Denied" in use(functools.partial(agentdb.tool(add, protected=True), 4), {"extra": 1})[0]


def test_a_source_takes_plain_functions(db, server):
    def notes(query: str):
        yield "Tea is served at four."

    server.script(call("notes", query="tea"), "At four.")
    db.run("When is tea?", sources=[agentdb.Source("wiki", "Notes.", [notes])])
    assert "wiki/3.1" in server.seen[1].results[0]


def test_the_context_is_hidden_and_its_reads_are_recorded(use, db):
    def find(context: "agentdb.ToolContext[Unknown]", query: str):  # noqa: F821
        return [context.deps, context.user, context.run_id, context.db.search(query)[0].content]

    db.add_documents([{"id": "menu", "text": "Tea"}])
    (result,) = use(find, {"query": "tea"}, deps=7)
    assert json.loads(result) == [7, None, db.runs()[0]["id"], "Tea"]
    assert list(use.spec["parameters"]["properties"]) == ["query"]
    assert db.invalidate("menu", by="ops", reason="Old").runs == [db.runs()[0]["id"]]


def test_a_call_keeps_its_id_when_it_is_taken_again(db):
    ids = []

    def pay(context: agentdb.ToolContext):
        ids.append(context.call_id)
        assert len(ids) > 1

    agent = agentdb.Agent("a", tools=[pay], handler=lambda _, context: context.call_tool("pay"))
    assert db.resume(db.run("Go", agent=agent).id, agent=agent).status == "completed"
    db.run("Go", agent=agent)
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize("sleep", [lambda: time.sleep(20), lambda: asyncio.sleep(20)])
def test_a_tool_has_a_time_limit(sleep, use, db):
    (result,) = use(agentdb.tool(sleep, name="slow", timeout=0.05))
    assert "did not finish within 0.05 seconds. It may have had its effect" in result
    assert column(db, "SELECT status FROM tool_calls") == ["error"]


def test_async_tools_share_a_client_in_a_plain_run_too(use, servers):
    other, client = servers(), httpx.AsyncClient(trust_env=False)

    async def get(close: bool):
        status = (await client.get(other.url)).status_code
        if close:
            await client.aclose()
        return status

    assert use(get, {"close": False}) + use(get, {"close": True}) == ["400", "400"]


def test_an_async_tool_may_start_a_run_that_has_async_tools(db, server):
    async def inner():
        raise SystemExit(3)

    async def outer(context: agentdb.ToolContext):
        return context.db.run("Inner", tools=[inner]).answer

    server.script(call("outer"), call("inner"), "In.", "Out.")
    assert db.run("Outer", tools=[outer]).answer == "Out."
    assert column(db, "SELECT result FROM tool_calls ORDER BY entry") == ["SystemExit: 3", "In."]


def test_no_bound_is_lost_between_msgspec_and_pydantic_and_nan_is_no_number(use, db):
    def pay(usd: Annotated[float, msgspec.Meta(le=5), pydantic.Field(gt=0)], tip: float = 0):
        return "Paid."

    def send(to: Annotated[list[Address], msgspec.Meta(max_length=1)]): ...

    results = use(pay, {"usd": 1}, {"usd": 9}, {"usd": 0}, {"usd": 1, "tip": "nan"})
    assert [result == "Paid." for result in results] == [True, False, False, False]
    with pytest.raises(agentdb.errors.UsageError, match=r"Use pydantic\.Field"):
        db.run("Go", tools=[send])
