"""Recovery, shutdown, cancelling and following."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from support import assert_sound, cli, cli_json, column, configure
from support.billing import REFUND, Crash, making
from support.server import Raw, Say, Stalling, call, fail

import agentdb
from agentdb.errors import NotFoundError, UsageError
from agentdb.testing import ScriptedModel


def crash(_):
    raise Crash


def interrupted(db, agent, **options):
    with pytest.raises(Crash):
        db.run("Go", agent=agent, model=ScriptedModel(crash), **options)
    return db.runs()[0]["id"]


def test_each_interrupted_run_is_recovered_once(open_db, shop):
    db, agent = open_db(), shop.agent()
    ids = [interrupted(db.for_user(f"user {n}"), agent) for n in range(6)]
    other = interrupted(db, shop.agent(name="other"))
    assert db.result(other).status == cli_json("runs")[0]["status"] == "interrupted"
    assert len(db.runs(status="interrupted")) == 7 and db.runs(status="running") == []
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda db: db.recover([agent]), [open_db() for _ in range(3)]))
    assert sorted(run.id for some in results for run in some) == sorted(ids)
    assert len(agent.model.requests) == 6 and db.recover([agent]) == []
    assert [run["id"] for run in db.runs(status="interrupted")] == [other]


def test_the_command_recovers_too(db, server):
    configure(server.entry())
    id = interrupted(db, None)
    server.script("Done")
    assert [(r["run_id"], r["answer"]) for r in cli_json("resume", "--interrupted")] == [
        (id, "Done")
    ]


@pytest.mark.parametrize(("how", "paid"), [("approve", 2), ("deny", 1), ("results", 1)])
def test_an_unknown_outcome_waits_in_the_inbox(db, shop, how, paid):
    id = shop.crash_in_a_refund(db, agent := shop.agent(REFUND))
    db.recover([agent], grants=["refund"])
    (waiting,) = db.pending()
    assert (waiting.run_id, waiting.waits_for, shop.paid) == (id, "unknown_outcome", [4200])
    assert db.recover([agent]) == []
    verdict = {waiting.id: "It was paid"} if how == "results" else [waiting.id]
    assert db.resume(id, agent=agent, **{how: verdict}).status == "completed"
    assert len(shop.paid) == paid
    assert_sound(db)


def test_an_approval_that_is_sent_again_does_not_repeat_its_call(db, shop):
    run = db.run("Go", agent=(agent := shop.agent(REFUND)), on_denied="pause")
    decision, shop.crashes = {run.pending[0].id: {"order": "A1", "cents": 5}}, 1
    with pytest.raises(Crash):
        db.resume(run.id, agent=agent, approve=decision)
    (waiting,) = db.resume(run.id, agent=agent, approve=decision).pending
    assert (waiting.waits_for, waiting.arguments["cents"]) == ("unknown_outcome", 5)
    db.resume(run.id, agent=agent, approve=[waiting.id])
    assert shop.paid == [5, 5]


def test_resumes_share_one_budget(db, server):
    def look() -> str:
        return "Nothing"

    server.respond = lambda _: call("look") if len(server.seen) == 1 else fail(400)
    options = {"agent": agentdb.Agent("a", "Help.", tools=[look]), "budget_turns": 3}
    run = db.run("Go", **options)
    for _ in range(10):
        run = db.resume(run.id, **options)
    assert len(server.seen) == 3 and run.pause_reason == "budget"


def test_closing_lets_a_tool_end(open_db, shop):
    db, agent = open_db(), shop.agent(REFUND)
    shop.may_end.clear()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(db.run, "Go", agent=agent, grants=["refund"])
        assert shop.began.wait(10)
        threading.Timer(0.2, shop.may_end.set).start()
        db.close()
    assert running.result().pause_reason == "interrupt"
    assert [run.answer for run in open_db().recover([agent])] == ["Done: Refunded 4200"]
    assert shop.paid == [4200]


def test_closing_waits_no_longer_than_it_may(open_db, shop):
    db = open_db(limits={"shutdownSeconds": 0.1})
    shop.may_end.clear()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(db.run, "Go", agent=shop.agent(REFUND), grants=["refund"])
        assert shop.began.wait(10)
        db.close()
        assert shop.paid == []
        shop.may_end.set()
    assert [run.pause_reason for run in open_db().recover(shop.agent(REFUND))] == [
        "unknown_outcome"
    ]


def test_closing_lets_an_async_tool_end(open_db):
    began = asyncio.Event()

    async def pay() -> str:
        began.set()
        await asyncio.sleep(0.2)
        return "Paid"

    agent = agentdb.Agent("a", "Help.", tools=[pay], model=making(("pay", {})))

    async def serve():
        async with open_db() as db:
            running = asyncio.create_task(db.arun("Go", agent=agent))
            await began.wait()
        await running
        return await open_db().arecover([agent])

    assert [run.answer for run in asyncio.run(serve())] == ["Done: Paid"]


def test_a_paused_run_is_cancelled_for_good(db, shop):
    triage = shop.agent(("billing", {"task": "Go"}), name="triage", tools=[shop.agent(REFUND)])
    run = db.run("Go", agent=triage, on_denied="pause")
    with pytest.raises(NotFoundError):
        db.for_user("bob").cancel(run.id)
    assert db.cancel(run.id).status == cli_json("cancel", run.id)["status"] == "cancelled"
    assert column(db, "SELECT status FROM runs") == ["cancelled"] * 2 and db.pending() == []
    with pytest.raises(UsageError):
        db.resume(run.id, agent=triage, approve=[run.pending[0].id])
    assert db.resume(run.id, agent=triage, grants=["refund"]).status == "cancelled"
    assert db.recover([triage]) == shop.paid == []
    assert_sound(db)


def test_another_process_cancels_a_running_run(db, server):
    server.script(Raw(stall := Stalling("Let me ")))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(db.run, "Go")
        assert stall.began.wait(10)
        cli("cancel", db.runs(status="running")[0]["id"], process=True)
        assert running.result(10).status == "cancelled" and stall.hung_up.wait(10)
    assert_sound(db)


def test_a_tool_that_runs_while_its_run_is_cancelled_is_recorded(db, shop):
    shop.may_end.clear()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(db.run, "Go", agent=shop.agent(REFUND, REFUND), grants=["refund"])
        assert shop.began.wait(10)
        cli("cancel", db.runs()[0]["id"], process=True)
        shop.may_end.set()
    assert running.result().status == "cancelled" and shop.paid == [4200]
    assert column(db, "SELECT result FROM tool_calls") == ["Refunded 4200"]


def as_shown(events):
    """What a page has after these events."""
    shown = ""
    for event in events:
        shown += event.text if event.type == "text" else f"<{event.type} {event.call_id}>"
    return shown


def test_a_reader_can_go_on_after_any_event(db, open_db, server, shop):
    server.script(Say(["Let me ", "see."], [REFUND, REFUND]), Say(["It is ", "refunded."]))
    agent = agentdb.Agent("a", "Help.", tools=[shop.refund])
    live = list(db.stream("Go", agent=agent, grants=["refund"]))
    elsewhere, id = open_db(readonly=True), live[0].run_id
    assert as_shown(elsewhere.stream(follow=id)) == as_shown(live)
    for count, event in enumerate(live[:-1], 1):
        rest = elsewhere.stream(follow=id, after=event.id)
        assert as_shown([*live[:count], *rest]) == as_shown(live)
    with pytest.raises(UsageError, match="not the id of an event"):
        list(elsewhere.stream(follow=id, after="yesterday"))


def test_a_detached_run_goes_on_and_can_be_followed(db, open_db, shop):
    shop.may_end.clear()
    stream = db.stream("Go", agent=shop.agent(REFUND), grants=["refund"], detach=True)
    (called,) = islice(stream, 1)
    stream.close()
    assert shop.began.wait(10)
    follower = open_db().stream(follow=called.run_id)
    assert next(follower).call_id == called.call_id
    time.sleep(0.1)
    shop.may_end.set()
    *rest, end = follower
    assert [event.type for event in rest] == ["tool_result", "text"]
    assert end.run.answer == "Done: Refunded 4200"


@pytest.mark.parametrize("is_resent", [False, True])
def test_an_edit_that_a_crash_has_stopped_is_not_approved_unseen(db, shop, is_resent):
    @agentdb.tool(protected=True, idempotent=True)
    def refund(order: str, cents: int) -> str:
        return shop.refund(order, cents)

    run = db.run("Refund", agent=(agent := shop.agent(REFUND, tools=[refund])), on_denied="pause")
    id, edit, shop.crashes = run.pending[0].id, {"order": "A1", "cents": 9000}, 1
    with pytest.raises(Crash):
        db.resume(run.id, agent=agent, approve={id: edit})
    (shown,) = db.resume(run.id, agent=agent, approve=[id]).pending  # its approver saw 4200
    assert shown.arguments == edit and shop.paid == [9000]
    decision = {id: edit} if is_resent else [shown.id]
    assert db.resume(run.id, agent=agent, approve=decision).status == "completed"
    assert shop.paid == [9000, 9000]


def test_a_pruned_run_keeps_its_key_and_its_end(open_db, shop):
    db = open_db(observability={"retention": {"maxEntries": 1}})
    options = {"agent": shop.agent(REFUND), "grants": ["refund"], "key": "k"}
    run = db.run("Refund A1", **options)
    db.run("Hello", agent=shop.agent())
    for events in (db.stream("Refund A1", **options), db.stream(follow=run.id)):
        assert [event.run.answer for event in events] == [run.answer]
    assert shop.paid == [4200]
