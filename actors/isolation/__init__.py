"""Environments and scorers in worker processes, which unlike threads can be killed.

A worker holds one environment, or one scorer call, at a time. So a hang or a crash costs only its own
episode. It contains accidents, not attacks: a worker has all the rights of its parent.
"""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from actors.hooks.validation import NO_GRADE
from protocol.context import RuntimeResources, current_episode
from protocol.errors import ConfigError
from protocol.interfaces import EnvFactory, Environment, Step
from protocol.records import Task

if TYPE_CHECKING:
    from actors.isolation.pool import Pool, Worker


def isolated_env(env: Environment | EnvFactory) -> Environment:
    """Returns `env` with each episode's environment made, stepped and closed in a worker process.

    A crash or a hang then fails only its own episode, and a deadline kills the process. This is no sandbox:
    the worker has all your rights. Observations and actions must be picklable.

    Args:
        env: An `Environment` or a factory. Lambdas and closures need the `workers` extra.

    Raises:
        ConfigError: The factory cannot be pickled, or the environment has a sandbox.
    """
    env = Environment.of(env)
    if env.sandbox is not None:
        raise ConfigError("an environment with a sandbox cannot be isolated too; leave --isolate env out")
    return env if isinstance(env.factory, _Isolated) else replace(env, factory=_IsolatedFactory(env.factory))


def isolated_scorer(scorer: Any) -> Any:
    """Returns `scorer` with each call made in a worker process, which a deadline can kill.

    Args:
        scorer: A scorer or a group scorer. Lambdas and closures need the `workers` extra.

    Raises:
        ConfigError: The scorer cannot be pickled.
    """
    return scorer if isinstance(scorer, _Isolated) else _IsolatedScorer(scorer)


class _Isolated:
    def __init__(self, hook: Any) -> None:
        from actors.isolation.serializing import serialize
        from actors.isolation.worker import serve_hook

        self.__wrapped__ = hook  # Recorded as the hook itself, so that a run can be resumed in isolation.
        try:
            self._serialized = serialize(functools.partial(serve_hook, hook))
        except Exception as error:
            raise ConfigError(
                f"{getattr(hook, '__name__', hook)!s:.80} cannot be isolated: {error}"
            ) from error

    async def prepare_run(self, resources: RuntimeResources) -> None:
        """Loads the hook before any episode's deadline is running."""
        pool = self._pool(resources)
        pool.runs += 1
        await pool.start()

    async def finish_run(self, resources: RuntimeResources) -> None:
        from actors.isolation.pool import Pools

        self._pool(resources).runs -= 1
        await resources.get(Pools).trim()

    def _pool(self, resources: RuntimeResources) -> "Pool":
        from actors.isolation.pool import Pools

        return resources.get(Pools).of(self._serialized)

    async def _borrow(self) -> tuple["Pool", "Worker"]:
        """If the system refuses another worker, the engine waits and calls the hook again."""
        from actors.isolation.pool import Pools

        if (context := current_episode.get()) is None:
            raise ConfigError("an isolated hook works only inside a run")
        pool = self._pool(context.resources)
        return pool, await context.resources.get(Pools).borrow(pool)


class _IsolatedScorer(_Isolated):
    async def __call__(self, subject: Any) -> Any:
        pool, worker = await self._borrow()
        try:
            return await worker.ask("call", subject)
        finally:
            pool.give_back(worker)


class _IsolatedFactory(_Isolated):
    async def __call__(self, task: Task) -> "_RemoteEnv":
        return _RemoteEnv(*await self._borrow(), task)


class _RemoteEnv:
    def __init__(self, pool: "Pool", worker: "Worker", task: Task) -> None:
        self._pool, self._worker, self._task = pool, worker, task

    async def reset(self) -> Any:
        await self._worker.ask("make", self._task)
        return await self._worker.ask("reset")

    async def step(self, action: Any) -> Step[Any]:
        step: Step[Any] = await self._worker.ask("step", action)
        return step

    async def grade_final_state(self) -> Any:
        return await self._worker.ask("grade_final_state") if self._worker.alive else NO_GRADE

    async def close(self) -> None:
        try:
            if self._worker.alive:
                await self._worker.ask("close")
        finally:
            self._pool.give_back(self._worker)
