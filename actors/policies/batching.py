"""A policy that decides the turns of many episodes in one call."""

from collections.abc import Callable
from typing import Any

from actors.hooks.wrapper import InnerPolicy, Wrapper, describe
from actors.models.batcher import BATCH_SIZE, BATCH_WAIT, Batcher
from protocol.context import current_episode
from protocol.interfaces import Policy, Turn


def batched(
    decide: Callable[[list[Turn]], Any], *, size: int = BATCH_SIZE, wait: float = BATCH_WAIT
) -> Policy:
    """Makes a policy that decides the turns of many episodes in one call, as a local network wants.

    Args:
        decide: Takes a list of turns, and returns an action, a `Decision` or an exception for each. It may
            be async or plain, and is called for one batch at a time.
        size: The most turns in a batch. `Limits.policy` must be at least as large for a batch to fill.
        wait: The most seconds to wait for a batch to fill.

    Raises:
        ConfigError: `decide` is not callable, or `size` or `wait` is out of range.

    Example:
        ```python
        from actors import batched

        policy = batched(lambda turns: [min(turn.observation, 3) for turn in turns], size=16)
        ```
    """
    return Batched(decide, size, wait)


class Batched(Wrapper):
    def __init__(self, decide: Callable[[list[Turn]], Any], size: int, wait: float) -> None:
        super().__init__(decide)
        self._batcher = Batcher[Turn, Any](InnerPolicy(decide).call, size, wait)
        self.settings = {"policy": describe(decide)}

    async def __call__(self, turn: Turn) -> Any:
        if (context := current_episode.get()) is not None:
            context.shares_calls = True
        return await self._batcher.submit(turn)
