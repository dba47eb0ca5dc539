"""An agent with a loop and a tool of its own, on the OpenAI SDK (`pip install openai`).

It is a program that knows nothing of episode-actors, and `solve` is the same agent as a function:

    episodes run examples/questions.csv --scorer numeric --model NAME --base-url URL \\
        --agent-command 'python examples/calculator_agent.py {prompt}'
    episodes run ... --agent examples/calculator_agent.py:solve
"""

import json
import math
import sys
from typing import Any

from openai import OpenAI

NUMBERS = {"type": "object", "properties": {"numbers": {"type": "array", "items": {"type": "number"}}}}
OPERATIONS: dict[str, Any] = {"add": sum, "multiply": math.prod}
TOOLS: Any = [{"type": "function", "function": {"name": name, "parameters": NUMBERS}} for name in OPERATIONS]


def answer(client: OpenAI, question: str) -> str:
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(10):
        completion = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS)
        messages.append(reply := completion.choices[0].message)
        if not reply.tool_calls:
            break
        messages += (
            {"role": "tool", "tool_call_id": c.id, "content": result_of(c)} for c in reply.tool_calls
        )
    return reply.content or ""


def result_of(call: Any) -> str:
    try:
        return str(OPERATIONS[call.function.name](json.loads(call.function.arguments)["numbers"]))
    except (ValueError, LookupError, TypeError) as error:
        return f"That call did not work: {error!r}"


def solve(context: Any) -> str:
    with OpenAI(base_url=context.base_url, api_key=context.api_key) as client:
        return answer(client, context.prompt)


if __name__ == "__main__":
    print(answer(OpenAI(), sys.argv[1]))
