import json
import sys

from openai import OpenAI

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "name": "add", "parameters": NUMBERS, "strict": False}]

client, request = OpenAI(), {"input": sys.argv[1]}
while True:
    with client.responses.stream(model="gpt-5", tools=TOOLS, **request) as stream:
        response = stream.get_final_response()
    if not (calls := [item for item in response.output if item.type == "function_call"]):
        break
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"sum={sum(numbers.values())}"}
        for call in calls
        for numbers in [json.loads(call.arguments)]
    ]
    request = {"input": results, "previous_response_id": response.id}
print(response.output_text)
