"""The entry points: `run_episodes` for one run, and `Runtime` for many that share their limits."""

import asyncio
import gc
import importlib.util
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any, Self, TypeVar, Unpack

import anyio

from actors.engine.config import RunConfig, RunOptions
from actors.engine.context import RuntimeContext, new_meters
from actors.engine.diagnostics import BlockedLoopDetector
from actors.engine.feed.feed import Feed, FeedSettings
from actors.engine.limits import Limits
from actors.engine.run import EpisodeStream, Run
from actors.hooks.loop import despite_task_cancel
from actors.runs.pace import Meter
from actors.runs.reading import RecordedEpisodes, RunResult
from protocol.errors import ConfigError, RunStopped
from protocol.interfaces import EnvFactory, Environment, Policy, Tasks
from protocol.records import Episode

T = TypeVar("T")


async def run_episodes(
    tasks: Tasks | None = None,
    *,
    env: Environment | EnvFactory,
    policy: Policy | str,
    limits: Limits | None = None,
    **options: Unpack[RunOptions],
) -> RunResult:
    """Runs `policy` in `env` on each task, then scores and records the episodes.

    A failed episode does not raise: it becomes a record with an `error` and no reward.

    Args:
        tasks: `Task` objects, from any iterable or async iterable. By default the environment's own.
        env: An `Environment`, or a class or function that takes a `Task` and returns an `Env`.
        policy: A `Policy`, or the name of one of the environment's `baselines`.
        limits: How much runs at once, and the deadlines. By default `Limits()`.
        **options: The fields of `RunOptions`. For scoring: `scorer`, `group_scorer`. For what is played:
            `samples`, `seed`, `max_tasks`, `max_turns`, `max_invalid`. For failures: `retries`,
            `max_failures`, `patience`. For spending: `budget`, `episode_budget`, `prices`, `enough_groups`.
            For the run directory: `out`, `resume`, `retry_failed`, `journal`. Also `workers` and `on_step`.

    Returns:
        The run's summary and its episodes.

    Raises:
        ConfigError: A setting or a task cannot work. No episode has started.
        RunStopped: The run ended early. The exception's `result` holds what finished.

    Example:
        ```python
        from actors import load_environment, run_episodes

        sokoban = await load_environment("sokoban")
        result = await run_episodes(env=sokoban, policy="random", max_tasks=10, samples=4)
        print(result.summary)
        ```
    """
    async with Runtime(limits) as runtime:
        return await runtime.run(tasks, env=env, policy=policy, **options)


def run_episodes_sync(
    tasks: Tasks | None = None,
    *,
    env: Environment | EnvFactory,
    policy: Policy | str,
    limits: Limits | None = None,
    **options: Unpack[RunOptions],
) -> RunResult:
    """`run_episodes` for a script that has no event loop.

    Args:
        tasks: `Task` objects. By default the environment's own.
        env: An `Environment`, or a class or function that takes a `Task` and returns an `Env`.
        policy: A `Policy`, or the name of one of the environment's `baselines`.
        limits: How much runs at once, and the deadlines.
        **options: The fields of `RunOptions`, such as `samples`, `scorer` and `out`.

    Returns:
        The run's summary and its episodes.

    Raises:
        ConfigError: A setting or a task cannot work, or an event loop is running, as in a notebook.
        RunStopped: The run ended early. The exception's `result` holds what finished.
    """
    if _in_event_loop():
        raise ConfigError(
            "run_episodes_sync() would block the event loop that is running here, as one is in a notebook "
            "or a service; use `await run_episodes(...)` instead"
        )
    return block_on(lambda: run_episodes(tasks, env=env, policy=policy, limits=limits, **options))


class Runtime:
    """Serves any number of runs at once, which share its limits and its model connections.

    Open it with `async with`, for example for the lifetime of a service. Leaving the block stops the runs
    that are still open.

    Args:
        limits: How much runs at once across all the runs, and the deadlines. By default `Limits()`.

    Example:
        ```python
        from actors import Limits, Runtime, load_environment

        sokoban = await load_environment("sokoban")
        async with Runtime(Limits(episodes=32)) as runtime:
            async with runtime.stream(env=sokoban, policy="random", max_tasks=10) as episodes:
                async for episode in episodes:
                    print(episode.task_id, episode.reward)
        ```
    """

    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()
        self._context: RuntimeContext | None = None
        self._runs: list[Run] = []
        self._past_load = new_meters(self.limits)

    async def __aenter__(self) -> Self:
        if self._context is not None:
            raise ConfigError("this Runtime is already open; enter it once and share it")
        self._closing, started = anyio.Event(), anyio.Event()
        self._host = await anyio.create_task_group().__aenter__()
        try:
            self._host.start_soon(self._serve, started, name="runtime")
            await started.wait()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._context = None
        self._closing.set()
        # The task group is not given the block's exception, which it would wrap in an exception group.
        await self._host.__aexit__(None, None, None)

    @asynccontextmanager
    async def stream(
        self,
        tasks: Tasks | None = None,
        *,
        env: Environment | EnvFactory,
        policy: Policy | str,
        **options: Unpack[RunOptions],
    ) -> AsyncIterator[EpisodeStream]:
        """Starts a run for an `async with` block, which gets an `EpisodeStream` of its episodes.

        Leaving the block cancels the episodes in play, and returns once they are recorded.

        Args:
            tasks: `Task` objects, which may be endless. By default the environment's own.
            env: An `Environment`, or a class or function that takes a `Task` and returns an `Env`.
            policy: A `Policy`, or the name of one of the environment's `baselines`.
            **options: The fields of `RunOptions`.

        Raises:
            ConfigError: A setting or a task cannot work, or the runtime is not open.
        """
        context = context_of(self)
        async with self._playing(
            Run(RunConfig.build(tasks, env, policy, self.limits, options), context)
        ) as run:
            yield EpisodeStream(run)

    @asynccontextmanager
    async def feed(
        self,
        tasks: Tasks | None = None,
        *,
        env: Environment | EnvFactory,
        policy: Policy | str,
        max_staleness: int = 4,
        keep_equal: bool = False,
        tolerance: float = 1e-6,
        max_dropped: int = 1000,
        max_bytes: int = 2**30,
        state: Mapping[str, Any] | None = None,
        **options: Unpack[RunOptions],
    ) -> AsyncIterator[Feed]:
        """Starts an endless run for an `async with` block, which gets a `Feed` of groups for a trainer.

        Args:
            tasks: `Task` objects, by default the environment's own. They are held in memory and shuffled for
                each epoch. Those that may be endless are taken in order, unless `max_tasks` is given.
            env: An `Environment`, such as a `mix`, or a class or function that takes a `Task`.
            policy: A `Policy` whose model gives token ids, as a `TokenModel` does.
            max_staleness: How many versions old a group may be when it is handed over.
            keep_equal: Whether to hand over groups whose rewards are all equal, which teach nothing.
            tolerance: The largest spread of rewards that counts as equal.
            max_dropped: Stops the feed once so many groups in a row were equal or failed.
            max_bytes: The most that `out` holds of episodes and images. The oldest are deleted.
            state: What `Feed.state` returned at the checkpoint that the trainer restarts from.
            **options: The fields of `RunOptions`, such as `samples`, `seed` and `out`. `resume`,
                `retry_failed`, `reuse`, `journal`, `enough_groups` and `workers` are refused.

        Raises:
            ConfigError: A setting or a task cannot work, or the runtime is not open.

        Example:
            ```py
            async with runtime.feed(env=env, policy=ChatPolicy(token_model), samples=8) as feed:
                for step in range(1, 101):
                    await train([row for group in await feed.take(32) for row in group.rows])
                    async with feed.updating(version=step):
                        await load_new_weights()
            ```
        """
        context = context_of(self)
        settings = FeedSettings(max_staleness, keep_equal, tolerance, max_dropped, max_bytes, state)
        config, shared = (
            RunConfig.build(tasks, env, policy, self.limits, options),
            settings.new_state(options),
        )
        config = replace(config, feed=shared, journal=False, max_tasks=options.get("max_tasks"))
        async with self._playing(Run(config, context)) as run:
            feed = Feed(run, shared, settings)
            context.task_group.start_soon(feed.gather, name="feed")
            yield feed

    @asynccontextmanager
    async def _playing(self, run: Run) -> AsyncIterator[Run]:
        # The runtime owns the run's task, so no task group or cancel scope encloses the caller's block.
        run.context.runtime.task_group.start_soon(run.main, name="run")
        self._runs.append(run)
        try:
            try:
                await run.wait_until_open()
                yield run
            finally:
                await run.leave()
        finally:
            self._runs.remove(run)
            for name, meter in run.context.meters.items():
                self._past_load.setdefault(name, Meter(meter.limit)).add(replace(meter, active=0, queued=0))

    async def run(
        self,
        tasks: Tasks | None = None,
        *,
        env: Environment | EnvFactory,
        policy: Policy | str,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Plays a run to its end, as `run_episodes` does, on this runtime.

        Args:
            tasks: `Task` objects. By default the environment's own.
            env: An `Environment`, or a class or function that takes a `Task` and returns an `Env`.
            policy: A `Policy`, or the name of one of the environment's `baselines`.
            **options: The fields of `RunOptions`.

        Raises:
            ConfigError: A setting or a task cannot work, or the runtime is not open.
            RunStopped: The run ended early. The exception's `result` holds what finished.
        """
        in_memory: list[Episode] = []
        async with self.stream(tasks, env=env, policy=policy, **options) as episodes:
            try:
                async for episode in episodes:
                    if episodes.path is None:
                        in_memory.append(episode)
            except RunStopped as stopped:
                stopped.result = _result(episodes, in_memory)
                raise
        return _result(episodes, in_memory)

    def meters(self) -> dict[str, Meter]:
        """Returns each stage's load, summed over all runs, past and present. `peak` is one run's highest."""
        total = {name: replace(meter) for name, meter in self._past_load.items()}
        for run in self._runs:
            for name, meter in run.context.meters.items():
                total.setdefault(name, Meter(meter.limit)).add(meter)
        return total

    async def _serve(self, started: anyio.Event) -> None:
        # Shielded, because runs need their actors while they wind down, even if the host was cancelled.
        with anyio.CancelScope(shield=True):
            # When the event loop ends, it cancels every task once. Each run then records its own episodes.
            with suppress(asyncio.CancelledError):
                async with anyio.create_task_group() as tasks:
                    context = self._context = RuntimeContext(self.limits, tasks, self._past_load)
                    detector = BlockedLoopDetector(self.limits.block_warning)
                    started.set()
                    try:
                        await self._closing.wait()
                        await self._stop_runs()
                    finally:
                        self._context = None
                        detector.close()
                        for run in self._runs:
                            run.interrupt()
                        tasks.cancel_scope.cancel()
            for run in self._runs:
                if not run.done.is_set():
                    run.abandon()
            with anyio.move_on_after(self.limits.close_timeout):
                await despite_task_cancel(context.resources.aclose)

    async def _stop_runs(self) -> None:
        self._context = None
        for run in self._runs:
            if not run.done.is_set():
                run.stop("the runtime was closed")
        for run in list(self._runs):
            await run.done.wait()


def context_of(runtime: Runtime) -> RuntimeContext:
    """The internals of an open runtime, for the parts of this project that play outside a run."""
    if runtime._context is None:
        raise ConfigError("this Runtime is not open; use it inside `async with Runtime() as runtime:`")
    return runtime._context


def block_on(main: Callable[[], Awaitable[T]]) -> T:
    """Runs `main` on a new asyncio loop, which is uvloop's where that is installed."""
    return anyio.run(main, backend_options={"use_uvloop": importlib.util.find_spec("uvloop") is not None})


def tune_gc() -> None:
    """Makes garbage collection rare. It is for the command and for workers, never for a host's process.

    Episodes in play are many small objects that reference counting frees, and by default the collector
    walks them all every few seconds.
    """
    gc.set_threshold(100_000)


def _in_event_loop() -> bool:
    if (trio := sys.modules.get("trio")) and trio.lowlevel.in_trio_run():
        return True
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _result(stream: EpisodeStream, in_memory: list[Episode]) -> RunResult:
    if stream.path is not None:
        return RunResult(stream.summary, RecordedEpisodes(stream.path), stream.path)
    in_memory.sort(key=lambda episode: (episode.task_index, episode.sample))
    return RunResult(stream.summary, in_memory)
