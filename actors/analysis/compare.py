"""Comparing two runs task by task: the paired difference, its 95% interval and the tasks that flipped."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from actors.analysis.breakdowns import Breakdown, break_down_difference
from actors.analysis.differences import Difference, format_difference, paired_difference
from actors.analysis.results import RunResults, TaskResults
from actors.analysis.source_run import RunLike
from actors.runs.settings import changes
from actors.runs.summary import aligned, percent, plural
from protocol.errors import ConfigError

_STEP_KINDS = ("native", "invalid", "fallback", "guardrail")
_FEW_TASKS = 10
_MAX_MISSING_GAP = 0.02  # Warn if the runs' shares of episodes with no reward differ by more.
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
    """A task whose result changed, with its success rate (or else its mean reward) in each run."""

    task_id: str
    a: float
    b: float


@dataclass(frozen=True, slots=True, kw_only=True)
class RunCoverage:
    """How much of one run was compared. Each episode is either `compared` or counted in `left_out`."""

    path: Path | None
    episodes: int
    compared: int
    left_out: dict[str, int]
    step_shares: dict[str, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    """What `compare_runs` returns. Print it for a report."""

    reward: Difference
    """The mean rewards `a` and `b`, their difference `mean` (B minus A), its 95% interval `low` to `high`
    (None if it cannot be estimated), and the number of paired `tasks`.
    """
    success: Difference | None
    """The same figures for the success rate, or None if neither run reports success."""
    gained: list[Flip]
    """Tasks that B solved in over half its samples and A did not, largest change first. Without `success`,
    tasks whose reward rose. Each has its `task_id`, and its values `a` and `b`.
    """
    lost: list[Flip]
    """The reverse of `gained`: tasks that only A solved, or whose reward fell."""
    tasks_left_out: dict[str, int]
    """How many tasks were not paired, by reason: `only_in_a`, `only_in_b` and `no_reward`."""
    a: RunCoverage
    """Run A's `path`, its `episodes`, how many were `compared` or `left_out`, and its `step_shares`."""
    b: RunCoverage
    """The same for run B."""
    policy_changes: list[str]
    """How the policy's recorded settings differ from A to B."""
    warnings: list[str]
    """Reasons to doubt the result, such as different tasks, seeds or settings, or too few tasks."""
    breakdown: Breakdown | None = None
    """With `by`, the difference in reward for each of that field's values."""

    def rows(self) -> Iterator[tuple[str, str]]:
        """Yields the report as `(label, text)` rows, warnings first."""
        sides = {"A": self.a, "B": self.b}
        for warning in self.warnings:
            yield "warning", warning
        for name, coverage in sides.items():
            episodes = f"{coverage.compared:,} of {plural(coverage.episodes, 'episode')} compared"
            yield name, f"{coverage.path or 'in memory'}: {episodes}{_format_left_out(coverage.left_out)}"
        if self.policy_changes:
            yield "changed", "; ".join(self.policy_changes)
        yield "tasks", f"{self.reward.tasks:,} paired{_format_left_out(self.tasks_left_out)}"
        yield "reward", format_difference(self.reward, ".4g")
        if self.success:
            yield "success", format_difference(self.success, ".1%")
        if self.breakdown:
            yield from self.breakdown.rows()
        meanings = flip_meanings(self)
        yield "gained", _format_flips(self.gained, meanings["gained"])
        yield "lost", _format_flips(self.lost, meanings["lost"])
        for name, coverage in sides.items():
            if shares := coverage.step_shares:
                yield f"steps of {name}", ", ".join(f"{percent(shares[kind])} {kind}" for kind in shares)

    def __str__(self) -> str:
        return aligned(self.rows())


def flip_meanings(comparison: Comparison) -> dict[str, str]:
    """What is true of all the tasks `gained`, and of all those `lost`."""
    if not comparison.success:
        return {"gained": "higher in B", "lost": "lower in B"}
    if all({flip.a, flip.b} == {0, 1} for flip in comparison.gained + comparison.lost):
        return {"gained": "solved by B alone", "lost": "solved by A alone"}
    return {
        "gained": "solved in over half of B's samples and at most half of A's",
        "lost": "solved in over half of A's samples and at most half of B's",
    }


def _format_left_out(counts: dict[str, int]) -> str:
    parts = [f"{count:,} {_REASONS.get(why, why)}" for why, count in counts.items() if count]
    return f"; left out: {', '.join(parts)}" if parts else ""


def _format_flips(flips: list[Flip], how: str) -> str:
    if not flips:
        return "none"
    more = f" and {len(flips) - _FLIPS_SHOWN:,} more" if len(flips) > _FLIPS_SHOWN else ""
    return f"{plural(len(flips), 'task')} {how}: {', '.join(f.task_id for f in flips[:_FLIPS_SHOWN])}{more}"


def compare_runs(a: RunLike, b: RunLike, *, by: str | None = None) -> Comparison:
    """Measures how much better run `b` did than run `a`, on the tasks for which both have a reward.

    Tasks are paired by id, and each task's samples are averaged first. An episode without a reward is left
    out and counted, never taken as zero. This function blocks while it reads the runs.

    Args:
        a: The baseline run, as a run directory or a `RunResult`.
        b: The run to compare with it. Differences are B minus A.
        by: A field of the tasks' metadata in `a`, for a `breakdown` of the difference in reward.

    Returns:
        The differences with their 95% intervals, the tasks that flipped, and what was left out.

    Raises:
        ConfigError: A path is not a run directory, no task has a reward in both runs, or none has `by`.

    Example:
        ```python
        from actors import compare_runs, load_environment, run_episodes

        sokoban = await load_environment("sokoban")
        baseline = await run_episodes(env=sokoban, policy="random", max_tasks=10)
        solver = await run_episodes(env=sokoban, policy="solver", max_tasks=10)
        print(compare_runs(baseline, solver))
        ```
    """
    return compare_results(RunResults("A", a, by), RunResults("B", b))


def compare_results(first: RunResults, second: RunResults) -> Comparison:
    shared = sorted(first.tasks.keys() & second.tasks.keys(), key=lambda task_id: (len(task_id), task_id))
    pairs = {task_id: (first.tasks[task_id], second.tasks[task_id]) for task_id in shared}
    pairs = {task_id: (x, y) for task_id, (x, y) in pairs.items() if x.rewards and y.rewards}
    if not pairs:
        raise ConfigError(_why_no_pairs(first, second, len(shared)))

    rewards = [(x.rewards, y.rewards) for x, y in pairs.values()]
    successes = [(x.successes, y.successes) for x, y in pairs.values()]
    by_success = first.reports_success or second.reports_success
    flips = [
        Flip(task_id, fmean(x), fmean(y))
        for task_id, (x, y) in zip(pairs, successes if by_success else rewards, strict=True)
    ]
    flips = [flip for flip in flips if not by_success or (flip.a > 0.5) != (flip.b > 0.5)]
    flips.sort(key=lambda flip: -abs(flip.b - flip.a))
    tasks_left_out = {
        "only_in_a": len(first.tasks) - len(shared),
        "only_in_b": len(second.tasks) - len(shared),
        "no_reward": len(shared) - len(pairs),
    }
    return Comparison(
        reward=paired_difference(rewards),
        success=paired_difference(successes) if by_success else None,
        gained=[flip for flip in flips if flip.b > flip.a],
        lost=[flip for flip in flips if flip.b < flip.a],
        tasks_left_out=tasks_left_out,
        a=_coverage(first, list(pairs), second),
        b=_coverage(second, list(pairs), first),
        policy_changes=_setting_changes(first, second, policy=True),
        warnings=[*_task_warnings(pairs, tasks_left_out), *_run_warnings(first, second)],
        breakdown=None if first.by is None else break_down_difference(first, second),
    )


def _coverage(run: RunResults, paired: list[str], other: RunResults) -> RunCoverage:
    compared = sum(len(run.tasks[task_id].rewards) for task_id in paired)
    alone = [task for task_id, task in run.tasks.items() if task_id not in other.tasks]
    unmatched = sum(len(task.rewards) for task in alone)
    left_out = {kind: run.missing[kind] for kind in ("failed", "cancelled", "unscored")}
    left_out["task_not_in_other_run"] = unmatched
    left_out["no_reward_in_other_run"] = run.episodes - run.missing.total() - compared - unmatched
    steps = run.steps.total()
    return RunCoverage(
        path=run.source.path if run.source else None,
        episodes=run.episodes,
        compared=compared,
        left_out=left_out,
        step_shares={kind: run.steps[kind] / steps for kind in _STEP_KINDS} if steps else {},
    )


def _why_no_pairs(first: RunResults, second: RunResults, shared: int) -> str:
    for run in (first, second):
        if run.missing.total() == run.episodes:
            why = ", ".join(f"{count:,} {kind}" for kind, count in run.missing.items()) or "it is empty"
            return f"run {run.name} has no episode with a reward ({why}); resume it, or rescore it"
    if shared:
        return f"none of the {plural(shared, 'shared task')} has a reward in both runs; fix them and resume"
    return (
        f"the runs share no task: A has ids such as {next(iter(first.tasks))!r:.80} and B such as "
        f"{next(iter(second.tasks))!r:.80}; play both on the same tasks, with the same --seed"
    )


def _setting_changes(first: RunResults, second: RunResults, *, policy: bool) -> list[str]:
    if first.source is None or second.source is None:
        return []
    before, after = (
        {
            name: value
            for name, value in settings.items()
            if (name == "policy") is policy and name != "lineage"
        }
        for settings in (first.source.settings, second.source.settings)
    )
    return list(changes(before, after))


def _task_warnings(
    pairs: dict[str, tuple[TaskResults, TaskResults]], left_out: dict[str, int]
) -> Iterator[str]:
    if left_out["only_in_a"] or left_out["only_in_b"]:
        yield "The runs played different tasks, and only those that they share are compared."
    if changed := [task_id for task_id, (x, y) in pairs.items() if x.content_hash != y.content_hash]:
        yield (
            f"The input or target differs under the same id in {plural(len(changed), 'task')}, such as "
            f"{changed[0]!r:.80}, so the difference may come from the tasks."
        )
    if reseeded := sum(x.seed != y.seed for x, y in pairs.values()):
        yield f"The environment's seed differs in {plural(reseeded, 'task')}, so the problems may too."
    if len(pairs) < _FEW_TASKS:
        yield f"With only {plural(len(pairs), 'task')}, an interval is a rough guide at best."


def _run_warnings(first: RunResults, second: RunResults) -> Iterator[str]:
    if changed := _setting_changes(first, second, policy=False):
        yield f"Settings differ from A to B: {'; '.join(changed)}."
    share_a, share_b = (run.missing.total() / run.episodes for run in (first, second))
    if abs(share_a - share_b) > _MAX_MISSING_GAP:
        yield (
            f"Missing rewards are lopsided: {percent(share_a)} of episodes in A, {percent(share_b)} in B. "
            "If those were the hard ones, the run that is missing more looks better than it is."
        )
    for run in (first, second):
        if rescued := run.steps["fallback"] + run.steps["guardrail"]:
            share = percent(rescued / run.steps.total())
            yield f"Fallbacks or guardrails played {share} of {run.name}'s steps, and count in its reward."
        if run.source is None:
            yield f"{run.name} has no run directory, so its settings were not compared."
        else:
            yield from (f"{run.name} {gap}." for gap in run.source.missing_data())
