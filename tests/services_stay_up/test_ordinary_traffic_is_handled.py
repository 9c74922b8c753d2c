"""What a service meets in its first week."""

import dataclasses
import logging
import subprocess
import sys
from decimal import Decimal

import pydantic
import pytest
from support import NO_MODELS, column, configure
from support.billing import making
from support.history import PRICE
from support.server import Say

import agentdb
from agentdb.errors import UsageError
from agentdb.testing import ScriptedModel


def test_a_script_gives_texts_calls_and_what_its_functions_say(open_db):
    def add(a: int, b: int) -> int:
        return a + b

    model = ScriptedModel([("add", {"a": 1, "b": 2}), lambda r: f"It is {r.messages[-1].text}"])
    db = open_db()
    run = db.run("Add", tools=[add], model=model)
    assert (run.answer, run.cost_usd, len(model.requests)) == ("It is 3", 0, 2)
    assert "no reply for call 3" in db.run("Again", model=model).error
    with pytest.raises(UsageError, match="scripted reply"):
        ScriptedModel([42])


def test_a_tool_that_raises_is_logged_and_counted(caplog):
    def look_up() -> str:
        raise KeyError("sk-proj-" + "a1B2" * 12)

    with agentdb.open(config=NO_MODELS) as db, caplog.at_level(logging.ERROR):
        db.run(
            "Go", agent=agentdb.Agent("a", "Help.", tools=[look_up]), model=making(("look_up", {}))
        )
        assert {figures.tool_errors for figures in db.status()[0].windows.values()} == {1}
    assert (
        "Traceback" in caplog.text and "in look_up" in caplog.text and "a1B2a1" not in caplog.text
    )


STOCK = {"tea"}


class Order(pydantic.BaseModel):
    item: str

    @pydantic.field_validator("item")
    @classmethod
    def in_stock(cls, item):
        assert item in STOCK
        return item


def test_an_old_answer_is_given_as_it_was_accepted(db, monkeypatch):
    agent = agentdb.Agent("a", "Help.", output=Order, model=ScriptedModel(['{"item": "tea"}']))
    run = db.run("Go", agent=agent)
    monkeypatch.setattr(sys.modules[__name__], "STOCK", set())
    assert db.result(run.id, agent=agent).output == run.output


@dataclasses.dataclass
class Options:
    dry_run: bool = False


class Job(pydantic.BaseModel):
    steps: list[Options] = []
    extra: dict[str, Options | None] = {}


@pytest.mark.parametrize(
    "arguments",
    [
        {"options": {"dryRun": True}},
        {"options": '{"dryRun": true}'},
        {"job": {"steps": [{}, {"dryRun": True}]}},
        {"job": {"extra": {"any name": {"dryRun": True}}}},
    ],
)
def test_an_unknown_field_is_refused_at_any_depth(db, arguments):
    def deploy(options: Options | None = None, job: Job | None = None) -> str:
        return "Deployed"

    answer = db.run("Go", tools=[deploy], model=making(("deploy", arguments))).answer
    assert "unknown field `dryRun`" in answer and "Deployed" not in answer


def test_a_decimal_keeps_its_digits(db, server):
    given = []

    def pay(amount: Decimal, rate: float) -> None:
        given.append((amount, rate))

    arguments = '{"amount": 1.000000000000000001, "rate": 0.1000000000000000055511}'
    server.script(Say(calls=[("pay", arguments)]), "Done")
    db.run("Go", tools=[pay])
    assert given == [(Decimal("1.000000000000000001"), 0.1)]


def test_drift_looks_at_users_runs(db, server):
    server.respond = lambda _: "Fine"
    db.for_user("alice").run("Go", agent=(agent := agentdb.Agent("a", "Help.")))
    assert len(db.drift(agent).tasks) == 1
    assert column(db, "SELECT DISTINCT user FROM runs") == ["alice"]


def test_a_thread_may_outlive_the_main_one():
    configure(embedder={}, reranker={})
    script = """
import threading, agentdb
from agentdb.testing import ScriptedModel

def work():
    threading.main_thread().join()
    with agentdb.open() as db:
        db.remember("The sky is blue")
        db.remember("Grass is green")
        print(db.recall("colour of the sky")[0].content)
        model = ScriptedModel([[("search", {"query": "a"}), ("search", {"query": "b"})], "Done"])
        print(db.run("Go", model=model).answer)

threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "The sky is blue\nDone\n", done.stderr


def test_ordinary_traffic_raises_no_alert(open_db, server):
    db, agent = open_db(server.entry(price=PRICE)), agentdb.Agent("a", "Help.")
    server.script(*[Say("Fine", usage=(10, 1))] * 30, Say("Fine", usage=(100, 10)))
    for _ in range(31):
        db.run("Go", agent=agent, memory=False)
    assert db.alerts() == []


def test_distilling_after_a_turn_spends_the_callers_budget(open_db, server):
    db, agent = open_db(server.entry(), memory={"distill": True}), agentdb.Agent("a", "Help.")
    server.respond = lambda _: '{"facts": []}'
    for most, calls in ((1, 1), (2, 3)):
        db.for_user("alice").run("I like tea", agent=agent, conversation="c", budget_turns=most)
        assert len(server.seen) == calls
