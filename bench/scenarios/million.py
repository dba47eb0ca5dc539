"""1,000,000 one-step episodes against 100,000: neither memory nor the time for each may grow."""

from collections.abc import Iterator
from functools import partial

from bench.harness import Figure, in_fresh_process, interleaved, ratios

ON_REQUEST = True
SIZES = {"100,000": 100_000, "1,000,000": 1_000_000}


def run(repeats: int) -> Iterator[Figure]:
    runs = interleaved(
        {name: partial(in_fresh_process, "bench.idle", n, 1) for name, n in SIZES.items()}, repeats
    )
    peak = {name: [each["peak_mib"] for each in runs[name]] for name in SIZES}
    each_one = {name: [each["seconds"] / SIZES[name] * 1e6 for each in runs[name]] for name in SIZES}
    for name in SIZES:
        yield Figure(f"{name} episodes: peak memory", peak[name], "MiB")
        yield Figure(f"{name} episodes: time for each", each_one[name], "µs")
    yield Figure(
        "peak memory, larger / smaller", ratios(peak["1,000,000"], peak["100,000"]), "x", at_most=1.2
    )
    yield Figure(
        "time for each, larger / smaller",
        ratios(each_one["1,000,000"], each_one["100,000"]),
        "x",
        at_most=1.1,
    )
