"""The `tokens` format: sequences made only of the token ids that the model really read and sampled."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from actors.training.filters import EpisodeFilter, scored_groups, warn_of_several_models, why_masked
from actors.training.report import ExportReport
from protocol.records import Episode, calls_in_trace


class NoTokensError(Exception):
    """An episode has no tokens to train on. The message is the reason."""


@dataclass(slots=True)
class TokenSequence:
    """Three lists of equal length. A token that the policy did not sample has mask 0 and logprob 0."""

    input_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    model_version: str | None = None

    def is_extended_by(self, prompt: list[int], version: str | None) -> bool:
        ids = self.input_ids
        ends_alike = prompt[len(ids) - 1 : len(ids)] == ids[-1:]  # It rules most out without a long copy.
        return self.model_version == version and ends_alike and prompt[: len(ids)] == ids

    def add(self, ids: list[int], mask: int = 0, logprobs: list[float | None] | None = None) -> None:
        self.input_ids += ids
        self.loss_mask += [mask] * len(ids)
        self.logprobs += logprobs if mask and logprobs else [None if mask else 0.0] * len(ids)


def token_sequences_of(episode: Episode) -> list[TokenSequence]:
    """Adds each call to the sequence whose ids its prompt extends, or starts one. Raises NoTokensError."""
    prompts = {id(call): prompt for prompt, call in episode.token_sequences()}
    sequences: list[TokenSequence] = []
    turns = [(step.calls, step.invalid is None, not why_masked(step)) for step in episode.steps]
    for calls, is_valid, is_own in [*turns, (calls_in_trace(episode.calls, episode.trace), True, True)]:
        asked = [call for call in calls if call.is_policys]
        answered = [(call, call.token_ids) for call in asked if call.token_ids and id(call) in prompts]
        if asked and not answered and is_valid and is_own:
            raise NoTokensError(
                "the server sent no token ids (vLLM and SGLang need --param return_token_ids=true)"
            )
        for call, sampled in answered:
            prompt = prompts[id(call)]
            if call.logprobs and len(call.logprobs) != len(sampled):
                raise NoTokensError("the server's logprobs do not match its token ids")
            extended = (each for each in reversed(sequences) if each.is_extended_by(prompt, call.version))
            if (sequence := next(extended, None)) is None:
                sequences.append(sequence := TokenSequence(model_version=call.version))
            sequence.add(prompt[len(sequence.input_ids) :])
            sequence.add(sampled, int(is_own), call.logprobs)
    if not (trainable := [sequence for sequence in sequences if any(sequence.loss_mask)]):
        raise NoTokensError("no token was sampled by the policy itself")
    return trainable


async def token_rows(
    episodes: Iterable[Episode],
    episode_filter: EpisodeFilter,
    report: ExportReport,
    *,
    model_version: str | None,
) -> AsyncIterator[dict[str, Any]]:
    for group in scored_groups(episodes, report):
        # Compute the baseline before filtering, or kept episodes would be measured only against each other.
        baseline = fmean(reward for _, reward in group) if len(group) > 1 else None
        for episode, reward in group:
            if why := episode_filter.why_rejected(episode):
                report.leave_out("episode", why)
                continue
            try:
                sequences = token_sequences_of(episode)
            except NoTokensError as error:
                report.leave_out("episode", str(error))
                continue
            for why in filter(None, map(why_masked, episode.steps)):
                report.leave_out("step", f"{why}, so masked")
            warn_of_several_models(episode, report)
            if baseline is None:
                report.warn("A task with one scored episode has no baseline, so its advantage is null.")
            for part, sequence in enumerate(sequences):
                if (version := model_version or sequence.model_version) is None:
                    report.warn("The model gave no version, so model_version is null; pass --model-version.")
                if None in sequence.logprobs:
                    report.warn("The server left out some logprobs, which are null.")
                yield {
                    "task_id": episode.task_id,
                    "sample": episode.sample,
                    "part": part,
                    "parts": len(sequences),
                    "input_ids": sequence.input_ids,
                    "loss_mask": sequence.loss_mask,
                    "logprobs": sequence.logprobs,
                    "reward": reward,
                    "advantage": None if baseline is None else reward - baseline,
                    "model_version": version,
                }
