"""A scorer made of named, weighted parts."""

import math
from collections.abc import Mapping
from dataclasses import replace

from actors.runs.settings import describe
from actors.scorers.hooks import call_hook, prepare_run, task_check
from protocol.errors import ConfigError
from protocol.interfaces import Score, Scorer
from protocol.plain import finite
from protocol.records import Episode, Task
from protocol.site import Shared


class Rubric:
    """The weighted mean of `parts`, each a name with its (scorer, weight). Each part goes into `scores`.

    A weight of 0 only records a part, and one below 0 makes it a penalty. If a part that counts is unscored,
    so is the episode. It is a success if all the parts above 0 that speak of success say so.
    """

    def __init__(self, parts: Mapping[str, tuple[Scorer, float]]) -> None:
        for name, part in parts.items():
            if not (isinstance(part, tuple) and len(part) == 2 and callable(part[0])):
                raise ConfigError(f"the rubric's part {name!r} must be (scorer, weight), not {part!r:.80}")
            if not isinstance(part[1], int | float) or not math.isfinite(part[1]):
                raise ConfigError(f"the weight of {name!r} must be a finite number, not {part[1]!r:.80}")
        self._parts = dict(parts)
        self._total = math.fsum(weight for _, weight in parts.values() if weight > 0)
        if not self._total:
            raise ConfigError("a rubric needs a part whose weight is above 0")
        described = {
            name: {"scorer": describe(scorer), "weight": weight} for name, (scorer, weight) in parts.items()
        }
        self.settings = {"parts": described}

    def check_task(self, task: Task) -> None:
        for scorer, _ in self._parts.values():
            task_check(scorer)(task)

    async def prepare_run(self, shared: Shared) -> None:
        for scorer, _ in self._parts.values():
            await prepare_run(scorer, shared)

    async def __call__(self, episode: Episode) -> Score:
        scores: dict[str, float] = {}
        weighted, successes, explanations, complete = [], [], [], True
        for name, (scorer, weight) in self._parts.items():
            part = await _score(name, scorer, episode)
            scores |= {f"{name}.{inner}": value for inner, value in part.scores.items()}
            if part.explanation or part.reward is None:
                explanations.append(f"{name}: {part.explanation or 'unscored'}")
            if part.reward is None:
                complete &= not weight
                continue
            scores[name] = part.reward
            weighted.append(weight * part.reward)
            if weight > 0 and part.success is not None:
                successes.append(part.success)
        reward = math.fsum(weighted) / self._total if complete else None
        return Score(reward, all(successes) if successes else None, scores, "\n".join(explanations) or None)


async def _score(name: str, scorer: Scorer, episode: Episode) -> Score:
    verdict = await call_hook(scorer, episode)
    if not isinstance(verdict, Score):
        verdict = Score(verdict, success=verdict if isinstance(verdict, bool) else None)
    if verdict.reward is None:
        return verdict
    return replace(verdict, reward=finite(verdict.reward, f"the rubric's part {name!r}"))
