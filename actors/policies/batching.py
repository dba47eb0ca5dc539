"""A policy that decides the turns of many episodes in one call."""

from collections.abc import Callable
from typing import Any

from actors.models.batcher import BATCH_SIZE, BATCH_WAIT, Batcher
from actors.policies.wrapping import Wrapped
from protocol.interfaces import Policy, Turn


def batched(
    decide: Callable[[list[Turn]], Any], *, size: int = BATCH_SIZE, wait: float = BATCH_WAIT
) -> Policy:
    """`decide` takes up to `size` turns, and gives an action, a `Decision` or an exception for each.

    It is called for one batch at a time, once `size` turns are waiting or after `wait` seconds.
    """
    return Batched(decide, size, wait)


class Batched:
    def __init__(self, decide: Callable[[list[Turn]], Any], size: int, wait: float) -> None:
        inner = Wrapped(decide)
        self._batcher = Batcher[Turn, Any](inner.call, size, wait)
        self.oracle = inner.oracle
        self.settings = {"policy": inner.description}

    async def __call__(self, turn: Turn) -> Any:
        return await self._batcher.submit(turn)
