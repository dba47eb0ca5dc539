"""A run's summary, as data and as text."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from actors.runs.estimates import Estimate
from actors.runs.pace import Pace

Status = Literal["running", "complete", "enough", "interrupted", "stopped"]


@dataclass(frozen=True, slots=True)
class StageFailures:
    """How many episodes failed in one stage, and the cause of the first."""

    count: int
    """The number of episodes."""
    example: str
    """The first one's exception and message."""


@dataclass(slots=True)
class Spend:
    """A run's model calls and tokens, failed and repeated episodes included. None is unknown, not zero."""

    calls: int = 0
    """Model calls, each counted once however often it was replayed."""
    requests: int = 0
    """HTTP requests, retries included."""
    refused_requests: int = 0
    """Requests that a server refused because it was overloaded."""
    held_seconds: float = 0.0
    """Seconds that calls waited for an endpoint's concurrency or rate limits."""
    replayed_calls: int = 0
    """Calls that a resume or a retry read from the journal."""
    calls_without_usage: int = 0
    """Calls whose tokens are unknown, and so missing from the counts."""
    input_tokens: int | None = None
    """Prompt tokens, cached ones included."""
    output_tokens: int | None = None
    """Reply tokens, reasoning included."""
    cached_tokens: int | None = None
    """Prompt tokens that were read from a server's cache."""
    reasoning_tokens: int | None = None
    """Reply tokens that were reasoning."""
    cost: float | None = None
    """At the run's `prices`, and at list prices for known models that have none there."""
    calls_without_cost: int = 0
    """Calls whose cost is unknown, and so missing from `cost`."""
    cache_write_tokens: int | None = None
    """Prompt tokens that were written to a server's cache."""
    hour_cache_write_tokens: int | None = None
    """Those of `cache_write_tokens` that are kept for an hour."""
    estimated_cost: float | None = None
    """The part of `cost` that is an estimate, in US dollars, for models that `prices` does not name."""
    seconds: float = field(default=0.0, compare=False)
    """How long the calls' requests took, added up."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Summary:
    """A run's figures, over all its legs. `print(summary)` shows them as the command does.

    Every episode is exactly one of scored, unscored, failed or cancelled.
    """

    status: Status
    """`running`, `complete`, `enough` (see `enough_groups`), `interrupted` or `stopped`."""
    episodes: int
    """All recorded episodes."""
    scored: int
    """Episodes with a reward. Only these count in the means."""
    unscored: int
    """Episodes whose scorer gave no reward."""
    failed: int
    """Episodes in which a hook raised or timed out."""
    cancelled: int
    """Episodes that were in play when the run ended."""
    reward: Estimate | None
    """The mean reward. None if no episode was scored."""
    success: Estimate | None
    """The share of scored episodes that were won. None if no episode said."""
    pass_at_k: dict[int, Estimate]
    """For powers of two up to `samples`, and for `samples`: the chance that one of k samples wins.

    A task with fewer than k scored samples counts with those that it has.
    """
    scores: dict[str, Estimate]
    """The mean of each of the scorer's named figures."""
    stops: dict[str, int]
    """Episodes by their `stop`."""
    endings: dict[str, int]
    """Episodes by their `ending`."""
    failures: dict[str, StageFailures]
    """Failed episodes by the stage that they failed in."""
    steps: int
    """All steps, invalid ones included."""
    step_shares: dict[str, float]
    """The shares of `native`, `invalid`, `fallback` and `guardrail` steps, which add up to 1."""
    spend: Spend
    """Model calls, tokens and cost."""
    pace: Pace | None
    """The speed and the bottleneck of the latest leg. None if its process was killed."""
    warnings: list[str]
    """What a reader must know before believing the figures."""
    notes: dict[str, int]
    """The commonest notes of episodes and steps, with their counts."""
    success_range: tuple[float, float] | None = None
    """If some episodes have no reward: the success rate had they all lost, and had they all won."""
    pass_at_k_range: dict[int, tuple[float, float]] = field(default_factory=dict)
    """The same for each pass@k."""
    pass_all_k: dict[int, Estimate] = field(default_factory=dict)
    """pass^k, for the same k: the chance that all of k samples win."""
    pass_all_k_range: dict[int, tuple[float, float]] = field(default_factory=dict)
    """If some episodes have no reward: each pass^k had they all lost, and had they all won."""
    spend_by_role: dict[str, Spend] = field(default_factory=dict)
    """`spend` for each role that made calls, such as `policy`, `user` and `judge`."""
    reuse: dict[str, int] | None = None
    """With `reuse`: how many episodes were `taken_over`, `scored_again` and `played`."""

    def rows(self) -> Iterator[tuple[str, str]]:
        """Yields the summary as (label, text) lines, warnings first."""
        for warning in self.warnings:
            yield "warning", warning
        outcomes = {"unscored": self.unscored, "failed": self.failed, "cancelled": self.cancelled}
        yield "episodes", f"{self.episodes:,}: " + _counts({"scored": self.scored} | _nonzero(outcomes))
        yield "reward", format_estimate(self.reward, ".4g") if self.reward else "none: no episode was scored"
        if self.success:
            yield "success", format_estimate(self.success, ".1%") + _range(self.success_range)
        for sign, rates, ranges in (
            ("@", self.pass_at_k, self.pass_at_k_range),
            ("^", self.pass_all_k, self.pass_all_k_range),
        ):
            for k, estimate in rates.items():
                if k > 1:  # With one sample, both are the success rate again.
                    yield (
                        f"pass{sign}{k}",
                        format_estimate(estimate, ".1%", unit="task") + _range(ranges.get(k)),
                    )
        for name, estimate in self.scores.items():
            yield f"score {name}", format_estimate(estimate, ".4g")
        if self.stops:
            yield "stops", self._stops()
        for stage, failures in self.failures.items():
            yield f"failed in {stage}", f"{failures.count:,}, such as {failures.example}"
        if self.steps:
            shares = ", ".join(f"{percent(share)} {kind}" for kind, share in self.step_shares.items())
            yield "steps", f"{self.steps:,}: {shares}"
        if self.spend.calls:
            yield from _spend_rows(self.spend)
        if len(self.spend_by_role.keys() - {"probe"}) > 1:
            yield from ((f"by the {role}", _role_text(spend)) for role, spend in self.spend_by_role.items())
        if self.reuse is not None:
            counts = _counts({name.replace("_", " "): count for name, count in self.reuse.items()})
            spent = (
                "the calls, tokens and cost above are all new" if self.spend.calls else "no model was called"
            )
            yield "reuse", f"{counts}; {spent}"
        for note, count in self.notes.items():
            yield "note", f"{note} ({plural(count, 'time')})"
        if self.pace and self.pace.episodes:
            yield "speed", _speed(self.pace)
            if self.pace.bottleneck:
                yield "bottleneck", self.pace.bottleneck.sentence

    def __str__(self) -> str:
        return aligned(self.rows())

    def _stops(self) -> str:
        details = {ending: count for ending, count in self.endings.items() if ending not in self.stops}
        return ", ".join(
            f"{count:,} {stop}" + (f" ({_counts(details)})" if details and stop == "truncated" else "")
            for stop, count in self.stops.items()
        )


def aligned(rows: Iterable[tuple[str, str]]) -> str:
    rows = list(rows)
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def _nonzero(counts: dict[str, int]) -> dict[str, int]:
    return {name: count for name, count in counts.items() if count}


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def percent(share: float) -> str:
    """Formats a share, without ever rounding it to 0% or to 100%."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def format_estimate(estimate: Estimate, form: str, unit: str = "episode") -> str:
    basis = plural(estimate.count, unit)
    if estimate.tasks != estimate.count:
        basis += f" of {plural(estimate.tasks, 'task')}"
    if estimate.low is None or estimate.high is None:
        return f"{estimate.mean:{form}}  ({basis}; one task gives no interval)"
    if estimate.low == estimate.high:  # "1 to 1" would claim a certainty that a few equal values do not give.
        return f"{estimate.mean:{form}}  ({basis}; the tasks do not differ, so there is no interval)"
    return f"{estimate.mean:{form}}  (95% interval {estimate.low:{form}} to {estimate.high:{form}}; {basis})"


def _range(bounds: tuple[float, float] | None) -> str:
    if bounds is None:
        return ""
    return f"; {bounds[0]:.1%} to {bounds[1]:.1%} had the episodes with no reward all lost or all won"


def _spend_rows(spend: Spend) -> Iterator[tuple[str, str]]:
    retried = f" in {plural(spend.requests, 'request')}" if spend.requests > spend.calls else ""
    replayed = f"; {spend.replayed_calls:,} were replayed, not made again" if spend.replayed_calls else ""
    yield "model calls", f"{spend.calls:,}{retried}{replayed}"
    kinds = {
        "in": spend.input_tokens,
        "of them cached": spend.cached_tokens,
        "written to the cache": spend.cache_write_tokens or None,
        "out": spend.output_tokens,
        "of them reasoning": spend.reasoning_tokens,
    }
    parts = [f"{count:,} {kind}" for kind, count in kinds.items() if count is not None]
    if spend.calls_without_usage:
        parts.append(f"unknown for {plural(spend.calls_without_usage, 'call')}")
    yield "tokens", ", ".join(parts)
    if spend.cost is not None:
        unknown = f", and unknown for {plural(spend.calls_without_cost, 'call')}"
        yield "cost", _cost(spend.cost, spend.estimated_cost) + (unknown if spend.calls_without_cost else "")


def _role_text(spend: Spend) -> str:
    parts = [plural(spend.calls, "call")]
    if spend.input_tokens is not None and spend.output_tokens is not None:
        parts.append(f"{spend.input_tokens:,} tokens in and {spend.output_tokens:,} out")
    if spend.cost is not None:
        parts.append(f"cost {spend.cost:,.4f}" + " or more" * bool(spend.calls_without_cost))
    return ", ".join([*parts, *[f"{spend.seconds / spend.calls:.3g} s a call"] * bool(spend.seconds)])


def _cost(cost: float, estimated: float | None) -> str:
    parts = []
    if estimated is None or not math.isclose(cost, estimated):
        parts.append(f"{cost - (estimated or 0):,.4f} at the given prices")
    if estimated is not None:
        parts.append(f"${estimated:,.4f} as an estimate from list prices (--price sets your own)")
    return ", and ".join(parts)


def _speed(pace: Pace) -> str:
    text = f"{plural(pace.episodes, 'episode')} in {pace.seconds:,.2f} s: {_rate(pace.episodes_per_second)}"
    text += " episodes/s"
    return text + (f", {_rate(pace.model_calls_per_second)} model calls/s" if pace.model_calls else "")


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
