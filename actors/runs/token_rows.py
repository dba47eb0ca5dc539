"""Episodes as rows for a trainer, made only of the token ids that the model really read and sampled."""

import math
import statistics
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from protocol.chat import ModelCall
from protocol.records import Episode, calls_in_trace
from protocol.token_ids import TokenIds


class NoTokensError(Exception):
    """An episode has no tokens to train on. The message is the reason."""


class UntrainablePolicyError(NoTokensError):
    """The reason lies in the policy or its model, so that it holds for the other episodes too."""


@dataclass(frozen=True, slots=True)
class VersionSpan:
    """Consecutive tokens of a row that one version of the weights sampled."""

    start: int
    """The first token's position in `input_ids`."""
    end: int
    """The position after the last."""
    version: str | None
    """The sampler's own name for its weights, or else the feed's version, or else the call's `version`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenRow:
    """One sequence to train on. An episode has one, unless its history was rewritten or it had side calls.

    The arrays are the standard library's, of equal length. `torch.tensor` and `numpy.asarray` take them.
    """

    task_id: str
    """The id of the episode's task."""
    sample: int
    """The episode's sample."""
    part: int
    """Which of the episode's rows this is, from 0."""
    parts: int
    """How many rows the episode has."""
    input_ids: "array[int]"
    """The ids that the model read and sampled."""
    loss_mask: "array[int]"
    """1 for what the policy sampled, and 0 for the rest."""
    logprobs: "array[float]"
    """The sampler's, for each token: 0 where the mask is 0, and NaN where the sampler gave none."""
    versions: Sequence[VersionSpan]
    """Which weights sampled the tokens whose mask is 1."""
    reward: float
    """The episode's reward."""
    advantage: float | None
    """The reward less the mean of the group's, not scaled. None if no other episode of it has a reward."""
    cut_off: bool
    """Whether a limit cut one of its replies, or the episode, short."""
    ending: str | None
    """The episode's `ending`."""
    temperature: float | None
    """The one that it was sampled at, if that is known and was the same for all its replies."""


class Reading(NamedTuple):
    """A call's place in a sequence."""

    start: int
    """Where its sampled ids begin."""
    call: ModelCall
    is_trained: bool


@dataclass(slots=True)
class TokenSequence:
    """Calls of which each prompt began with all the ids before it."""

    ids: TokenIds = field(default_factory=TokenIds)
    readings: list[Reading] = field(default_factory=list)

    @property
    def trained(self) -> list[Reading]:
        return [each for each in self.readings if each.is_trained]


def sequences_of(episode: Episode) -> list[TokenSequence]:
    """Adds each policy call to the sequence that it extends, or starts one. Raises NoTokensError."""
    turns = [
        (step.calls, step.source == "native" and not step.inherited, step.invalid) for step in episode.steps
    ]
    turns.append((calls_in_trace(episode.calls, episode.trace), True, None))
    is_trained, models = dict[int, bool](), set[str]()
    for calls, is_own, invalid in turns:
        asked = [call for call in calls if call.is_policys]
        is_trained |= {
            id(call): is_own for call in asked if call.token_ids and call.prompt_token_ids is not None
        }
        models.update(call.model for call in asked if is_own and (call.finish_reason or call.token_ids))
        answered = [call for call in asked if call.finish_reason or call.journal or id(call) in is_trained]
        if answered and is_own and invalid is None and not any(id(call) in is_trained for call in answered):
            raise UntrainablePolicyError("the server sent no token ids; use a TokenModel (--exact-tokens)")
    if len(models) > 1:
        raise UntrainablePolicyError(
            f"the policy called {' and '.join(sorted(models))}; "
            "call all but the trained one inside model_role()"
        )

    sequences: list[TokenSequence] = []
    for prompt, call in episode.prompts_and_calls():
        if id(call) not in is_trained or not call.token_ids:
            continue
        if call.logprobs and len(call.logprobs) != len(call.token_ids):
            raise NoTokensError("the server's logprobs do not match its token ids")
        sequence = next((each for each in reversed(sequences) if each.ids.is_start_of(prompt)), None)
        if sequence is None:
            sequences.append(sequence := TokenSequence())
        sequence.readings.append(Reading(len(prompt), call, is_trained[id(call)]))
        sequence.ids = prompt + call.token_ids
    if not all(sequence.ids.are_int32 for sequence in sequences):
        raise NoTokensError("its token ids are not 32-bit integers")
    if not (trainable := [sequence for sequence in sequences if sequence.trained]):
        raise NoTokensError("no token was sampled by the policy itself")
    return trainable


def require_reward(episode: Episode) -> float:
    if episode.reward is None:
        why = why_no_reward(episode)
        raise NoTokensError(f"{why}: {episode.error.message:.200}" if episode.error else why)
    return episode.reward


def rows_of(episode: Episode, baseline: float | None) -> list[TokenRow]:
    """Raises NoTokensError."""
    reward, sequences, rows = require_reward(episode), sequences_of(episode), []
    for part, sequence in enumerate(sequences):
        mask, logprobs = array("b", [0]) * len(sequence.ids), array("d", [0]) * len(sequence.ids)
        calls = [call for _, call, _ in sequence.trained]
        for start, call, _ in sequence.trained:
            end = start + len(call.token_ids or ())
            mask[start:end] = array("b", [1]) * (end - start)
            given = call.logprobs or [None] * (end - start)
            logprobs[start:end] = array("d", [math.nan if each is None else each for each in given])
        temperatures = {call.temperature for call in calls}
        rows.append(
            TokenRow(
                task_id=episode.task_id,
                sample=episode.sample,
                part=part,
                parts=len(sequences),
                input_ids=array("i", sequence.ids.tolist()),
                loss_mask=mask,
                logprobs=logprobs,
                versions=[span for each in sequence.trained for span in _spans(each)],
                reward=reward,
                advantage=None if baseline is None else reward - baseline,
                cut_off=episode.stop == "truncated" or any(call.finish_reason == "length" for call in calls),
                ending=episode.ending,
                temperature=temperatures.pop() if len(temperatures) == 1 else None,
            )
        )
    return rows


def _spans(reading: Reading) -> Iterator[VersionSpan]:
    start, call, _ = reading
    length = len(call.token_ids or ())
    first = call.version if call.feed_version is None else str(call.feed_version)
    span = VersionSpan(start, start + length, first)
    for at, version in call.versions or ():
        if version != span.version and span.start <= start + at < span.end:
            if start + at > span.start:
                yield replace(span, end=start + at)
            span = replace(span, start=start + at, version=version)
    yield span


def baseline_of(group: Sequence[Episode]) -> float | None:
    """The mean reward, which is exact so that equal rewards have an advantage of exactly 0."""
    rewards = [episode.reward for episode in group if episode.reward is not None]
    return statistics.mean(rewards) if len(rewards) > 1 else None


def sampled_tokens(episode: Episode) -> int:
    """How many the policy's model sampled for it, whether or not they are trained on."""
    calls = (*(call for step in episode.steps if not step.inherited for call in step.calls), *episode.calls)
    return sum(len(call.token_ids or ()) for call in calls if call.is_policys)


def trained_tokens(row: TokenRow) -> int:
    return sum(span.end - span.start for span in row.versions)


def reread_tokens(row: TokenRow) -> int:
    """What a further row costs a trainer: the context that comes before its first sampled token."""
    return row.versions[0].start if row.part else 0


def why_unfinished(episode: Episode) -> str | None:
    return {"error": "failed", "cancelled": "cancelled"}.get(episode.stop)


def why_no_reward(episode: Episode) -> str | None:
    return why_unfinished(episode) or ("unscored" if episode.reward is None else None)
