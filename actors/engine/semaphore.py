"""The semaphore behind each of a runtime's limits, which keeps one run from holding up another."""

import math
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter

import anyio

from actors.hooks.loop import Event, Loop
from actors.runs.pace import Meter

_RESERVE_SHARE = 8


class FairSemaphore:
    """A metered semaphore that serves its waiting runs in turn, and each run's claims in order.

    A run is identified by its meter, and never holds more than `limit` slots. However many claims a large run
    has waiting, a small run's claim waits for at most one of them.

    Taking turns is no help while a large run keeps its slots, with long episodes or a stalled endpoint. So
    there is a reserve, an eighth of `limit`, for runs that hold no more than that. It opens once no larger
    run has released a slot for `reserve_after` seconds.
    """

    def __init__(self, limit: int, *, reserve_after: float = math.inf) -> None:
        self.limit = limit
        self.free = limit
        """Negative while the reserve is in use, or just after lent slots were taken back."""
        self._reserve, self._reserve_after = limit // _RESERVE_SHARE, reserve_after
        self._large_runs: set[Meter] = set()
        loop = Loop()
        self._new_event, self._now = loop.new_event, loop.now
        self._last_turnover = self._now()
        self._waiting: OrderedDict[Meter, OrderedDict[Event, int]] = OrderedDict()

    def try_acquire(self, meter: Meter, count: int = 1) -> bool:
        """Takes `count` slots if that needs no wait. It saves the cost of a coroutine."""
        if count > self.free or self._waiting or meter.active + count > self.limit:
            return False
        self._grant(meter, count)
        return True

    async def acquire(self, meter: Meter, count: int = 1) -> None:
        """Takes all `count` slots or, if cancelled, none. It yields to the loop only if it has to wait."""
        if self.try_acquire(meter, count):
            return

        granted = self._new_event()
        claims = self._waiting.setdefault(meter, OrderedDict())
        claims[granted] = count
        meter.queued += count
        asked = perf_counter()
        try:
            self._wake_waiters()
            while not granted.is_set() and self._awaits_reserve(meter, len(claims)):
                with anyio.move_on_after(self._reserve_after):
                    await granted.wait()
                self._wake_waiters()
            await granted.wait()
        except BaseException:
            if granted.is_set():
                self.release(meter, count)
            else:
                meter.queued -= claims.pop(granted)
                if not claims:
                    del self._waiting[meter]
                self._wake_waiters()
            raise
        finally:
            meter.waited += perf_counter() - asked

    def release(self, meter: Meter, count: int = 1) -> None:
        self.free += count
        meter.active -= count
        if meter in self._large_runs:
            self._last_turnover = self._now()
            if meter.active <= self._reserve:
                self._large_runs.remove(meter)
        if self._waiting:
            self._wake_waiters()

    @asynccontextmanager
    async def holding(self, meter: Meter) -> AsyncIterator[None]:
        await self.acquire(meter)
        began = perf_counter()
        try:
            yield
        finally:
            meter.busy += perf_counter() - began
            self.release(meter)

    def lend(self) -> None:
        """Lets another run use a slot that its holder is not using. It still counts for the holder's run."""
        self.free += 1
        self._wake_waiters()

    def take_back(self) -> None:
        """It never waits, because the holder may have a lock that the other holders are waiting for."""
        self.free -= 1

    def _awaits_reserve(self, meter: Meter, claims: int) -> bool:
        """Whether the reserve may open to this claim with time alone, so that it needs a timer."""
        is_small = meter.active + claims <= self._reserve
        return is_small and bool(self._large_runs) and 0 < self._reserve_after < math.inf

    def _wake_waiters(self) -> None:
        while (meter := self._next_in_turn() or self._next_for_reserve()) is not None:
            claims = self._waiting[meter]
            granted, count = claims.popitem(last=False)
            if claims:
                self._waiting.move_to_end(meter)
            else:
                del self._waiting[meter]
            meter.queued -= count
            self._grant(meter, count)
            granted.set()

    def _next_in_turn(self) -> Meter | None:
        for meter, claims in self._waiting.items():
            if meter.active + (count := next(iter(claims.values()))) <= self.limit:
                # No claim overtakes, or a stream of small claims would starve a large one.
                return meter if count <= self.free else None
        return None

    def _next_for_reserve(self) -> Meter | None:
        room = self.free + self._reserve
        if room > 0 and self._large_runs and self._now() >= self._last_turnover + self._reserve_after:
            for meter, claims in self._waiting.items():
                if next(iter(claims.values())) <= min(room, self._reserve - meter.active):
                    return meter
        return None

    def _grant(self, meter: Meter, count: int) -> None:
        self.free -= count
        meter.calls += count
        meter.active += count
        if meter.active > meter.peak:
            meter.peak = meter.active
        if self._reserve and meter.active > self._reserve and meter not in self._large_runs:
            self._large_runs.add(meter)
            self._last_turnover = self._now()
