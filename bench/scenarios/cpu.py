"""CPU per model call, recording on, against a bare aiohttp loop."""

from collections.abc import Iterator
from functools import partial

from bench.chat import TURNS
from bench.harness import Figure, in_fresh_process, interleaved, ratios, require
from bench.standin import stand_in, statistics

EPISODES = 1_000
IN_FLIGHT = 64


def run(repeats: int) -> Iterator[Figure]:
    with stand_in(0) as url:
        cpu = interleaved(
            {name: partial(_microseconds_per_call, name, url) for name in ("bare", "engine")}, repeats
        )
    yield Figure("bare aiohttp loop: CPU per call", cpu["bare"], "µs")
    yield Figure("engine: CPU per call", cpu["engine"], "µs")
    yield Figure("engine / bare", ratios(cpu["engine"], cpu["bare"]), "x", at_most=3)


def _microseconds_per_call(contender: str, url: str) -> float:
    before = statistics(url)["calls"]
    measured = in_fresh_process("bench.chat", contender, url, EPISODES, IN_FLIGHT)
    calls = statistics(url)["calls"] - before - TURNS  # One episode warms up.
    require(calls == measured["reward"] == EPISODES * TURNS, f"{contender} made {calls} calls: {measured}")
    return float(measured["cpu"] / calls * 1e6)
