"""CPU per model call, recording and journal on, against a bare aiohttp loop."""

from collections.abc import Iterator
from functools import partial

from bench.chat import microseconds_per_call
from bench.harness import Figure, interleaved, ratios
from bench.standin import stand_in

_TARGETS = {"long": 1.2, "short": 2, "streamed": 1.5}


def run(repeats: int) -> Iterator[Figure]:
    for workload, target in _TARGETS.items():
        names = (
            ("bare", "engine", "unjournalled", "threadless") if workload == "short" else ("bare", "engine")
        )
        with stand_in(module="bench.streaming") if workload == "streamed" else stand_in(0) as url:
            measure = partial(microseconds_per_call, url, workload, "bench.chat")
            cpu = interleaved({name: partial(measure, name) for name in names}, repeats)
        yield Figure(f"{workload} chat: bare aiohttp loop", cpu["bare"], "µs")
        yield Figure(f"{workload} chat: engine", cpu["engine"], "µs")
        yield Figure(f"{workload} chat: engine / bare", ratios(cpu["engine"], cpu["bare"]), "x", target)
        if "unjournalled" in cpu:
            journal = ratios(cpu["engine"], cpu["unjournalled"])
            yield Figure(f"{workload} chat: engine / engine without its journal", journal, "x", at_most=1.25)
            hop = ratios(cpu["engine"], cpu["threadless"])
            yield Figure(f"{workload} chat: engine / engine with an async factory", hop, "x")
