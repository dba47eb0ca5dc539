"""What the trainers' adapters share: the tasks, and one runtime on a thread of its own."""

import asyncio
import atexit
import logging
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, aclosing
from typing import Any, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from actors.engine.limits import Limits
from actors.engine.runtime import Runtime
from actors.engine.tasks import derive_seed, draw_tasks
from actors.envs.loading import load_environment
from actors.models.failures import is_overflow
from actors.models.tokens.model import TokenModel
from actors.policies.chat import ChatPolicy
from actors.runs.token_rows import NoTokensError, UntrainablePolicyError
from protocol.errors import ActorsError, ConfigError, FatalError, explain, missing_extra
from protocol.interfaces import EnvFactory, Environment, Policy, Tasks
from protocol.logs import log
from protocol.records import Episode, Task

T = TypeVar("T")
_RESERVED_OPTIONS = ("samples", "out", "resume", "retry_failed", "enough_groups", "workers")


class Rollouts:
    """Each adapter's docstring gives the arguments."""

    def __init__(
        self,
        env: Environment | EnvFactory | str,
        tasks: Tasks | None = None,
        *,
        policy: Callable[[TokenModel], Policy] = ChatPolicy,
        max_tasks: int | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if refused := [name for name in _RESERVED_OPTIONS if name in options]:
            raise ConfigError(f"{refused[0]}= does not apply to a trainer's episodes; leave it out")
        self._limits: Limits | None = options.pop("limits", None)
        self._policy, self._seed, self._options = policy, seed, options
        self._lock, self._exits = threading.Lock(), ExitStack()
        self._opened: tuple[BlockingPortal, Runtime] | None = None
        # On a thread, because the caller's may run an event loop already, as a notebook's does.
        with start_blocking_portal() as portal:
            self._env, self._tasks = portal.call(_load, env, tasks, max_tasks, seed)

    def close(self) -> None:
        """Stops the episodes in play, and closes the runtime. The next episode opens another."""
        with self._lock:
            self._opened = None
            atexit.unregister(self.close)
            self._exits.close()

    @property
    def _has_group_scorer(self) -> bool:
        return (self._options.get("group_scorer") or self._env.group_scorer) is not None

    def _dataset_of(self, row: Callable[[int, str], Mapping[str, Any]]) -> Any:
        try:
            import datasets
        except ImportError as error:
            raise missing_extra("A trainer's data set", "datasets", error) from error
        return datasets.Dataset.from_list([row(index, name) for index, name in enumerate(self._tasks)])

    def _task_named(self, prompt: Any) -> Task:
        """Trainers pass on only a row's prompt, so that holds the task's id, as text or as one message."""
        name = prompt if isinstance(prompt, str) or not len(prompt) else prompt[-1].get("content")
        if not isinstance(name, str) or name not in self._tasks:
            raise ConfigError(f"{name!r:.80} is no task's id; train on rollouts.dataset")
        return self._tasks[name]

    def _start(
        self, tasks: Sequence[Task], samples: int, model: TokenModel, *seeds: object
    ) -> Future[list[Episode]]:
        """Starts a run on the runtime's thread. Cancelling the future stops it."""
        with self._lock:
            if self._opened is None:
                portal = self._exits.enter_context(start_blocking_portal())
                runtime = self._exits.enter_context(portal.wrap_async_context_manager(Runtime(self._limits)))
                self._opened = portal, runtime
                atexit.register(self.close)
            portal, runtime = self._opened
        options: dict[str, Any] = {
            **self._options,
            "samples": samples,
            "seed": derive_seed(self._seed, *seeds),
        }

        async def play() -> list[Episode]:
            return list(
                (await runtime.run(tasks, env=self._env, policy=self._policy(model), **options)).episodes
            )

        return portal.start_task_soon(play)


async def _load(
    env: Environment | EnvFactory | str, tasks: Tasks | None, most: int | None, seed: int
) -> tuple[Environment, dict[str, Task]]:
    """Each task gets its seed now, so that it is the same problem in every batch."""
    env = await load_environment(env) if isinstance(env, str) else Environment.of(env)
    if tasks is None:
        tasks, most = env.tasks or (), most or env.default_tasks
    try:
        async with aclosing(draw_tasks(tasks, most, seed)) as drawn:
            chosen = {each.task.id: each.task async for each in drawn}
    except ConfigError as error:
        raise ConfigError(f"the trainer needs valid tasks, each with an id of its own: {error}") from None
    if not chosen:
        raise ConfigError("the trainer needs at least one task; pass some")
    return env, chosen


def on_this_loop(function: Callable[..., Coroutine[Any, Any, T]]) -> Callable[..., Awaitable[T]]:
    """For a trainer's sampler, which needs the trainer's event loop and is called from the runtime's."""
    loop = asyncio.get_running_loop()

    async def sample(*args: Any) -> T:
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(*args), loop))
        except Exception as error:
            if isinstance(error, ActorsError) or is_overflow(str(error)):
                raise
            # The trainer has retried already, and failing each episode in turn would use up the tasks.
            raise FatalError(f"the trainer's sampler failed: {explain(error):.500}") from error

    return sample


def usable(episodes: Iterable[Episode], convert: Callable[[Episode], T]) -> list[T | None]:
    """Each episode converted, or None for one that cannot be trained on, which is logged."""
    converted, reasons = list[T | None](), Counter[str]()
    for episode in episodes:
        try:
            converted.append(convert(episode))
        except UntrainablePolicyError as error:
            raise ActorsError(f"the episodes cannot be trained on: {error}") from None
        except NoTokensError as error:
            reasons[str(error)] += 1
            converted.append(None)
    for why, count in reasons.items():
        log(logging.WARNING, "episodes_not_trained_on", count=count, of=len(converted), why=why)
    return converted
