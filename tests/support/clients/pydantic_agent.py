import sys

from pydantic_ai import Agent

agent = Agent("openai-chat:granite", model_settings={"max_tokens": 60})


@agent.tool_plain
def weather(city: str) -> str:
    """The weather in a city."""
    return "Dry, 12 degrees"


print(agent.run_sync(sys.argv[1]).output)
