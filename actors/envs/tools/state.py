"""Tools that hold state for one episode: the public methods of a class that is made from each task."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from actors.envs.tools.tool import Tool
from actors.hooks.calling import as_async, is_async
from actors.hooks.threads import Thread, ThreadPool, run_in_thread
from actors.hooks.validation import NO_GRADE
from protocol.context import current_episode
from protocol.errors import ConfigError
from protocol.records import Task

_NOT_TOOLS = ("reset", "grade_final_state", "close")


class EpisodeState:
    """One episode's instance. Its plain methods run one at a time on one thread, which suits SQLite."""

    def __init__(self) -> None:
        self._instance: Any = None
        self._thread: Thread | None = None

    async def open(self, kind: Callable[[Task], Any], task: Task) -> Any:
        """Returns what `reset` does."""

        def construct() -> None:
            self._instance = kind(task)  # Set on the thread, so that it is closed even if this is cancelled.

        if is_async(kind):
            self._instance = await kind(task)
        else:
            await self._on_thread(construct)
        return await self.call_if_defined("reset")

    async def call(self, name: str, /, *args: Any, **keywords: Any) -> Any:
        method = functools.partial(getattr(self._instance, name), *args, **keywords)
        return await as_async(method, self._on_thread)()

    async def call_if_defined(self, name: str) -> Any:
        return await self.call(name) if hasattr(self._instance, name) else NO_GRADE

    async def close(self) -> None:
        try:
            await self.call_if_defined("close")
        finally:
            if self._thread is not None:
                self._pool.give_back(self._thread)

    async def _on_thread(self, function: Callable[[], Any]) -> Any:
        if self._thread is None:
            if (context := current_episode.get()) is None or not context.resources.on_runtime_thread:
                return await run_in_thread(function)
            self._pool = context.resources.get(ThreadPool)
            self._thread = self._pool.borrow()
        return await self._thread.call(function)


current_state: ContextVar[EpisodeState] = ContextVar("current_state")


def tools_of(kind: type) -> list[Tool]:
    if not isinstance(kind, type):
        raise ConfigError(f"state is a class, which is made from each task, not {kind!r:.80}")
    try:
        inspect.signature(kind).bind(None)
    except TypeError:
        raise ConfigError(
            f"{kind.__name__} is made for each episode; give it `def __init__(self, task)`"
        ) from None
    names = dict.fromkeys(name for base in reversed(kind.__mro__) for name in vars(base))
    return [
        Tool.of(_Method(kind, name), name=name)
        for name in names
        if not name.startswith("_")
        and name not in _NOT_TOOLS
        and inspect.isfunction(inspect.getattr_static(kind, name))
    ]


class _Method:
    """A method as a function without `self`, which calls it on the current episode's instance."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name = kind, name
        self.__doc__ = inspect.getdoc(method := getattr(kind, name)) or ""
        try:
            signature = inspect.signature(method, eval_str=True)
        except NameError as error:
            raise ConfigError(f"cannot read the signature of the tool {name}: {error}") from error
        self.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._kind, self._name)

    async def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return await current_state.get().call(self._name, *args, **keywords)
