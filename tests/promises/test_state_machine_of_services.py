"""The state machine's part on keys, waits, cancelling, recovery and child runs.

AGENTDB_TEST_HISTORIES makes it longer too.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import NO_MODELS, results
from support.billing import Crash

import agentdb
from agentdb.errors import UsageError
from agentdb.testing import ScriptedModel

pytestmark = pytest.mark.untraced
HISTORIES = int(os.environ.get("AGENTDB_TEST_HISTORIES", 25))
picks = st.integers(0, 7)
crashes = st.sampled_from([None, None, "model", "tool"])
PRICE = 4200


@dataclass
class Case:
    """What one request should have come to."""

    user: str
    task: str
    agent: str
    calls: list  # those that have no result yet
    id: str | None = None
    status: str = "interrupted"
    waits_for: str | None = None
    cents: int = PRICE
    paid: list = field(default_factory=list)

    def go_on(self, crash):
        """Up to the next call that waits. A crash comes at the next model call."""
        if self.waits_for:
            self.status = "paused"
        elif crash == "model":
            self.status = "interrupted"
        elif self.calls:
            self.status, self.cents = "paused", PRICE
            self.waits_for = {"refund": "approval", "ask": "result"}[self.calls[0]]
        else:
            self.status = "completed"

    def settle(self, crash):
        self.calls, self.waits_for = self.calls[1:], None
        self.go_on(crash)


class Service(RuleBasedStateMachine):
    def __init__(self, parent_folder):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=parent_folder))
        self.db = agentdb.open(self.folder / "agent.db", config=NO_MODELS)
        self.cases, self.ledger, self.crash, self.head = [], {}, None, None

        @agentdb.tool(protected=True)
        def refund(order: str, cents: int) -> None:
            self.ledger.setdefault(order, []).append(cents)
            if self.crash == "tool":
                raise Crash

        def ask(order: str) -> str:
            raise agentdb.Wait("Later")

        model = ScriptedModel(self.reply_to)
        billing = agentdb.Agent("billing", "Billing.", tools=[refund, ask], model=model)
        triage = agentdb.Agent("triage", "Triage.", tools=[billing], model=model)
        self.agents = {"billing": billing, "triage": triage}

    def teardown(self):
        self.db.close()
        shutil.rmtree(self.folder)

    def reply_to(self, request):
        if self.crash == "model":
            raise Crash
        order, *tools = (task := request.messages[0].text).split()
        calls = [(t, {"order": order} | ({"cents": PRICE} if t == "refund" else {})) for t in tools]
        if request.system.startswith("Triage"):
            calls = [("billing", {"task": task})]
        made = sum(message.role == "tool" for message in request.messages)
        return calls[made] if made < len(calls) else "Done"

    @invariant()
    def promises_hold(self):
        assert self.ledger == {case.task.split()[0]: case.paid for case in self.cases if case.paid}
        runs = [run for run in self.db.runs(limit=999) if not run["parent_run"]]
        found = {run["id"]: (run["user"], run["status"]) for run in runs if run["task"]}
        assert found == {case.id: (case.user, case.status) for case in self.cases}
        inbox = {call.run_id: (call.user, call.waits_for) for call in self.db.pending()}
        assert inbox == {c.id: (c.user, c.waits_for) for c in self.cases if c.status == "paused"}
        verification = self.db.verify(head=self.head)
        assert verification.valid, verification
        self.head = verification.head

    def meeting(self, crash, call, *arguments, **options):
        self.crash = crash
        with suppress(Crash):
            return call(*arguments, **options)
        return None

    def send(self, case, crash):
        options = {"agent": self.agents[case.agent], "on_denied": "pause", "memory": False}
        run = self.meeting(
            crash, self.db.for_user(case.user).run, case.task, key=case.task, **options
        )
        case.id = case.id or self.db.runs(agent=case.agent)[0]["id"]
        assert run is None or run.id == case.id
        if case.status == "interrupted":
            case.go_on(crash)

    @rule(
        user=st.sampled_from(["alice", "bob"]),
        agent=st.sampled_from(["billing", "triage"]),
        calls=st.lists(st.sampled_from(["refund", "refund", "ask"]), max_size=3),
        crash=crashes,
    )
    def request(self, user, agent, calls, crash):
        task = " ".join([f"order{self.db.sql('SELECT count(*) n FROM entries')[0]['n']}", *calls])
        self.cases.append(case := Case(user, task, agent, calls))
        self.send(case, crash)

    def those(self, *statuses):
        return [case for case in self.cases if case.status in statuses or not statuses]

    def one_of(self, pick, *statuses):
        return (cases := self.those(*statuses))[-1 - pick % len(cases)]

    @precondition(those)
    @rule(pick=picks, crash=crashes)
    def request_again(self, pick, crash):
        self.send(self.one_of(pick), crash)

    @precondition(lambda self: self.those("paused"))
    @rule(pick=picks, how=st.sampled_from(["yes", "yes", "edit", "no", "result"]), crash=crashes)
    def decide(self, pick, how, crash):
        case = self.one_of(pick, "paused")
        (call,) = self.db.result(case.id).pending
        decision = {"yes": True, "no": False, "edit": call.arguments | {"cents": pick}}.get(how)
        options = (
            {"results": {call.id: "Fine"}} if how == "result" else {"approve": {call.id: decision}}
        )
        options["agent"] = self.agents[case.agent]
        if (how == "result" and case.waits_for == "approval") or (
            decision and case.waits_for == "result"
        ):
            with pytest.raises(UsageError):
                self.db.resume(case.id, **options)
            return
        self.meeting(crash, self.db.resume, case.id, **options)
        if decision:
            case.cents = pick if how == "edit" else case.cents
            case.paid.append(case.cents)
        if decision and crash == "tool":
            case.status, case.waits_for = "interrupted", "unknown_outcome"
        else:
            case.settle(crash)

    @precondition(those)
    @rule(pick=picks)
    def resume_without_a_decision(self, pick):
        case = self.one_of(pick)
        self.meeting(
            None, self.db.resume, case.id, agent=self.agents[case.agent], on_denied="pause"
        )
        if case.status == "interrupted":
            case.go_on(None)

    @precondition(lambda self: self.those("paused", "interrupted"))
    @rule(pick=picks)
    def cancel(self, pick):
        case = self.one_of(pick, "paused", "interrupted")
        case.status = self.db.cancel(case.id).status
        assert case.status == "cancelled"

    @rule()
    def restart(self):
        self.db.close()
        self.db = agentdb.open(self.db.path, config=NO_MODELS)
        recovered = self.meeting(None, self.db.recover, list(self.agents.values()))
        assert {run.id for run in recovered} == {case.id for case in self.those("interrupted")}
        for case in self.those("interrupted"):
            case.go_on(None)

    @precondition(those)
    @rule(pick=picks)
    def forget_a_user(self, pick):
        self.db.forget(user=(user := self.one_of(pick).user))
        for case in [case for case in self.cases if case.user == user]:
            self.cases.remove(case)
            self.ledger.pop(case.task.split()[0], None)

    @precondition(those)
    @rule(pick=picks)
    def replay_from_a_copy(self, pick):
        case, target = self.one_of(pick), Path(tempfile.mkdtemp(dir=self.folder), "copy.db")
        assert self.db.snapshot(target, run=case.id).valid
        with agentdb.open(target, config=NO_MODELS, readonly=True) as copy:
            assert set(results(copy).values()) == {"identical"}


def test_any_history_of_a_service_keeps_the_promises(project):
    chosen = settings(
        max_examples=HISTORIES,
        stateful_step_count=30,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(lambda: Service(project), settings=chosen)
