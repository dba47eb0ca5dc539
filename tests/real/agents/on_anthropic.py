import sys

from anthropic import Anthropic, beta_tool


@beta_tool
def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return f"sum={a + b}"


messages = [{"role": "user", "content": sys.argv[1]}]
runner = Anthropic().beta.messages.tool_runner(
    model="claude-sonnet-5", max_tokens=2000, tools=[add], messages=messages, stream=True
)
print("".join(block.text for block in runner.until_done().content if block.type == "text"))
