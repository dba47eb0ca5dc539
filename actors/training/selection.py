"""Which episodes and steps may be learnt from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from actors.training.report import ExportReport
from protocol.records import Episode, StepRecord

INHERITED = "played before a fork"


@dataclass(frozen=True, slots=True)
class Wanted:
    """The user's filter."""

    min_reward: float | None = None
    successful: bool = False

    def objection(self, episode: Episode) -> str | None:
        if self.min_reward is not None:
            if episode.reward is None:
                return why_no_reward(episode)
            if episode.reward < self.min_reward:
                return f"reward below {self.min_reward:g}"
        if self.successful and not episode.success:
            return "not successful" if episode.success is False else "success was not judged"
        return None


def why_broken(episode: Episode) -> str | None:
    return {"error": "failed", "cancelled": "cancelled"}.get(episode.stop)


def why_no_reward(episode: Episode) -> str | None:
    return why_broken(episode) or ("unscored" if episode.reward is None else None)


def why_masked(step: StepRecord) -> str | None:
    """Why the episode's outcome says nothing of what the policy answered here."""
    if step.inherited:
        return INHERITED
    return None if step.source == "native" else f"played by a {step.source}"


def why_no_example(step: StepRecord) -> str | None:
    """Why a step is not one to imitate."""
    if step.invalid is not None:
        return "invalid"
    if any(call.stage == "policy" and call.finish_reason == "length" for call in step.calls[-1:]):
        return why_masked(step) or "cut off at the token limit"
    return why_masked(step)


def scored_groups(episodes: Iterable[Episode], report: ExportReport) -> Iterator[list[tuple[Episode, float]]]:
    """Each task's episodes that have a reward, with that reward. `episodes` are ordered by task."""
    for _, samples in groupby(episodes, attrgetter("task_index")):
        group = []
        for episode in samples:
            if episode.reward is None:
                report.leave_out("episode", why_no_reward(episode) or "")
            else:
                group.append((episode, episode.reward))
        if group:
            yield group
