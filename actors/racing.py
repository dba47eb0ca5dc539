"""Races: several policies playing the same tasks and seeds, in one runtime."""

import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Unpack

import anyio

from actors.engine.config import RunConfig, RunOptions
from actors.engine.run import EpisodeStream
from actors.engine.runtime import Runtime
from protocol.errors import ConfigError, RunStopped
from protocol.interfaces import Environment, Policy
from protocol.records import Episode, LiveStep

MAX_BUFFERED_TASKS = 100_000


@dataclass(slots=True)
class Lane:
    """One policy's run in a race. A lane that stops early does not stop the others."""

    name: str
    run: EpisodeStream
    stopped: RunStopped | None = None


@dataclass(frozen=True, slots=True)
class Race:
    """A race in progress, with one lane for each policy."""

    lanes: list[Lane]

    async def finish(self, on_episode: Callable[[str, Episode], None] | None = None) -> None:
        """Returns when every lane has ended. `on_episode` gets each episode's lane name and the episode."""

        async def consume(lane: Lane) -> None:
            try:
                async for episode in lane.run:
                    if on_episode is not None:
                        on_episode(lane.name, episode)
            except RunStopped as stopped:
                lane.stopped = stopped

        async with anyio.create_task_group() as task_group:
            for lane in self.lanes:
                task_group.start_soon(consume, lane)

    def standings(self) -> list[Lane]:
        """The lanes by mean reward, best first. A lane that did not finish comes after all that did."""

        return sorted(self.lanes, key=_merit, reverse=True)

    def places(self) -> dict[str, int | None]:
        """Each lane's place from 1, in the order of `standings`. Equals share one. No reward gets none."""
        lanes = self.standings()
        merits = [_merit(lane) for lane in lanes]
        return {
            lane.name: merits.index(merit) + 1 if lane.run.summary.reward else None
            for lane, merit in zip(lanes, merits, strict=True)
        }


def _merit(lane: Lane) -> tuple[bool, bool, float]:
    summary = lane.run.summary
    # Rounded, because the same rewards added up in another order differ in their last digits.
    mean = float(f"{round(summary.reward.mean, 12):.10g}") if summary.reward else 0
    return summary.status == "complete", bool(summary.reward), mean


@asynccontextmanager
async def start_race(
    runtime: Runtime,
    env: Environment,
    policies: Mapping[str, Policy | str],
    *,
    on_lane_step: Callable[[str, LiveStep], None] | None = None,
    own_options: Mapping[str, RunOptions] | None = None,
    **options: Unpack[RunOptions],
) -> AsyncIterator[Race]:
    """Starts a run for each policy, in a directory of its own under `out`. Leaving the block stops them.

    `own_options` replace some of `options` in the lanes that they name.
    """
    for policy in policies.values():  # Validate every lane before any of them starts.
        RunConfig.build(None, env, policy, runtime.limits, options)
    env = await with_reusable_tasks(env, options.get("max_tasks") or env.default_tasks)
    async with AsyncExitStack() as runs:
        lanes = []
        for number, (name, policy) in enumerate(policies.items(), 1):
            lane_options = options | (own_options or {}).get(name, RunOptions())
            if (out := options.get("out")) is not None:
                lane_options["out"] = Path(out, f"{number}-" + re.sub(r"\W+", "-", name).strip("-")[-60:])
            if on_lane_step is not None:
                lane_options["on_step"] = partial(on_lane_step, name)
            lanes.append(
                Lane(
                    name,
                    await runs.enter_async_context(runtime.stream(env=env, policy=policy, **lane_options)),
                )
            )
        yield Race(lanes)


async def with_reusable_tasks(env: Environment, count: int | None) -> Environment:
    """Reads a generator of tasks into a list. Lanes that shared it would each get different tasks."""
    most = min(count or MAX_BUFFERED_TASKS + 1, MAX_BUFFERED_TASKS + 1)
    if isinstance(env.tasks, Iterator):
        tasks = list(islice(env.tasks, most))
    elif isinstance(env.tasks, AsyncIterator):
        tasks = []
        while len(tasks) < most and (task := await anext(env.tasks, None)) is not None:
            tasks.append(task)
    else:
        return env
    if len(tasks) > MAX_BUFFERED_TASKS:
        raise ConfigError(
            f"several runs can share up to {MAX_BUFFERED_TASKS:,} tasks from a generator; play fewer (-n)"
        )
    return replace(env, tasks=tasks)
