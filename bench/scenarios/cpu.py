"""CPU per model call, recording and journal on, against a bare aiohttp loop."""

from collections.abc import Iterator
from functools import partial

from bench.chat import microseconds_per_call
from bench.harness import Figure, interleaved, ratios
from bench.standin import stand_in


def run(repeats: int) -> Iterator[Figure]:
    with stand_in(0) as url:
        names = ("bare", "engine", "unjournalled")
        cpu = interleaved(
            {n: partial(microseconds_per_call, url, 2_000, "bench.chat", n) for n in names}, repeats
        )
    yield Figure("bare aiohttp loop", cpu["bare"], "µs")
    yield Figure("engine", cpu["engine"], "µs")
    yield Figure("engine / bare", ratios(cpu["engine"], cpu["bare"]), "x", at_most=2)
    yield Figure(
        "engine / engine without its journal", ratios(cpu["engine"], cpu["unjournalled"]), "x", at_most=1.25
    )
