"""Running a search on the event loop, a slice at a time.

A thread would fight the loop for the GIL and could not be cancelled. A search here is a generator instead,
which yields wherever it can pause. Its result never depends on where it did.
"""

from collections.abc import Callable, Generator
from threading import Lock
from time import perf_counter
from typing import Generic, TypeVar

from anyio.lowlevel import checkpoint

SLICE_SECONDS = 0.00025

T = TypeVar("T")
Search = Generator[None, None, T]


class Sliced(Generic[T]):
    """A search that runs once. Whoever awaits the result does the work, so no caller waits on another."""

    def __init__(self, start: Callable[[], Search[T]]) -> None:
        self._start = start
        self._search = start()
        self._results: list[T] = []
        self._lock = Lock()  # Loops on different threads may share a cached search.

    async def result(self) -> T:
        while not self._results:
            with self._lock:
                self._run_slice()
            await checkpoint()
        return self._results[0]

    def _run_slice(self) -> None:
        deadline = perf_counter() + SLICE_SECONDS
        try:
            while not self._results and perf_counter() < deadline:
                next(self._search)
        except StopIteration as finished:
            self._results.append(finished.value)
        except BaseException:
            # An interrupt kills the generator, and a later caller must not take that for its end.
            self._search = self._start()
            raise
