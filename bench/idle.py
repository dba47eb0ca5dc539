"""An environment and a policy that do nothing, so that only the engine is measured.

python -m bench.idle EPISODES TURNS
"""

import json
import sys
import tempfile
import time

from actors import Step, Task, Turn, run_episodes
from actors.engine.runtime import block_on
from bench.harness import peak_bytes, require


class Idle:
    def __init__(self, task: Task) -> None:
        self._left: int = task.input

    async def reset(self) -> int:
        return self._left

    async def step(self, action: int) -> Step[int]:
        self._left -= 1
        return Step(self._left, reward=action, terminated=not self._left)


async def idle_policy(turn: Turn) -> int:
    return 1


async def measure(episodes: int, turns: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        began, cpu_before = time.perf_counter(), time.process_time()
        tasks = (Task(str(number), turns) for number in range(episodes))
        summary = (await run_episodes(tasks, env=Idle, policy=idle_policy, out=out)).summary
        require((summary.scored, summary.steps) == (episodes, episodes * turns), str(summary))
        return {
            "seconds": time.perf_counter() - began,
            "cpu": time.process_time() - cpu_before,
            "peak_mib": peak_bytes() / 2**20,
        }


if __name__ == "__main__":
    print(json.dumps(block_on(lambda: measure(int(sys.argv[1]), int(sys.argv[2])))))
