"""Drawing a run's tasks, lazily, and vetting each before anything is spent on it."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterable, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import anyio.lowlevel

from actors.engine.plan import Derived, Plan
from actors.runs.ledger import Ledger
from protocol.errors import ConfigError, ContractError
from protocol.plain import plain, safe_text
from protocol.records import Episode, Task

_YIELD_EVERY = 64


@dataclass(frozen=True, slots=True)
class Drawn:
    """A task as its environments get it, and as records hold it."""

    index: int
    task: Task
    record: Task
    origins: Mapping[int, Episode] | None = None
    """In a run that is made from another, the samples to play and the record that each begins as."""

    def task_to_play(self) -> Task:
        """A copy for each episode, or one sample's environment could change another's task."""
        task = self.task
        return Task(
            task.id, deepcopy(task.input), deepcopy(task.target), deepcopy(dict(task.metadata)), task.seed
        )


def derive_seed(*parts: object) -> int:
    """31 bits, which every library's seed argument accepts. Python's own `hash` differs between processes."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


def is_at_hand(plan: Plan) -> bool:
    """Whether the tasks are all in memory, so that they can be vetted before the run starts."""
    return isinstance(plan.tasks, list | tuple)


def count_tasks(plan: Plan) -> int | None:
    """How many tasks the run will draw, or at most draw, if that can be known."""
    if isinstance(plan.tasks, Sequence):
        return min(len(plan.tasks), plan.max_tasks or len(plan.tasks))
    return plan.max_tasks


async def draw_tasks(plan: Plan) -> AsyncGenerator[Drawn]:
    source: Any = aiter(plan.tasks) if isinstance(plan.tasks, AsyncIterable) else iter(plan.tasks)
    is_async, index = isinstance(plan.tasks, AsyncIterable), 0
    with closing(Ledger()) as seen:
        while index != plan.max_tasks:
            try:
                task = await anext(source) if is_async else next(source)
            except (StopIteration, StopAsyncIteration):
                return
            drawn = _vet(index, task, plan.seed)
            if (earlier := seen.get(drawn.record.id)) is not None:
                raise ConfigError(
                    f"tasks {earlier} and {index} have the same id, {drawn.record.id!r}; give each its own, "
                    "and use samples= (-k) to play a task several times"
                )
            seen[drawn.record.id] = index
            if isinstance(plan.tasks, Derived):
                drawn = replace(drawn, origins=plan.tasks.origins(drawn.record.id))
            yield drawn
            index += 1
            if index % _YIELD_EVERY == 0:  # Skipping what a resumed run already has never waits otherwise.
                await anyio.lowlevel.checkpoint()


def _vet(index: int, task: object, run_seed: int) -> Drawn:
    if not isinstance(task, Task):
        raise ConfigError(f"task {index} is {task!r:.80}, not a Task; wrap it as Task(id=..., input=...)")
    if not isinstance(task.id, str) or not task.id:
        raise ConfigError(f"task {index} has the id {task.id!r:.80}; an id must be text, such as '{index}'")
    if task.seed is None:
        task = replace(task, seed=derive_seed(run_seed, task.id))
    try:
        content = plain([task.input, task.target, task.metadata, task.seed], f"task {task.id!r}")
    except ContractError as error:
        raise ConfigError(str(error)) from None
    if not isinstance(content[2], dict) or type(content[3]) is not int:
        raise ConfigError(
            f"task {task.id!r} needs a mapping as its metadata and a 64-bit integer as its seed"
        )
    return Drawn(index, task, Task(safe_text(task.id), *content))
