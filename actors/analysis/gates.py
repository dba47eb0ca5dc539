"""Verdicts for CI. An episode with no reward counts as 0, so failing or omitting one gains nothing."""

import math
from dataclasses import dataclass
from statistics import fmean

from actors.analysis.differences import paired_difference
from actors.analysis.results import RunResults
from actors.runs.settings import changes
from actors.runs.summary import plural
from protocol.errors import ConfigError

_ROUNDING = 1e-9
_NO_FLOOR = "and rewards here may be negative, so 0 cannot stand in for them; resume with --retry-failed"


@dataclass(frozen=True, slots=True)
class Gate:
    passed: bool
    reason: str

    def row(self) -> tuple[str, str]:
        return "passed" if self.passed else "failed", self.reason


def no_worse(a: RunResults, b: RunResults, margin: float) -> Gate:
    """Fails if the 95% interval shows B to be over `margin` below A, on the tasks that have a reward in A."""
    if not 0 <= margin < math.inf:
        raise ConfigError(f"--margin is the fall in reward to allow, such as 0.02, not {margin}")
    if a.source and b.source:
        before, after = (
            {name: run.settings.get(name) for name in ("scorer", "group_scorer")}
            for run in (a.source, b.source)
        )
        if changed := "; ".join(changes(before, after)):
            return Gate(False, f"the runs were scored differently ({changed}); rescore A with B's scorer")
    pairs, missing, samples = [], 0, _samples(b)
    for task_id, task in a.tasks.items():
        if task.rewards:
            other = b.tasks.get(task_id)
            # Under the same id, another input or target is another task.
            rewards = other.rewards if other and other.content_hash == task.content_hash else []
            missing += (absent := max(samples - len(rewards), 0))
            pairs.append((task.rewards, rewards + [0.0] * absent))
    if len(pairs) < 2:
        raise ConfigError(f"A has a reward for {plural(len(pairs), 'task')}, and a gate needs two; play more")
    lacks = f"B has no reward for {plural(missing, 'episode')} of A's tasks"
    if missing and (a.has_negative_rewards or b.has_negative_rewards):
        return Gate(False, f"{lacks}, {_NO_FLOOR}")
    gap = paired_difference(pairs)
    passed = (gap.mean if gap.high is None else gap.high) >= -margin - _ROUNDING
    interval = (
        "in every task" if gap.low is None else f"with a 95% interval of {gap.low:+.4g} to {gap.high:+.4g}"
    )
    verdict = "B is not shown to be worse" if passed else "B is worse"
    reason = (
        f"{verdict}{f' by over {margin:g}' * bool(margin)}: the reward changes by {gap.mean:+.4g}, {interval}"
    )
    return Gate(passed, reason + f". {lacks}, which count as 0" * bool(missing))


def at_least(run: RunResults, floor: float) -> Gate:
    """Fails if the mean reward is below `floor`, or if the run is not whole."""
    if not math.isfinite(floor):
        raise ConfigError(f"--fail-below is the lowest mean reward to allow, such as 0.8, not {floor}")
    if gaps := run.source.missing_data() if run.source else []:
        return Gate(False, f"the run {gaps[0]}; resume it")
    if not run.episodes:
        return Gate(False, "the run has no episodes")
    rewards, missing = [each for task in run.tasks.values() for each in task.rewards], run.missing.total()
    lacks = f"The run has no reward for {plural(missing, 'episode')}"
    # The episodes that are left may be just those that did not get the lowest reward.
    if missing and (floor <= 0 or min(rewards, default=None) != 0):
        return Gate(False, f"{lacks}, {_NO_FLOOR}")
    mean = fmean(rewards + [0.0] * missing)
    passed = mean >= floor - _ROUNDING
    reason = f"the mean reward, {mean:.6g}, is {'at least' if passed else 'below'} {floor:g}"
    return Gate(passed, reason + f". {lacks}, which count as 0" * bool(missing))


def _samples(run: RunResults) -> int:
    seen = max((task.episodes for task in run.tasks.values()), default=1)
    return max(seen, run.source.settings["samples"]) if run.source else seen
