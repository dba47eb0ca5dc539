"""Where an episode's time and tokens went."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from actors.runs.prices import Price
from actors.runs.summary_builder import SummaryBuilder
from protocol.chat import ModelCall, Usage
from protocol.records import Episode


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of time in one row of the timeline, in seconds from the episode's start."""

    row: str
    start: float
    seconds: float
    step: int | None = None
    failed: bool = False


def timeline_of(episode: Episode, prices: Mapping[str, Price]) -> dict[str, Any]:
    """The spans of play and of model calls, each call's tokens, and the spending of each role."""
    totals = SummaryBuilder(1, prices)
    totals.add(episode)
    calls = list(_calls_with_steps(episode))
    spans = [*_spans_of_play(episode), *(span for each in calls for span in _spans_of_call(episode, *each))]
    tokens = [
        {"role": call.known_role, "step": step, "input": usage.input_tokens, "output": usage.output_tokens}
        for call, step in calls
        for usage in [call.usage or Usage()]
    ]
    return {
        # What was inherited or replayed took place before this episode began.
        "spans": [span for span in spans if span.start >= 0],
        "tokens": tokens,
        "spend_by_role": totals.summary("complete", None).spend_by_role,
    }


def _calls_with_steps(episode: Episode) -> Iterator[tuple[ModelCall, int | None]]:
    paid_elsewhere = episode.lineage.steps if episode.lineage else 0
    for number, step in enumerate(episode.steps[paid_elsewhere:], paid_elsewhere + 1):
        yield from ((call, number) for call in step.calls)
    yield from ((call, None) for call in episode.calls)


def _spans_of_play(episode: Episode) -> Iterator[Span]:
    began = episode.started
    steps = [(number, step) for number, step in enumerate(episode.steps, 1) if step.started >= began]
    if steps:
        yield Span("starting", 0, steps[0][1].started - began)
    for number, step in steps:
        yield Span(
            "policy", step.started - began, step.decided - step.started, number, step.invalid is not None
        )
        yield Span("environment", step.decided - began, step.ended - step.decided, number)
    last = steps[-1][1].ended if steps else began
    is_cut_short = episode.ending in (None, "time_budget") or not steps
    row = "unfinished" if is_cut_short else "grading" if episode.grade else "closing"
    yield Span(row, last - began, max(0.0, episode.ended - last), failed=episode.ending is None)


def _spans_of_call(episode: Episode, call: ModelCall, step: int | None) -> Iterator[Span]:
    for attempt in call.attempts:
        start, has_failed = attempt.started - episode.started, attempt.error is not None
        yield Span(f"{call.known_role} requests", start, attempt.seconds, step, has_failed)
