import sys

from anthropic import Anthropic

city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"name": "weather", "description": "The weather in a city.", "input_schema": city}]
client, messages = Anthropic(), [{"role": "user", "content": sys.argv[1]}]
for _ in range(2):
    with client.messages.stream(
        model="granite", max_tokens=60, tools=tools, messages=messages
    ) as s:
        print("".join(s.text_stream))
        reply = s.get_final_message()
    calls = [block for block in reply.content if block.type == "tool_use"]
    print([call.input for call in calls], reply.stop_reason, reply.usage.output_tokens)
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Dry"} for c in calls]
    messages += [
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": results},
    ]
