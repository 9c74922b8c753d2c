"""`@agentdb.recorded`, and going on with a program after it has stopped."""

import asyncio
import itertools
import multiprocessing
import os
import threading
from dataclasses import dataclass
from decimal import Decimal

import httpx
import pytest
from support import column
from support.recording import completion
from support.server import fail

import agentdb
from agentdb.errors import MismatchError, UsageError
from agentdb.recording import playback


@dataclass
class Receipt:
    total: Decimal
    lines: tuple


@pytest.fixture
def executed():
    return []


@pytest.fixture
def pay(executed):
    @agentdb.recorded(ignore="nonce")
    def pay(cents, connection=None, nonce=None):
        executed.append(cents)
        if cents < 0:
            raise KeyError(cents)
        if cents == 0:
            raise KeyboardInterrupt
        return Receipt(Decimal(cents) / 100, ("tea",))

    return pay


def ask(recording, text):
    body = {"model": "m", "messages": [{"role": "user", "content": text}]}
    return httpx.post(f"{recording.openai_base_url}/chat/completions", json=body).raise_for_status()


def test_results_and_errors_come_back_and_nothing_is_executed_again(db, pay, executed):
    @agentdb.recorded
    async def note(text):
        executed.append(text)
        return text and f"Noted {text}"

    for nonce, options in enumerate([{}, {"replay": "last"}, {"resume": "last"}]):
        with db.record(**options):
            assert pay(150, threading.Lock(), nonce) == Receipt(Decimal("1.5"), ("tea",))
            assert [asyncio.run(note(text)) for text in ("it", None)] == ["Noted it", None]
            with pytest.raises(KeyError, match="-1"):
                pay(cents=-1)
    assert executed == [150, "it", None, -1]
    assert column(db, "SELECT status FROM tool_calls") == ["ok", "ok", "ok", "error"]
    assert pay(2).total == Decimal("0.02") and len(db.sql("SELECT * FROM tool_calls")) == 4


def test_other_arguments_are_a_mismatch_in_a_replay_and_in_a_resume(db, pay, executed, monkeypatch):
    monkeypatch.setattr(playback, "_PATIENCE_SECONDS", 0.1)
    with pytest.raises(KeyboardInterrupt), db.record():
        pay(1)
        raise KeyboardInterrupt
    for mode in ("replay", "resume"):
        with pytest.raises(MismatchError, match=r"\+ +cents: 2"), db.record(**{mode: "last"}):
            pay(2)
    assert executed == [1] and db.result("last").status == "paused"
    with db.record(fork="last", at=1):
        pay(2)
    with db.record(replay="last"):
        pay(2)
    assert executed == [1, 2]


@pytest.mark.parametrize("choice", ["retry", "skip"])
def test_a_call_that_never_ended_is_not_repeated_unasked(choice, db, executed):
    @agentdb.recorded
    def pay(cents):
        executed.append(cents)
        if len(executed) == 1:
            raise KeyboardInterrupt
        return "Paid"

    with pytest.raises(KeyboardInterrupt), db.record():
        pay(5)
    with pytest.raises(UsageError, match="unknown"), db.record(resume="last"):
        pay(5)
    assert db.result("last").pause_reason == "unknown_outcome" and executed == [5]
    with db.record(resume="last", on_unknown=choice):
        result = pay(5)
    with db.record(replay="last"):
        assert pay(5) == result
    assert (result == "Paid", len(executed)) == (choice == "retry", 1 + (choice == "retry"))


@pytest.mark.parametrize("stop", [KeyboardInterrupt, RuntimeError])
def test_a_resume_makes_the_failed_call_anew_and_then_replays(stop, db, server, pay, executed):
    def program(recording):
        ask(recording, "First")
        pay(1)
        try:
            ask(recording, "Second")
        except httpx.HTTPStatusError:
            raise stop from None

    server.script(completion("One"), fail(500), completion("Two"))
    with pytest.raises(stop), db.record() as first:
        program(first)
    for mode in ("resume", "replay", "resume"):
        with db.record(**{mode: first.run_id if mode == "resume" else "last"}) as recording:
            program(recording)
    assert (db.result("last").answer, len(server.seen), executed) == ("Two", 3, [1])


def test_a_call_that_was_under_way_waits_for_the_recorded_ones(db, server):
    server.respond = lambda _: completion("Yes")
    with pytest.raises(KeyboardInterrupt), db.record() as recording:
        ask(recording, "Finished")
        raise KeyboardInterrupt
    with db.record(resume="last") as recording:
        (later := threading.Timer(0.3, ask, (recording, "Finished"))).start()
        ask(recording, "Under way")
        later.join()
    assert len(server.seen) == 2 and db.result("last").status == "completed"


def test_a_functions_own_model_calls_need_not_be_made_again(db, server):
    @agentdb.recorded
    def summarise():
        return ask(recording, "Inner").status_code

    server.script(completion("Yes"))
    for options in ({}, {"replay": "last"}):
        with db.record(**options) as recording:
            assert summarise() == 200


def test_a_result_that_cannot_be_stored_is_an_error_and_is_not_made_twice(db, executed):
    @agentdb.recorded
    def connect():
        executed.append(1)
        return threading.Lock()

    for options in ({}, {"resume": "last"}):
        with pytest.raises(TypeError, match="connect has run"), db.record(**options):
            connect()
    assert executed == [1]


def test_what_cannot_be_recorded_is_refused_at_once(db):
    for function, options in ((object(), {}), (lambda: (yield), {}), (lambda: 1, {"ignore": "x"})):
        with pytest.raises(UsageError):
            agentdb.recorded(**options)(function)
    for options in ({"ignore": "("}, {"name": "a b"}, {"fork": "last"}, {"match": "any"}):
        with pytest.raises(UsageError):
            db.record(**options)
    assert db.runs() == []


@dataclass
class Order:
    id: str

    @agentdb.recorded
    def pay(self):
        return f"Receipt {self.id} of {os.getpid()}"


class PlainOrder:
    def __init__(self, id):
        self.id, self.lock = id, threading.Lock()

    pay = Order.pay


@pytest.mark.parametrize("kind", [Order, PlainOrder])
def test_a_method_goes_by_its_object(kind, db):
    with db.record():
        receipts = [kind(id).pay() for id in "AB"]
    with db.record(replay="last"):
        assert [kind(id).pay() for id in "BA"] == receipts[::-1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_takes_part(db):
    receipts = []
    for options in ({}, {"replay": "last"}):
        with db.record(**options), multiprocessing.get_context("fork").Pool(1) as pool:
            receipts += pool.map(Order.pay, [Order("A")])
    assert receipts[0] == receipts[1] and "AGENTDB_RECORDING" not in os.environ


def test_an_inner_call_does_not_answer_a_later_one(db, server):
    numbers = itertools.count()
    balance = agentdb.recorded(lambda: next(numbers))

    @agentdb.recorded
    def pay():
        return balance(), ask(recording, "How much?").text

    server.script(completion("Inner"), completion("Outer"))
    for options in ({}, {"replay": "last"}):
        with db.record(**options) as recording:
            pay()
            assert balance() == 1 and "Outer" in ask(recording, "How much?").text


def test_a_cancelled_call_is_cancelled_again_and_excuses_no_other(db, pay):
    @agentdb.recorded
    async def slow():
        await asyncio.sleep(60)

    for options in ({}, {"replay": "last"}):
        with db.record(**options):
            with pytest.raises(TimeoutError):
                asyncio.run(asyncio.wait_for(slow(), 0.3))
            pay(1)
    with pytest.raises(MismatchError, match="unused"), db.record(replay="last"):
        pass


def test_an_edited_recording_is_not_served(db, pay):
    with db.record() as recording:
        pay(500)
    db._core.store.write("UPDATE payloads SET body = replace(body, 'tea', 'gin')")
    with pytest.raises(UsageError, match="is damaged"), db.record(replay=recording.run_id):
        pay(500)
    assert db.replay().runs[0].result == "unreadable"
