import sys

import ollama


def weather(city: str) -> str:
    """The weather in a city."""
    return "Dry, 12 degrees"


messages = [{"role": "user", "content": sys.argv[1]}]
options = {"tools": [weather], "options": {"num_predict": 60}}
messages.append(reply := ollama.chat("granite", messages, **options).message)
for call in reply.tool_calls:
    messages.append({"role": "tool", "content": weather(**call.function.arguments)})
parts = ollama.chat("granite", messages, stream=True, **options)
print(
    "".join(part.message.content for part in parts), ollama.embed("minilm", "dry").embeddings[0][0]
)
