"""A group: the samples of one task, from admission until each has exactly one record."""

import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import anyio

from actors.engine.context import RunContext
from actors.engine.environment import EnvironmentActor
from actors.engine.episode_builder import empty_record
from actors.engine.model_calls import SCORING, RunEpisodeContext
from actors.engine.tasks import IndexedTask
from actors.hooks.calling import failure_of, is_retriable
from actors.hooks.shortages import as_shortage, wait_for_shortage
from actors.hooks.threads import run_in_thread
from actors.hooks.wrapper import prepare_hooks, sandbox_specs
from actors.runs.journal import EpisodeJournal, calls_not_in
from protocol.context import current_episode
from protocol.interfaces import Score
from protocol.messages import ScoreEpisode, ScoreGroup
from protocol.records import Episode, Failure, episode_name, stop_for
from protocol.sandboxes import SandboxOptions

AnswerT = TypeVar("AnswerT")
OnFinished = Callable[[Episode], None]
"""Takes an episode's final record. In a run, this sends it to the recorder actor."""


class SampleSpec(NamedTuple):
    """One episode that a group is to produce."""

    number: int
    journal: EpisodeJournal | None
    played: Episode | None
    """The episode, if it has been played already and only needs scoring."""


class Group:
    """Plays and scores a task's samples, and calls `on_finished` once for each, however it ends."""

    def __init__(self, run: RunContext, task: IndexedTask, on_finished: OnFinished) -> None:
        self._run = run
        self._task = task
        self._on_finished = on_finished
        self._not_started: dict[int, SampleSpec] = {}
        self._awaiting_group_score: dict[int, tuple[Episode, RunEpisodeContext]] = {}

    async def play(self, samples: list[SampleSpec]) -> None:
        self._not_started = {sample.number: sample for sample in samples}
        try:
            if len(samples) == 1:
                await self._play_and_score(samples[0])
            else:
                async with anyio.create_task_group() as episodes:
                    for sample in samples:
                        episodes.start_soon(self._play_and_score, sample)
                if (
                    episodes.cancel_scope.cancel_called
                ):  # `Task.cancel` reached an episode, so the run is ending.
                    return
            if self._awaiting_group_score:
                await self._score_group()
        finally:
            for sample in self._not_started.values():  # `Task.cancel` can end a task before its first line.
                self._on_finished(lost_record(self._task, sample, failure=None))
            for episode, context in self._awaiting_group_score.values():
                self._finish(unscored(episode, stop="cancelled"), context)

    async def _play_and_score(self, sample: SampleSpec) -> None:
        run, journal = self._run, self._not_started.pop(sample.number).journal
        if sample.played is not None and sample.played.is_taken_over:
            self._on_finished(sample.played)
            return
        name = episode_name(self._task.recorded.id, sample.number)
        context = RunEpisodeContext(run, name, self._task.index, journal)
        current_episode.set(context)
        actor = EnvironmentActor(run, self._task, sample.number, context)
        played = sample.played
        try:
            if played is None:
                await actor.play()
                played = actor.episode()
                # Scoring may take long. If the process is killed meanwhile, a resume need not play again.
                if played.ending and journal is not None and run.config.has_scorer:
                    journal.append_played(played, has_all_calls=not (context.has_replayed or played.calls))
            episode = played if played.ending is None else await self._score(played, context)
        except BaseException:
            self._finish(unscored(played or actor.episode(), stop="cancelled", error=None), context)
            raise
        if run.config.group_scorer is None or episode.error or episode.ending is None:
            self._finish(episode, context)
        else:
            self._awaiting_group_score[sample.number] = episode, context

    async def _score(self, episode: Episode, context: RunEpisodeContext) -> Episode:
        """`episode` with its reward, or else with its scorer's failure."""
        config, context.may_replay = self._run.config, True
        if episode.own_score is not None:  # An earlier leg scored it, and only the group's score is missing.
            return _scored(_ready_to_score(episode), Score(**episode.own_score), ())
        context.advance(SCORING)
        if config.scorer is None and episode.grade is not None:
            return _scored(_ready_to_score(episode), Score(**episode.grade), ())
        if config.scorer is None:  # A sum needs no actor, no deadline and no retry.
            return _ready_to_score(episode, reward=math.fsum([step.reward for step in episode.steps]))
        message = ScoreEpisode(context, _ready_to_score(episode))
        score, retried = await self._with_retries(lambda: self._run.scorer_channel.ask(message), context)
        scored = _scored(message.episode, score, retried)
        if config.group_scorer is None or isinstance(score, Exception):
            return scored
        return replace(scored, own_score=asdict(score))

    async def _score_group(self) -> None:
        episodes, contexts = zip(
            *(pair for _, pair in sorted(self._awaiting_group_score.items())), strict=True
        )
        message = ScoreGroup(contexts[0], episodes)
        contexts[0].begin_group_scoring()
        answer, retried = await self._with_retries(
            lambda: self._run.group_scorer_channel.ask(message), contexts[0]
        )
        scores = [answer] * len(episodes) if isinstance(answer, Exception) else answer
        self._awaiting_group_score.clear()
        for episode, context, score in zip(episodes, contexts, scores, strict=True):
            self._finish(_scored(episode, score, retried), context)

    async def _with_retries(
        self, ask: Callable[[], Awaitable[AnswerT]], context: RunEpisodeContext
    ) -> tuple[AnswerT | Exception, list[Failure]]:
        """The scorer actor's answer or its last error, and the failures of the tries before that."""
        retried, shortages = list[Failure](), 0
        context.extra_calls += context.take_calls()
        while True:
            try:
                return await ask(), retried
            except Exception as error:
                is_free = context.journal is not None or not any(call.usage for call in context.calls)
                shortage = as_shortage(error) if context.patience and is_free else None
                if shortage is None:
                    if len(retried) == self._run.config.retries or not is_retriable(error):
                        return error, retried
                    retried.append(failure_of(error, "scorer"))
            context.restart([], context.turn)
            if shortage is not None:
                await wait_for_shortage(context, shortage, shortages := shortages + 1)

    def _finish(self, episode: Episode, context: RunEpisodeContext) -> None:
        if (calls := context.close(episode)) or context.notes:
            episode = replace(episode, calls=[*episode.calls, *calls], notes=[*episode.notes, *context.notes])
        self._on_finished(episode)


def lost_record(task: IndexedTask, sample: SampleSpec, failure: Failure | None) -> Episode:
    """The record of an episode that nobody saw to its end. It has what the journal knows."""
    played = sample.played or (sample.journal and sample.journal.played())
    record = played or empty_record(task, sample.number)
    paid = sample.journal.calls() if sample.journal is not None else []
    calls = [*record.calls, *calls_not_in(paid, record.model_calls())]
    return unscored(record, stop="cancelled" if failure is None else "error", error=failure, calls=calls)


def unscored(episode: Episode, **changes: Any) -> Episode:
    return replace(episode, reward=None, success=None, scores={}, explanation=None, **changes)


def _ready_to_score(episode: Episode, reward: float | None = None) -> Episode:
    """`episode` as play left it, with `success` from the environment's last step."""
    assert episode.ending is not None
    valid_steps = (step for step in reversed(episode.steps) if step.invalid is None)
    success = next((step.info.get("success") for step in valid_steps), None)
    return replace(
        episode,
        stop=stop_for(episode.ending),
        reward=reward,
        success=bool(success) if success in (True, False) else None,
        scores={},
        explanation=None,
        error=None,
    )


def _scored(episode: Episode, score: Score | Exception, retried: Sequence[Failure]) -> Episode:
    """`episode` with a scorer's verdict. What the verdict leaves out stays as it was."""
    if retried:
        episode = replace(episode, retried=[*episode.retried, *retried])
    if isinstance(score, Exception):
        return unscored(episode, stop="error", error=failure_of(score, "scorer"))
    success = episode.success if score.success is None else score.success
    return replace(
        episode,
        reward=score.reward,
        success=None if score.reward is None else success,
        scores={**episode.scores, **score.scores},
        explanation=score.explanation or episode.explanation,
    )


class Executor(Protocol):
    """Where a run's groups are played: in this process, or by workers (`actors.cluster`)."""

    async def prepare(self) -> None:
        """Raises ConfigError if it will not be able to play."""

    def serving(self) -> AbstractAsyncContextManager[object]:
        """The block inside which `play` may be called."""

    def play(self, task: IndexedTask, samples: list[SampleSpec]) -> Coroutine[Any, Any, None]:
        """Finishes each sample exactly once, even if it is cancelled."""

    async def aclose(self) -> None: ...


@runtime_checkable
class ExecutorSpec(Protocol):
    """What a run's `workers` option must be."""

    def make_executor(self, run: RunContext, on_finished: OnFinished) -> Executor: ...


class LocalExecutor:
    """Plays each group in this process."""

    def __init__(self, run: RunContext, on_finished: OnFinished) -> None:
        self._run, self._on_finished = run, on_finished
        self._exits = AsyncExitStack()

    async def prepare(self) -> None:
        config = self._run.config
        hooks = (config.env.factory, config.policy, config.scorer, config.group_scorer)
        await prepare_hooks(hooks, self._run.runtime.resources, self._exits)
        specs, options = config.known_play_sandboxes(), config.sandbox or SandboxOptions()
        for policy in config.sandbox_players:
            await run_in_thread(policy.prepare_for, specs, options)
        of_scorers = sandbox_specs([config.scorer, config.group_scorer])
        if specs or of_scorers or config.sandbox is not None:
            from actors.sandboxes.opening import Backends

            for each in (specs, of_scorers):
                await self._run.runtime.resources.get(Backends).prepare_run(options, each)

    def serving(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    def play(self, task: IndexedTask, samples: list[SampleSpec]) -> Coroutine[Any, Any, None]:
        return Group(self._run, task, self._on_finished).play(samples)

    async def aclose(self) -> None:
        await self._exits.aclose()
