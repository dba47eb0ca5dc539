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


async def _seconds(urls: list[str]) -> float:
    rows = [{"question": f"Question {number}.", "answer": "move"} for number in range(TASKS)]
    envs = {name: await load_environment(rows, {"scorer": "contains"}) for name in "abc"}
    policies = {
        f"m{number}": ChatPolicy(ChatModel("stand-in", base_url=url, max_in_flight=ENDPOINTS[number][1]))
        for number, url in enumerate(urls)
    }
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        result = await run_suite(envs, policies, out=out)
        seconds = time.perf_counter() - began
    require(all((row.scored, row.reward) == (TASKS, 1) for row in result.rows), "a run was not whole")
    return seconds


def run(repeats: int) -> Iterator[Figure]:
    allow_many_sockets()
    with ExitStack() as servers:
        urls = [servers.enter_context(stand_in(delay)) for delay, _ in ENDPOINTS]
        contenders = {"all": partial(_seconds, urls), "slowest": partial(_seconds, urls[:1])}
        times = interleaved({name: partial(block_on, play) for name, play in contenders.items()}, repeats)
    ideal = 3 * TASKS * ENDPOINTS[0][0] / ENDPOINTS[0][1]
    yield Figure("the whole suite", times["all"], "s")
    yield Figure(
        "against the slowest endpoint alone", ratios(times["all"], times["slowest"]), "x", at_most=1.2
    )
    yield Figure("against that endpoint's ideal", [each / ideal for each in times["all"]], "x", at_most=1.2)
