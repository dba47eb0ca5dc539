"""What a bubblewrap sandbox adds: to one command, and to grading HumanEval.

HumanEval is read from the file that EPISODES_HUMANEVAL names, and left out if that is not set.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from actors import CodeScorer, Turn, load_environment, open_sandbox, run_episodes
from bench.harness import Figure, interleaved, ratios, require

ON_REQUEST = True
COMMANDS = 300
COMMAND = ["sh", "-c", "echo ran"]


def bare_command() -> float:
    began = time.perf_counter()
    for _ in range(COMMANDS):
        require(subprocess.run(COMMAND, capture_output=True).stdout == b"ran\n", "a command did not run")
    return (time.perf_counter() - began) / COMMANDS * 1000


async def sandboxed_command() -> float:
    async with open_sandbox(options="bubblewrap") as sandbox:
        began = time.perf_counter()
        for _ in range(COMMANDS):
            require((await sandbox.run(COMMAND)).stdout == "ran\n", "a command did not run")
        return (time.perf_counter() - began) / COMMANDS * 1000


def bare_grading(rows: list[dict[str, Any]], *flags: str) -> float:
    def passes(row: dict[str, Any]) -> bool:
        program = f"{row['prompt']}{row['canonical_solution']}\n{row['test']}\ncheck({row['entry_point']})"
        return subprocess.run([sys.executable, *flags, "-c", program], capture_output=True).returncode == 0

    began = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        require(all(pool.map(passes, rows)), "a reference solution failed")
    return time.perf_counter() - began


async def sandboxed_grading(rows: list[dict[str, Any]]) -> float:
    async def solution(turn: Turn) -> str:
        return str(rows[int(turn.task_id) - 1]["canonical_solution"])

    env = await load_environment(rows)
    began = time.perf_counter()
    result = await run_episodes(env=env, policy=solution, scorer=CodeScorer(), sandbox="bubblewrap")
    require(sum(each.reward or 0 for each in result.episodes) == len(rows), "a reference solution failed")
    return time.perf_counter() - began


def run(repeats: int) -> Iterator[Figure]:
    times = interleaved({"bare": bare_command, "ours": lambda: asyncio.run(sandboxed_command())}, repeats)
    yield Figure("a command as a bare subprocess", times["bare"], "ms")
    added = [ours - bare for ours, bare in zip(times["ours"], times["bare"], strict=True)]
    yield Figure("added by a live sandbox", added, "ms", at_most=10)
    if not (path := os.environ.get("EPISODES_HUMANEVAL")):
        print("  HumanEval: not run, as EPISODES_HUMANEVAL does not name its HumanEval.jsonl")
        return
    rows = [*map(json.loads, Path(path).read_text(encoding="utf-8").splitlines())]
    contenders = {
        "bare": lambda: bare_grading(rows),
        "no site": lambda: bare_grading(rows, "-I", "-S"),
        "ours": lambda: asyncio.run(sandboxed_grading(rows)),
    }
    times = interleaved(contenders, repeats)
    yield Figure("HumanEval, a whole run with a sandbox for each task", times["ours"], "s")
    yield Figure("against bare subprocesses", ratios(times["ours"], times["bare"]), "x", at_most=2)
    yield Figure("against those of `python -I -S`", ratios(times["ours"], times["no site"]), "x")
