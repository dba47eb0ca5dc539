"""Adapting to a server whose hidden capacity falls and rises."""

from collections.abc import Iterator
from functools import partial

from actors.engine.runtime import block_on
from bench.harness import Figure, allow_many_sockets
from bench.scenarios.cold import keep_supplied
from bench.standin import stand_in, statistics

ON_REQUEST = True
CAPACITIES = (96, 32, 64)
PHASE_SECONDS = 20
IN_FLIGHT = 128


def run(repeats: int) -> Iterator[Figure]:
    allow_many_sockets()
    crowded = [_crowded() for _ in range(repeats)]
    yield Figure("changing capacity: used", [100 * each["used"] for each in crowded], "%", at_least=90)
    yield Figure("changing capacity: refused", [100 * each["refused"] for each in crowded], "%", at_most=2)


def _crowded() -> dict[str, float]:
    with stand_in(PHASE_SECONDS, *CAPACITIES, module="bench.crowded") as url:
        block_on(partial(keep_supplied, url, IN_FLIGHT, PHASE_SECONDS * len(CAPACITIES)))
        return statistics(url)
