import asyncio
import sys

from agents import (
    Agent,
    ModelSettings,
    RunContextWrapper,
    Runner,
    function_tool,
    set_tracing_disabled,
)

import agentdb


@function_tool
@agentdb.recorded
async def weather(context: RunContextWrapper, city: str) -> str:
    """The weather in a city."""
    print("executed", file=sys.stderr)
    return "Dry, 12 degrees"


async def main():
    settings = ModelSettings(max_tokens=60)
    agent = Agent("forecaster", model="granite", tools=[weather], model_settings=settings)
    result = Runner.run_streamed(agent, sys.argv[1])
    async for event in result.stream_events():
        if event.type == "run_item_stream_event":
            print(event.name)
    print(result.final_output)


set_tracing_disabled(True)
asyncio.run(main())
