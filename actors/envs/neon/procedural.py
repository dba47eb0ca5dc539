"""Missions drawn from a level and a seed."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from actors.envs.neon.actions import FACTIONS, SECTORS
from actors.envs.neon.missions import make_mission
from protocol.records import Task

DEFAULT_LEVEL = 3


class _Level(NamedTuple):
    difficulty: str
    threat: str
    allies: int
    keywords: int
    minimums: tuple[int, ...]


_LEVELS = {
    1: _Level("easy", "low", 1, 2, (30, 30, 25, 25)),
    2: _Level("easy", "low", 1, 2, (36, 36, 30, 30)),
    3: _Level("medium", "medium", 2, 3, (42, 42, 35, 35)),
    4: _Level("medium", "high", 3, 3, (48, 48, 40, 40)),
    5: _Level("hard", "critical", 3, 4, (54, 54, 45, 45)),
}
_CODES = {
    "easy": ("OP-LANTERN", "OP-MIRAGE", "OP-VEIL", "OP-EMBER"),
    "medium": ("OP-SUNFALL", "OP-NIGHTHAVEN", "OP-PHANTOM", "OP-AURORA"),
    "hard": ("OP-DAWNFALL-23", "OP-FAILSAFE-9", "OP-PRISM-77", "OP-OBSIDIAN-44"),
}
_KEYWORDS = (
    *("ghostwire", "lantern", "midnight", "convoy", "broker", "extract", "mirage", "blackout"),
    *("failsafe", "city grid", "recovered", "dawnfall", "veil", "nighthaven", "sunfall"),
)


def procedural_mission(level: int, seed: int) -> Task:
    level = min(max(level, min(_LEVELS)), max(_LEVELS))
    shape, rng = _LEVELS[level], Random(seed)
    # The order of these four draws is part of what a seed means.
    allies = rng.sample(FACTIONS, shape.allies)
    keywords = rng.sample(_KEYWORDS, shape.keywords)
    code = rng.choice(_CODES[shape.difficulty])
    sector = rng.choice(SECTORS)
    return make_mission(
        f"task_proc_lvl{level}_{seed}",
        f"NS-P{level}-{seed}",
        difficulty=shape.difficulty,
        threat=shape.threat,
        allies=allies,
        code=code,
        sector=sector,
        minimums=shape.minimums,
        keywords=keywords,
        client="A voice on a rented line",
        objective=f"Win over {len(allies)} of the factions, run {code}, and leave by the {sector}.",
        stakes=f"Without {' and '.join(allies)}, {code} strands your crew in the {sector}.",
        rumors=[f"The pilot listens for the word '{keywords[0]}'.", f"A pickup waits in the {sector}."],
    )


@dataclass(frozen=True, slots=True)
class ProceduralMissions:
    """One mission for each seed from `first_seed` on, without end."""

    level: int
    first_seed: int

    def __iter__(self) -> Iterator[Task]:
        return (procedural_mission(self.level, seed) for seed in itertools.count(self.first_seed))
