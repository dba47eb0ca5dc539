import json
import os
import shutil
import subprocess
import sys

import pytest

from actors import Step, Task, open_run, run_episodes_sync
from tests.conftest import ROOT

pytestmark = pytest.mark.heavy
# Its own processes too, so that none of Ray's outlives the test.
APART = [
    "unshare",
    *([] if os.geteuid() == 0 else ["--map-root-user"]),
    "--net",
    "--pid",
    "--mount-proc",
    "--kill-child",
]


class Local:
    def __init__(self, task):
        self.left = 4

    async def reset(self):
        pass

    async def step(self, action):
        self.left -= 1
        return Step(None, reward=action, terminated=not self.left)


def test_a_run_on_two_ray_nodes_survives_the_loss_of_one(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*APART, "true"]).returncode:
        pytest.skip("Ray is tested only in a network namespace of its own, and this system gives none")
    command = [*APART, sys.executable, "-m", "tests.real.ray_cluster", tmp_path]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=300)
    seen = next(json.loads(line) for line in done.stdout.splitlines() if line.startswith(b'{"nodes'))
    assert seen == {"nodes_before": 2, "nodes_after": 1}

    tasks = [Task(str(number)) for number in range(100)]
    expected = run_episodes_sync(tasks, env=Local, policy=lambda turn: turn.rng.random(), samples=2).episodes
    recorded = open_run(tmp_path).episodes
    assert [(e.task_id, e.sample, e.reward) for e in recorded] == [
        (e.task_id, e.sample, e.reward) for e in expected
    ]
