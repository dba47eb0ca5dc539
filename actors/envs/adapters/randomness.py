"""Private random generators for a library that seeds and draws from the process's global ones.

Swapping the global state around each call would not do, even under a lock: any other thread that drew in
the meantime would change the game, and get the game's numbers. So the library's own modules are given
stand-ins for `random` and `numpy`, which are the real thing to any caller that has no `Dice` in hand.
"""

import random
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

T = TypeVar("T")

_in_hand: ContextVar["Dice | None"] = ContextVar("dice", default=None)


class Dice:
    """One game's generators. They give the numbers that the global ones would after the same seeding."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.python = random.Random(seed)

    @cached_property
    def numpy(self) -> Any:
        return sys.modules["numpy"].random.RandomState(self._seed % 2**32)

    def call(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> T:
        token = _in_hand.set(self)
        try:
            return function(*args, **keywords)
        finally:
            _in_hand.reset(token)


class _StandIn:
    def __init__(self, module: Any, generator: str | None = None) -> None:
        self._module, self._generator = module, generator

    def __getattr__(self, name: str) -> Any:
        real = getattr(self._module, name)
        if self._generator is None or (dice := _in_hand.get()) is None:
            return real
        return getattr(getattr(dice, self._generator), name, real)


def use_dice_in(*packages: str) -> None:
    """Applies to those of the packages' modules that have been imported so far."""
    stand_ins = {id(random): _StandIn(random, "python")}
    if numpy := sys.modules.get("numpy"):
        stand_ins[id(numpy)] = _StandIn(numpy)
        vars(stand_ins[id(numpy)])["random"] = _StandIn(numpy.random, "numpy")
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in packages:
            names = vars(module)
            names.update({key: stand_ins[id(v)] for key, v in names.copy().items() if id(v) in stand_ins})
