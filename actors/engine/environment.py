"""The environment actor: one task that owns one live environment and plays one episode."""

import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Any

import anyio

from actors.engine.context import RunContext
from actors.engine.env_handle import EnvHandle, OpeningTimedOut
from actors.engine.episode_builder import EpisodeBuilder
from actors.engine.model_calls import SCORING, RunEpisodeContext
from actors.engine.outages import PausableClock
from actors.engine.replay import replay_steps
from actors.engine.tasks import IndexedTask
from actors.hooks.calling import failure_of, is_retriable
from actors.hooks.shortages import as_shortage, wait_for_shortage
from actors.hooks.validation import NO_GRADE, as_score
from actors.hooks.wrapper import HasLimitedCapacity
from protocol.errors import ContractError, FatalError, InvalidAction, ModelError, SandboxError, explain
from protocol.interfaces import EnvFactory
from protocol.logs import log
from protocol.messages import Decide
from protocol.mixes import part_name, part_of
from protocol.records import DRY_RUN, Episode, Task
from protocol.sandboxes import SandboxSpec

_SHORTEST_SLEEP = 0.01


class EnvironmentActor:
    """Plays one sample of one task. However `play` ends, even by cancellation, `episode` gives its record.

    It makes the environment's calls itself, so that they all come from one task, and it asks the policy actor
    for each action. The methods below nest in the order written, from retries down to `_loop`.
    """

    def __init__(self, run: RunContext, task: IndexedTask, sample: int, context: RunEpisodeContext) -> None:
        self._run = run
        self._task = task
        self._context = context
        self._origin = task.origins[sample] if task.origins else None
        self._builder = EpisodeBuilder(run, task, sample, context)
        self._sandbox_seconds: float | None = None
        parts = run.config.env.parts
        self._env = parts.get(part_name(task.recorded.id), run.config.env) if parts else run.config.env

    async def play(self) -> None:
        """Plays the episode to its end, starting again after an error if the run allows retries."""
        config, context, builder = self._run.config, self._context, self._builder
        context.may_replay, shortages = self._env.replayable, 0
        while error := await self._try_once():
            if (shortage := as_shortage(error)) and context.patience and self._can_start_again_for_free():
                # The environment is closed by now, so the wait holds nothing that other episodes need.
                builder.restart()
                await wait_for_shortage(context, shortage, shortages := shortages + 1)
            elif len(builder.retried) < config.retries and is_retriable(error):
                log(logging.INFO, "episode_retried", context, error=explain(error))
                builder.retried.append(failure_of(error, context.stage))
                builder.restart()
            else:
                builder.failure = failure_of(error, context.stage)
                return
        context.advance(SCORING)

    def episode(self) -> Episode:
        return self._builder.build(self._origin.lineage if self._origin else None)

    def _own(self, task: Task) -> Task:
        """`task` as its environment knows it, which in a mix is under a shorter id."""
        parts = self._run.config.env.parts
        return part_of(parts, task)[1] if parts else task

    def _can_start_again_for_free(self) -> bool:
        """Whether that would repeat no side effect and no model call."""
        context = self._context
        if context.journal is not None and context.may_replay:
            return True
        return not self._builder.has_steps and not any(call.usage for call in context.calls)

    async def _try_once(self) -> Exception | None:
        """Plays the episode in a new environment. Returns the error that failed it, if one did."""
        if not self._run.play_limits:
            return await self._with_env_capacity()
        # Before the environment is opened, so that these waits use none of the episode's time.
        try:
            async with AsyncExitStack() as held:
                has_sandbox = self._run.config.needs_sandbox(self._env)
                for name in (
                    each for each in self._run.play_limits if has_sandbox or each != "open_sandboxes"
                ):
                    await held.enter_async_context(
                        self._run.runtime.play_slots[name].holding(self._run.meters[name])
                    )
                if has_sandbox:
                    await held.enter_async_context(self._sandbox())
                return await self._with_env_capacity()
        except Exception as error:
            if isinstance(error, SandboxError):
                self._context.stage = "sandbox"
            return error

    @asynccontextmanager
    async def _sandbox(self) -> AsyncIterator[None]:
        from actors.sandboxes.opening import open_sandbox

        config, context = self._run.config, self._context
        context.stage = "sandbox"
        wanted = self._env.sandbox
        spec = wanted(self._own(self._task.task_to_play())) if callable(wanted) else wanted
        if wanted is not None and not isinstance(spec, SandboxSpec):
            raise ContractError(f"an environment's sandbox must give a SandboxSpec, not {spec!r:.80}")
        async with open_sandbox(config.with_policys_needs(spec)) as sandbox:
            context.sandbox, self._sandbox_seconds = sandbox, sandbox.spec.seconds
            # Its commands are run again on a replay, which is safe only if they can reach nothing outside.
            context.may_replay &= not sandbox.spec.network and context.sandbox_options().backend != "none"
            try:
                yield
            finally:
                context.sandbox = None

    async def _with_env_capacity(self) -> Exception | None:
        factory, meter = self._env.factory, self._run.meters["env"]
        if not (self._run.config.env_has_limited_capacity and isinstance(factory, HasLimitedCapacity)):
            return await self._open_play_and_close(factory)
        async with AsyncExitStack() as capacity:
            self._context.stage = "env"
            meter.queued += 1
            try:
                acquired = await capacity.enter_async_context(factory.acquire_capacity(self._context))
            except Exception as error:
                return error
            finally:
                meter.queued -= 1
            return await self._open_play_and_close(acquired)

    async def _open_play_and_close(self, factory: EnvFactory) -> Exception | None:
        runtime = self._run.runtime
        env = EnvHandle(runtime)
        try:
            error = await env.use_and_close(functools.partial(self._open_and_play, env, factory))
        finally:
            if env.close_error:
                self._context.notes.append(f"the environment did not close: {env.close_error}")
            while self._context.after_play:
                with anyio.move_on_after(runtime.limits.close_timeout, shield=True):
                    await self._context.after_play.pop()()
        return runtime.env_stage.timed_out() if isinstance(error, OpeningTimedOut) else error

    async def _open_and_play(self, env: EnvHandle, factory: EnvFactory, opening: anyio.CancelScope) -> None:
        run, context, builder = self._run, self._context, self._builder
        call_env = functools.partial(run.runtime.env_stage.call, context, run.meters["env"])
        seconds = min(filter(None, (run.config.episode_budget.seconds, self._sandbox_seconds)), default=None)
        time_budget = None if seconds is None else _TimeBudget(context.start_play_clock(), seconds)

        task = self._task.task_to_play()
        builder.begin(task, self._env.prompt, await call_env(opening, env.open, factory, self._own(task)))
        policys_error: Exception | None = None
        with (
            anyio.CancelScope() as playing,
            time_budget.cancelling(playing, run) if time_budget else nullcontext(),
        ):
            step = functools.partial(call_env, playing, env.step)
            if self._origin is not None:
                await replay_steps(self._origin, env.live, step, builder)
            try:
                await self._loop(step)
            except Exception as error:
                if context.stage != "policy" or isinstance(error, FatalError) or not env.can_grade:
                    raise
                policys_error = error
        if playing.cancelled_caught:  # By the episode's time budget, or else by the env stage's deadline.
            if time_budget is None or not time_budget.is_spent:
                context.stage = "env"
                raise run.runtime.env_stage.timed_out()
            builder.ending = "time_budget"
        if policys_error is not None:  # The grade is for whoever looks into the failure, which has no reward.
            with suppress(Exception):
                await self._grade(env)
            context.stage = "policy"
            raise policys_error
        if env.can_grade and builder.ending != DRY_RUN:
            await self._grade(env)

    async def _grade(self, env: EnvHandle) -> None:
        run, builder = self._run, self._builder
        ending, builder.ending = builder.ending, None  # Until it is graded, a resume must play it again.
        with anyio.CancelScope() as deadline:
            verdict = await run.runtime.env_stage.call(self._context, run.meters["env"], deadline, env.grade)
            builder.grade = None if verdict is NO_GRADE else as_score(verdict, "the final grade")
            builder.ending = ending
            return
        raise run.runtime.env_stage.timed_out()

    async def _loop(self, step: Callable[[Any], Awaitable[Any]]) -> None:
        """The episode loop: ask the policy, step the environment, and repeat until the episode ends."""
        builder = self._builder
        while not builder.has_ended():
            try:
                decision = await self._run.policy_channel.ask(Decide(self._context, builder.next_turn()))
            except Exception as error:
                # A policy may wrap the refusal in an error of its own.
                if self._context.refused_for and not isinstance(
                    error, FatalError | ModelError | SandboxError
                ):
                    continue
                raise
            builder.add_decision(decision)
            if decision.stop is None and decision.invalid is None:
                try:
                    builder.add_outcome(await step(decision.action))
                except InvalidAction as refusal:
                    builder.add_refusal(str(refusal))


class _TimeBudget:
    """An episode's seconds, on a clock that stands still during an outage, which a plain deadline cannot."""

    def __init__(self, clock: PausableClock, seconds: float) -> None:
        self.is_spent = False
        self._clock, self._ends = clock, clock.now() + seconds

    @contextmanager
    def cancelling(self, playing: anyio.CancelScope, run: RunContext) -> Iterator[None]:
        """Cancels `playing` if the time runs out during the block."""

        async def watch() -> None:
            with watching:
                while (left := self._ends - self._clock.now()) > 0:  # noqa: ASYNC110
                    await anyio.sleep(max(left, _SHORTEST_SLEEP))
                self.is_spent = True
                playing.cancel()

        watching = anyio.CancelScope()
        run.runtime.task_group.start_soon(watch, name="time budget")
        try:
            yield
        finally:
            watching.cancel()
