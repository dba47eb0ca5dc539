import os
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from actors import (
    ConfigError,
    InvalidAction,
    Limits,
    Runtime,
    ScriptedPolicy,
    Step,
    isolated_env,
    isolated_scorer,
    load_environment,
    run_episodes,
)
from tests.toys import Parrot, Walk, essence, one, tasks, walk

pytestmark = pytest.mark.anyio


class Fragile:
    """Task 1 meets the accident that its action names. Every observation is the process's id."""

    def __init__(self, task):
        self.task, self.left = task, 2

    def reset(self):
        return os.getpid()

    def step(self, accident):
        if self.task.id == "1" and self.left == 1:
            ACCIDENTS[accident]()
        self.left -= 1
        return Step(os.getpid(), reward=1, terminated=not self.left)

    def close(self):
        if isinstance(self.task.input, str):
            Path(self.task.input, self.task.id).touch()


def spin():
    while True:
        pass


def spin_and_ignore_signals():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    spin()


def refuse():
    raise InvalidAction("not that")


ACCIDENTS = {
    "exit": lambda: os._exit(7),
    "signal": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "spin": spin,
    "stubborn": spin_and_ignore_signals,
    "raise": lambda: {}["key"],
    "refuse": refuse,
}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("accident", "kind", "message"),
    [
        ("exit", "WorkerCrashed", "exited with code 7"),
        ("signal", "WorkerCrashed", "killed by signal 9"),
        ("stubborn", "TimeoutError", "env_timeout"),
        ("raise", "KeyError", "'key'"),
    ],
)
async def test_an_accident_in_a_worker_costs_only_its_own_episode(accident, kind, message):
    limits = Limits(episodes=3, env_timeout=1.5 if accident == "stubborn" else 60)
    policy = ScriptedPolicy([accident] * 2)
    result = await run_episodes(tasks(8), env=isolated_env(Fragile), policy=policy, limits=limits)

    assert [episode.reward for episode in result.episodes] == [2, None, 2, 2, 2, 2, 2, 2]
    failed = result.episodes[1]
    assert (failed.error.stage, failed.error.type, len(failed.steps)) == ("env", kind, 1)
    assert message in failed.error.message
    assert accident != "raise" or "in step" in failed.error.traceback
    for episode in result.episodes:
        assert {step.observation for step in episode.steps} == {episode.initial} != {os.getpid()}
    assert len({episode.initial for episode in result.episodes}) <= 4  # Workers are used again.


async def test_a_hung_environment_is_closed_before_it_is_killed(tmp_path):
    limits, policy = Limits(env_timeout=1.5), ScriptedPolicy(["spin"] * 2)
    result = await run_episodes(
        tasks(2, str(tmp_path)), env=isolated_env(Fragile), policy=policy, limits=limits
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
    assert not is_running(result.episodes[1].initial)


async def test_a_scorer_in_an_endless_loop_costs_only_its_own_episode():
    scorer = isolated_scorer(lambda episode: spin() if episode.task_id == "1" else len(episode.steps))
    limits = Limits(scorer=1, scorer_timeout=1.5)
    result = await run_episodes(tasks(4), env=walk, policy=one, scorer=scorer, limits=limits)
    assert [episode.reward for episode in result.episodes] == [2, None, 2, 2]
    assert result.episodes[1].error.type == "TimeoutError"


async def test_a_refused_action_crosses_the_boundary_as_itself():
    result = await run_episodes(tasks(2), env=isolated_env(Fragile), policy=lambda turn: "refuse")
    assert (result.episodes[1].stop, result.episodes[1].steps[-1].invalid) == ("invalid", "not that")


async def test_isolation_changes_no_result_and_no_setting(tmp_path):
    sokoban = await load_environment("sokoban")
    here = await run_episodes(env=sokoban, policy="solver", max_tasks=6)
    await run_episodes(env=sokoban, policy="solver", max_tasks=1, out=tmp_path)
    there = await run_episodes(
        env=isolated_env(sokoban), policy="solver", max_tasks=6, out=tmp_path, resume=True
    )
    assert list(map(essence, here.episodes)) == list(map(essence, there.episodes))


async def test_an_isolated_judges_calls_are_in_the_record():
    async def judge(episodes):
        await Parrot().complete([{"role": "user", "content": "Which is best?"}])
        return [1] * len(episodes)

    result = await run_episodes(
        tasks(1), env=Walk, policy=one, samples=2, group_scorer=isolated_scorer(judge)
    )
    assert (result.summary.scored, result.summary.spend.input_tokens) == (2, 10)


async def test_a_long_lived_runtime_lets_go_of_old_workers():
    async with Runtime() as runtime:
        workers = []
        for number in range(4):
            scorer = isolated_scorer(lambda episode, number=number: os.getpid())
            result = await runtime.run(tasks(1), env=walk, policy=one, scorer=scorer)
            workers.append(int(result.episodes[0].reward))
        assert list(map(is_running, workers)) == [False, False, True, True]


def test_what_cannot_be_sent_to_a_worker_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(ConfigError, match=r"cannot be isolated.*lock"):
        isolated_scorer(lambda episode: lock.locked())


HANGS_WITH_A_CHILD = """
import os, subprocess, sys, threading
HELD = threading.Lock()  # A module's own state need not be picklable.

class Hangs:
    def __init__(self, task):
        pass
    def reset(self):
        child = subprocess.Popen(["sleep", "100"])
        print(os.getppid(), os.getpid(), child.pid, flush=True)
        sum(range(10**12))  # In C, where no Python thread or signal handler can get a word in.
    def step(self, action):
        pass

def policy(turn):
    pass
"""


def test_no_child_outlives_a_killed_parent(tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS_WITH_A_CHILD)
    command = [
        sys.executable,
        "-m",
        "actors",
        "run",
        "hangs.py",
        "--policy",
        "hangs.py",
        "-n",
        "1",
        "--isolate",
        "env",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        family = [int(pid) for pid in parent.stdout.readline().split()]
        parent.kill()
        # All three hold the pipe, so it ends only when the last of them has.
        assert select.select([parent.stdout], [], [], 30)[0]
        assert (len(family), parent.stdout.read()) == (3, b"")
