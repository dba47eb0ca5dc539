"""Which episodes and steps to train on. Each `why_` function returns the reason to leave one out, or None."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

from actors.models.replies import arguments_of, field_of, list_at
from actors.runs.token_rows import why_no_reward
from actors.training.report import ExportReport
from protocol.chat import POLICY, Message, ModelCall
from protocol.records import Episode, StepRecord

INHERITED = "played before a fork"


@dataclass(frozen=True, slots=True)
class EpisodeFilter:
    """The user's filter: --min-reward and --successful."""

    min_reward: float | None = None
    successful: bool = False

    def why_rejected(self, episode: Episode) -> str | None:
        if self.min_reward is not None:
            if episode.reward is None:
                return why_no_reward(episode)
            if episode.reward < self.min_reward:
                return f"reward below {self.min_reward:g}"
        if self.successful and not episode.success:
            return "not successful" if episode.success is False else "success was not judged"
        return None


def why_masked(step: StepRecord) -> str | None:
    """Why a step is masked from the loss: the reward says nothing about the policy's reply there."""
    if step.inherited:
        return INHERITED
    return None if step.source == "native" else f"played by a {step.source}"


def why_not_imitated(step: StepRecord | None, call: ModelCall | None = None) -> str | None:
    """Why a step, or one of an agent's calls, is no example for supervised training.

    A call has no step if its turn was cut short.
    """
    if step is not None:
        if why := "invalid" if step.invalid is not None else why_masked(step):
            return why
        call = call or next(reversed(step.calls), None)
    return (
        "cut off at the token limit" if call and call.is_policys and call.finish_reason == "length" else None
    )


def why_bad_call(reply: Message, tools: Any = None) -> str | None:
    """Why a reply's tool calls must not be learnt. A tool loop answers them in a step that is valid."""
    offered = {field_of(tool, "function", "name") or field_of(tool, "name") for tool in tools or ()}
    for call in list_at(reply, "tool_calls"):
        if arguments_of(call) is None:
            return "a tool call's arguments were malformed"
        if offered and field_of(call, "function", "name") not in offered:
            return "it called a tool that was not offered"
    return None


def warn_of_several_models(episode: Episode, report: ExportReport) -> None:
    exchanges = episode.trace.exchanges if episode.trace else ()
    if len({each.model for each in exchanges if each.role == POLICY}) > 1:
        report.warn(
            "The policy called several models, and the replies of all are here. "
            "To keep one model's, return its message as the `reply` of a `Decision`."
        )


def scored_groups(episodes: Iterable[Episode], report: ExportReport) -> Iterator[list[tuple[Episode, float]]]:
    """Yields each task's scored episodes with their rewards. `episodes` must be ordered by task."""
    for _, samples in groupby(episodes, attrgetter("task_index")):
        group = []
        for episode in samples:
            if episode.reward is None:
                report.leave_out("episode", why_no_reward(episode) or "")
            else:
                group.append((episode, episode.reward))
        if group:
            yield group
