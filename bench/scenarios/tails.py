"""Heavy-tailed model, environment and judge times, each with limited capacity, on three schedulers.

The bound is the time that the busiest resource would need if it never stood idle.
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

from actors import Episode, Limits, Step, Task, Turn, run_episodes
from actors.engine.runtime import block_on
from bench.harness import Figure, in_fresh_process, require

ON_REQUEST = True
EPISODES, IN_PLAY = 2_400, 256
CAPACITY = {"model": 32, "env": 16, "judge": 8}
MEAN_SECONDS = {"model": 0.06, "env": 0.02, "judge": 0.06}
SIGMA = 1.0  # Of a log-normal: one call in a hundred takes ten times the median.
_NAMES = {"engine": "episode-actors", "semaphore": "one semaphore", "lock_step": "lock-step batches"}


def run(repeats: int) -> Iterator[Figure]:
    # They mostly sleep, so they can take their turn side by side. Each repeat draws other times.
    with ThreadPoolExecutor(len(_NAMES)) as pool:
        runs = {
            key: pool.submit(
                lambda key: [in_fresh_process(__name__, key, seed) for seed in range(repeats)], key
            )
            for key in _NAMES
        }
    for key, name in _NAMES.items():
        shares = [100 * each["share"] for each in runs[key].result()]
        yield Figure(
            name,
            shares,
            "%",
            at_least=95 if key == "engine" else None,
            chart="Share of the bottleneck's bound",
        )


class _World:
    def __init__(self, seed: int) -> None:
        rng = random.Random(seed)

        def draw(resource: str, count: int) -> list[float]:
            return [
                rng.lognormvariate(math.log(MEAN_SECONDS[resource]) - SIGMA**2 / 2, SIGMA)
                for _ in range(count)
            ]

        self.turns = [rng.randint(2, 10) for _ in range(EPISODES)]
        self._seconds = {
            name: [draw(name, 1 if name == "judge" else n) for n in self.turns] for name in CAPACITY
        }
        self._free = {name: asyncio.Semaphore(capacity) for name, capacity in CAPACITY.items()}
        self.calls_left = 2 * sum(self.turns) + EPISODES
        self.bound = max(sum(map(sum, self._seconds[name])) / capacity for name, capacity in CAPACITY.items())

    async def use(self, resource: str, episode: int, turn: int = 0) -> int:
        async with self._free[resource]:
            await asyncio.sleep(self._seconds[resource][episode][turn])
        self.calls_left -= 1
        return 1

    async def engine(self) -> None:
        world = self

        class Env:
            def __init__(self, task: Task) -> None:
                self._number, self._turn = int(task.id), 0

            async def reset(self) -> None:
                pass

            async def step(self, action: int) -> Step[None]:
                self._turn += await world.use("env", self._number, self._turn)
                return Step(None, terminated=self._turn == world.turns[self._number])

        async def policy(turn: Turn) -> int:
            return await self.use("model", int(turn.task_id), len(turn.history))

        async def judge(episode: Episode) -> float:
            return await self.use("judge", int(episode.task_id))

        limits = Limits(
            episodes=IN_PLAY, policy=CAPACITY["model"], env=CAPACITY["env"], scorer=CAPACITY["judge"]
        )
        with tempfile.TemporaryDirectory() as out:
            tasks = (Task(str(number)) for number in range(EPISODES))
            await run_episodes(tasks, env=Env, policy=policy, scorer=judge, limits=limits, out=out)

    async def semaphore(self) -> None:
        """One limit on whole episodes, set to what the model can take."""
        in_play = asyncio.Semaphore(CAPACITY["model"])

        async def play(number: int) -> None:
            async with in_play:
                for turn in range(self.turns[number]):
                    await self.use("model", number, turn)
                    await self.use("env", number, turn)
                await self.use("judge", number)

        await asyncio.gather(*map(play, range(EPISODES)))

    async def lock_step(self) -> None:
        """A batch decides together, steps together, and is judged together."""
        for start in range(0, EPISODES, IN_PLAY):
            batch = range(start, min(start + IN_PLAY, EPISODES))
            for turn in range(max(self.turns)):
                for resource in ("model", "env"):
                    await asyncio.gather(
                        *(self.use(resource, n, turn) for n in batch if turn < self.turns[n])
                    )
            await asyncio.gather(*(self.use("judge", number) for number in batch))


async def _measure(scheduler: str, seed: int) -> dict[str, float]:
    world, began = _World(seed), time.perf_counter()
    await getattr(world, scheduler)()
    require(world.calls_left == 0, f"{scheduler} left {world.calls_left} calls unmade")
    return {"share": world.bound / (time.perf_counter() - began)}


if __name__ == "__main__":
    print(json.dumps(block_on(lambda: _measure(sys.argv[1], int(sys.argv[2])))))
