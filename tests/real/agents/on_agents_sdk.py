import sys

from agents import Agent, Runner, function_tool


@function_tool
def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return f"sum={a + b}"


agent = Agent(name="adder", instructions="Add with the tool.", tools=[add])
print(Runner.run_sync(agent, sys.argv[1]).final_output)
