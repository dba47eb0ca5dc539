"""One live environment, whichever mix of `async def` and plain `def` it is written in."""

import inspect
from typing import Any

from actors.engine.hooks import AsyncHook, adapt, is_async
from actors.threads import Thread, Threads
from protocol.errors import ContractError
from protocol.interfaces import EnvFactory
from protocol.records import Task


class EnvHandle:
    """Makes an environment and closes it once.

    All its plain `def` calls are made on one thread of its own. So it may hold things that are bound to a
    thread, such as a SQLite connection, and `close` never overlaps a call that was cancelled.
    """

    __slots__ = ("_env", "_thread", "_threads", "step")
    step: AsyncHook

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._thread: Thread | None = None
        self._env: Any = None

    async def open(self, factory: EnvFactory, task: Task) -> Any:
        """Makes the environment and returns its first observation."""

        def construct() -> None:
            self._env = factory(task)  # Kept by the thread, so that it is closed even if nobody waited.

        if is_async(factory):
            construct()
        else:
            await self._on_thread(construct)
        if inspect.isawaitable(self._env):
            making, self._env = self._env, None
            self._env = await making
        if all(
            is_async(getattr(self._env, name))
            for name in ("reset", "step", "close")
            if hasattr(self._env, name)
        ):
            self._give_thread_back()
        self.step = self._method("step")
        return await self._method("reset")()

    @property
    def needs_closing(self) -> bool:
        return self._thread is not None or hasattr(self._env, "close")

    async def close(self) -> None:
        def close_if_plain() -> Any:
            close = getattr(self._env, "close", None)
            return None if close is None or is_async(close) else close()

        try:
            # Asked on the thread, a cancelled constructor has had its turn, and even a late close happens.
            if self._thread is not None or (hasattr(self._env, "close") and not is_async(self._env.close)):
                await adapt(close_if_plain, self._on_thread)()
            if is_async(getattr(self._env, "close", None)):
                await self._env.close()
        finally:
            self._give_thread_back()

    def _method(self, name: str) -> AsyncHook:
        method = getattr(self._env, name, None)
        if not callable(method):
            raise ContractError(
                f"the environment ({type(self._env).__name__}) has no {name}() method; "
                "it needs reset() and step(action)"
            )
        return adapt(method, self._on_thread)

    async def _on_thread(self, *call: Any) -> Any:
        self._thread = self._thread or self._threads.borrow()
        return await self._thread.call(*call)

    def _give_thread_back(self) -> None:
        if self._thread is not None:
            self._threads.give_back(self._thread)
            self._thread = None
