"""The ways to start a run."""

import asyncio
import gc
import importlib.util
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Self, TypeVar, Unpack

import anyio
from anyio.abc import TaskGroup, TaskStatus

from actors.engine.crew import new_meters
from actors.engine.limits import Limits
from actors.engine.plan import Plan, RunOptions
from actors.engine.run import EpisodeStream, Run
from actors.engine.stages import Stages
from actors.engine.watch import LoopWatch
from actors.runs.pace import Meter
from actors.runs.reading import RecordedEpisodes, RunResult
from protocol.errors import ConfigError, RunStopped
from protocol.interfaces import EnvFactory, Environment, Policy, Tasks
from protocol.records import Episode

T = TypeVar("T")


class Runtime:
    """Serves any number of runs at once, which share its limits and its model connections.

    It lives for an `async with` block. Leaving the block stops the runs that are still open.
    """

    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()
        self._open: tuple[Stages, TaskGroup] | None = None
        self._runs: set[Run] = set()
        self._past_load = new_meters(self.limits)

    async def __aenter__(self) -> Self:
        if self._open is not None:
            raise ConfigError("this Runtime is already open; enter it once and share it")
        self._closing = anyio.Event()
        self._host = await anyio.create_task_group().__aenter__()
        try:
            await self._host.start(self._serve, name="runtime")
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = None
        self._closing.set()
        # The group is not told of the block's exception, which it would wrap in an exception group.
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
        """Starts a run. Leaving the block cancels what is in play, and returns once that has let go."""
        stages, actors = self._opened()
        run = Run(Plan.build(tasks, env, policy, self.limits, options), stages)
        self._runs.add(run)
        try:
            await run.open()
            # The runtime owns the run's task, so no task group or cancel scope encloses the caller's block.
            actors.start_soon(run.drive, name=f"run {run.id}")
            try:
                yield EpisodeStream(run)
            finally:
                await run.leave()
        finally:
            self._runs.remove(run)
            for name, meter in run.meters.items():
                self._past_load[name].add(replace(meter, active=0, queued=0))

    async def run(
        self,
        tasks: Tasks | None = None,
        *,
        env: Environment | EnvFactory,
        policy: Policy | str,
        **options: Unpack[RunOptions],
    ) -> RunResult:
        """Plays a run to its end. If it stops early, `RunStopped.result` has what finished."""
        kept: list[Episode] = []
        async with self.stream(tasks, env=env, policy=policy, **options) as episodes:
            try:
                async for episode in episodes:
                    if episodes.path is None:
                        kept.append(episode)
            except RunStopped as stopped:
                stopped.result = _result(episodes, kept)
                raise
        return _result(episodes, kept)

    def meters(self) -> dict[str, Meter]:
        """Each stage's load, summed over all runs, past and present. `peak` is the highest of any one run."""
        total = {name: replace(meter) for name, meter in self._past_load.items()}
        for run in self._runs:
            for name, meter in run.meters.items():
                total[name].add(meter)
        return total

    def _opened(self) -> tuple[Stages, TaskGroup]:
        if self._open is None:
            raise ConfigError("this Runtime is not open; use it inside `async with Runtime() as runtime:`")
        return self._open

    async def _serve(self, task_status: TaskStatus[None]) -> None:
        # Shielded, because runs need their actors while they wind down, even if the host was cancelled.
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as actors:
                stages = Stages(self.limits, actors)
                loop_watch = LoopWatch(stages.threads.loop.call_from_thread, self.limits.block_warning)
                self._open = stages, actors
                task_status.started()
                await self._closing.wait()
                self._open = None
                for run in self._runs:
                    if not run.done.is_set():
                        run.stop("the runtime was closed")
                for run in list(self._runs):
                    await run.done.wait()
                loop_watch.close()
                actors.cancel_scope.cancel()
            with anyio.move_on_after(self.limits.close_timeout):
                await stages.aclose()


async def run_episodes(
    tasks: Tasks | None = None,
    *,
    env: Environment | EnvFactory,
    policy: Policy | str,
    limits: Limits | None = None,
    **options: Unpack[RunOptions],
) -> RunResult:
    """Plays, scores and records `tasks` (by default the environment's own) on a runtime of its own.

    `policy` may be the name of one of the environment's baselines. A failed episode is a record, not an
    exception. Raises `ConfigError` before any work starts, and `RunStopped` if the run ends early.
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
    """`run_episodes` for a script that has no event loop."""
    if _in_a_loop():
        raise ConfigError(
            "run_episodes_sync() would block the event loop that is running here, as one is in a notebook "
            "or a service; use `await run_episodes(...)` instead"
        )
    return block_on(lambda: run_episodes(tasks, env=env, policy=policy, limits=limits, **options))


def block_on(main: Callable[[], Awaitable[T]]) -> T:
    """Runs `main` on a new asyncio loop, uvloop's where it is installed."""
    return anyio.run(main, backend_options={"use_uvloop": importlib.util.find_spec("uvloop") is not None})


def relax_the_collector() -> None:
    """For a process that is all ours, never for a host's.

    Episodes in play are many small objects that are freed without the collector's help, and by default it
    walks them all every few seconds.
    """
    gc.set_threshold(100_000)


def _in_a_loop() -> bool:
    if (trio := sys.modules.get("trio")) and trio.lowlevel.in_trio_run():
        return True
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _result(stream: EpisodeStream, kept: list[Episode]) -> RunResult:
    if stream.path is not None:
        return RunResult(stream.summary, RecordedEpisodes(stream.path), stream.path)
    return RunResult(stream.summary, sorted(kept, key=lambda episode: (episode.task_index, episode.sample)))
