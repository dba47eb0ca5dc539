"""Run by the Python that has the real `openenv`: its server, its environments stepped directly, its client.

Each line of stdin is a JSON request, and each line of stdout its answer.
"""

import asyncio
import json
import socket
import sys
import threading
from contextlib import AsyncExitStack
from random import Random

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)
from openenv.core.generic_client import GenericEnvClient


class Bet(Action):
    stake: int


class Table(Observation):
    roll: int


class Dice(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None):
        self.rng, self.left = Random(seed), 2 + seed % 4
        return Table(roll=0)

    def step(self, action, timeout_s=None):
        self.left -= 1
        roll = self.rng.randint(1, 6)
        return Table(roll=roll, reward=None if roll == 1 else action.stake * (roll - 3), done=not self.left)


class Calculator(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("calculator")

        @tools.tool
        def add(a: int, b: int) -> int:
            return a + b

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None):
        return Observation()

    def _step_impl(self, action, timeout_s=None):
        raise NotImplementedError


def serve(game="dice", capacity=None):
    parts = {"dice": (Dice, Bet, Table), "calculator": (Calculator, CallToolAction, CallToolObservation)}
    app = create_fastapi_app(*parts[game], max_concurrent_envs=capacity)
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def step_directly(games):
    def rewards(seed, actions):
        dice = Dice()
        dice.reset(seed)
        steps = [dice.step(Bet(**action)) for action in actions]
        return [[step.reward, step.done] for step in steps]

    return [rewards(*game) for game in games]


def drive(url, headers, games, at_once, keywords):
    """Sessions are opened `at_once` at a time, and all of those are open before any steps."""

    async def rewards(client, actions):
        steps = [await client.step(action) for action in actions]
        assert (await client.state())["step_count"] == len(actions)
        return [[step.reward, step.done] for step in steps]

    async def together(batch):
        async with AsyncExitStack() as stack:
            playing = []
            for seed, actions in batch:
                client = await stack.enter_async_context(GenericEnvClient(url, headers=headers))
                await client.reset(seed=seed, **keywords)
                playing.append((client, actions))
            return await asyncio.gather(*(rewards(*each) for each in playing))

    batches = (games[start : start + at_once] for start in range(0, len(games), at_once))
    try:
        return [game for batch in batches for game in asyncio.run(together(batch))]
    except (ConnectionError, RuntimeError) as error:
        return str(error)


for line in sys.stdin:
    name, arguments = json.loads(line)
    print(json.dumps(globals()[name](**arguments)), flush=True)
