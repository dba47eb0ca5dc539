"""A suite of five models on three files, against the time that its slowest endpoint needs by itself."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from actors import ChatModel, ChatPolicy, load_environment, run_suite
from actors.engine.runtime import block_on
from bench.harness import Figure, allow_many_sockets, interleaved, ratios, require
from bench.standin import stand_in

ON_REQUEST = True
TASKS = 400
ENDPOINTS = ((0.2, 16), (0.2, 24), (0.1, 16), (0.3, 64), (0.05, 8))
"""Each one's seconds for a reply, and its capacity. The first is the slowest."""


async def _seconds(urls: list[str], tasks: int) -> float:
    rows = [{"question": f"Question {number}.", "answer": "move"} for number in range(tasks)]
    envs = {name: await load_environment(rows, {"scorer": "contains"}) for name in "abc"}
    policies = {
        f"m{number}": ChatPolicy(ChatModel("stand-in", base_url=url, max_in_flight=ENDPOINTS[number][1]))
        for number, url in enumerate(urls)
    }
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        result = await run_suite(envs, policies, out=out)
        seconds = time.perf_counter() - began
    require(all((row.scored, row.reward) == (tasks, 1) for row in result.rows), "a run was not whole")
    return seconds


def run(repeats: int) -> Iterator[Figure]:
    allow_many_sockets()
    for slowdown in (1, 5):  # The same seconds of waiting, with a fifth of the calls.
        tasks, slowest = TASKS // slowdown, ENDPOINTS[0][0] * slowdown
        with ExitStack() as servers:
            urls = [servers.enter_context(stand_in(delay * slowdown)) for delay, _ in ENDPOINTS]
            contenders = {
                "all": partial(_seconds, urls, tasks),
                "slowest": partial(_seconds, urls[:1], tasks),
            }
            times = interleaved({name: partial(block_on, each) for name, each in contenders.items()}, repeats)
        name = f"replies in {slowest:g} s"
        yield Figure(f"{name}: the whole suite", times["all"], "s")
        yield Figure(
            f"{name}: against the slowest alone", ratios(times["all"], times["slowest"]), "x", at_most=1.2
        )
