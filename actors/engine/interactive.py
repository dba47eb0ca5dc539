"""One environment whose actions come from outside, in no run, under the runtime's limit and deadline."""

import copy
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any

import anyio
from anyio.abc import TaskStatus

from actors.engine.contracts import record_step
from actors.engine.handle import EnvHandle, OpeningTimedOut
from actors.engine.hooks import contain
from actors.engine.runtime import Runtime
from protocol.errors import ActorsError, InvalidAction
from protocol.interfaces import Decision, EnvFactory
from protocol.plain import plain
from protocol.records import StepRecord, Task
from protocol.site import Site, current_site


class EpisodeOver(ActorsError):
    """The episode has ended, or its environment has been closed."""


@dataclass(slots=True)
class _Move:
    action: Any
    answered: anyio.Event = field(default_factory=anyio.Event)
    outcome: StepRecord | Exception | None = None


class Interactive:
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
        """As the environment gave it, which is what a `Prompt.show` takes."""
        self._stages, self._actors = runtime._opened()
        # One meter for them all, so together they take one run's turn at the stage.
        self._meter = runtime._past_load["env"]
        self._close_timeout = runtime.limits.close_timeout
        self._turns_left = max_turns
        self._idle_seconds = idle_seconds
        self._on_close = on_close
        self._life = anyio.CancelScope()
        self._closed = anyio.Event()

    async def open(self, factory: EnvFactory, task: Task) -> None:
        """Makes and resets the environment, or raises what that raised."""
        await self._actors.start(self._serve, factory, copy.deepcopy(task), name=f"interactive {task.id}")

    async def step(self, action: Any) -> StepRecord:
        """After InvalidAction play can go on. Any other error of the environment's closes it."""
        move = _Move(action)
        try:
            await self._send.send(move)
        except (anyio.BrokenResourceError, anyio.ClosedResourceError):
            pass
        else:
            await move.answered.wait()
        if not isinstance(move.outcome, StepRecord):
            raise move.outcome or EpisodeOver("this environment has been closed; start another")
        return move.outcome

    async def close(self) -> None:
        """Cancels a step that is under way."""
        self._life.cancel()
        await self._closed.wait()

    async def _serve(self, factory: EnvFactory, task: Task, task_status: TaskStatus[None]) -> None:
        site = self._site = Site("interactive", task.id, self._stages.shared)
        current_site.set(site)
        env = EnvHandle(self._stages.threads, self._close_timeout)
        self._send, self._inbox = anyio.create_memory_object_stream[_Move]()

        async def use(life: anyio.CancelScope) -> None:
            self.raw_observation = await self._call(life, env.open, factory, task)
            self.observation = plain(self.raw_observation, "the observation")
            with self._life, self._send, self._inbox:
                task_status.started()
                while (move := await self._next_move()) and await self._answer(env, move):
                    site.take_calls()  # No record will claim them.

        try:
            with self._send, self._inbox:
                if error := await env.lifetime(use):
                    raise self._stages.env.timed_out() if isinstance(error, OpeningTimedOut) else error
        finally:
            self._on_close()
            self._closed.set()

    async def _next_move(self) -> _Move | None:
        with anyio.move_on_after(self._idle_seconds):
            return await self._inbox.receive()
        return None

    async def _answer(self, env: EnvHandle, move: _Move) -> bool:
        """Says whether the environment is still sound."""
        try:
            move.outcome = await self._play(env, move.action)
        except Exception as error:
            move.outcome = error
            return isinstance(error, InvalidAction | EpisodeOver)
        finally:
            move.answered.set()
        return True

    async def _play(self, env: EnvHandle, action: Any) -> StepRecord:
        if not self._turns_left:
            raise EpisodeOver("this episode is over and takes no more steps; start another")
        decision, started = Decision(plain(action, "the action")), time.time()
        outcome = await self._step(env, action)
        step = record_step(decision, outcome, [], started, started)
        self.observation, self.raw_observation = step.observation, outcome.observation
        self._turns_left = 0 if step.terminated or step.truncated else self._turns_left - 1
        return step if self._turns_left or step.terminated else replace(step, truncated=True)

    async def _step(self, env: EnvHandle, action: Any) -> Any:
        with anyio.CancelScope() as deadline:
            return await self._call(deadline, env.step, action)
        raise self._stages.env.timed_out()

    async def _call(
        self, deadline: anyio.CancelScope, call: Callable[..., Awaitable[Any]], *args: Any
    ) -> Any:
        stage = self._stages.env
        await stage.slots.acquire(self._meter)
        began = stage.begin(deadline, self._site)
        try:
            return await call(*args)
        except BaseException as error:
            raise contain(error) from error.__cause__
        finally:
            stage.end(deadline, self._meter, began)
