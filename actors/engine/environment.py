"""The environment actor: one task that owns one environment and plays one episode."""

import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

import anyio
import anyio.lowlevel

from actors.engine.account import SCORING, Account
from actors.engine.budgets import Spent
from actors.engine.contracts import as_decision, record_step
from actors.engine.crew import Crew
from actors.engine.handle import EnvHandle, OpeningTimedOut
from actors.engine.hooks import failure_of, is_retriable
from actors.engine.retracing import retrace
from actors.engine.tasks import Drawn, derive_seed
from protocol.chat import TokenChain
from protocol.errors import InvalidAction, explain
from protocol.interfaces import EnvFactory, Seat, Turn
from protocol.live import LiveStep
from protocol.logs import log
from protocol.plain import plain, safe_text
from protocol.records import Episode, Failure, StepRecord, Task, stop_for


class EnvironmentActor:
    """Plays one sample of one task. However `play` ends, even by cancellation, `record` tells it."""

    def __init__(self, crew: Crew, drawn: Drawn, sample: int, site: Account) -> None:
        self._crew = crew
        self._drawn = drawn
        self._sample = sample
        self._site = site
        self._origin = drawn.origins[sample] if drawn.origins else None
        self._started = time.time()
        self._initial: Any = None
        self._steps: list[StepRecord] = []
        self._ending: str | None = None
        self._failure: Failure | None = None
        self._retried: list[Failure] = []

    async def play(self) -> None:
        self._site.replays = self._crew.plan.env.replayable
        while error := await self._try_once():
            failure = failure_of(error, self._site.stage)
            if len(self._retried) == self._crew.plan.retries or not is_retriable(error):
                self._failure = failure
                return
            log(logging.INFO, "episode_retried", self._site, error=explain(error))
            self._retried.append(failure)
            calls = [call for step in self._steps if not step.inherited for call in step.calls]
            self._site.start_over(calls + self._site.take_calls(), turn=0)
            self._initial, self._steps = None, []
        self._site.advance(SCORING)

    def record(self) -> Episode:
        return Episode(
            task_index=self._drawn.index,
            sample=self._sample,
            task_id=self._drawn.record.id,
            stop="error" if self._failure else stop_for(self._ending) if self._ending else "cancelled",
            ending=self._ending,
            error=self._failure,
            retried=self._retried,
            notes=self._site.take_notes(),
            started=self._started,
            ended=time.time(),
            task=self._drawn.record,
            initial=self._initial,
            steps=self._steps,
            calls=self._site.take_loose_calls(),
            lineage=self._origin.lineage if self._origin else None,
        )

    async def _try_once(self) -> Exception | None:
        """A factory with few places, as a server has, is waited for with no env slot held and no deadline."""
        factory, meter = self._crew.plan.env.factory, self._crew.meters["env"]
        if not hasattr(factory, "wait_for_room"):
            return await self._try_with(factory)
        async with AsyncExitStack() as room:
            self._site.stage = "env"
            meter.queued += 1
            try:
                admitted = await room.enter_async_context(factory.wait_for_room(self._site))
            except Exception as error:
                return error
            finally:
                meter.queued -= 1
            return await self._try_with(admitted)

    async def _try_with(self, factory: EnvFactory) -> Exception | None:
        crew, seconds = self._crew, self._crew.plan.episode_budget.seconds
        env = EnvHandle(crew.stages.threads, crew.plan.limits.close_timeout)
        out_of_time = math.inf if seconds is None else anyio.current_time() + seconds

        async def use(life: anyio.CancelScope) -> None:
            task = self._drawn.task_to_play()
            observation = await self._call_env(life, env.open, factory, task)
            with anyio.CancelScope(deadline=out_of_time) as playing:
                loop = self._loop(env, task, observation, playing)
                del observation  # Or the first would be held for the whole episode.
                self._ending = await loop
            if playing.cancelled_caught:  # By the episode's time budget, or else by the env stage's deadline.
                if anyio.current_time() < out_of_time:
                    self._site.stage = "env"
                    raise crew.stages.env.timed_out()
                self._ending = "time_budget"

        try:
            error = await env.lifetime(use)
        finally:
            if env.trouble:
                self._site.notes.append(f"the environment did not close: {env.trouble}")
        return crew.stages.env.timed_out() if isinstance(error, OpeningTimedOut) else error

    async def _loop(self, env: EnvHandle, task: Task, observation: Any, deadline: anyio.CancelScope) -> str:
        """Plays to the end, and says what the end was."""
        crew, plan, site, steps = self._crew, self._crew.plan, self._site, self._steps
        self._initial = plain(observation, "the observation")
        if self._origin is not None:
            play = functools.partial(self._call_env, deadline, env.step)
            if last := await retrace(self._origin, env.live, self._initial, play, steps):
                observation = last.observation
        seat = Seat(task.id, self._sample, derive_seed(plan.seed, task.id, self._sample), plan.env.prompt)
        seat.initial, seat.target = self._initial, task.target if plan.policy_is_oracle else None
        invalid_in_a_row, tokens, spent = 0, TokenChain(), Spent()
        if plan.on_step is not None:
            self._announce(self._initial, None, 0)
            for number, step in enumerate(steps, 1):
                self._announce(step.observation, step, number)

        while len(steps) < plan.max_turns:
            if site.purse is not None and (part := spent.exhausts(plan.episode_budget)):
                return f"{part}_budget"
            site.advance(len(steps) + 1)
            started = time.time()
            turn = Turn(observation, tuple(steps), seat)
            answer = await crew.stages.policy.ask(crew.policy, turn, site, crew.meters["policy"])
            action, decision = as_decision(answer)
            if decision.stop is not None:
                site.notes += decision.notes
                return decision.stop

            decided, outcome = time.time(), None
            if decision.invalid is None:
                try:
                    outcome = await self._call_env(deadline, env.step, action)
                except InvalidAction as refusal:
                    why = safe_text(str(refusal)) or "the environment refused the action"
                    decision = replace(decision, action=None, proposed=decision.action, invalid=why)
            step = record_step(decision, outcome, list(map(tokens.shortened, site.calls)), started, decided)
            site.calls.clear()
            steps.append(step)
            if site.purse is not None:
                spent.add(step.calls)
            if plan.on_step is not None:
                self._announce(step.observation, step, len(steps))

            if step.terminated or step.truncated:
                return "terminated" if step.terminated else "truncated"
            if outcome is not None:
                observation, invalid_in_a_row = outcome.observation, 0
            elif (invalid_in_a_row := invalid_in_a_row + 1) == plan.max_invalid:
                return "invalid"
        return "max_turns"

    async def _call_env(
        self, deadline: anyio.CancelScope, call: Callable[..., Awaitable[Any]], *args: Any
    ) -> Any:
        stage, meter, site = self._crew.stages.env, self._crew.meters["env"], self._site
        site.stage = "env"
        if not stage.slots.try_acquire(meter):
            await stage.slots.acquire(meter)
        began = stage.begin(deadline, site)
        try:
            result = await call(*args)
        finally:
            stage.end(deadline, meter, began)
        if deadline.cancel_called:  # The call swallowed its cancellation. What it says now is no answer.
            await anyio.lowlevel.checkpoint()
        return result

    def _announce(self, observation: Any, step: StepRecord | None, number: int) -> None:
        self._crew.announce(LiveStep(self._drawn.record.id, self._sample, number, observation, step))


def blank_record(drawn: Drawn, sample: int, failure: Failure | None) -> Episode:
    """For an episode of which nothing is known but that it failed, or else that it was cancelled."""
    return Episode(
        task_index=drawn.index,
        sample=sample,
        task_id=drawn.record.id,
        stop="cancelled" if failure is None else "error",
        error=failure,
        started=time.time(),
        ended=time.time(),
        task=drawn.record,
    )
