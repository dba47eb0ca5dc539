"""The endless order of a feed's tasks. It depends only on the seed, so a position in it can be saved."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterable, Sized
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from itertools import repeat
from random import Random

import anyio.lowlevel

from actors.engine.config import RunConfig
from actors.engine.tasks import IndexedTask, derive_seed, draw_tasks
from protocol.errors import ConfigError
from protocol.interfaces import Environment, Tasks, ValidatedTasks
from protocol.mixes import MixedTasks

_YIELD_EVERY = 256


class _Source:
    """One environment's tasks, epoch after epoch. Those that are known to end are held, and shuffled."""

    def __init__(self, name: str, tasks: Tasks, is_finite: bool, config: RunConfig) -> None:
        self._name, self._tasks, self._is_finite = name, tasks, is_finite
        self._most, self._seed = config.max_tasks, config.seed
        self._held: list[IndexedTask] = []

    async def load(self) -> str:
        """Returns a digest of the tasks' ids. Raises ConfigError."""
        digest = hashlib.blake2b(digest_size=8)
        if self._is_finite or self._most is not None:
            async with aclosing(draw_tasks(self._tasks, self._most, self._seed)) as tasks:
                async for task in tasks:
                    digest.update(f"{task.recorded.id}\n".encode())
                    self._held.append(task)
            if not self._held:
                raise ConfigError(f"{self._name or 'the feed'} has no tasks; give it some")
        return digest.hexdigest()

    async def draw(self) -> AsyncGenerator[tuple[int, IndexedTask]]:
        """Yields each task with its epoch."""
        epoch = 0
        while True:
            if self._held:
                for task in Random(derive_seed(self._seed, self._name, epoch)).sample(
                    self._held, len(self._held)
                ):
                    yield epoch, task
            else:
                is_empty = True
                async with aclosing(draw_tasks(self._tasks, None, self._seed)) as tasks:
                    async for task in tasks:
                        is_empty = False
                        yield epoch, task
                if is_empty:
                    raise ConfigError("the tasks ran out and cannot be read again; pass them as a list")
            epoch += 1


class Epochs:
    """Draws from each environment of a mix in proportion to its weight."""

    def __init__(self, config: RunConfig) -> None:
        self._config, tasks = config, config.tasks
        if isinstance(tasks, MixedTasks):
            self._sources = {
                name: _Source(name, tasks.of_part(name), _is_finite(env.tasks, env), config)
                for name, (env, _) in tasks.parts.items()
            }
        else:
            self._sources = {"": _Source("", tasks, _is_finite(tasks, config.env), config)}

    async def load(self) -> str:
        """Reads the tasks that are held. Returns a digest of all that decides the order."""
        config = self._config
        if isinstance(config.tasks, ValidatedTasks):
            await config.tasks.validate_tasks(config.max_tasks, config.scorer)
        order: list[object] = [config.seed, config.samples]
        order += [(name, await source.load()) for name, source in self._sources.items()]
        if isinstance(config.tasks, MixedTasks):
            order += (float(weight) for _, weight in config.tasks.parts.values())
        return hashlib.blake2b(repr(order).encode(), digest_size=8).hexdigest()

    async def draw(self) -> AsyncGenerator[IndexedTask]:
        """A task's index is its position here. Each epoch has new sample numbers, and so new seeds."""
        tasks, samples = self._config.tasks, self._config.samples
        async with AsyncExitStack() as exits:
            streams = {
                name: await exits.enter_async_context(aclosing(source.draw()))
                for name, source in self._sources.items()
            }
            for index, name in enumerate(tasks.order() if isinstance(tasks, MixedTasks) else repeat("")):
                epoch, task = await anext(streams[name])
                yield replace(task, index=index, first_sample=epoch * samples)
                if (
                    index % _YIELD_EVERY == 0
                ):  # A restart that skips finished tasks would never yield otherwise.
                    await anyio.lowlevel.checkpoint()


def _is_finite(tasks: Tasks | None, env: Environment) -> bool:
    """An environment whose own tasks are endless says so by its `default_tasks`."""
    return isinstance(tasks, Sized | ValidatedTasks) or (
        tasks is env.tasks and not env.default_tasks and not isinstance(tasks, AsyncIterable)
    )
