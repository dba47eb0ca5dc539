"""What scenarios share: running a contender in a fresh process, repeating, and reporting."""

import json
import os
import resource
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
CACHE = Path(os.environ.get("EPISODES_TEST_CACHE", Path.home() / ".cache" / "episode-actors"))


@dataclass(frozen=True)
class Figure:
    """One measured quantity, with a value for each repeat and perhaps a target for their median."""

    name: str
    values: Sequence[float]
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None
    chart: str | None = None
    """The title of a chart that it shares with other figures."""

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def met(self) -> bool:
        too_high = self.at_most is not None and self.median > self.at_most
        return not too_high and (self.at_least is None or self.median >= self.at_least)

    def __str__(self) -> str:
        text = f"{self.name:<58} {number(self.median):>8} {self.unit}"
        if len(self.values) > 1:
            text += f"  ({number(min(self.values))} to {number(max(self.values))})"
        for bound, words in ((self.at_most, "at most"), (self.at_least, "at least")):
            if bound is not None:
                text += f"  target {words} {bound:g}: {'met' if self.met else 'MISSED'}"
        return text


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def in_fresh_process(module: str, *args: object, python: str | Path = sys.executable) -> dict[str, Any]:
    """Runs `python -m module args`, whose last line of output is its measurements as JSON."""
    done = subprocess.run(
        [python, "-m", module, *map(str, args)], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    measured: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return measured


def interleaved(contenders: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, list[Any]]:
    """Contenders take turns, so that a machine that speeds up or slows down favours none of them."""
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, measure in contenders.items():
            results[name].append(measure())
    return results


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def require(condition: bool, problem: str) -> None:
    """A figure from a contender that did not do the work would mislead, so none is given."""
    if not condition:
        raise SystemExit(f"the benchmark is void: {problem}")


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def allow_many_sockets() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536) if hard > 0 else 10_240, hard))
