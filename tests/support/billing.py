"""A shop's agents, in this process, and what their tools have done."""

import threading
from contextlib import suppress

import agentdb
from agentdb.testing import ScriptedModel

REFUND = ("refund", {"order": "A1", "cents": 4200})
ASK = ("ask_the_bank", {"order": "A1"})


class Crash(BaseException):
    """Ends a run as a kill would: nothing more is written."""


class Billing:
    def __init__(self):
        self.paid, self.asked = [], []
        self.began, self.may_end = threading.Event(), threading.Event()
        self.may_end.set()
        self.crashes = 0

        @agentdb.tool(protected=True)
        def refund(order: str, cents: int) -> str:
            """Pay money back."""
            self.began.set()
            assert self.may_end.wait(30)
            self.paid.append(cents)
            if self.crashes:
                self.crashes -= 1
                raise Crash
            return f"Refunded {cents}"

        def ask_the_bank(context: agentdb.ToolContext, order: str) -> str:
            self.asked.append(context.call_id)
            raise agentdb.Wait("The bank answers tomorrow")

        self.refund, self.ask_the_bank = refund, ask_the_bank

    def agent(self, *calls, name="billing", tools=None):
        """It makes those calls in turn, and then repeats the last result."""
        tools = [self.refund, self.ask_the_bank] if tools is None else tools
        return agentdb.Agent(name, f"You are {name}.", tools=tools, model=making(*calls))

    def crash_in_a_refund(self, db, agent, **options):
        self.crashes = 1
        with suppress(Crash):
            db.run("Refund A1", agent=agent, grants=["refund"], **options)
        return db.runs(agent=agent.name)[0]["id"]


def making(*calls):
    def reply(request):
        latest = max(n for n, message in enumerate(request.messages) if message.role == "user")
        turn = request.messages[latest:]
        made = sum(message.role == "assistant" for message in turn)
        return calls[made] if made < len(calls) else f"Done: {turn[-1].text}"

    return ScriptedModel(reply)


def prompt_of(request):
    return "\n".join([request.system, *(message.text for message in request.messages)])
