"""Drawing a run's tasks lazily, and validating each before anything is spent on it."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Iterator, Mapping
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import anyio.lowlevel

from actors.runs.spill_dict import SpillDict
from protocol.errors import ConfigError, ContractError
from protocol.interfaces import Tasks
from protocol.json_data import safe_text, to_json_data
from protocol.records import Episode, Task

_YIELD_EVERY = 64


class DerivedTasks(ABC):
    """Tasks whose episodes start from recorded ones: a fork's, a replay's or a rescore's."""

    settings: Mapping[str, Any] = {}
    """Entries for `run.json` that replace or add to the run's own settings."""
    already_played = False
    """Whether the records go straight to the scorers. Such a run needs no environment and no policy."""

    @abstractmethod
    def __iter__(self) -> Iterator[Task]: ...

    @abstractmethod
    def origins(self, index: int) -> Mapping[int, Episode]:
        """The samples of the task at `index`, each with the record that it starts from."""


@dataclass(frozen=True, slots=True)
class IndexedTask:
    """A validated task, with its position in the run."""

    index: int
    task: Task
    """As the user gave it, with a seed."""
    recorded: Task
    """As JSON data, for its episodes' records."""
    origins: Mapping[int, Episode] | None = None
    """For one of `DerivedTasks`: its samples, each with the record that it starts from."""
    reused: int | None = None
    """The key, in the run that is reused, of the task whose episodes it takes over."""
    first_sample: int = 0
    """In a feed, each epoch numbers a task's samples on from the last."""

    def task_to_play(self) -> Task:
        """A copy for one episode, so that one sample's environment cannot change another's task."""
        task = self.task
        return Task(
            task.id, deepcopy(task.input), deepcopy(task.target), deepcopy(dict(task.metadata)), task.seed
        )


def derive_seed(*parts: object) -> int:
    """31 bits, which every library's seed argument accepts. Python's own `hash` differs between processes."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


async def draw_tasks(tasks: Tasks, most: int | None, run_seed: int) -> AsyncGenerator[IndexedTask]:
    """Yields the first `most` tasks. Raises ConfigError at one that is not valid, or repeats an id."""
    source: Any = aiter(tasks) if isinstance(tasks, AsyncIterable) else iter(tasks)
    is_async, index = isinstance(tasks, AsyncIterable), 0
    with closing(SpillDict()) as seen:
        while index != most:
            try:
                given = await anext(source) if is_async else next(source)
            except (StopIteration, StopAsyncIteration):
                return
            task = index_task(index, given, run_seed)
            if isinstance(tasks, DerivedTasks):  # A feed's task comes once for each epoch.
                task = replace(task, origins=tasks.origins(index))
            elif (earlier := seen.get(task.recorded.id)) is not None:
                raise ConfigError(
                    f"tasks {earlier} and {index} have the same id, {task.recorded.id!r}; give each its own, "
                    "and use samples= (-k) to play a task several times"
                )
            seen[task.recorded.id] = index
            yield task
            index += 1
            if index % _YIELD_EVERY == 0:  # A resume that skips finished tasks would never yield otherwise.
                await anyio.lowlevel.checkpoint()


def index_task(index: int, task: object, run_seed: int) -> IndexedTask:
    """Validates `task`, and gives it a seed if it has none. Raises ConfigError."""
    if not isinstance(task, Task):
        raise ConfigError(f"task {index} is {task!r:.80}, not a Task; wrap it as Task(id=..., input=...)")
    if not isinstance(task.id, str) or not task.id:
        raise ConfigError(f"task {index} has the id {task.id!r:.80}; an id must be text, such as '{index}'")
    if task.seed is None:
        task = replace(task, seed=derive_seed(run_seed, task.id))
    try:
        content = to_json_data([task.input, task.target, task.metadata, task.seed], f"task {task.id!r}")
    except ContractError as error:
        raise ConfigError(str(error)) from None
    if not isinstance(content[2], dict) or type(content[3]) is not int:
        raise ConfigError(
            f"task {task.id!r} needs a mapping as its metadata and a 64-bit integer as its seed"
        )
    return IndexedTask(index, task, Task(safe_text(task.id), *content))
