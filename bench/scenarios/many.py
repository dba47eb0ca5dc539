"""100,000 episodes in flight at once against 10,000: CPU and memory, with Python's default collector."""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from actors import ChatPolicy, Limits, ModelCall, Reply, Task, record_call, run_episodes
from actors.engine.runtime import block_on
from bench.chat import Chat
from bench.harness import Figure, in_fresh_process, interleaved, peak_bytes, ratios, require, resident_bytes
from bench.workload import REPLY

ON_REQUEST = True
SIZES = (10_000, 100_000)
TURNS = 2


def run(repeats: int) -> Iterator[Figure]:
    runs = interleaved({f"{size:,}": partial(in_fresh_process, __name__, size) for size in SIZES}, repeats)
    for what, unit in (("CPU", "s"), ("memory", "MB")):
        few, many = ([each[what] for each in measured] for measured in runs.values())
        for size, values in zip(runs, (few, many), strict=True):
            yield Figure(f"{what} for {size} episodes of {TURNS} turns", values, unit)
        yield Figure(f"{what} for ten times the episodes", ratios(many, few), "x", at_most=11)


class _WaitsForAll:
    """A model that answers once every episode is calling it. It has no sockets, as ports would run out."""

    def __init__(self, episodes: int) -> None:
        self._episodes, self._waiting, self._all_here = episodes, 0, asyncio.Event()

    async def complete(self, messages: Sequence[dict[str, Any]], **params: Any) -> Reply:
        async def ask(call: ModelCall) -> str:
            self._waiting, all_here = self._waiting + 1, self._all_here
            if self._waiting == self._episodes:
                self._waiting, self._all_here = 0, asyncio.Event()
                all_here.set()
            await all_here.wait()
            return REPLY

        return await record_call("stand-in", {"messages": messages}, ask)


async def _measure(episodes: int, out: str) -> dict[str, float]:
    tasks, policy = (Task(str(n), TURNS) for n in range(episodes)), ChatPolicy(_WaitsForAll(episodes))
    limits, bytes_before, cpu_before = (
        Limits(episodes=episodes, policy=episodes),
        resident_bytes(),
        time.process_time(),
    )
    summary = (await run_episodes(tasks, env=Chat, policy=policy, limits=limits, out=out)).summary
    require(summary.spend.calls == summary.steps == episodes * TURNS, str(summary))
    return {"CPU": time.process_time() - cpu_before, "memory": (peak_bytes() - bytes_before) / 1e6}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(block_on(lambda: _measure(int(sys.argv[1]), scratch))))
