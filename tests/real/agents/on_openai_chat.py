import json
import sys

from openai import OpenAI

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": NUMBERS}}]

client, messages = OpenAI(), [{"role": "user", "content": sys.argv[1]}]
while True:
    message = (
        client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS).choices[0].message
    )
    if not message.tool_calls:
        break
    messages.append(message)
    for call in message.tool_calls:
        total = sum(json.loads(call.function.arguments).values())
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"sum={total}"})
print(message.content)
