"""Sending finished episodes to the scorer actors."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from actors.engine.account import GROUP_SCORING, SCORING, Account
from actors.engine.contracts import with_verdict
from actors.engine.crew import Crew
from actors.engine.hooks import AsyncHook, failure_of, is_retriable
from protocol.errors import ContractError
from protocol.records import Episode, Failure, stop_for


async def score_episode(crew: Crew, episode: Episode, site: Account) -> Episode:
    """`episode` with its reward, or else with its scorer's failure."""
    site.replays = True
    site.advance(SCORING)
    if crew.scorer is None:  # Adding up needs no actor, no deadline and no second try.
        return _as_played(episode, reward=math.fsum([step.reward for step in episode.steps]))
    episode = _as_played(episode)
    [scored] = await _score(crew, crew.scorer, episode, site, [episode], lambda verdict: [verdict])
    return scored


async def score_group(crew: Crew, scorer: AsyncHook, episodes: list[Episode], site: Account) -> list[Episode]:
    def one_each(verdicts: Any) -> Sequence[Any]:
        if isinstance(verdicts, Iterable) and len(verdicts := list(verdicts)) == len(episodes):
            return list(verdicts)
        raise ContractError(
            f"the group scorer returned {verdicts!r:.80} for {len(episodes)} episodes; "
            "it must return a list with one score for each, in order"
        )

    site.advance(GROUP_SCORING)
    return await _score(crew, scorer, tuple(episodes), site, episodes, one_each)


def unscored(episode: Episode, **changes: Any) -> Episode:
    return replace(episode, reward=None, success=None, scores={}, explanation=None, **changes)


async def _score(
    crew: Crew,
    scorer: AsyncHook,
    subject: Episode | Sequence[Episode],
    site: Account,
    episodes: list[Episode],
    one_each: Callable[[Any], Sequence[Any]],
) -> list[Episode]:
    retried: list[Failure] = []
    site.loose_calls += site.take_calls()
    while True:
        try:
            answer = await crew.stages.scorer.ask(scorer, subject, site, crew.meters["scorer"])
            episodes = [_judged(*pair) for pair in zip(episodes, one_each(answer), strict=True)]
            break
        except Exception as error:
            failure = failure_of(error, "scorer")
            if len(retried) == crew.plan.retries or not is_retriable(error):
                episodes = [unscored(episode, stop="error", error=failure) for episode in episodes]
                break
            retried.append(failure)
            site.start_over(site.take_calls(), site.turn)
    if retried:
        episodes = [replace(episode, retried=[*episode.retried, *retried]) for episode in episodes]
    return episodes


def _judged(episode: Episode, verdict: Any) -> Episode:
    if isinstance(verdict, Exception):
        return unscored(episode, stop="error", error=failure_of(verdict, "scorer"))
    return with_verdict(episode, verdict)


def _as_played(episode: Episode, reward: float | None = None) -> Episode:
    """An episode as play left it, with the environment's own word on success."""
    assert episode.ending is not None
    stepped = (step for step in reversed(episode.steps) if step.invalid is None)
    claim = next((step.info.get("success") for step in stepped), None)
    return replace(
        episode,
        stop=stop_for(episode.ending),
        reward=reward,
        success=bool(claim) if claim in (True, False) else None,
        scores={},
        explanation=None,
        error=None,
    )
