"""Sending to another process what holds locks, threads or weights."""

import functools
from typing import Any, Self


class Remade:
    """Pickles as the call that made it, so that a worker builds one of its own."""

    _remake: "functools.partial[Any]"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        made._remake = functools.partial(cls, *args, **kwargs)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return self._remake, ()
