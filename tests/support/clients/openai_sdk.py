import json
import sys

from openai import OpenAI

city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tool = {"name": "weather", "description": "The weather in a city.", "parameters": city}
client, messages = OpenAI(), [{"role": "user", "content": sys.argv[1]}]
options = {"model": "granite", "max_tokens": 60, "tools": [{"type": "function", "function": tool}]}
reply = client.chat.completions.create(messages=messages, **options).choices[0].message
messages.append(reply)
for call in reply.tool_calls:
    print(call.function.name, json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "Dry, 12 degrees"})
for chunk in client.chat.completions.create(messages=messages, stream=True, **options):
    print(chunk.choices[0].delta.content or "", end="")
print(client.embeddings.create(model="minilm", input=["dry"]).data[0].embedding[:3])
