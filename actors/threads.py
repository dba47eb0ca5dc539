"""The engine's own threads. They are daemons, so one that is stuck never keeps the process from exiting."""

import contextvars
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from actors.loop import Flag, Loop

T = TypeVar("T")


@dataclass(slots=True)
class _Job:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    context: contextvars.Context
    done: Flag
    result: Any = None
    error: BaseException | None = None


class Thread:
    """Makes its calls one after another. A thread cannot be killed, so a cancelled call runs on unheeded."""

    def __init__(self, loop: Loop) -> None:
        self.abandoned = False
        self._loop = loop
        self._jobs = queue.SimpleQueue[_Job | None]()
        threading.Thread(target=self._work, name="episode-actors", daemon=True).start()

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        job = _Job(function, args, _context_for_a_thread(), self._loop.new_flag())
        self._jobs.put(job)
        try:
            await job.done.wait()
        except BaseException:
            self.abandoned = True
            raise
        if isinstance(job.error, StopIteration):  # Raised inside a coroutine, it would mean something else.
            raise RuntimeError("a hook raised StopIteration") from job.error
        if job.error is not None:
            raise job.error
        result: T = job.result
        return result

    def post(self, function: Callable[[], object]) -> None:
        """A call that nobody waits for."""
        self._jobs.put(_Job(function, (), contextvars.Context(), self._loop.new_flag()))

    def retire(self) -> None:
        """The thread ends once it has made the calls that it was given."""
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                job.result = job.context.run(job.function, *job.args)
            except BaseException as error:
                job.error = error
            with suppress(RuntimeError):  # The loop may be gone by the time a stuck call returns.
                self._loop.call_from_thread(job.done.set)
            del job


class Threads:
    """A pool with no size of its own: the stages' limits bound how many threads are in use."""

    def __init__(self) -> None:
        self.loop = Loop()
        self._idle: list[Thread] = []

    def borrow(self) -> Thread:
        return self._idle.pop() if self._idle else Thread(self.loop)

    def give_back(self, thread: Thread) -> None:
        if thread.abandoned:
            thread.retire()
        else:
            self._idle.append(thread)

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        thread = self.borrow()
        try:
            return await thread.call(function, *args)
        finally:
            self.give_back(thread)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().retire()


async def on_a_thread(function: Callable[..., T], *args: Any) -> T:
    """One long call, such as an import or a download. anyio's threads would hold up the process's exit."""
    with closing(Threads()) as threads:
        return await threads.call(function, *args)


def _context_for_a_thread() -> contextvars.Context:
    context = contextvars.copy_context()
    if sniffio := sys.modules.get("sniffio"):  # Or a hook's own anyio.run would think it was on a loop.
        context.run(sniffio.current_async_library_cvar.set, None)
    return context
