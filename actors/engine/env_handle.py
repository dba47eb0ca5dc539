"""One live environment, whichever mix of `async def` and plain `def` it is written in."""

import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.lowlevel

from actors.engine.context import RuntimeContext
from actors.hooks.calling import AsyncHook, as_async, as_exception, is_async, is_cancellation
from actors.hooks.threads import Thread
from protocol.context import current_episode
from protocol.errors import ContractError, explain
from protocol.interfaces import EnvFactory
from protocol.json_data import safe_text
from protocol.logs import log
from protocol.records import Task


class OpeningTimedOut(TimeoutError):
    """Making or resetting the environment passed the env stage's deadline."""


class EnvHandle:
    """Makes an environment and closes it once.

    All its plain `def` calls are made on one thread of its own. So it may hold things that are bound to a
    thread, such as a SQLite connection, and `close` never overlaps a call that was cancelled.
    """

    __slots__ = ("_env", "_runtime", "_thread", "close_error", "step")
    step: AsyncHook

    def __init__(self, runtime: RuntimeContext) -> None:
        self.close_error: str | None = None
        """Why the environment did not close, if it did not."""
        self._runtime = runtime
        self._thread: Thread | None = None
        self._env: Any = None

    @property
    def live(self) -> Any:
        return self._env

    async def open(self, factory: EnvFactory, task: Task) -> Any:
        """Makes the environment and returns its first observation."""

        def construct() -> None:
            self._env = factory(task)  # Set on the thread, so it is closed even if `open` is cancelled.

        if is_async(factory):
            construct()
        else:
            await self._on_thread(construct)
        if inspect.isawaitable(self._env):
            making, self._env = self._env, None
            self._env = await making
        if all(
            is_async(getattr(self._env, name))
            for name in ("reset", "step", "grade_final_state", "close")
            if hasattr(self._env, name)
        ):
            self._give_thread_back()
        self.step = self._method("step")
        return await self._method("reset")()

    @property
    def can_grade(self) -> bool:
        return hasattr(self._env, "grade_final_state")

    async def grade(self) -> Any:
        return await self._method("grade_final_state")()

    async def use_and_close(self, use: Callable[[anyio.CancelScope], Awaitable[object]]) -> Exception | None:
        """Runs `use`, which opens the environment, and then closes it. Returns what `use` raised.

        One cancel scope, which `use` gets as the deadline for opening, spans the environment's whole
        life. So an environment may enter a task group in `reset` and leave it in `close`.
        """
        raised: BaseException | None = None
        with anyio.CancelScope() as scope:
            try:
                await use(scope)
            except BaseException as error:
                raised = error
            if not (timed_out := scope.cancel_called):
                await self._close_within(scope)
        if timed_out:  # A cancelled scope cannot be used again.
            with anyio.CancelScope() as closing:
                await self._close_within(closing)
        if raised is None or not is_cancellation(raised):
            return None if raised is None else as_exception(raised)
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._runtime.is_loop_ending():
            raise raised
        if timed_out:
            return OpeningTimedOut()
        return RuntimeError(
            f"the environment cancelled its own call: {self.close_error or 'no cause was given'}"
        )

    async def _close_within(self, scope: anyio.CancelScope) -> None:
        """An error here is noted in the record, and does not fail the episode."""
        if self._thread is None and not hasattr(self._env, "close"):
            return
        scope.shield, scope.deadline = True, anyio.current_time() + self._runtime.limits.close_timeout
        try:
            await self._close()
        except BaseException as error:
            late = f"it took over {self._runtime.limits.close_timeout:g} s (Limits.close_timeout)"
            self.close_error = late if is_cancellation(error) else safe_text(explain(as_exception(error)))
            log(logging.WARNING, "close_failed", current_episode.get(), stage="env", error=self.close_error)

    async def _close(self) -> None:
        def close_if_plain() -> Any:
            close = getattr(self._env, "close", None)
            return None if close is None or is_async(close) else close()

        try:
            # The thread looks for `close` itself, because a cancelled constructor may still be running there.
            if self._thread is not None or (hasattr(self._env, "close") and not is_async(self._env.close)):
                # To completion, or a loop that is ending could let the process exit before `close` has run.
                await as_async(close_if_plain, functools.partial(self._on_thread, to_completion=True))()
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
        return as_async(method, self._on_thread)

    async def _on_thread(self, *call: Any, to_completion: bool = False) -> Any:
        self._thread = self._thread or self._runtime.threads.borrow()
        return await self._thread.call(*call, to_completion=to_completion)

    def _give_thread_back(self) -> None:
        if self._thread is not None:
            self._runtime.threads.give_back(self._thread)
            self._thread = None
