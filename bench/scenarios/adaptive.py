"""Adapting to a server whose hidden capacity falls and rises, and doing no harm to a healthy one."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from functools import partial

from actors import ChatModel, ChatPolicy, Limits, Task, run_episodes
from actors.engine.runtime import block_on
from bench.chat import Chat
from bench.crowded import MEAN_DELAY
from bench.harness import Figure, allow_many_sockets, require
from bench.standin import stand_in, statistics
from bench.workload import USER

ON_REQUEST = True
CAPACITIES = (96, 32, 64)
PHASE_SECONDS = 20
IN_FLIGHT = 128
HEALTHY_IN_FLIGHT = 512
HEALTHY_SECONDS = 8


def run(repeats: int) -> Iterator[Figure]:
    allow_many_sockets()
    crowded = [_crowded() for _ in range(repeats)]
    yield Figure("changing capacity: used", [100 * each["used"] for each in crowded], "%", at_least=90)
    yield Figure("changing capacity: refused", [100 * each["refused"] for each in crowded], "%", at_most=2)
    healthy = [_healthy() for _ in range(repeats)]
    yield Figure(
        f"healthy, {HEALTHY_IN_FLIGHT} in flight: share of the ideal rate", healthy, "%", at_least=90
    )


def _crowded() -> dict[str, float]:
    with stand_in(PHASE_SECONDS, *CAPACITIES, module="bench.crowded") as url:
        block_on(partial(_play, url, IN_FLIGHT, PHASE_SECONDS * len(CAPACITIES)))
        return statistics(url)


def _healthy() -> float:
    with stand_in(MEAN_DELAY) as url:
        rate = block_on(partial(_play, url, HEALTHY_IN_FLIGHT, HEALTHY_SECONDS))
    return 100 * rate / (HEALTHY_IN_FLIGHT / MEAN_DELAY)


async def _play(url: str, in_flight: int, seconds: float) -> float:
    """Keeps the engine supplied for `seconds`. Gives the calls a second in that time, its start included."""
    model = ChatModel("stand-in", base_url=url)
    await model.complete([{"role": "user", "content": USER}])
    began, began_at = time.monotonic(), time.time()
    numbers = itertools.takewhile(lambda _: time.monotonic() < began + seconds, itertools.count())
    with tempfile.TemporaryDirectory() as out:
        result = await run_episodes(
            (Task(str(number)) for number in numbers),
            env=Chat,
            policy=ChatPolicy(model),
            limits=Limits(episodes=2 * in_flight, policy=in_flight),
            out=out,
        )
        require(not result.summary.failed, f"{result.summary.failed} episodes failed")
        calls = (call for episode in result.episodes for call in episode.model_calls())
        return sum(call.attempts[-1].started < began_at + seconds for call in calls) / seconds
