"""A CPU-bound environment on two workers against one process, start-up included."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial

from actors import ChatModel, ChatPolicy, Step, Task, Workers, run_episodes_sync
from bench.chat import Chat
from bench.harness import Figure, interleaved, ratios, require
from bench.idle import Idle, idle_policy
from bench.standin import stand_in

ON_REQUEST = True
EPISODES, TURNS = 400, 8


class Grinding(Idle):
    async def step(self, action: int) -> Step[int]:
        total = 0
        for number in range(60_000):  # A few milliseconds of Python.
            total += number % 7
        return await super().step(action)


def run(repeats: int) -> Iterator[Figure]:
    seconds = interleaved({"one": partial(_seconds, None), "two": partial(_seconds, Workers(2))}, repeats)
    yield Figure("one process", seconds["one"], "s")
    yield Figure("two workers", seconds["two"], "s")
    yield Figure("speed-up", ratios(seconds["one"], seconds["two"]), "x", at_least=1.7)
    with stand_in(0) as url:
        yield Figure(
            "the driver's own CPU per model call", [_drivers_share(url) for _ in range(repeats)], "µs"
        )


def _drivers_share(url: str, episodes: int = 2_000) -> float:
    tasks = [Task(str(number)) for number in range(episodes)]
    with tempfile.TemporaryDirectory() as out:
        policy, before = ChatPolicy(ChatModel("stand-in", base_url=url)), time.process_time()
        summary = run_episodes_sync(tasks, env=Chat, policy=policy, out=out, workers=Workers(1)).summary
        require(summary.scored == episodes, str(summary))
        return (time.process_time() - before) / summary.spend.calls * 1e6


def _seconds(workers: Workers | None) -> float:
    tasks = [Task(str(number), TURNS) for number in range(EPISODES)]
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        summary = run_episodes_sync(tasks, env=Grinding, policy=idle_policy, out=out, workers=workers).summary
        require((summary.scored, summary.steps) == (EPISODES, EPISODES * TURNS), str(summary))
        return time.perf_counter() - began
