"""A million-row file: the time to its first episode, every row checked, and the memory that it takes."""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from bench.harness import Figure, in_fresh_process, interleaved, ratios, require

ROWS = 1_000_000
FEW_ROWS = 10_000
PLAYED = 2_000


def run(repeats: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        large, small = _write(Path(folder), ROWS), _write(Path(folder), FEW_ROWS)
        contenders = {
            "bare": partial(_measure, "bare", large, ROWS),
            "large": partial(_measure, "engine", large, ROWS),
            "small": partial(_measure, "engine", small, FEW_ROWS),
            "first": partial(_measure, "first", large, PLAYED),
        }
        results = interleaved(contenders, repeats)
    seconds, memory = (
        {name: [each[key] for each in measured] for name, measured in results.items()}
        for key in ("seconds", "MiB")
    )
    yield Figure("json.loads on every line", seconds["bare"], "s")
    yield Figure("first episode, all rows checked", seconds["large"], "s", at_most=10)
    yield Figure("first episode / json.loads", ratios(seconds["large"], seconds["bare"]), "x")
    yield Figure(f"first episode with -n {PLAYED}", seconds["first"], "s", at_most=2)
    yield Figure(f"peak memory, {ROWS:,} rows", memory["large"], "MiB")
    yield Figure(
        f"peak memory / that of {FEW_ROWS:,} rows", ratios(memory["large"], memory["small"]), "x", 1.2
    )


def _write(folder: Path, rows: int) -> Path:
    path = folder / f"{rows}.jsonl"
    with path.open("w") as file:
        for number in range(rows):
            question = f"A shelf holds {number} jars, and one more is put on it. How many does it hold now?"
            file.write(f'{{"question": "{question}", "answer": "{number + 1}", "topic": "sums"}}\n')
    return path


def _measure(contender: str, path: Path, rows: int) -> dict[str, Any]:
    measured = in_fresh_process("bench.scenarios.dataset", contender, path)
    require(measured["rows"] == rows, f"{contender} read {measured['rows']} of {rows} rows")
    return measured


def _bare(path: str) -> tuple[int | None, float]:
    with Path(path).open() as file:
        return sum("question" in json.loads(line) for line in file), time.perf_counter()


def _engine(path: str, max_tasks: int | None) -> tuple[int | None, float]:
    from actors import Runtime, Turn, load_environment  # On the clock, as it is for a user.
    from actors.engine.runtime import block_on

    async def add_one(turn: Turn) -> str:
        return str(int(turn.observation[0]["content"].split()[3]) + 1)

    async def play() -> tuple[int | None, float]:
        env = await load_environment(path, {"scorer": "numeric"})
        async with Runtime() as runtime, runtime.stream(env=env, policy=add_one, max_tasks=max_tasks) as run:
            rewards = [(await anext(run)).reward]
            first = time.perf_counter()
            rewards += [(await anext(run)).reward for _ in range(PLAYED - 1)]
        require(set(rewards) == {1}, "a right answer was not scored 1")
        return run.expected, first

    return block_on(play)


if __name__ == "__main__":
    began, (_, contender, file) = time.perf_counter(), sys.argv
    rows, ready = (
        _bare(file) if contender == "bare" else _engine(file, PLAYED if contender == "first" else None)
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(json.dumps({"rows": rows, "seconds": ready - began, "MiB": peak}))
