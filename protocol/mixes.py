"""What the engine needs to know of a mix of environments: a task's part, and the order of the parts."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

from protocol.errors import ContractError
from protocol.interfaces import Environment, Tasks
from protocol.records import Task

MIX = "mix"
"""The name of an environment that `mix` made."""


class MixedTasks(ABC):
    """The tasks of a mix. `parts` has each environment and its weight, by name."""

    def __init__(self, parts: Mapping[str, tuple[Environment, float]]) -> None:
        self.parts = parts

    @abstractmethod
    def of_part(self, name: str) -> Tasks:
        """All of one part's tasks, with the ids that they have in the mix."""

    def order(self, ended: Container[str] = ()) -> Iterator[str]:
        """Yields the names evenly, in proportion to their weights, until all are among `ended`."""
        due = sorted((0.5 / weight, at, 0, name) for at, (name, (_, weight)) in enumerate(self.parts.items()))
        while due:
            _, at, count, name = heapq.heappop(due)
            if name not in ended:
                heapq.heappush(due, ((count + 1.5) / self.parts[name][1], at, count + 1, name))
                yield name


def part_name(task_id: str) -> str:
    return task_id.partition("/")[0]


def part_of(parts: Mapping[str, Environment], task: Task) -> tuple[Environment, Task]:
    """A task's own environment, and the task under the id that it has there."""
    if (name := part_name(task.id)) not in parts:
        raise ContractError(
            f"task {task.id!r} is of no part of the mix; its id must begin with {min(parts)}/, say"
        )
    return parts[name], replace(task, id=task.id.removeprefix(f"{name}/"))
