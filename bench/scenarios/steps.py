"""CPU per step of a no-op environment and policy, recording on, against a round trip over two channels."""

import json
import time
from collections.abc import Iterator

import anyio

from actors.engine.runtime import block_on
from bench.harness import Figure, in_fresh_process, interleaved, ratios

EPISODES, TURNS = 2_000, 50
TRIPS = 50_000


def run(repeats: int) -> Iterator[Figure]:
    cpu = interleaved(
        {
            "trip": lambda: in_fresh_process(__name__)["cpu"] / TRIPS * 1e6,
            "step": lambda: in_fresh_process("bench.idle", EPISODES, TURNS)["cpu"] / (EPISODES * TURNS) * 1e6,
        },
        repeats,
    )
    yield Figure("bare round trip over two anyio channels", cpu["trip"], "µs")
    yield Figure("engine step", cpu["step"], "µs")
    yield Figure("step / round trip", ratios(cpu["step"], cpu["trip"]), "x", at_most=4)


async def _round_trips() -> dict[str, float]:
    ask, questions = anyio.create_memory_object_stream[int](1)
    answer, answers = anyio.create_memory_object_stream[int](1)

    async def echo() -> None:
        async for number in questions:
            await answer.send(number)

    with questions, answer, answers:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(echo)
            before = time.process_time()
            with ask:
                for number in range(TRIPS):
                    await ask.send(number)
                    await answers.receive()
    return {"cpu": time.process_time() - before}


if __name__ == "__main__":
    print(json.dumps(block_on(_round_trips)))
