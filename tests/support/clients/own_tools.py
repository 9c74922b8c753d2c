"""An agent on nothing but urllib. It runs the Python that its model sends, and pays refunds.

Arguments: the task, and perhaps the command of an MCP server that has `refund` in its place.
"""

import asyncio
import datetime
import json
import os
import platform
import signal
import sys
import time
import urllib.request
from pathlib import Path


def ask(messages):
    tools = [{"type": "function", "function": {"name": name}} for name in ("python", "refund")]
    body = json.dumps({"model": "m", "messages": messages, "tools": tools}).encode()
    url, headers = os.environ["OPENAI_BASE_URL"], {"content-type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]


def python(code):
    exec(code, names := {"Path": Path, "os": os})
    return str(names.get("result", "Done"))


def refund(cents):
    with Path(os.environ["LEDGER"]).open("a") as ledger:
        ledger.write(f"{cents}\n")
    return f"Refunded {cents} cents"


async def through_mcp(arguments):
    from mcp import Client, StdioServerParameters

    async with Client(StdioServerParameters(command=sys.argv[2], args=sys.argv[3:])) as client:
        return (await client.call_tool("refund", arguments)).content[0].text


def main(task):
    today = datetime.date.fromisoformat(os.environ.get("TODAY") or time.strftime("%Y-%m-%d"))
    where = f"You work in {Path.cwd()} for {Path.home()}, on {platform.release()}."
    system = f"{os.environ.get('PROMPT', 'Help.')} {where} It is {today:%A, %B %d, %Y} ({today})."
    messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    while (reply := ask(messages)).get("tool_calls"):
        messages.append(reply)
        for call in reply["tool_calls"]:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            is_remote = name.endswith("refund") and sys.argv[2:]
            result = (
                asyncio.run(through_mcp(arguments)) if is_remote else globals()[name](**arguments)
            )
            if os.environ.get("DIE"):
                os.kill(os.getppid(), signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return reply["content"]


if __name__ == "__main__":
    print(main(sys.argv[1]))
