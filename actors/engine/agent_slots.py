"""The policy stage's slots, as an agent holds them: one for each model call, and none in between."""

from collections.abc import Callable

from actors.engine.semaphore import FairSemaphore
from actors.runs.pace import Meter


class AgentSlots:
    """One episode's slots. `on_change` is called whenever `is_stalled` may have changed."""

    def __init__(self, slots: FairSemaphore, meter: Meter, on_change: Callable[[], None]) -> None:
        self._slots, self._meter, self._on_change = slots, meter, on_change
        self._queued = self._held = self._lent = 0

    @property
    def is_stalled(self) -> bool:
        """Whether the agent is waiting for a slot, and has no call under way."""
        return self._queued > 0 and self._held == 0

    async def acquire(self) -> None:
        self._queued += 1
        self._on_change()
        try:
            await self._slots.acquire(self._meter)
            self._held += 1
        finally:
            self._queued -= 1
            self._on_change()

    def release(self) -> None:
        self.take_back()
        self._held -= 1
        self._slots.release(self._meter)
        self._on_change()

    def lend(self) -> None:
        """Lets other runs use the slots, while all the calls that hold them wait for their endpoint."""
        while self._lent < self._held:
            self._lent += 1
            self._slots.lend()

    def take_back(self) -> None:
        while self._lent:
            self._lent -= 1
            self._slots.take_back()
