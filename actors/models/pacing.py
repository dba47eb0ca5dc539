"""The limits that a user sets on an endpoint, and this process's share of them."""

import math
from dataclasses import dataclass
from typing import Any

from protocol.chat import Usage
from protocol.errors import ConfigError, FatalModelError
from protocol.plain import dumps

_BYTES_PER_TOKEN = 4
_FIRST_GUESS = 256
_CATCH_UP = 0.05  # Seconds of a rate that may be spent at once, so that late timers lose none of it.


@dataclass(slots=True)
class Share:
    """This process is number `index`, from 0, of the `count` that play one run."""

    index: int = 0
    count: int = 1


SHARE = Share()
"""Read when a model's client is made, so a worker sets it before its first call."""


@dataclass(frozen=True, slots=True)
class Quota:
    """What each endpoint may be sent. None is no limit."""

    max_in_flight: int | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None

    def __post_init__(self) -> None:
        ceiling = self.max_in_flight
        if ceiling is not None and (type(ceiling) is not int or ceiling < 1):
            raise ConfigError(
                f"max_in_flight (--max-in-flight) must be a whole number from 1 up, not {ceiling!r}"
            )
        for name in ("requests_per_minute", "tokens_per_minute"):
            rate = getattr(self, name)
            if rate is not None and not (isinstance(rate, int | float) and 0 < rate < math.inf):
                flag = name.replace("_", "-")
                raise ConfigError(f"{name} (--{flag}) must be a number above 0, not {rate!r}")

    def own_share(self) -> "Quota":
        ceiling, count = self.max_in_flight, SHARE.count
        if ceiling is not None and ceiling < count:
            raise FatalModelError(
                f"max_in_flight={ceiling} cannot be shared among {count} workers, as each needs a place; "
                "raise --max-in-flight or use fewer workers"
            )
        return Quota(
            ceiling and ceiling // count + (SHARE.index < ceiling % count),
            self.requests_per_minute and self.requests_per_minute / count,
            self.tokens_per_minute and self.tokens_per_minute / count,
        )


class Rate:
    """Spreads spending evenly. Anything may go once what went before is paid off, so nothing is too large."""

    def __init__(self, per_minute: float | None) -> None:
        self._seconds_each = 60 / per_minute if per_minute else 0.0
        self.ready_at = -math.inf

    def spend(self, amount: float, now: float) -> None:
        """A negative amount is a refund."""
        self.ready_at = max(self.ready_at, now - _CATCH_UP) + amount * self._seconds_each


class TokenGuess:
    """A request is charged before it is sent, when only its size and the earlier replies are known."""

    def __init__(self) -> None:
        self._output: float | None = None

    def of(self, request: dict[str, Any]) -> int:
        output = self._output
        if output is None:
            longest = request.get("max_tokens")
            output = longest if isinstance(longest, int) else _FIRST_GUESS
        return len(dumps(request)) // _BYTES_PER_TOKEN + round(output)

    def used(self, usage: Usage | None, guessed: int) -> int:
        if usage is None or usage.input_tokens is None or usage.output_tokens is None:
            return guessed
        output = usage.output_tokens
        self._output = output if self._output is None else 0.9 * self._output + 0.1 * output
        return usage.input_tokens + output
