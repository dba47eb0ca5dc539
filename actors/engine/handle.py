"""One live environment, whichever mix of `async def` and plain `def` it is written in."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.lowlevel

from actors.engine.hooks import AsyncHook, adapt, contain, is_async, is_cancellation
from actors.threads import Thread, Threads
from protocol.errors import ContractError, explain
from protocol.interfaces import EnvFactory
from protocol.logs import log
from protocol.plain import safe_text
from protocol.records import Task
from protocol.site import current_site


class OpeningTimedOut(TimeoutError):
    pass


class EnvHandle:
    """Makes an environment and closes it once.

    All its plain `def` calls are made on one thread of its own. So it may hold things that are bound to a
    thread, such as a SQLite connection, and `close` never overlaps a call that was cancelled.
    """

    __slots__ = ("_close_timeout", "_env", "_thread", "_threads", "step", "trouble")
    step: AsyncHook

    def __init__(self, threads: Threads, close_timeout: float) -> None:
        self.trouble: str | None = None
        """Why it did not close."""
        self._close_timeout = close_timeout
        self._threads = threads
        self._thread: Thread | None = None
        self._env: Any = None

    @property
    def live(self) -> Any:
        return self._env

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

    async def lifetime(self, use: Callable[[anyio.CancelScope], Awaitable[object]]) -> Exception | None:
        """Runs `use`, which opens the environment, and then closes it. Returns what `use` raised.

        One scope, which `use` gets as the deadline for opening, spans it all, and no other begins or ends in
        between. So an environment may enter a task group in `reset` and leave it in `close`.
        """
        raised: BaseException | None = None
        with anyio.CancelScope() as life:
            try:
                await use(life)
            except BaseException as error:
                raised = error
            if not (ran_out := life.cancel_called):
                await self._close_within(life)
        if ran_out:  # A scope that has been cancelled stays so.
            with anyio.CancelScope() as closing:
                await self._close_within(closing)
        if raised is None or not is_cancellation(raised):
            return None if raised is None else contain(raised)
        await anyio.lowlevel.checkpoint_if_cancelled()
        if ran_out:
            return OpeningTimedOut()
        return RuntimeError(f"the environment cancelled its own call: {self.trouble or 'no cause was given'}")

    async def _close_within(self, scope: anyio.CancelScope) -> None:
        """Trouble here is noted, but does not void an episode that was played."""
        if self._thread is None and not hasattr(self._env, "close"):
            return
        scope.shield, scope.deadline = True, anyio.current_time() + self._close_timeout
        try:
            await self._close()
        except BaseException as error:
            late = f"it took over {self._close_timeout:g} s (Limits.close_timeout)"
            self.trouble = late if is_cancellation(error) else safe_text(explain(contain(error)))
            log(logging.WARNING, "close_failed", current_site.get(), stage="env", error=self.trouble)

    async def _close(self) -> None:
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
