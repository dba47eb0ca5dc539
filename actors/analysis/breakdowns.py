"""Results for each value of a field of the tasks' metadata, and the two ways to average them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from actors.analysis.differences import Difference, format_difference, paired_difference
from actors.analysis.results import NO_VALUE, RunResults, TaskResults
from actors.analysis.source_run import RunLike
from actors.runs.estimates import ClusteredMean, Estimate, scaled
from actors.runs.summary import aligned, format_estimate, plural


@dataclass(frozen=True, slots=True, kw_only=True)
class Breakdown:
    """Rewards by group, each as an `Estimate` or in a comparison as a difference. Print it for a report."""

    by: str
    """The field of the tasks' metadata."""
    groups: dict[str, Estimate | Difference | None]
    """For each value, its figure, or None if it has no reward. A task that lacks the field is in `(none)`."""
    left_out: dict[str, int]
    """For each value that has some, the episodes with no reward, or in a comparison the unpaired tasks."""
    over_tasks: Estimate | Difference | None
    """The figure for all the tasks together."""
    over_groups: Estimate | Difference | None
    """The mean of the groups' figures, in which a small group counts as much as a large one."""

    def rows(self) -> Iterator[tuple[str, str]]:
        """Yields the report as `(label, text)` rows."""
        is_paired = isinstance(self.over_tasks, Difference)
        why = (
            "left out, not played by B or lacking a reward" if is_paired else "left out for lack of a reward"
        )
        for value, figure in self.groups.items():
            left_out = f"; {count:,} {why}" if (count := self.left_out.get(value)) else ""
            yield f"{self.by} {' '.join(value.split())}", _format(figure) + left_out
        yield "over tasks", _format(self.over_tasks)
        if (mean := self.over_groups) is not None:
            form = "+.4g" if isinstance(mean, Difference) else ".4g"
            interval = (
                "no interval" if mean.low is None else f"95% interval {mean.low:{form}} to {mean.high:{form}}"
            )
            groups = plural(sum(figure is not None for figure in self.groups.values()), "group")
            yield "over groups", f"{mean.mean:{form}}  ({interval}; {groups}, weighted equally)"

    def __str__(self) -> str:
        return aligned(self.rows())


def _format(figure: Estimate | Difference | None) -> str:
    if isinstance(figure, Difference):
        return f"{format_difference(figure, '.4g')}; {plural(figure.tasks, 'task')}"
    return "none" if figure is None else format_estimate(figure, ".4g")


def break_down(run: RunLike, by: str) -> Breakdown:
    """Gives a run's mean reward for each value of a field of its tasks' metadata. It blocks.

    Args:
        run: A run directory or a `RunResult`.
        by: The field, or `FIELD.INNER` for a nested one. A list puts its task in a group for each item.

    Returns:
        Each value's mean, count and 95% interval, with the means over tasks and over groups.

    Raises:
        ConfigError: `run` is not a run directory, no task has the field, or it has over 1,000 values.

    Example:
        ```python
        from actors import break_down, load_environment, run_episodes

        rows = [{"question": "1 + 1?", "answer": 2, "topic": "sums"}, {"question": "2 x 3?", "answer": 6}]
        env = await load_environment(rows, {"scorer": "numeric"})
        print(break_down(await run_episodes(env=env, policy=lambda turn: "2"), "topic"))
        ```
    """
    return break_down_results(RunResults("the run", run, by))


def break_down_results(results: RunResults) -> Breakdown:
    tasks = results.tasks
    is_binary = all(reward in (0, 1) for task in tasks.values() for reward in task.rewards)
    members = {value: [tasks[each] for each in ids] for value, ids in _members(results).items()}
    groups = {value: _estimate(each, is_binary=is_binary) for value, each in members.items()}
    missing = {
        value: sum(task.episodes - len(task.rewards) for task in each) for value, each in members.items()
    }
    over_tasks, over_groups = _estimate([*tasks.values()], is_binary=is_binary), None
    if over_tasks is not None:
        figures = [figure for figure in groups.values() if figure]
        over_groups = Estimate(*_mean_of(figures, results), over_tasks.count, over_tasks.tasks)
    return Breakdown(
        by=str(results.by),
        groups=dict(groups),
        left_out={value: count for value, count in missing.items() if count},
        over_tasks=over_tasks,
        over_groups=over_groups,
    )


def break_down_difference(a: RunResults, b: RunResults) -> Breakdown:
    """By the groups of `a`. At least one task has a reward in both."""
    pairs = {
        task_id: (task.rewards, other.rewards)
        for task_id, task in a.tasks.items()
        if task.rewards and (other := b.tasks.get(task_id)) and other.rewards
    }
    members = _members(a)
    paired = {value: [pairs[each] for each in ids if each in pairs] for value, ids in members.items()}
    groups = {value: paired_difference(each) if each else None for value, each in paired.items()}
    figures = [figure for figure in groups.values() if figure]
    before, after = fmean(each.a for each in figures), fmean(each.b for each in figures)
    mean, low, high = _mean_of(figures, a)
    return Breakdown(
        by=str(a.by),
        groups=dict(groups),
        left_out={value: count for value, ids in members.items() if (count := len(ids) - len(paired[value]))},
        over_tasks=paired_difference([*pairs.values()]),
        over_groups=Difference(before, after, mean, low, high, len(pairs)),
    )


def _members(results: RunResults) -> dict[str, list[str]]:
    """The ids of each group's tasks. Level 2 comes before level 10."""
    members = defaultdict[str, list[str]](list)
    for task_id, task in results.tasks.items():
        for value in task.groups:
            members[value].append(task_id)

    def order(value: str) -> tuple[bool, str, str]:
        return value == NO_VALUE, re.sub(r"\d+", lambda digits: digits[0].zfill(20), value.casefold()), value

    return {value: members[value] for value in sorted(members, key=order)}


def _estimate(tasks: Sequence[TaskResults], *, is_binary: bool) -> Estimate | None:
    """Groups are small and often all right or all wrong, which only Wilson's interval allows for."""
    mean = ClusteredMean()
    for task in tasks:
        if task.rewards:
            mean.add_values([*map(scaled, task.rewards)])
    return None if not mean.count else mean.proportion() if is_binary else mean.estimate()


def _mean_of(
    figures: Sequence[Estimate | Difference], results: RunResults
) -> tuple[float, float | None, float | None]:
    """The mean, and an interval from the figures' own. Each must have one, and no task may be in two."""
    mean = fmean(each.mean for each in figures)
    below = [each.mean - each.low for each in figures if each.low is not None]
    above = [each.high - each.mean for each in figures if each.high is not None]
    if (
        len(below) < len(figures)
        or not any(below + above)
        or any(t.groups[1:] for t in results.tasks.values())
    ):
        return mean, None, None
    return mean, mean - math.hypot(*below) / len(figures), mean + math.hypot(*above) / len(figures)
