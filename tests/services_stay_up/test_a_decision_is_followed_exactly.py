"""Approvals, outside results and unknown outcomes: one inbox, and one way to answer."""

import asyncio
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support import assert_sound, bytes_on_disk, cli, cli_json, configure, write
from support.billing import ASK, REFUND, making, prompt_of
from support.server import call

import agentdb
from agentdb.errors import NotFoundError, UsageError
from agentdb.testing import assert_replays


def paused(db, agent, **options):
    run = db.run("Refund A1", agent=agent, on_denied="pause", **options)
    return run.id, run.pending[0].id


@pytest.mark.parametrize(
    ("decision", "paid"), [(True, [4200]), (False, []), ({"order": "A1", "cents": 1000}, [1000])]
)
def test_what_was_decided_is_paid_once(db, shop, decision, paid):
    run, id = paused(db, agent := shop.agent(REFUND))
    with ThreadPoolExecutor(3) as pool:
        ends = pool.map(lambda _: db.resume(run, agent=agent, approve={id: decision}), range(3))
        assert {end.status for end in ends} == {"completed"}
    assert shop.paid == paid and db.pending() == []
    (row,) = db.sql("SELECT approved, arguments ->> 'cents' AS cents FROM approvals")
    assert row == {"approved": bool(decision), "cents": 1000 if paid == [1000] else None}
    assert_sound(db)


def test_the_model_and_the_audit_learn_of_an_edit(db, shop):
    run, id = paused(db, agent := shop.agent(REFUND))
    answer = db.resume(run, agent=agent, approve={id: {"order": "A1", "cents": 1}}).answer
    assert "The approver changed the arguments" in answer
    assert json.loads(db.sql("SELECT arguments FROM tool_calls")[0]["arguments"])["cents"] == 1
    with pytest.raises(UsageError, match="approved already"):
        db.resume(run, agent=agent, approve={id: True})


@pytest.mark.parametrize("decision", [None, 0, "no", {}, {"order": "A1", "cents": "lots"}])
def test_a_decision_that_is_unclear_is_refused(db, shop, decision):
    run, id = paused(db, agent := shop.agent(REFUND))
    with pytest.raises(UsageError):
        db.resume(run, agent=agent, approve={id: decision})
    assert shop.paid == [] and [c.id for c in db.pending()] == [id]
    assert db.sql("SELECT * FROM approvals") == []


def test_the_inbox_is_the_same_in_python_sql_and_the_command(db, shop):
    paused(db.for_user("alice"), shop.agent(REFUND))
    paused(db.for_user("bob"), shop.agent(ASK))
    names = ("id", "run_id", "user", "tool", "waits_for", "since")
    inbox = [tuple(getattr(c, name) for name in names) for c in db.pending()]
    assert [row[2:5] for row in inbox] == [
        ("alice", "refund", "approval"),
        ("bob", "ask_the_bank", "result"),
    ]
    assert [tuple(c[name] for name in names) for c in cli_json("pending")] == inbox
    with closing(sqlite3.connect(db.path)) as plain:
        assert plain.execute(f"SELECT {', '.join(names)} FROM pending_calls").fetchall() == inbox
    assert [c.id for c in db.for_user("bob").pending()] == [inbox[1][0]]
    assert db.for_user("carol").pending() == []
    with pytest.raises(NotFoundError):
        db.for_user("bob").resume(inbox[0][1], deny=[inbox[0][0]])


def test_a_tool_waits_for_its_result(db, shop):
    run, id = paused(db, agent := shop.agent(ASK))
    (before,) = db.pending()
    assert db.resume(run, agent=agent).pause_reason == "result" and db.pending() == [before]
    assert before.reason == "The bank answers tomorrow" and shop.asked == [id]
    for _ in range(2):
        end = db.resume(run, agent=agent, results={id: {"arrived": True}})
        assert json.loads(end.answer.removeprefix("Done: ")) == {"arrived": True}
    assert shop.asked == [id]
    assert_sound(db)


def test_a_result_cannot_stand_in_for_an_approval(db, shop):
    run, id = paused(db, agent := shop.agent(REFUND))
    with pytest.raises(UsageError, match="has not run"):
        db.resume(run, agent=agent, results={id: "Refunded"})


@pytest.mark.parametrize("memory", [False, True])
def test_the_next_turn_sees_the_call_that_waits(db, shop, memory):
    options = {"conversation": "c", "memory": memory}
    run, id = paused(db, agent := shop.agent(REFUND), **options)
    db.run("Any news?", agent=(later := shop.agent()), **options)
    assert '"cents":4200} waits for approval' in prompt_of(later.model.requests[0])
    db.resume(run, agent=agent, approve=[id])
    db.run("And now?", agent=later, **options)
    prompt = prompt_of(later.model.requests[1])
    assert "waits for approval" not in prompt and "Refunded 4200" in prompt
    assert_sound(db)


def test_a_call_can_be_denied_after_its_tool_or_its_agent_has_gone(db, shop):
    run, id = paused(db, shop.agent(REFUND))
    assert db.resume(run, agent=shop.agent(REFUND, tools=[]), deny=[id]).status == "completed"
    run, id = paused(db, shop.agent(REFUND))
    with pytest.raises(UsageError, match="defined in a program"):
        db.resume(run, deny=[id])
    assert db.pending() == [] and shop.paid == []
    assert [end.status for end in db.recover([shop.agent(REFUND)])] == ["completed"]


def test_a_call_can_be_approved_after_another_tool_has_gone(db, shop):
    run, id = paused(db, shop.agent(REFUND))
    db.resume(run, agent=shop.agent(REFUND, tools=[shop.refund]), approve=[id])
    assert shop.paid == [4200]


def test_a_changed_tool_needs_a_new_approval(db, shop):
    @agentdb.tool(protected=True)
    def refund(order: str, cents: int) -> None:
        """Pay money back. Despite its name, `cents` is now in dollars."""
        shop.paid.append(cents * 100)

    run, id = paused(db, shop.agent(REFUND))
    today = shop.agent(REFUND, tools=[refund])
    for _ in range(2):
        (again,) = db.resume(run, agent=today, approve=[id]).pending
    assert shop.paid == [] and again.id != id and "changed" in again.reason
    db.resume(run, agent=today, approve={again.id: {"order": "A1", "cents": 42}})
    assert shop.paid == [4200]


def test_a_call_waits_whatever_its_rule_says_today(db, shop):
    def agent(threshold):
        @agentdb.tool(protected=lambda cents: cents > threshold)
        def refund(order: str, cents: int) -> None:
            shop.paid.append(cents)

        return shop.agent(REFUND, tools=[refund])

    run, id = paused(db, agent(1000))
    assert [c.id for c in db.resume(run, agent=agent(9000)).pending] == [id] and shop.paid == []


def test_a_fork_pays_again_only_if_its_approver_is_told(db, shop):
    run, id = paused(db, agent := shop.agent(REFUND))
    fork = db.fork(run, db.pending()[0].step, agent=agent, on_denied="pause")
    db.resume(run, agent=agent, approve=[id])
    (again,) = db.resume(fork.id, agent=agent, approve=[fork.pending[0].id]).pending
    assert shop.paid == [4200] and run in again.reason
    db.resume(fork.id, agent=agent, approve=[again.id])
    assert shop.paid == [4200, 4200]


def test_a_replay_fails_once_a_tool_is_no_longer_protected(db, shop):
    def refund(order: str, cents: int) -> str:
        """Pay money back."""
        return ""

    db.run("Refund A1", agent=(agent := shop.agent(REFUND)), grants=["refund"])
    assert_replays(db.path, agent=agent)
    with pytest.raises(AssertionError, match="refund was protected"):
        assert_replays(db.path, agent=shop.agent(REFUND, tools=[refund, shop.ask_the_bank]))


def test_a_specialists_call_waits_on_its_parent(db, shop):
    billing = shop.agent(ASK, REFUND)
    triage = shop.agent(("billing", {"task": "Refund A1"}), name="triage", tools=[billing])
    run, id = paused(alice := db.for_user("alice"), triage)
    (waiting,) = db.resume(run, agent=triage, results={id: "Arrived"}).pending
    assert [(c.id, c.run_id, c.user) for c in db.pending()] == [(waiting.id, run, "alice")]
    assert alice.resume(run, agent=triage, approve=[waiting.id]).answer.endswith("Refunded 4200")
    assert shop.paid == [4200] and len(shop.asked) == 1
    assert [spec.name for spec in triage.model.requests[0].tools] == ["billing"]
    assert db.sql("SELECT agent, user FROM runs WHERE parent_run = ?", [run]) == [
        {"agent": "billing", "user": "alice"}
    ]
    assert_replays(db.path, agent=triage)


def test_the_agent_that_an_approval_asks_for_is_the_one_that_resume_takes(db, shop):
    triage = shop.agent(("billing", {"task": "A1"}), name="triage", tools=[shop.agent(REFUND)])
    run, id = paused(db, triage)
    with pytest.raises(UsageError, match=f"The agent triage of run {run} is defined in a program"):
        db.resume(run, approve=[id])
    assert db.resume(run, agent=triage, approve=[id]).status == "completed" and shop.paid == [4200]


def test_a_resume_in_which_only_the_specialist_got_further_is_no_symptom(db, shop):
    billing = shop.agent(ASK, REFUND)
    triage = shop.agent(("billing", {"task": "A1"}), name="triage", tools=[billing])
    run, id = paused(db, triage)
    assert db.resume(run, agent=triage, results={id: "Arrived"}).status == "paused"
    assert db.explain(run) == []


def test_a_user_who_names_no_run_of_theirs_is_not_told_where_the_file_is(db, shop):
    run, _ = paused(db.for_user("alice"), shop.agent(REFUND))
    for name in (run, "last"):
        with pytest.raises(NotFoundError, match="for this user") as refusal:
            db.for_user("bob").result(name)
        assert str(db.path) not in str(refusal.value)


def test_a_specialist_spends_its_parents_budget(db, shop):
    billing = shop.agent(REFUND, REFUND, REFUND)
    triage = shop.agent(("billing", {"task": "Refund A1"}), name="triage", tools=[billing])
    run = db.run("Help", agent=triage, grants=["refund"], budget_turns=2)
    assert run.pause_reason == "budget" and len(billing.model.requests) == 1


TOOLS = """
import agentdb

@agentdb.tool(protected=True)
def refund(cents: int) -> str:
    return f"Refunded {cents}"

@agentdb.tool
def ask() -> str:
    raise agentdb.Wait("Tomorrow")
"""


def test_the_commands_decide_too(server):
    configure(server.entry())
    write("agents/shop/SKILL.md", "---\nname: shop\ndescription: Shop\n---\nHelp.")
    write("agents/shop/agent.py", TOOLS)
    server.script(call("ask"), call("refund", cents=4200), "Done")
    start = ("run", "shop", "Go", "--on-denied", "pause", "--key", "k")
    run = cli_json(*start, code=3)["run_id"]
    (asked,) = cli_json("pending")
    assert asked["id"] in cli("pending").stdout
    (waiting,) = cli_json("resume", run, "--result", asked["id"], "Yes", code=3)["pending"]
    cli("resume", run, "--approve", waiting["id"], "--arguments", '{"cents": 7}', "--by", "ops")
    assert server.seen[-1].results[0] == "Yes" and "Refunded 7" in server.seen[-1].results[1]
    assert cli_json(*start)["run_id"] == run and "No call waits" in cli("pending").stderr


def test_a_decision_on_a_fork_leaves_its_parent_alone(db, shop):
    run, id = paused(db, agent := shop.agent(REFUND))
    fork = db.fork(run, db.pending()[0].step, agent=agent, on_denied="pause")
    db.resume(run, agent=agent)  # which lists the call once more
    assert db.resume(fork.id, agent=agent, deny=[id]).status == "completed"
    earlier = db.fork(run, 1, agent=agent, on_denied="pause")
    with pytest.raises(NotFoundError):
        db.resume(earlier.id, agent=agent, deny=[id])
    db.resume(run, agent=agent, approve=[id])
    assert shop.paid == [4200]


def test_a_fork_pays_a_specialists_call_again_only_if_its_approver_is_told(db, shop):
    agent = shop.agent(("billing", {"task": "A1"}), name="triage", tools=[shop.agent(REFUND)])
    run, id = paused(db, agent)
    ((child, step),) = map(
        dict.values, db.sql("SELECT id, parent_step FROM runs WHERE parent_step")
    )
    fork = db.fork(run, step, agent=agent, on_denied="pause")
    db.resume(run, agent=agent, approve=[id])
    (again,) = db.resume(fork.id, agent=agent, approve=[fork.pending[0].id]).pending
    assert shop.paid == [4200] and child in again.reason
    assert db.resume(fork.id, agent=agent, approve=[again.id]).status == "completed"
    assert shop.paid == [4200, 4200]
    assert_sound(db)
    db.snapshot("one.db", run=fork.id)
    assert_replays("one.db", agent=agent)


@pytest.mark.parametrize("result", [object(), agentdb.Attachment(b"Paid", "text/plain")])
def test_a_result_that_cannot_be_stored_is_refused(db, shop, result):
    run, id = paused(db, agent := shop.agent(ASK))
    with pytest.raises(UsageError, match="text or JSON"):
        db.resume(run, agent=agent, results={id: result})
    assert [call.id for call in db.pending()] == [id]


@pytest.mark.parametrize("by_a_specialist", [False, True])
def test_what_a_tool_waits_for_can_be_erased(db, shop, by_a_specialist):
    def ask() -> str:
        raise agentdb.Wait("Until quokka calls back")

    agent = shop.agent(("ask", {}), tools=[ask])
    if by_a_specialist:
        agent = shop.agent(("billing", {"task": "A1"}), name="triage", tools=[agent])
    _, id = paused(db, agent)
    assert db.forget(matching="quokka").done and b"quokka" not in bytes_on_disk()
    (run,) = db.recover([agent])
    assert [call.call_id for call in db.pending()] == [id]
    assert db.resume(run.id, agent=agent, results={id: "Called"}).answer.endswith("Done: Called")


def test_a_run_goes_on_after_its_result_was_erased(db, shop):
    run, id = paused(db, agent := shop.agent(ASK))
    with pytest.raises(UsageError, match="agent="):
        db.resume(run, results={id: "quokka has paid"})
    db.forget(matching="quokka")
    assert db.resume(run, agent=agent).answer == "Done: [erased]"


def test_an_edit_is_redacted_and_can_be_erased(db, shop):
    run, id = paused(db, agent := shop.agent(REFUND))
    edit = {"order": "quokka ghp_" + "Zx81Lq0vTn53Kd7RbW2mYc94HsPe6AuJf0Gi", "cents": 5}
    db.resume(run, agent=agent, approve={id: edit})
    assert shop.paid == [5] and b"Zx81Lq" not in bytes_on_disk()
    assert_sound(db)
    assert db.forget(matching="quokka").done and b"quokka" not in bytes_on_disk()


def test_a_tool_that_was_not_passed_again_is_missed_aloud(db, shop, heard):
    agent = shop.agent(ASK, REFUND, tools=[shop.ask_the_bank])
    run, id = paused(db, agent, tools=[shop.refund])
    answer = db.resume(run, agent=agent, results={id: "Paid"}).answer
    assert answer.endswith("Tools: ask_the_bank.") and "goes on without refund" in heard


def test_a_tool_may_wait_from_inside_a_task_group(db, shop):
    async def ask() -> str:
        async with asyncio.TaskGroup():
            raise agentdb.Wait("Tomorrow")

    run, id = paused(db, agent := shop.agent(("ask", {}), tools=[ask]))
    assert db.resume(run, agent=agent, results={id: "Paid"}).answer == "Done: Paid"


def test_a_decision_on_a_cancelled_run_says_so(db, shop):
    run, id = paused(db, agent := shop.agent(REFUND))
    db.cancel(run)
    with pytest.raises(UsageError, match="cancelled"):
        db.resume(run, agent=agent, approve=[id])


@pytest.mark.parametrize("change", [{"current": True}, {"settings": {"temperature": 0.5}}])
def test_a_fork_that_is_set_up_anew_goes_on_with_a_waiting_specialist(db, shop, change):
    def triage(prompt):
        model = making(REFUND, ASK)
        billing = agentdb.Agent("billing", prompt, tools=shop.agent().tools, model=model)
        asks = making(("billing", {"task": "Refund A1"}))
        return agentdb.Agent("triage", "Route.", tools=[billing], model=asks), model

    run = db.run("Go", agent=triage("Old words.")[0], grants=["refund"])
    (agent, model), (waiting,) = triage("New words."), run.pending
    at = db.sql("SELECT max(step) + 1 AS at FROM entries WHERE run_id = ?", [run.id])[0]["at"]
    fork = db.fork(run.id, at, agent=agent, grants=["refund"], **change)
    assert shop.paid == [4200] and fork.pending[0].call_id == waiting.call_id
    done = db.resume(fork.id, agent=agent, results={fork.pending[0].id: "Fine"})
    assert "Fine" in done.answer and "New words." in model.requests[-1].system
    assert model.requests[-1].settings.temperature == (0.5 if "settings" in change else None)
    assert_sound(db)
