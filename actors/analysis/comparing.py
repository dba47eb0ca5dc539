"""Comparing two runs, task by task."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean

import orjson

from actors.analysis.comparison import Comparison, Flip, Side
from actors.analysis.differences import paired_difference
from actors.analysis.sources import RunLike, Source
from actors.runs.reading import RunResult
from actors.runs.settings import changes
from actors.runs.summary import percent, plural
from protocol.errors import ConfigError
from protocol.records import Episode

_STEP_KINDS = ("native", "invalid", "fallback", "guardrail")
_FEW_TASKS = 10
_LOPSIDED = 0.02  # A difference in the share of episodes with no reward.


@dataclass(slots=True)
class _Task:
    content: int
    seed: int | None
    rewards: list[float] = field(default_factory=list)
    successes: list[float] = field(default_factory=list)


class _Run:
    """A few numbers for each episode, and none of its text."""

    def __init__(self, name: str, run: RunLike) -> None:
        self.name = name
        self.source = None if isinstance(run, RunResult) and run.path is None else Source(run)
        self.tasks: dict[str, _Task] = {}
        self.reports_success = False
        self.episodes = 0
        self.missing: Counter[str] = Counter()
        self.steps: Counter[str] = Counter()
        if self.source is not None:
            self._add(episode for _, episode in self.source.episodes())
        elif isinstance(run, RunResult):
            self._add(run.episodes)

    def _add(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self.episodes += 1
            if (task := self.tasks.get(episode.task_id)) is None:
                given = episode.task
                content = orjson.dumps([given.input, given.target], option=orjson.OPT_SORT_KEYS)
                task = self.tasks[episode.task_id] = _Task(hash(content), given.seed)
            own = (step for step in episode.steps if not step.inherited)
            self.steps.update(step.source if step.invalid is None else "invalid" for step in own)
            if episode.reward is None:
                self.missing[{"error": "failed", "cancelled": "cancelled"}.get(episode.stop, "unscored")] += 1
            else:
                task.rewards.append(episode.reward)
                task.successes.append(bool(episode.success))
                self.reports_success |= episode.success is not None

    def side(self, paired: list[str], other: "_Run") -> Side:
        compared = sum(len(self.tasks[task_id].rewards) for task_id in paired)
        alone = [task for task_id, task in self.tasks.items() if task_id not in other.tasks]
        unmatched = sum(len(task.rewards) for task in alone)
        left_out = {kind: self.missing[kind] for kind in ("failed", "cancelled", "unscored")}
        left_out["task_not_in_other_run"] = unmatched
        left_out["no_reward_in_other_run"] = self.episodes - self.missing.total() - compared - unmatched
        steps = self.steps.total()
        return Side(
            path=self.source.path if self.source else None,
            episodes=self.episodes,
            compared=compared,
            left_out=left_out,
            step_shares={kind: self.steps[kind] / steps for kind in _STEP_KINDS} if steps else {},
        )


def compare_runs(a: RunLike, b: RunLike) -> Comparison:
    """How much better `b` did than `a`, on the tasks for which both have a reward.

    Each is a run directory or a `RunResult`. An episode without a reward is left out and counted, never
    taken as zero. Raises `ConfigError` if no task can be paired. It blocks while it reads.
    """
    first, second = _Run("A", a), _Run("B", b)
    shared = sorted(first.tasks.keys() & second.tasks.keys(), key=lambda task_id: (len(task_id), task_id))
    pairs = {task_id: (first.tasks[task_id], second.tasks[task_id]) for task_id in shared}
    pairs = {task_id: (x, y) for task_id, (x, y) in pairs.items() if x.rewards and y.rewards}
    if not pairs:
        raise ConfigError(_nothing_to_pair(first, second, len(shared)))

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
        a=first.side(list(pairs), second),
        b=second.side(list(pairs), first),
        policy_changes=_changes(first, second, policy=True),
        warnings=[*_task_warnings(pairs, tasks_left_out), *_run_warnings(first, second)],
    )


def _nothing_to_pair(first: _Run, second: _Run, shared: int) -> str:
    for run in (first, second):
        if run.missing.total() == run.episodes:
            why = ", ".join(f"{count:,} {kind}" for kind, count in run.missing.items()) or "it is empty"
            return f"run {run.name} has no episode with a reward ({why}); resume it, or rescore it"
    if shared:
        return f"none of the {plural(shared, 'shared task')} has a reward in both runs; mend them and resume"
    return (
        f"the runs share no task: A has ids such as {next(iter(first.tasks))!r:.80} and B such as "
        f"{next(iter(second.tasks))!r:.80}; play both on the same tasks, with the same --seed"
    )


def _changes(first: _Run, second: _Run, *, policy: bool) -> list[str]:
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


def _task_warnings(pairs: dict[str, tuple[_Task, _Task]], left_out: dict[str, int]) -> Iterator[str]:
    if left_out["only_in_a"] or left_out["only_in_b"]:
        yield "The runs played different tasks, and only those that they share are compared."
    if changed := [task_id for task_id, (x, y) in pairs.items() if x.content != y.content]:
        yield (
            f"The input or target differs under the same id in {plural(len(changed), 'task')}, such as "
            f"{changed[0]!r:.80}, so the difference may come from the tasks."
        )
    if reseeded := sum(x.seed != y.seed for x, y in pairs.values()):
        yield f"The environment's seed differs in {plural(reseeded, 'task')}, so the problems may too."
    if len(pairs) < _FEW_TASKS:
        yield f"With only {plural(len(pairs), 'task')}, an interval is a rough guide at best."


def _run_warnings(first: _Run, second: _Run) -> Iterator[str]:
    if changed := _changes(first, second, policy=False):
        yield f"Settings differ from A to B: {'; '.join(changed)}."
    share_a, share_b = (run.missing.total() / run.episodes for run in (first, second))
    if abs(share_a - share_b) > _LOPSIDED:
        yield (
            f"Missing rewards are lopsided: {percent(share_a)} of episodes in A, {percent(share_b)} in B. "
            "If those were the hard ones, the run that lost more looks better than it is."
        )
    for run in (first, second):
        if rescued := run.steps["fallback"] + run.steps["guardrail"]:
            share = percent(rescued / run.steps.total())
            yield f"Fallbacks or guardrails played {share} of {run.name}'s steps, and count in its reward."
        if run.source is None:
            yield f"{run.name} has no run directory, so its settings were not compared."
        else:
            yield from (f"{run.name} {gap}." for gap in run.source.gaps())
