import sys

from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool
from langchain_openai import ChatOpenAI

import agentdb


@tool
@agentdb.recorded
def weather(city: str, runtime: ToolRuntime) -> str:
    """The weather in a city."""
    print("executed", file=sys.stderr)
    return "Dry, 12 degrees"


agent = create_agent(ChatOpenAI(model="granite", max_tokens=60), [weather])
print(agent.invoke({"messages": [sys.argv[1]]})["messages"][-1].content)
