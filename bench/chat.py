"""A chat workload, played by the engine, by an agent through the gateway, or by a bare aiohttp loop.

python -m bench.chat engine|unjournalled|threadless|agent|bare WORKLOAD BASE_URL EPISODES IN_FLIGHT
"""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import orjson

from actors import Agent, AgentContext, ChatModel, ChatPolicy, Limits, Step, Task, run_episodes
from actors.engine.runtime import block_on
from bench.harness import allow_many_sockets, in_fresh_process, require
from bench.standin import statistics
from bench.workload import WORKLOADS, Workload

IN_FLIGHT = 64
EPISODES = {"short": 2_000, "long": 192, "streamed": 256}
_JSON = {"Content-Type": "application/json"}

Message = dict[str, Any]


class Chat:
    """Pays 1 for each reply that is whole. A task's input, if it has one, is the number of turns."""

    def __init__(self, task: Task, workload: Workload = WORKLOADS["short"]) -> None:
        self._workload = workload
        self._left: int = task.input or workload.turns

    async def reset(self) -> list[Message]:
        return [{"role": "user", "content": self._workload.message(self._left)}]

    async def step(self, reply: Message) -> Step[list[Message]]:
        self._left -= 1
        new = await self.reset() if self._left else []
        return Step(new, reward=float(reply["content"] == self._workload.reply), terminated=not self._left)


async def _ask(
    session: aiohttp.ClientSession, base_url: str, headers: dict[str, str], request: dict[str, Any]
) -> Message:
    """One call as a person would write it, with no deadline, retry, check or meter."""
    url, body = f"{base_url}/chat/completions", orjson.dumps(request)
    async with session.post(url, data=body, headers=headers) as response:
        if "stream" not in request:
            message: Message = orjson.loads(await response.read())["choices"][0]["message"]
            return message
        pieces, rest = [], b""
        async for chunk in response.content.iter_any():  # Reading by lines would take 70% longer.
            *events, rest = (rest + chunk).split(b"\n\n")
            for event in events:
                if event.startswith(b"data: {"):
                    for choice in orjson.loads(event[6:])["choices"]:
                        pieces.append(choice["delta"].get("content") or "")
        return {"role": "assistant", "content": "".join(pieces)}


def _new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def _total_reward(episodes: int, in_flight: int, out: Path, **options: Any) -> float:
    tasks, limits = (Task(str(n)) for n in range(episodes)), Limits(episodes=in_flight, policy=in_flight)
    summary = (await run_episodes(tasks, limits=limits, out=out, **options)).summary
    return summary.reward.mean * summary.scored if summary.reward else 0


async def engine(
    workload: Workload, base_url: str, episodes: int, in_flight: int, out: Path, journal: bool = True
) -> float:
    policy = ChatPolicy(ChatModel("stand-in", base_url=base_url, stream=workload.streams))
    env = partial(Chat, workload=workload)
    return await _total_reward(episodes, in_flight, out, env=env, policy=policy, journal=journal)


async def threadless(workload: Workload, base_url: str, episodes: int, in_flight: int, out: Path) -> float:
    """The engine with an async factory. A constructor may block, so it costs a hop to a thread."""

    async def make_env(task: Task) -> Chat:
        return Chat(task, workload)

    policy = ChatPolicy(ChatModel("stand-in", base_url=base_url))
    return await _total_reward(episodes, in_flight, out, env=make_env, policy=policy)


async def agent(workload: Workload, base_url: str, episodes: int, in_flight: int, out: Path) -> float:
    """It is started for each turn, as verifiers' harness is. Its own client is on the clock too."""

    async def solve(context: AgentContext) -> Message:
        headers = _JSON | {"Authorization": f"Bearer {context.api_key}"}
        return await _ask(
            session, context.base_url, headers, {"model": "stand-in", "messages": context.messages}
        )

    policy = Agent(solve, model=ChatModel("stand-in", base_url=base_url))
    async with _new_session() as session:
        return await _total_reward(
            episodes, in_flight, out, env=partial(Chat, workload=workload), policy=policy
        )


async def bare(workload: Workload, base_url: str, episodes: int, in_flight: int, out: Path) -> float:
    """The same calls, and a line for each episode."""
    numbers, total = iter(range(episodes)), 0.0

    async def play(session: aiohttp.ClientSession) -> None:
        nonlocal total
        for number in numbers:
            messages, reward = list[Message](), 0
            request = {"model": "stand-in", "messages": messages} | (
                {"stream": True} if workload.streams else {}
            )
            for left in range(workload.turns, 0, -1):
                messages.append({"role": "user", "content": workload.message(left)})
                messages.append(await _ask(session, base_url, _JSON, request))
                reward += messages[-1]["content"] == workload.reply
            file.write(orjson.dumps({"task_id": number, "reward": reward, "messages": messages}) + b"\n")
            total += reward

    with (out / "episodes.jsonl").open("wb", buffering=0) as file:
        async with _new_session() as session:
            await asyncio.gather(*(play(session) for _ in range(in_flight)))
    return total


_CONTENDERS: dict[str, Callable[..., Awaitable[float]]] = {
    "engine": engine,
    "unjournalled": partial(engine, journal=False),
    "threadless": threadless,
    "agent": agent,
    "bare": bare,
}


async def measure(contender: str, workload: str, base_url: str, episodes: str, in_flight: str) -> Any:
    play = partial(_CONTENDERS[contender], WORKLOADS[workload], base_url)
    with tempfile.TemporaryDirectory() as warm_up, tempfile.TemporaryDirectory() as out:
        await play(1, 1, Path(warm_up))  # So that lazy imports are not on the clock.
        began, cpu_before = time.perf_counter(), time.process_time()
        reward = await play(int(episodes), int(in_flight), Path(out))
        return {
            "seconds": time.perf_counter() - began,
            "cpu": time.process_time() - cpu_before,
            "reward": reward,
        }


def microseconds_per_call(
    url: str, name: str, *command: str, episodes: int | None = None, python: str | Path = sys.executable
) -> float:
    """The CPU of one contender's process. The server's counts and the rewards show that it did the work."""
    workload, episodes, before = WORKLOADS[name], episodes or EPISODES[name], statistics(url)
    measured = in_fresh_process(*command, name, url, episodes, IN_FLIGHT, python=python)
    served = {figure: value - before[figure] for figure, value in statistics(url).items()}
    calls = served["calls"] - workload.turns  # One episode warms up.
    require(
        calls == measured["reward"] == episodes * workload.turns, f"{command} made {calls} calls: {measured}"
    )
    require(served["bytes"] >= (episodes + 1) * workload.least_bytes, f"{command} left out some history")
    require(served["cpu"] < 0.7 * measured["seconds"], "the stand-in was nearly the limit")
    return float(measured["cpu"] / calls * 1e6)


if __name__ == "__main__":
    allow_many_sockets()
    print(json.dumps(block_on(lambda: measure(*sys.argv[1:]))))
