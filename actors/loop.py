"""The running event loop, looked up once.

anyio finds its backend anew for every event and every reading of the clock. On the path that each step
takes, that came to a sixth of all the CPU.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import anyio
import anyio.lowlevel


class Flag(Protocol):
    """An event for a single waiter. Waiting on one that is set need not yield."""

    def set(self) -> None: ...

    def is_set(self) -> bool: ...

    def wait(self) -> Awaitable[object]: ...


class Loop:
    now: Callable[[], float]
    new_flag: Callable[[], Flag]
    call_from_thread: Callable[[Callable[[], None]], object]

    def __init__(self) -> None:
        native: Any = anyio.lowlevel.current_token().native_token
        if isinstance(native, asyncio.AbstractEventLoop):
            self.now, self.call_from_thread = native.time, native.call_soon_threadsafe
            self.new_flag = functools.partial(_FutureFlag, native.create_future)
        else:
            self.now, self.call_from_thread = anyio.current_time, native.run_sync_soon
            self.new_flag = anyio.Event


class _FutureFlag:
    __slots__ = ("_future", "_is_set", "_new_future")

    def __init__(self, new_future: Callable[[], "asyncio.Future[None]"]) -> None:
        self._new_future = new_future
        self._future = new_future()
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        if not self._future.done():
            self._future.set_result(None)

    def is_set(self) -> bool:
        return self._is_set

    def wait(self) -> "asyncio.Future[None]":
        if self._future.cancelled():  # Cancelling a waiter cancels its future, and it may wait again.
            self._future = self._new_future()
            if self._is_set:
                self.set()
        return self._future
