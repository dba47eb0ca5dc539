"""A 100,000-episode run and a 500-turn episode in Chromium, each from a new server and a cold directory."""

import importlib.util
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from actors import Step, Task, Turn, open_run, run_episodes_sync, tool_environment
from bench.browser import chromium, find_chromium, viewing
from bench.harness import Figure, interleaved, ratios, require

ON_REQUEST = True  # It needs Chromium, playwright and the `serve` extra.
EPISODES = 100_000
TURNS = 3
LONG_TURNS = 500
_REPLY = """## Next step

The **last** run printed `{turn}`, so I will:

- widen the range
- print each square

```python
def square(n):
    return n * n
```"""


class Quiz:
    def __init__(self, task: Task) -> None:
        self._left = TURNS

    async def step(self, answer: float) -> Step[str]:
        self._left -= 1
        return Step(await self.reset(), answer, terminated=not self._left, info={"success": answer > 0.5})

    async def reset(self) -> str:
        return f"There are {self._left} questions left. " * 8


async def _quiz(task: Task) -> Quiz:
    return Quiz(task)


async def _guess(turn: Turn) -> float:
    return turn.rng.random()


def python(code: str) -> str:
    """Stands in for running a program."""
    return "\n".join(f"{n} squared is {n * n}" for n in range(20))


async def _write_code(turn: Turn) -> dict[str, Any]:
    number = len(turn.history)
    arguments = json.dumps({"code": f"for n in range({number}):\n    print(square(n))"})
    call = {
        "id": f"call_{number}",
        "type": "function",
        "function": {"name": "python", "arguments": arguments},
    }
    return {"role": "assistant", "content": _REPLY.format(turn=number), "tool_calls": [call]}


def run(repeats: int) -> Iterator[Figure]:
    is_ready = find_chromium() and all(map(importlib.util.find_spec, ("playwright", "uvicorn")))
    require(bool(is_ready), 'it needs Chromium on PATH, and `pip install ".[serve]" playwright`')
    with tempfile.TemporaryDirectory() as folder:
        large, long = Path(folder, "large"), Path(folder, "long")
        run_episodes_sync((Task(str(n)) for n in range(EPISODES)), env=_quiz, policy=_guess, out=large)
        chat = tool_environment([python], tasks=[Task("0", "Print some squares.")], max_turns=LONG_TURNS)
        run_episodes_sync(env=chat, policy=_write_code, out=long)
        with chromium() as browser:
            trials: dict[str, Callable[[], Any]] = {
                "page": partial(_open_run, browser, large),
                "all": partial(_read, large),
                "episode": partial(_open_episode, browser, long),
            }
            results = interleaved(trials, repeats)
    first, whole = zip(*results["page"], strict=True)
    yield Figure("first page: the summary and 50 episodes", first, "s", at_most=2)
    yield Figure("distribution and filters complete", whole, "s")
    yield Figure("open_run, which reads every record", results["all"], "s")
    yield Figure("first page / open_run", ratios(first, results["all"]), "x")
    start, end = zip(*results["episode"], strict=True)
    yield Figure(f"{LONG_TURNS}-turn episode: its first turns", start, "s", at_most=2)
    yield Figure(f"{LONG_TURNS}-turn episode: all its turns", end, "s")


def _open_run(browser: Any, directory: Path) -> tuple[float, float]:
    with viewing(directory) as url, browser.new_page() as page:
        _drop_from_cache(directory)
        began = time.perf_counter()
        page.goto(url)
        page.wait_for_selector("tr.linked:nth-child(50)")
        first = time.perf_counter() - began
        require(f"{EPISODES:,} of {EPISODES:,}" in page.inner_text(".tiles"), "the summary is incomplete")
        page.wait_for_selector(f".found:text-is('{EPISODES:,} of {EPISODES:,} episodes')", timeout=300_000)
        return first, time.perf_counter() - began


def _open_episode(browser: Any, directory: Path) -> tuple[float, float]:
    with viewing(directory) as url, browser.new_page() as page:
        _drop_from_cache(directory)
        began = time.perf_counter()
        page.goto(f"{url}#/episode?run=.&task=0")
        page.wait_for_selector(".tool-call .result")
        first = time.perf_counter() - began
        page.wait_for_selector(".transcript[data-whole]")
        whole = time.perf_counter() - began
        require(page.locator(".tool-call").count() == LONG_TURNS, "the transcript is incomplete")
        return first, whole


def _read(directory: Path) -> float:
    _drop_from_cache(directory)
    began = time.perf_counter()
    require(open_run(directory).summary.scored == EPISODES, "the run is incomplete")
    return time.perf_counter() - began


def _drop_from_cache(directory: Path) -> None:
    if hasattr(os, "posix_fadvise"):
        for path in directory.iterdir():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
