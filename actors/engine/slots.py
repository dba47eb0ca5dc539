"""The one mechanism behind every limit."""

from collections import OrderedDict
from time import perf_counter

from actors.loop import Flag, Loop
from actors.runs.pace import Meter


class Slots:
    """A metered semaphore that serves its waiting runs in turn, and each run's claims in order.

    A run is known by its meter. However many claims a large run has waiting, a small run's claim waits for
    at most one of them.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.free = limit
        self._new_flag = Loop().new_flag
        self._turns: OrderedDict[Meter, OrderedDict[Flag, int]] = OrderedDict()

    def try_acquire(self, meter: Meter, count: int = 1) -> bool:
        """What `acquire` does if it need not wait, without the cost of a coroutine."""
        if count > self.free or self._turns:
            return False
        self._grant(meter, count)
        return True

    async def acquire(self, meter: Meter, count: int = 1) -> None:
        """Takes all `count` slots or, if cancelled, none. It does not yield unless it has to wait."""
        if self.try_acquire(meter, count):
            return

        granted = self._new_flag()
        claims = self._turns.setdefault(meter, OrderedDict())
        claims[granted] = count
        meter.queued += count
        asked = perf_counter()
        try:
            await granted.wait()
        except BaseException:
            if granted.is_set():
                self.release(meter, count)
            else:
                meter.queued -= claims.pop(granted)
                if not claims:
                    del self._turns[meter]
                self._deal()
            raise
        finally:
            meter.waited += perf_counter() - asked

    def release(self, meter: Meter, count: int = 1) -> None:
        self.free += count
        meter.active -= count
        if self._turns:
            self._deal()

    def _deal(self) -> None:
        while self._turns:
            meter, claims = next(iter(self._turns.items()))
            granted, count = next(iter(claims.items()))
            if count > self.free:
                return  # Nobody overtakes, or a stream of small claims would starve a large one.
            del claims[granted]
            if claims:
                self._turns.move_to_end(meter)
            else:
                del self._turns[meter]
            meter.queued -= count
            self._grant(meter, count)
            granted.set()

    def _grant(self, meter: Meter, count: int) -> None:
        self.free -= count
        meter.calls += count
        meter.active += count
        if meter.active > meter.peak:
            meter.peak = meter.active
