"""Where requests wait for one endpoint."""

import asyncio
import math
import threading
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

from actors.models.adaptive import AdaptiveLimit
from actors.models.pacing import Quota, Rate


@dataclass(slots=True, eq=False)
class _Waiter:
    tokens: int
    woken: asyncio.Future[None]
    admitted: bool = False


class Gate:
    """Lets requests through in order of arrival, within the adapted limit, the ceiling and the rates.

    It belongs to no event loop, and it has a lock: a hook on a thread may call the model from its own loop.
    `tokens` is always a request's estimate, which `correct` puts right afterwards.
    """

    def __init__(self, quota: Quota, timeout: float) -> None:
        self.in_flight = 0
        self._adaptive = AdaptiveLimit(timeout)
        self._ceiling = quota.max_in_flight or math.inf
        self._has_rates = bool(quota.requests_per_minute or quota.tokens_per_minute)
        self._requests, self._tokens = Rate(quota.requests_per_minute), Rate(quota.tokens_per_minute)
        self._waiters: OrderedDict[_Waiter, None] = OrderedDict()
        self._alarm: tuple[_Waiter, float] | None = None
        self._lock = threading.Lock()

    @property
    def backlog(self) -> float:
        """About how many replies' time a new request would wait."""
        if not self._waiters and self._has_room():
            return 0
        return (len(self._waiters) + 1) / max(1, self.in_flight)

    def try_enter(self, tokens: int) -> bool:
        with self._lock:
            return not self._waiters and self._admit(tokens)

    async def enter(self, tokens: int) -> bool:
        """False if turned away. Then, or if cancelled, the caller has no place and must not `leave`."""
        waiter = _Waiter(tokens, asyncio.get_running_loop().create_future())
        with self._lock:
            self._waiters[waiter] = None
            self._deal()
        try:
            await waiter.woken
        except BaseException:
            with self._lock:
                self._waiters.pop(waiter, None)
                if waiter.admitted:
                    self.in_flight -= 1
                    self._spend(-1, -tokens)
                self._deal()
            raise
        return waiter.admitted

    def leave(self, *, answered_in: float | None = None, refused: bool = False) -> None:
        with self._lock:
            if answered_in is not None:
                self._adaptive.answered(self.in_flight, answered_in)
            elif refused:
                self._adaptive.refused(self.in_flight)
            self.in_flight -= 1
            if self._waiters:
                self._deal()

    def correct(self, further_tokens: int) -> None:
        with self._lock:
            self._spend(0, further_tokens)
            self._deal()

    def turn_away_waiters(self) -> None:
        with self._lock:
            while self._waiters:
                _wake(self._waiters.popitem(last=False)[0])

    def _has_room(self) -> bool:
        return self.in_flight + 1 <= self._adaptive.limit and self.in_flight < self._ceiling

    def _ready_at(self) -> float:
        return max(self._requests.ready_at, self._tokens.ready_at)

    def _admit(self, tokens: int) -> bool:
        if not self._has_room():
            return False
        if self._has_rates:
            if self._ready_at() > perf_counter():
                return False
            self._spend(1, tokens)
        self.in_flight += 1
        return True

    def _spend(self, requests: int, tokens: int) -> None:
        now = perf_counter()
        self._requests.spend(requests, now)
        self._tokens.spend(tokens, now)

    def _deal(self) -> None:
        while self._waiters:
            first = next(iter(self._waiters))
            if first.woken.get_loop().is_closed():
                del self._waiters[first]
            elif self._admit(first.tokens):
                del self._waiters[first]
                first.admitted = True
                _wake(first)
            else:
                if self._has_room():
                    self._set_alarm(first)
                return

    def _set_alarm(self, first: _Waiter) -> None:
        """On the first waiter's own loop, which is the only one sure to be running."""
        ready_at = self._ready_at()
        if self._alarm is None or self._alarm[0] is not first or ready_at < self._alarm[1]:
            self._alarm = alarm = first, ready_at
            loop = first.woken.get_loop()
            delay = max(0.001, ready_at - perf_counter())
            loop.call_soon_threadsafe(loop.call_later, delay, self._ring, alarm)

    def _ring(self, alarm: tuple[_Waiter, float]) -> None:
        with self._lock:
            if self._alarm is alarm:
                self._alarm = None
                self._deal()


def _wake(waiter: _Waiter) -> None:
    def wake() -> None:
        if not waiter.woken.done():
            waiter.woken.set_result(None)

    loop = waiter.woken.get_loop()
    if loop is asyncio.get_running_loop():
        wake()
    else:
        with suppress(RuntimeError):  # Its loop has closed.
            loop.call_soon_threadsafe(wake)
