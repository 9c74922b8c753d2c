"""Turns may end late, in a fork, or not at all. The next one must not repeat their calls."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import assert_sound, bytes_on_disk, column
from support.billing import ASK, REFUND, prompt_of
from support.server import call, fail

import agentdb

TURN = {"conversation": "c", "on_denied": "pause"}
WAITS = '"cents":4200} waits for approval'


def next_prompt(db, shop):
    db.run("Any news?", agent=(agent := shop.agent()), **TURN)
    return prompt_of(agent.model.requests[0])


@pytest.mark.parametrize("in_a_fork", [False, True])
def test_a_late_answer_is_not_taken_for_another_turns(db, shop, in_a_fork):
    first = db.run("Refund A1", agent=(agent := shop.agent(REFUND)), **TURN)
    db.run("Has A1 been paid?", agent=shop.agent(ASK), **TURN)
    (waiting,) = first.pending
    if in_a_fork:
        db.fork(first.id, waiting.step, agent=agent, grants=["refund"])
    else:
        db.resume(first.id, agent=agent, approve=[waiting.id])
    db.run("Any news?", agent=(later := shop.agent()), **TURN)
    texts = [message.text for message in later.model.requests[0].messages]
    assert texts[:4] == ["Refund A1", "", "Refunded 4200", "Has A1 been paid?"]
    assert texts.count("Refunded 4200") == 1
    assert_sound(db)


def test_a_refused_message_stays_out_whatever_follows_it(db, server, shop):
    first = db.run("Refund A1", agent=(agent := shop.agent(REFUND)), **TURN)
    server.respond = lambda _: fail(400, "It was filtered", code="content_filter")
    db.run("A rude wombat question", agent=agentdb.Agent("a", "Help."), **TURN)
    db.resume(first.id, agent=agent, approve=[first.pending[0].id])
    assert "wombat" not in next_prompt(db, shop)


@pytest.mark.parametrize("by_a_specialist", [False, True])
def test_a_call_that_is_done_is_shown_while_another_waits(db, shop, by_a_specialist):
    agent = shop.agent([REFUND, ASK])
    if by_a_specialist:
        agent = shop.agent(("billing", {"task": "A1"}), name="triage", tools=[agent])
    run = db.run("Refund A1", agent=agent, **TURN)
    db.resume(run.id, agent=agent, approve={run.pending[0].id: {"order": "quokka", "cents": 7}})
    assert 'refund {"order":"quokka","cents":7} is done' in next_prompt(db, shop)
    assert_sound(db)
    assert db.forget(matching="quokka").done and b"quokka" not in bytes_on_disk()


def test_a_call_is_shown_that_waits_in_a_resumption(db, server, shop):
    agent = agentdb.Agent("a", "Help.", tools=[shop.refund])
    server.respond = lambda _: fail(400, "Not now")
    failed = db.run("Refund A1", agent=agent, **TURN)
    server.respond = lambda _: call("refund", **REFUND[1])
    assert db.resume(failed.id, agent=agent, on_denied="pause").id != failed.id
    assert WAITS in next_prompt(db, shop)


def test_a_call_is_shown_after_its_message_has_left_the_history(open_db, shop):
    db = open_db(memory={"historyMessages": 2})
    db.run("Refund A1", agent=shop.agent(REFUND), **TURN)
    assert [WAITS in next_prompt(db, shop) for _ in range(3)] == [True] * 3


def test_a_turn_can_withdraw_a_call_whose_approval_waits_for_that_turn(db, shop):
    run = db.run("Refund A1", agent=(agent := shop.agent(REFUND)), **TURN)
    ids, approvals = [run.pending[0].id], []

    @agentdb.tool(timeout=10)
    def withdraw() -> str:
        approvals.append(pool.submit(db.resume, run.id, agent=agent, approve=ids))
        while not column(db, "SELECT approved FROM approvals"):
            threading.Event().wait(0.005)
        return db.resume(run.id, agent=agent, deny=ids).status

    with ThreadPoolExecutor(1) as pool:
        turn = db.run("Never mind", agent=shop.agent(("withdraw", {}), tools=[withdraw]), **TURN)
        assert turn.answer == "Done: completed" and shop.paid == []
        assert "denied already" in str(approvals[0].exception())
