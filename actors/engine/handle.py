"""One live environment, whichever mix of `async def` and plain `def` it is written in."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from actors.engine.hooks import AsyncHook, Threads, is_async
from protocol.errors import ContractError
from protocol.interfaces import EnvFactory
from protocol.records import Task


class EnvHandle:
    """Makes an environment and closes it once, never while one of its calls is still on a thread."""

    step: AsyncHook

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._env: Any = None
        self._closing = False
        self._on_thread = threading.Lock()
        self._abandoned = False

    async def open(self, factory: EnvFactory, task: Task) -> Any:
        """Makes the environment and returns its first observation."""

        def construct() -> None:
            self._env = factory(task)  # Kept by the thread, so that it is closed even if nobody waited.

        if is_async(factory):
            construct()
        else:
            await self._call_on_thread(construct)
        if inspect.isawaitable(self._env):
            making, self._env = self._env, None
            self._env = await making
        self.step = self._method("step")
        return await self._method("reset")()

    async def close(self) -> None:
        if self._abandoned:
            closing = await self._threads.run(self._close_after_abandoned_call)
            if inspect.isawaitable(closing):
                await closing
            elif is_async(getattr(self._env, "close", None)):
                await self._env.close()
        elif hasattr(self._env, "close"):
            await self._method("close")()

    def _close_after_abandoned_call(self) -> Any:
        # A plain `close` happens right here, so it still happens if the stuck call outlasts our patience.
        with self._on_thread:
            self._closing = True
            close = getattr(self._env, "close", None)
            return None if close is None or is_async(close) else close()

    def _method(self, name: str) -> AsyncHook:
        method = getattr(self._env, name, None)
        if not callable(method):
            raise ContractError(
                f"the environment ({type(self._env).__name__}) has no {name}() method; "
                "it needs reset() and step(action)"
            )
        return method if is_async(method) else functools.partial(self._call_on_thread, method)

    async def _call_on_thread(self, method: Callable[..., Any], *args: Any) -> Any:
        def call() -> Any:
            with self._on_thread:
                return None if self._closing else method(*args)

        self._abandoned = True  # It stays so if this call does not come back.
        result = await self._threads.run_hook(call)
        self._abandoned = False
        return result
