"""The chat workload, played by the engine or by a bare aiohttp loop.

python -m bench.chat engine|unjournalled|bare BASE_URL EPISODES IN_FLIGHT
"""

import asyncio
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import orjson

from actors import ChatModel, ChatPolicy, Limits, Step, Task, run_episodes
from actors.engine.runtime import block_on
from bench.harness import allow_many_sockets, in_fresh_process, require
from bench.standin import statistics
from bench.workload import TURNS, USER

IN_FLIGHT = 64


class Chat:
    """Pays 1 for each reply that has any text."""

    def __init__(self, task: Task) -> None:
        self._left: int = task.input or TURNS

    async def reset(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": USER}]

    async def step(self, reply: dict[str, Any]) -> Step[list[dict[str, str]]]:
        self._left -= 1
        done = not self._left
        new = [] if done else [{"role": "user", "content": USER}]
        return Step(new, reward=float(bool(reply["content"])), terminated=done)


async def engine(base_url: str, episodes: int, in_flight: int, out: Path, journal: bool = True) -> float:
    result = await run_episodes(
        (Task(str(number)) for number in range(episodes)),
        env=Chat,
        policy=ChatPolicy(ChatModel("stand-in", base_url=base_url)),
        limits=Limits(episodes=in_flight, policy=in_flight),
        out=out,
        journal=journal,
    )
    return result.summary.reward.mean * result.summary.scored if result.summary.reward else 0


async def bare(base_url: str, episodes: int, in_flight: int, out: Path) -> float:
    """The floor: the same calls and a line for each episode, with no deadline, retry, check or meter."""
    numbers, total = iter(range(episodes)), 0.0
    url, headers = f"{base_url}/chat/completions", {"Content-Type": "application/json"}

    async def play(session: aiohttp.ClientSession) -> None:
        nonlocal total
        for number in numbers:
            messages, reward = [], 0.0
            for _ in range(TURNS):
                messages.append({"role": "user", "content": USER})
                body = orjson.dumps({"model": "stand-in", "messages": messages})
                async with session.post(url, data=body, headers=headers) as response:
                    messages.append(orjson.loads(await response.read())["choices"][0]["message"])
                reward += bool(messages[-1]["content"])
            file.write(orjson.dumps({"task_id": number, "reward": reward, "messages": messages}) + b"\n")
            total += reward

    with (out / "episodes.jsonl").open("wb", buffering=0) as file:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(play(session) for _ in range(in_flight)))
    return total


async def measure(contender: str, base_url: str, episodes: int, in_flight: int) -> dict[str, float]:
    play = bare if contender == "bare" else partial(engine, journal=contender == "engine")
    with tempfile.TemporaryDirectory() as warm_up, tempfile.TemporaryDirectory() as out:
        await play(base_url, 1, 1, Path(warm_up))  # So that lazy imports are not on the clock.
        began, cpu_before = time.perf_counter(), time.process_time()
        reward = await play(base_url, episodes, in_flight, Path(out))
        return {
            "seconds": time.perf_counter() - began,
            "cpu": time.process_time() - cpu_before,
            "reward": reward,
        }


def microseconds_per_call(
    url: str, episodes: int, *command: str, python: str | Path = sys.executable
) -> float:
    """The CPU of one contender's process. The server's count and the rewards show that it did the work."""
    before = statistics(url)
    measured = in_fresh_process(*command, url, episodes, IN_FLIGHT, python=python)
    after = statistics(url)
    calls = after["calls"] - before["calls"] - TURNS  # One episode warms up.
    require(calls == measured["reward"] == episodes * TURNS, f"{command} made {calls} calls: {measured}")
    require(after["cpu"] - before["cpu"] < 0.7 * measured["seconds"], "the stand-in was nearly the limit")
    return float(measured["cpu"] / calls * 1e6)


if __name__ == "__main__":
    allow_many_sockets()
    print(json.dumps(block_on(lambda: measure(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])))))
