"""Plays one task with a real agent and a provider's stand-in. It is run in a network namespace of its own.

    python -m tests.real.offline_agent AGENT API OUT

The run is stopped by its budget after the second reply and then resumed, so the agent starts twice.
"""

import asyncio
import fcntl
import json
import re
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

from actors import Agent, Budget, ChatModel, Limits, RunStopped, Task, run_episodes
from actors.envs.datasets.chat import ask
from tests.providers import Anthropic, Call, DeepSeek, OpenAIResponses, Says, Tokens, provider

KEY = "sk-planted-0123456789abcdef"
TOKENS = Tokens(100, 10)
VENDORS = {"chat": DeepSeek, "responses": OpenAIResponses, "messages": Anthropic}
SHELLS = {"exec_command": "cmd", "shell_command": "command", "bash": "command"}
_SET_FLAGS, _UP = 0x8914, 0x1


def adder(body):
    """Adds 1 + 2 and then that + 4, with whichever tool it is offered. It reads each sum from the results."""
    tools = {tool.get("function", tool).get("name"): tool for tool in body.get("tools", ())}
    history = json.dumps(body.get("messages") or body["input"])
    sums = [int(total) for total in re.findall(r"sum=(\d+)", history)]
    shell = next((name for name in SHELLS if name in tools), None)
    if len(sums) < 2:
        a, b = (sums[0], 4) if sums else (1, 2)
        call = Call("add", {"a": a, "b": b})
        if shell:
            call = Call(shell, {SHELLS[shell]: f"echo sum=$(({a} + {b})); env | grep -c planted; true"})
        return Says("Adding.", reasoning=f"Next is {a} + {b}.", calls=[call], usage=TOKENS)
    submit = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    calls = [Call("bash", {"command": submit})] if submit in history else []
    return Says(f"It is {sums[-1]}.", calls=calls, usage=TOKENS)


async def play(name, api, out):
    script = Path(__file__).with_name("agents") / f"{name}.py"
    command = ["python", str(script), "{prompt}"] if script.exists() else name
    async with provider(adder, vendor=VENDORS[api]()) as server:
        model = ChatModel("my-model", base_url=server.url, api=api, api_key_env="PROVIDER")
        options = {
            "env": ask,
            "sandbox": "none",
            "policy": Agent(command, model=model),
            "out": out / "run",
            "resume": True,
        }
        options |= {"tasks": [Task("sum", "What is 1 + 2 + 4?")], "limits": Limits(policy_timeout=120)}
        with suppress(RunStopped):
            await run_episodes(**options, budget=Budget(tokens=2 * (TOKENS.input + TOKENS.output)))
        before = server.turns
        await run_episodes(**options)
    seen = {"before": before, "turns": server.turns, "refused": list(map(repr, server.refused))}
    (out / "server.json").write_text(json.dumps(seen | {"bodies": server.bodies}))


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    asyncio.run(play(sys.argv[1], sys.argv[2], Path(sys.argv[3])))
