"""Pays through a recorded tool. It kills itself at the moment that DIE names."""

import os
import signal
import sys
from pathlib import Path

from pydantic import BaseModel
from pydantic_ai import Agent, RunContext

import agentdb

agent = Agent("openai-chat:m")


class Receipt(BaseModel):
    number: int


def die_if(moment):
    if os.environ.get("DIE") == moment:
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)


@agent.tool
@agentdb.recorded
def pay(context: RunContext, cents: int) -> Receipt:
    with Path("paid").open("a") as paid:
        paid.write(f"{cents}\n")
    die_if("paying")
    return Receipt(number=17)


@agent.tool_plain
def confirm() -> str:
    die_if("after")
    return "Confirmed"


print(agent.run_sync(sys.argv[1]).output)
