"""An environment that a client steps from outside, in no run, under the env stage's limit and deadline."""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import anyio
from anyio.abc import TaskStatus

from actors.engine.config import RunOptions, scoring_arguments
from actors.engine.env_handle import EnvHandle, OpeningTimedOut
from actors.engine.episode_builder import empty_record
from actors.engine.runtime import Runtime, context_of
from actors.engine.tasks import DerivedTasks, index_task
from actors.hooks.calling import AsyncHook, as_exception
from actors.hooks.validation import as_step_record
from protocol.context import EpisodeContext, current_episode
from protocol.errors import ActorsError, InvalidAction
from protocol.interfaces import Decision, EnvFactory, Environment
from protocol.json_data import to_json_data
from protocol.records import Episode, StepRecord, Task


class EpisodeOver(ActorsError):
    """The episode has ended, or its environment has been closed."""


@dataclass(slots=True)
class _StepRequest:
    action: Any
    answered: anyio.Event = field(default_factory=anyio.Event)
    outcome: StepRecord | Exception | None = None


class InteractiveEnv:
    """An environment actor with an inbox, so steps are taken one at a time and in the order asked.

    The runtime owns its task. It closes when told to, after `idle_seconds` without a step, when the
    environment fails, or with the runtime; `on_close` is called once in each case.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        max_turns: int,
        idle_seconds: float = math.inf,
        on_close: Callable[[], object] = lambda: None,
    ) -> None:
        self.observation: Any = None
        self.raw_observation: Any = None
        """The observation as the environment returned it, which is what a `Prompt.show` takes."""
        self._runtime = context_of(runtime)
        self._stage = self._runtime.env_stage
        # Interactive environments share a meter, so together they take one run's turn at the stage.
        self._meter = self._runtime.past_load["env"]
        self._turns_left = max_turns
        self._idle_seconds = idle_seconds
        self._on_close = on_close
        self._serving = anyio.CancelScope()
        self._closed = anyio.Event()

    async def open(self, factory: EnvFactory, task: Task) -> None:
        """Makes and resets the environment, or raises what that raised."""
        await self._runtime.task_group.start(
            self._serve, factory, copy.deepcopy(task), name=f"interactive {task.id}"
        )

    async def step(self, action: Any) -> StepRecord:
        """After InvalidAction play can go on. Any other error of the environment's closes it."""
        request = _StepRequest(action)
        try:
            await self._send.send(request)
        except (anyio.BrokenResourceError, anyio.ClosedResourceError):
            pass
        else:
            await request.answered.wait()
        if not isinstance(request.outcome, StepRecord):
            raise request.outcome or EpisodeOver("this environment has been closed; start another")
        return request.outcome

    async def close(self) -> None:
        """Cancels a step that is under way."""
        self._serving.cancel()
        await self._closed.wait()

    async def _serve(self, factory: EnvFactory, task: Task, task_status: TaskStatus[None]) -> None:
        context = self._context = EpisodeContext("interactive", task.id, self._runtime.resources)
        current_episode.set(context)
        env = EnvHandle(self._runtime)
        self._send, self._inbox = anyio.create_memory_object_stream[_StepRequest]()

        async def use(opening: anyio.CancelScope) -> None:
            self.raw_observation = await self._call(opening, env.open, factory, task)
            self.observation = to_json_data(self.raw_observation, "the observation")
            with self._serving, self._send, self._inbox:
                task_status.started()
                while (request := await self._next_request()) and await self._answer(env, request):
                    context.take_calls()  # There is no record to put them in.

        try:
            with self._send, self._inbox:
                if error := await env.use_and_close(use):
                    raise self._stage.timed_out() if isinstance(error, OpeningTimedOut) else error
        finally:
            self._on_close()
            self._closed.set()

    async def _next_request(self) -> _StepRequest | None:
        with anyio.move_on_after(self._idle_seconds):
            return await self._inbox.receive()
        return None

    async def _answer(self, env: EnvHandle, request: _StepRequest) -> bool:
        """Returns whether the environment can take another step."""
        try:
            request.outcome = await self._play(env, request.action)
        except Exception as error:
            request.outcome = error
            return isinstance(error, InvalidAction | EpisodeOver)
        finally:
            request.answered.set()
        return True

    async def _play(self, env: EnvHandle, action: Any) -> StepRecord:
        if not self._turns_left:
            raise EpisodeOver("this episode is over and takes no more steps; start another")
        decision, started = Decision(to_json_data(action, "the action")), time.time()
        outcome = await self._step(env, action)
        step = as_step_record(decision, outcome, [], started, started)
        self.observation, self.raw_observation = step.observation, outcome.observation
        self._turns_left = 0 if step.terminated or step.truncated else self._turns_left - 1
        return step if self._turns_left or step.terminated else replace(step, truncated=True)

    async def _step(self, env: EnvHandle, action: Any) -> Any:
        with anyio.CancelScope() as deadline:
            return await self._call(deadline, env.step, action)
        raise self._stage.timed_out()

    async def _call(self, deadline: anyio.CancelScope, hook: AsyncHook, *args: Any) -> Any:
        try:
            return await self._stage.call(self._context, self._meter, deadline, hook, *args)
        except BaseException as error:
            raise as_exception(error) from error.__cause__


async def score_steps(
    runtime: Runtime, env: Environment, task: Task, initial: Any, steps: Sequence[StepRecord]
) -> Episode:
    """Sends an episode that was played interactively to the environment's scorers, in a run of its own."""
    ending = "terminated" if steps[-1].terminated else "truncated"
    record = empty_record(index_task(0, task, run_seed=0), sample=0)
    played = _PlayedEpisode(replace(record, ending=ending, initial=initial, steps=list(steps)))
    scorers: RunOptions = {"scorer": env.scorer, "group_scorer": env.group_scorer, "patience": 0}
    async with runtime.stream(**scoring_arguments(played), **scorers) as episodes:
        return await anext(episodes)


class _PlayedEpisode(DerivedTasks):
    already_played = True

    def __init__(self, episode: Episode) -> None:
        self._episode = episode

    def __iter__(self) -> Iterator[Task]:
        yield self._episode.task

    def origins(self, index: int) -> dict[int, Episode]:
        return {0: self._episode}
