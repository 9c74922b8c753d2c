"""Approving and denying single calls."""

import random
import subprocess

import pytest
from support import assert_sound, bytes_on_disk, cli, cli_json, column, configure, write
from support.server import Say, call, fail

import agentdb
from agentdb.errors import NotFoundError, UsageError


@pytest.fixture
def paid():
    return []


@pytest.fixture
def support(paid):
    @agentdb.tool(protected=lambda cents: cents > 100)
    def refund(cents: int, to: str = "") -> str:
        paid.append((cents, to) if to else cents)
        return "Refunded."

    return agentdb.Agent("support", tools=[refund])


def refunds(*amounts):
    return Say(calls=[("refund", {"cents": cents}) for cents in amounts])


def test_one_call_is_approved_alone_and_twice_does_no_harm(db, server, support, paid, open_db):
    server.script(refunds(5), refunds(500), refunds(99_900), "Done.")
    run = db.run("Go", agent=support, on_denied="pause")
    (first,) = run.pending
    assert (paid, first.tool, first.arguments) == ([5], "refund", {"cents": 500})
    other = open_db(server.entry())
    assert other.result(run.id).pending == run.pending
    for _ in range(2):
        run = other.resume(run.id, agent=support, approve=[first.id], by="ops")
        assert (run.status, paid, run.pending[0].arguments) == (
            "paused",
            [5, 500],
            {"cents": 99_900},
        )
    with pytest.raises(UsageError, match="approved already"):
        db.resume(run.id, agent=support, deny=[first.id])
    (second,) = run.pending
    run = db.resume(
        run.id, agent=support, deny={second.id: "Too much"}, by="lead", grants=["refund"]
    )
    assert (run.status, run.pending, paid) == ("completed", [], [5, 500])
    assert server.seen[-1].results[-1].endswith("The reason: Too much")
    assert db.sql("SELECT run_id, call_id, tool, approved, decided_by FROM approvals") == [
        {
            "run_id": run.id,
            "call_id": c.id,
            "tool": "refund",
            "approved": approved,
            "decided_by": by,
        }
        for c, approved, by in [(first, 1, "ops"), (second, 0, "lead")]
    ]
    assert column(db, "SELECT granted_by FROM tool_calls") == [None, "approval", None]
    assert_sound(db)


@pytest.mark.parametrize("seed", range(12))
def test_exactly_the_approved_calls_run_in_whatever_order_they_are_decided(
    seed, db, server, support, paid
):
    chance = random.Random(seed)
    amounts = chance.sample([*range(95, 99), *range(101, 109)], 8)
    if seed % 2:
        tool = agentdb.tool(
            support.tools[0].function, protected=lambda args: args["cents"] > 100, parallel=True
        )
        support = agentdb.Agent("support", tools=[tool])
    server.script(refunds(*amounts[:5]), refunds(*amounts[5:]), "Done.")
    run, allowed = db.run("Go", agent=support, on_denied="pause"), [n for n in amounts if n < 100]
    assert [c.arguments["cents"] for c in run.pending] == [n for n in amounts[:5] if n > 100]
    while run.status == "paused":
        assert set(paid) <= set(allowed)
        assert_sound(db)
        decided = chance.sample(run.pending, chance.randint(1, min(2, len(run.pending))))
        approved = [c for c in decided if chance.random() < 0.6]
        allowed += [c.arguments["cents"] for c in approved]
        denied = [c.id for c in decided if c not in approved]
        run = db.resume(run.id, agent=support, approve=[c.id for c in approved], deny=denied)
        assert not set(map(repr, decided)) & set(map(repr, run.pending))
    assert (run.status, sorted(paid)) == ("completed", sorted(allowed))
    assert [r == "Refunded." for r in server.seen[-1].results] == [n in allowed for n in amounts]
    assert_sound(db)


def test_a_plain_resume_leaves_a_call_waiting_unless_told_to_deny_it(db, server, support, paid):
    server.script(refunds(500), "Done.")
    run = db.run("Go", agent=support, on_denied="pause")
    for _ in range(2):
        again = db.resume(run.id, agent=support)
        assert (again.status, again.pending) == ("paused", run.pending)
    assert db.resume(run.id, agent=support, on_denied="deny").status == "completed"
    assert paid == [] and column(db, "SELECT status FROM tool_calls") == ["denied"]
    assert_sound(db)


def test_it_holds_for_no_other_run_and_no_other_arguments(db, server, support, paid):
    server.script(refunds(500), refunds(500))
    run, twin = (db.run("Go", agent=support, on_denied="pause") for _ in range(2))
    with pytest.raises(NotFoundError, match=twin.pending[0].id):
        db.resume(twin.id, agent=support, approve=[run.pending[0].id])
    with db._journal.store.transaction() as connection:
        connection.execute(
            "UPDATE payloads SET body = replace(body, '\"cents\":500', '\"cents\":99900')"
        )
    run = db.resume(run.id, agent=support, approve=[run.pending[0].id])
    assert (run.status, paid) == ("paused", [])


def test_a_recorded_approval_allows_a_fork_nothing(db, server, support, paid):
    server.script(refunds(500), "Done.")
    run = db.run("Go", agent=support, on_denied="pause")
    db.resume(run.id, agent=support, approve=run.pending[0].id)
    assert db.fork(run.id, 3, agent=support, on_denied="pause").status == "paused"
    assert paid == [500]


@pytest.mark.parametrize("rule", [lambda cents: 1 / 0, lambda cents: None, lambda a, b: False])
def test_a_rule_that_gives_no_clear_answer_protects(rule, db, server):
    def refund(cents: int): ...

    server.script(refunds(1))
    run = db.run("Go", tools=[agentdb.tool(refund, protected=rule)], on_denied="pause")
    assert len(run.pending) == 1


def test_calls_of_child_runs_are_decided_through_the_parent(db, server, support, paid):
    def respond(request):
        task = request.body["messages"][-1]["content"]
        if task.startswith("Pay"):
            return refunds(int(task.split()[1]))
        return "Done." if len(server.seen) > 1 else "- Pay 200\n- Pay 300"

    server.respond = respond
    run = db.run("Go", agent=support, mode="explore", on_denied="pause", memory=False)
    first, second = run.pending
    run = db.resume(run.id, agent=support, approve=[second.id], deny=[first.id])
    assert (run.status, paid) == ("completed", [300])
    assert_sound(db)


def test_personal_values_reach_the_tool_and_erasing_them_takes_the_ids(
    open_db, server, support, paid
):
    def fresh():
        return open_db(server.entry(), observability={"redaction": {"enabled": True}})

    server.script(call("refund", cents=500, to="zorblat@shop.test"), "Done.")
    run = fresh().run("Go", agent=support, on_denied="pause")
    (waiting,) = run.pending
    assert waiting.arguments["to"] == "zorblat@shop.test" and b"zorblat" not in bytes_on_disk()
    db = fresh()
    assert db.result(run.id).pending == [waiting]
    db.resume(run.id, agent=support, approve=[waiting.id], by="ops")
    assert paid == [(500, "zorblat@shop.test")]
    db.forget(matching="zorblat@shop.test")
    assert waiting.id.encode() not in bytes_on_disk()
    assert column(db, "SELECT approved FROM approvals") == [1] and db.verify().valid


def test_the_command_decides_calls(server):
    configure(server.entry())
    write("agents/a/SKILL.md", "Write.")
    server.script(Say(calls=[("write_file", {"path": p, "content": "x"}) for p in "ab"]), "Done.")
    paused = cli("run", "a", "Go", "--on-denied", "pause", code=3).stderr
    a, b = cli_json("resume", "last", "--on-denied", "pause", code=3)["pending"]
    assert f"Waiting: {a['id']} write_file" in paused and b["arguments"]["path"] == "b"
    assert 'No call "nope"' in cli("resume", "last", "--approve", "nope", code=2).stderr
    cli("resume", "last", "--approve", a["id"], "--deny", b["id"], "--reason", "No", "--by", "ops")
    assert subprocess.getoutput("ls a b 2>/dev/null") == "a"
    assert "by ops: No" in cli("trace", "last").stdout


def test_a_denial_outlasts_a_resume_that_is_cancelled(db, server, support, paid):
    server.script(refunds(200, 300), "Done.")
    run = db.run("Go", agent=support, on_denied="pause")
    first, second = run.pending
    stream = db.stream(resume=run.id, agent=support, approve=[first.id], deny={second.id: "Fraud"})
    next(stream)
    stream.close()
    with pytest.raises(UsageError, match="denied already"):
        db.resume(run.id, agent=support, approve=[second.id])
    assert db.resume(run.id, agent=support, grants=["refund"]).status == "completed"
    assert paid == [200] and "Fraud" in server.seen[-1].results[1]


def test_a_call_that_was_begun_is_never_said_not_to_have_run(db, server):
    @agentdb.tool(protected=True, idempotent=True)
    def refund(cents: int):
        raise KeyboardInterrupt

    server.script(refunds(5), "Done.")
    with pytest.raises(KeyboardInterrupt):
        db.run("Go", tools=[refund], grants=["refund"])
    (waiting,) = db.resume("last", tools=[refund]).pending
    db.resume("last", tools=[refund], deny=[waiting.id])
    assert "may have had its effect" in server.seen[-1].results[0]


def test_an_approval_can_be_repeated_after_its_run_failed_and_went_on(db, server, support, paid):
    server.script(refunds(500), fail(400), "Done.")
    run = db.run("Go", agent=support, on_denied="pause")
    ends = [db.resume(run.id, agent=support, approve=[run.pending[0].id]).status for _ in range(3)]
    assert (ends, paid) == (["failed", "completed", "completed"], [500])
