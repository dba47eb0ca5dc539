"""What a comparison came to, as data and as text."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from actors.analysis.differences import Difference
from actors.runs.summary import aligned, percent, plural

_FLIPS_SHOWN = 10
_REASONS = {
    "only_in_a": "only in A",
    "only_in_b": "only in B",
    "no_reward": "with no reward in one run or both",
    "task_not_in_other_run": "of tasks that the other run lacks",
    "no_reward_in_other_run": "of tasks with no reward in the other run",
}


@dataclass(frozen=True, slots=True)
class Flip:
    """A task's share of successes in each run, or its mean reward if neither run reports success."""

    task_id: str
    a: float
    b: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Side:
    """One run's part. Each of its `episodes` is either `compared` or counted in `left_out`."""

    path: Path | None
    episodes: int
    compared: int
    left_out: dict[str, int]
    step_shares: dict[str, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    reward: Difference
    success: Difference | None
    gained: list[Flip]
    """Tasks that B solved in most samples and A did not; without `success`, those that paid B more."""
    lost: list[Flip]
    tasks_left_out: dict[str, int]
    a: Side
    b: Side
    policy_changes: list[str]
    warnings: list[str]

    def rows(self) -> Iterator[tuple[str, str]]:
        """The comparison as labelled lines for a person, warnings first."""
        sides = {"A": self.a, "B": self.b}
        for warning in self.warnings:
            yield "warning", warning
        for name, side in sides.items():
            episodes = f"{side.compared:,} of {plural(side.episodes, 'episode')} compared"
            yield name, f"{side.path or 'in memory'}: {episodes}{_left_out(side.left_out)}"
        if self.policy_changes:
            yield "changed", "; ".join(self.policy_changes)
        yield "tasks", f"{self.reward.tasks:,} paired{_left_out(self.tasks_left_out)}"
        yield "reward", _difference(self.reward, ".4g")
        if self.success:
            yield "success", _difference(self.success, ".1%")
        how = ("solved by B alone", "solved by A alone") if self.success else ("paid B more", "paid B less")
        yield "gained", _flips(self.gained, how[0])
        yield "lost", _flips(self.lost, how[1])
        for name, side in sides.items():
            if shares := side.step_shares:
                yield f"steps of {name}", ", ".join(f"{percent(shares[kind])} {kind}" for kind in shares)

    def __str__(self) -> str:
        return aligned(self.rows())


def _left_out(counts: dict[str, int]) -> str:
    parts = [f"{count:,} {_REASONS.get(why, why)}" for why, count in counts.items() if count]
    return f"; left out: {', '.join(parts)}" if parts else ""


def _difference(gap: Difference, form: str) -> str:
    text = f"A {gap.a:{form}}, B {gap.b:{form}}: {gap.mean:+{form}}"
    if gap.low is None or gap.high is None:
        why = "one task gives" if gap.tasks == 1 else "every task shows the same difference, so there is"
        return f"{text}  ({why} no interval)"
    verdict = "B is higher" if gap.low > 0 else "A is higher" if gap.high < 0 else "it could be chance"
    return f"{text}  (95% interval {gap.low:+{form}} to {gap.high:+{form}}; {verdict})"


def _flips(flips: list[Flip], how: str) -> str:
    if not flips:
        return "none"
    more = f" and {len(flips) - _FLIPS_SHOWN:,} more" if len(flips) > _FLIPS_SHOWN else ""
    return f"{plural(len(flips), 'task')} {how}: {', '.join(f.task_id for f in flips[:_FLIPS_SHOWN])}{more}"
