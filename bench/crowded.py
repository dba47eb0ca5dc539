"""A stand-in model with a hidden capacity that changes, which answers 429 to whatever is beyond it.

python -m bench.crowded SECONDS CAPACITY...    each capacity lasts SECONDS, from the second call on
"""

import asyncio
import random
import sys
import time

from bench.standin import Model, response, serve

MEAN_DELAY = 0.2
_REFUSAL = response({"error": {"message": "too many requests"}}, 429)


class CrowdedModel(Model):
    def __init__(self, seconds: float, capacities: list[int]) -> None:
        super().__init__(0)
        self._seconds, self._capacities = seconds, capacities
        self._rng = random.Random(0)
        self._began = self._serving_seconds = 0.0
        self._serving = self._refused = self._offered = 0

    def answer(self, head: bytes, body: bytes, transport: asyncio.Transport) -> None:
        self.calls += 1
        if self.calls <= 2:  # The first call only warms the client up.
            self._began = time.monotonic()
        phase = int((time.monotonic() - self._began) / self._seconds)
        is_measured = phase < len(self._capacities)
        self._offered += is_measured
        if self._serving >= self._capacities[phase if is_measured else -1]:
            self._refused += is_measured
            transport.write(_REFUSAL)
            return
        delay = MEAN_DELAY * self._rng.uniform(0.5, 1.5)
        self._serving += 1
        self._serving_seconds += delay * is_measured
        asyncio.get_running_loop().call_later(delay, self._finish, transport)

    def _finish(self, transport: asyncio.Transport) -> None:
        self._serving -= 1
        if not transport.is_closing():
            transport.write(self._reply)

    def statistics(self) -> dict[str, float]:
        return super().statistics() | {
            "used": self._serving_seconds / (self._seconds * sum(self._capacities)),
            "refused": self._refused / max(1, self._offered),
        }


if __name__ == "__main__":
    serve(CrowdedModel(float(sys.argv[1]), [int(capacity) for capacity in sys.argv[2:]]))
