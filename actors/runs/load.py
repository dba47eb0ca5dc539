"""Each stage's load over time, as `load.jsonl` holds it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from actors.runs.files import LOAD, adapter, read_lines

FIRST_PAUSE = 0.2


@dataclass(frozen=True, slots=True)
class LoadSample:
    """How many were in each stage, and how many queued for it, `seconds` into a leg. Legs count from 0."""

    leg: int
    seconds: float
    active: dict[str, int]
    queued: dict[str, int]
    waiting: tuple[str, ...] = ()
    """A sentence for each outage or shortage that the run was waiting out."""


def pause_after(seconds: float) -> float:
    """Samples thin out as a leg goes on, so a leg of years has under 2,000 and none is ever rewritten."""
    return max(FIRST_PAUSE, seconds / 100)


def read_load(directory: Path) -> list[LoadSample]:
    samples = []
    for _, line in read_lines(directory / LOAD):
        with suppress(ValueError):  # Torn by a kill, or still being written.
            samples.append(adapter(LoadSample).validate_json(line))
    return samples
