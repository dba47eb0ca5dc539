"""What a run or an episode may spend."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields

from actors.runs.list_prices import has_list_price
from actors.runs.prices import Price, price_of
from actors.runs.summary import Spend
from protocol.chat import ModelCall
from protocol.errors import ConfigError, FatalError

_ROUNDING = 1 - 1e-12
"""The same costs, added up in another order on a resume, must still use a budget up."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """A ceiling on spending. As a run's `budget` it stops the run, and as `episode_budget` one episode.

    Calls that have already been sent are completed, so the ceiling can be passed by those.

    Raises:
        ConfigError: An amount is not a number above 0.

    Example:
        ```python
        from actors import Budget, Price

        options = {"budget": Budget(cost=20), "prices": {"*": Price(0.15, 0.60)}}
        ```
    """

    tokens: int | None = None
    """Input and output tokens together."""
    cost: float | None = None
    """In the currency of the run's `prices`. With none, in US dollars at the models' list prices."""
    seconds: float | None = None
    """Elapsed time."""

    def __post_init__(self) -> None:
        for part in fields(Budget):
            amount = getattr(self, part.name)
            if amount is not None and not (isinstance(amount, int | float) and 0 < amount < math.inf):
                raise ConfigError(f"a budget of {part.name} must be a number above 0, not {amount!r}")


@dataclass(slots=True)
class BudgetUsage:
    """The tokens and cost used so far, by a run or by an episode."""

    tokens: int = 0
    cost: float = 0.0

    def add_spend(self, spend: Spend) -> None:
        self.tokens += (spend.input_tokens or 0) + (spend.output_tokens or 0)
        self.cost += spend.cost or 0

    def add(self, calls: Iterable[ModelCall]) -> None:
        for call in calls:
            if call.usage is not None:
                self.tokens += (call.usage.input_tokens or 0) + (call.usage.output_tokens or 0)
            self.cost += call.cost or 0

    def exhausts(self, budget: Budget) -> str | None:
        """The part of `budget` that is used up, if one is."""
        if budget.tokens is not None and self.tokens >= budget.tokens:
            return "token"
        return "cost" if budget.cost is not None and self.cost >= budget.cost * _ROUNDING else None


@dataclass(frozen=True, slots=True, kw_only=True)
class SharedBudget(Budget):
    """One budget for several runs. `spent` starts as what their earlier legs have used."""

    spent: BudgetUsage


class BudgetTracker:
    """Counts a run's spending, and lets no new request be sent once the run's budget is spent.

    Requests in flight are paid for already, so the run is stopped only when the last of them has come back.
    """

    def __init__(
        self, budget: Budget, episode_budget: Budget, prices: Mapping[str, Price], stop: Callable[[str], None]
    ) -> None:
        self.spent = budget.spent if isinstance(budget, SharedBudget) else BudgetUsage()
        self._budget = budget
        self._prices = prices
        self._stop = stop
        self._needs_price = budget.cost is not None or episode_budget.cost is not None
        self._in_flight = 0
        self._refusal: str | None = None
        self._has_refused = False

    def require_price(self, call: ModelCall) -> None:
        if not self._needs_price or price_of(call.model, self._prices) is not None:
            return
        # The user's prices may be in another currency than list prices are.
        if self._prices or not has_list_price(call.model, call.provider):
            raise FatalError(f"a cost budget needs a price for {call.model!r}; add one (--price IN,OUT)")

    async def begin_request(self) -> bool:
        """Whether a request may be sent. If so, `end_request` must follow."""
        return self.try_begin_request()

    def try_begin_request(self) -> bool:
        if self._refusal is not None or self.spent.exhausts(self._budget):
            self._has_refused = True
            self._stop_if_none_in_flight()
            return False
        self._in_flight += 1
        return True

    def end_request(self) -> None:
        self._in_flight -= 1
        self._stop_if_none_in_flight()

    def charge(self, call: ModelCall, *, is_answered: bool) -> None:
        usage, refusal = BudgetUsage(), None
        usage.add([call])
        # A tool call that the server rejected comes as an error body, which has no usage.
        if is_answered and call.usage is None and call.finish_reason != "tool_use_failed":
            refusal = (
                f"{call.model!r} reports no token usage, so the budget cannot be kept; resume without it"
            )
        elif self._needs_price and call.usage is not None and call.cost is None:
            refusal = (
                f"a call of {call.model!r} has no cost, so the budget cannot be kept; add --price IN,OUT"
            )
        self.add(usage, refusal)

    def add(self, usage: BudgetUsage, refusal: str | None) -> None:
        """Counts `usage`. A `refusal` is a reason to let no more requests be sent."""
        self.spent.tokens += usage.tokens
        self.spent.cost += usage.cost
        self._refusal = self._refusal or refusal

    def _stop_if_none_in_flight(self) -> None:
        if (self._has_refused or self._refusal) and not self._in_flight:
            part = self.spent.exhausts(self._budget)
            used = f"{self.spent.tokens:,} tokens" if part == "token" else f"{self.spent.cost:,.4g}"
            self._stop(
                self._refusal or f"the run's {part} budget is spent ({used} so far); raise it and resume"
            )
