"""The data of a comparison's page, and of two attempts side by side. Every function here blocks."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from actors.analysis.compare import Comparison, Flip, compare_results, flip_meanings
from actors.viewer.index import SLICE_SECONDS, Row, RunIndex
from actors.viewer.listing import PAGE_SIZE, Count, Text, brief_row, samples_by_task
from actors.viewer.run_views import identity_of
from actors.viewer.store import NotFound, RunStore
from protocol.errors import ConfigError


class ComparisonQuery(BaseModel):
    """Two runs, and which of the tasks that flipped to list. The page's address holds them."""

    model_config = ConfigDict(extra="forbid")

    a: Text
    b: Text
    by: Text = ""
    flips: Literal["lost", "gained"] = "lost"
    page: Count = 0


def compare(store: RunStore, a: str, b: str, by: str = "") -> Comparison:
    """What `episodes compare` finds, with each run's title for its path."""
    found = compare_results(store.results(a, by or None, "A"), store.results(b, None, "B"))
    title_a, title_b = Path(store.title(a)), Path(store.title(b))
    return replace(found, a=replace(found.a, path=title_a), b=replace(found.b, path=title_b))


def comparison_view(store: RunStore, query: ComparisonQuery) -> dict[str, Any]:
    """While `reading` is under 1, some of the listed tasks lack their attempts.

    If there can be no breakdown by the query's field, `problem` says why, and the rest is still given.
    """
    try:
        comparison, problem = compare(store, query.a, query.b, query.by), None
    except ConfigError as error:
        if not query.by:
            raise
        comparison, problem = compare(store, query.a, query.b), str(error)
    flips = getattr(comparison, query.flips)[query.page * PAGE_SIZE :][:PAGE_SIZE]
    sides = {}
    for side, name in (("a", query.a), ("b", query.b)):
        with store.index(name) as index:
            index.advance(SLICE_SECONDS)
            sides[side] = side_of(index, store.title(name), side, flips)
    return comparison_page(comparison, sides, flips) | {"problem": problem}


def side_of(index: RunIndex, title: str, side: str, flips: Sequence[Flip]) -> dict[str, Any]:
    """One run of a comparison, with its `attempts` at the tasks that flipped."""
    samples = _samples_of(index, {flip.task_id for flip in flips})
    attempts = {}
    for flip in flips:
        if rows := samples.get(flip.task_id):
            row = telling_sample(rows, side, flip)
            attempts[flip.task_id] = brief_row(index, row) | {"preview": index.preview(row)}
    about = {"title": title, **identity_of(index.header), "fields": list(index.fields)}
    return {"about": about, "attempts": attempts, "reading": index.fraction_read}


def comparison_page(comparison: Comparison, sides: dict[str, Any], flips: Sequence[Flip]) -> dict[str, Any]:
    breakdown = comparison.breakdown
    return {
        "comparison": replace(comparison, gained=[], lost=[]),
        "lines": [line for line in comparison.rows() if line[0] != "warning"],
        "values": list(breakdown.groups) if breakdown else [],
        "counts": {"gained": len(comparison.gained), "lost": len(comparison.lost)},
        "meanings": flip_meanings(comparison),
        "runs": {side: each["about"] for side, each in sides.items()},
        "flips": [
            {"flip": flip, **{side: each["attempts"].get(flip.task_id) for side, each in sides.items()}}
            for flip in flips
        ],
        "reading": min(each["reading"] for each in sides.values()),
        "page_size": PAGE_SIZE,
    }


def pair_view(store: RunStore, query: ComparisonQuery, task_id: str) -> dict[str, Any]:
    """The sample to show of each run's attempts at a task, and the task's place among those that flipped."""
    flips = getattr(compare(store, query.a, query.b), query.flips)
    at = next((at for at, flip in enumerate(flips) if flip.task_id == task_id), -1)
    samples = {}
    for side, name in (("a", query.a), ("b", query.b)):
        with store.index(name) as index:
            index.advance()
            if not (rows := _samples_of(index, {task_id}).get(task_id)):
                raise NotFound(f"{store.title(name)} did not play that task")
            samples[side] = (telling_sample(rows, side, flips[at]) if at >= 0 else rows[0]).sample
    return {
        "samples": samples,
        "position": at if at >= 0 else None,
        "count": len(flips),
        "page_size": PAGE_SIZE,
        "previous": flips[at - 1] if at > 0 else None,
        "next": flips[at + 1] if at + 1 < len(flips) else None,
    }


def telling_sample(rows: Sequence[Row], side: str, flip: Flip) -> Row:
    """The sample that shows the change: the best of the run that did better, and the worst of the other."""
    is_better = (flip.b > flip.a) == (side == "b")
    scored = [row for row in rows if row.reward is not None] or rows
    return (max if is_better else min)(scored, key=lambda row: (row.outcome == "success", row.reward or 0))


def _samples_of(index: RunIndex, task_ids: Collection[str]) -> dict[str, list[Row]]:
    rows = (row for row in index.rows if row.task_id in task_ids)
    return samples_by_task(sorted(rows, key=lambda row: row.sample))
