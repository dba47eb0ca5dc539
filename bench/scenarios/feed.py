"""A simulated trainer on heavy-tailed episodes: a feed against lock-step batches.

The sampler has a fixed number of slots and a fixed time for each token. It stands still while weights load.
"""

import asyncio
import json
import math
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from actors import ChatPolicy, Limits, Prompt, Runtime, Sampled, Step, Task, TokenModel
from actors.engine.runtime import block_on
from bench.byte_tokenizer import END, ByteTokenizer
from bench.harness import Figure, in_fresh_process, ratios, require

ON_REQUEST = True
STEPS, BATCH, SAMPLES, MAX_STALENESS = 40, 16, 8, 4
SLOTS, TOKEN_SECONDS, ENV_SECONDS, TRAIN_SECONDS, UPDATE_SECONDS = 64, 0.002, 0.05, 0.6, 0.1
IN_PLAY = 104
MEAN_TOKENS, SIGMA, MOST_TOKENS = 64, 1.0, 1024
"""Of a log-normal, for each reply. An episode has 1 to 16 turns, and three in ten end at each."""


def run(repeats: int) -> Iterator[Figure]:
    def measure(scheduler: str) -> list[dict[str, float]]:
        return [in_fresh_process(__name__, scheduler, seed) for seed in range(repeats)]

    with ThreadPoolExecutor(2) as pool:  # They mostly sleep, so they can take their turn side by side.
        feed, lock_step = pool.map(measure, ("feed", "lock_step"))
    yield Figure(
        "sampler busy outside updates, with a feed", [each["busy"] for each in feed], "%", at_least=90
    )
    yield Figure("sampler busy outside updates, in lock step", [each["busy"] for each in lock_step], "%")
    yield Figure("tokens discarded as stale", [each["stale"] for each in feed], "%", at_most=5)
    rates = ([each["tokens_a_second"] for each in runs] for runs in (feed, lock_step))
    yield Figure("tokens trained on a second, over lock step", ratios(*rates), "x")


class _Sampler:
    def __init__(self, seed: int) -> None:
        self.busy_seconds = self.paused_seconds = 0.0
        self._rng, self._slots = random.Random(seed), asyncio.Semaphore(SLOTS)
        self._paused_since: float | None = None

    def clock(self) -> float:
        """Stands still during an update."""
        return (self._paused_since or time.perf_counter()) - self.paused_seconds

    async def sample(self, prompt_ids: list[int], params: dict[str, Any]) -> Sampled:
        length = min(
            math.ceil(self._rng.lognormvariate(math.log(MEAN_TOKENS) - SIGMA**2 / 2, SIGMA)), MOST_TOKENS
        )
        async with self._slots:
            began = self.clock()
            try:
                while (left := began + length * TOKEN_SECONDS - self.clock()) > 0:  # noqa: ASYNC110
                    await asyncio.sleep(max(left, 0.001))
            finally:  # A late timer is not work.
                self.busy_seconds += min(self.clock() - began, length * TOKEN_SECONDS)
        return Sampled([97] * (length - 1) + [END], [-1.0] * length)

    async def load_weights(self) -> None:
        self._paused_since = began = time.perf_counter()
        await asyncio.sleep(UPDATE_SECONDS)
        self._paused_since, self.paused_seconds = None, self.paused_seconds + time.perf_counter() - began


class _Env:
    prompt = Prompt()

    def __init__(self, rng: random.Random, task: Task) -> None:
        self._rng, self._turns = rng, 0

    async def reset(self) -> str:
        return "Begin."

    async def step(self, reply: str) -> Step[str]:
        await asyncio.sleep(self._rng.expovariate(1 / ENV_SECONDS))
        self._turns += 1
        return Step("Go on.", self._rng.random(), terminated=self._rng.random() < 0.3 or self._turns == 16)


async def _measure(scheduler: str, seed: int) -> dict[str, float]:
    sampler, tasks = _Sampler(seed), [Task(str(number)) for number in range(STEPS * BATCH)]
    options: dict[str, Any] = {"env": partial(_Env, random.Random(seed)), "samples": SAMPLES}
    options["policy"] = ChatPolicy(TokenModel(sampler.sample, tokenizer=ByteTokenizer()))
    trained = stale = groups = 0
    with tempfile.TemporaryDirectory() as out:
        async with Runtime(Limits(episodes=IN_PLAY, policy=IN_PLAY, env=IN_PLAY)) as runtime:
            began, clock_began = time.perf_counter(), sampler.clock()
            if scheduler == "feed":
                async with runtime.feed(tasks, max_staleness=MAX_STALENESS, out=out, **options) as feed:
                    for step in range(1, STEPS + 1):
                        groups += sum(each.staleness <= MAX_STALENESS for each in await feed.take(BATCH))
                        await asyncio.sleep(TRAIN_SECONDS)
                        async with feed.updating(version=step):
                            await sampler.load_weights()
                trained = sum(each.tokens for each in feed.stats)
                stale = sum(each.dropped_tokens.get("stale", 0) for each in feed.stats)
            else:
                for step in range(STEPS):
                    result = await runtime.run(tasks[step * BATCH :][:BATCH], out=f"{out}/{step}", **options)
                    groups += result.summary.scored // SAMPLES
                    trained += result.summary.spend.output_tokens or 0
                    await asyncio.sleep(TRAIN_SECONDS)
                    await sampler.load_weights()
            seconds, unpaused = time.perf_counter() - began, sampler.clock() - clock_began
    require(groups == STEPS * BATCH, f"{scheduler} trained on {groups} groups")
    return {
        "busy": 100 * sampler.busy_seconds / (SLOTS * unpaused),
        "stale": 100 * stale / (trained + stale),
        "tokens_a_second": trained / seconds,
    }


if __name__ == "__main__":
    print(json.dumps(block_on(lambda: _measure(sys.argv[1], int(sys.argv[2])))))
