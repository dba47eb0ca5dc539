"""Calling a user's function from inside one of our own hooks."""

import inspect
from collections.abc import Callable
from typing import Any

from actors.threads import on_a_thread
from protocol.records import Task
from protocol.site import Shared


async def call_hook(hook: Callable[..., Any], *args: Any) -> Any:
    """`async def` on the loop and anything else on a thread, as the engine does."""
    if inspect.iscoroutinefunction(hook) or inspect.iscoroutinefunction(type(hook).__call__):
        return await hook(*args)
    result = await on_a_thread(hook, *args)
    return await result if inspect.isawaitable(result) else result


def task_check(scorer: object) -> Callable[[Task], object]:
    """A scorer's `check_task`, which raises ValueError for a task that it could never score."""
    return getattr(getattr(scorer, "__wrapped__", scorer), "check_task", _accept)


async def prepare_run(scorer: object, shared: Shared) -> None:
    if prepare := getattr(scorer, "prepare_run", None):
        await prepare(shared)


def _accept(task: Task) -> None:
    pass
