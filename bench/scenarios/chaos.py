"""5,000 episodes through 10% faults and 20 kills: nothing lost, doubled, changed or paid for twice."""

import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from actors import Step, Task
from bench.harness import ROOT, Figure, require
from bench.standin import stand_in, statistics

ON_REQUEST = True
TURNS = 6
_LONGEST_LEG_SECONDS = 600


class Relay:
    """A chat whose every message and reward depends on all the replies before it."""

    def __init__(self, task: Task) -> None:
        self._task, self._turns = task, 0

    async def reset(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": f"Task {self._task.id}"}]

    async def step(self, reply: dict[str, Any]) -> Step[list[dict[str, str]]]:
        self._turns += 1
        number = int(reply["content"])
        return Step([{"role": "user", "content": str(number % 97)}], number % 1000, self._turns == TURNS)


def run(repeats: int) -> Iterator[Figure]:
    return survive(episodes=5_000, kills=20, in_flight=128)


def survive(episodes: int, kills: int, in_flight: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as calm, tempfile.TemporaryDirectory() as stormy:
        with stand_in(0, module="bench.faulty") as url:
            _finish(_start(url, 0, calm, episodes, in_flight))
        with stand_in(0.1, module="bench.faulty") as url:
            for leg in range(kills):
                _kill_at(
                    _start(url, leg, stormy, episodes, in_flight),
                    url,
                    episodes * TURNS * (leg + 1) // (kills + 2),
                )
            _finish(_start(url, kills, stormy, episodes, in_flight))
            server = statistics(url)
        expected, recorded = dict(_rewards(calm)), _rewards(stormy)
        leftovers = {path.name for path in Path(stormy).iterdir()} & {"journal.jsonl"}

    require(
        len(expected) == episodes and len(set(expected.values())) > episodes / 10, "the calm run is amiss"
    )
    counts = Counter(task_id for task_id, _ in recorded)
    yield Figure("requests", [server["calls"]])
    yield Figure("share of requests that met a fault", [server["faults"] / server["calls"]], at_least=0.08)
    yield Figure("episodes lost", [len(expected.keys() - counts.keys())], at_most=0)
    yield Figure("episodes doubled", [counts.total() - len(counts)], at_most=0)
    yield Figure("rewards unlike the calm run's", [sum(expected[t] != r for t, r in recorded)], at_most=0)
    yield Figure("answered calls made again after a kill", [server["repeated"]], at_most=kills * in_flight)
    yield Figure("calls made again that had not been in flight", [server["repeated_needlessly"]], at_most=0)
    yield Figure("journals left behind", [len(leftovers)], at_most=0)


def _start(url: str, leg: int, out: str, episodes: int, in_flight: int) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "actors", "run", f"{__name__}:Relay", "--out", out, "--resume"]
    command += ["-n", str(episodes), "--concurrency", str(in_flight), "--model", "faulty"]
    command += [
        "--base-url",
        url.replace("/v1", f"/{leg}/v1"),
        "--request-timeout",
        "1",
        "--request-retries",
        "12",
    ]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _kill_at(process: "subprocess.Popen[bytes]", url: str, answered: int) -> None:
    deadline = time.monotonic() + _LONGEST_LEG_SECONDS
    # At least one call more, so that every kill falls in the middle of play.
    answered = max(answered, int(statistics(url)["answered"]) + 1)
    try:
        while statistics(url)["answered"] < answered:
            require(process.poll() is None and time.monotonic() < deadline, "a leg ended before its kill")
            time.sleep(0.01)
    finally:
        process.kill()
        process.wait()


def _finish(process: "subprocess.Popen[bytes]") -> None:
    try:
        require(process.wait(_LONGEST_LEG_SECONDS) == 0, f"a run exited with {process.returncode}")
    finally:
        process.kill()


def _rewards(directory: str) -> list[tuple[str, float]]:
    records = map(orjson.loads, Path(directory, "episodes.jsonl").read_bytes().splitlines())
    return [(record["task_id"], record["reward"]) for record in records]
