"""The data of the list of runs, and of one run's page. Every function here blocks."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from actors.analysis.breakdowns import break_down_results
from actors.runs.files import Header, read_header
from actors.runs.load import LoadSample, read_load
from actors.runs.reading import STILL_RUNNING
from actors.runs.summary import Summary
from actors.viewer.index import SLICE_SECONDS, RunIndex, header_summary
from actors.viewer.listing import PAGE_SIZE, Query, listed_rows, select
from actors.viewer.progress import progress_of
from actors.viewer.store import RunStore
from protocol.errors import ConfigError

_BINS = 20
_LEAST_SECONDS = 0.01
_MAX_CAUSES = 200


def runs_view(store: RunStore, page: int) -> dict[str, Any]:
    runs, suites = store.find()
    names = runs[page * PAGE_SIZE :][:PAGE_SIZE]
    deadline = time.monotonic() + 2 * SLICE_SECONDS
    return {
        "runs": [_list_entry(store, name, deadline) for name in names],
        "suites": suites,
        "count": len(runs),
        "page_size": PAGE_SIZE,
    }


def _list_entry(store: RunStore, name: str, deadline: float) -> dict[str, Any]:
    try:
        directory = store.directory(name)
        header = read_header(directory)
        if (summary := header_summary(header)) is None:  # It has not ended, so its records are added up.
            with store.totals(name) as totals:
                totals.advance(max(deadline - time.monotonic(), _LEAST_SECONDS))
                header, summary = totals.header, totals.summary()
        load = read_load(directory) if header.status == "running" else []
        return {"name": name, **_about(directory, header, summary, load)}
    except (ConfigError, OSError) as error:  # One damaged directory must not hide the others.
        return {"name": name, "problem": str(error)}


def run_view(
    index: RunIndex,
    query: Query,
    among: Collection[str] | None = None,
    *,
    slice_seconds: float = SLICE_SECONDS,
) -> dict[str, Any]:
    """The run page's data. While `reading` is under 1 the lists are partial, and each call reads more."""
    selection = select(index, query, among, slice_seconds)
    header, summary, load = index.header, index.summary(), read_load(index.directory)
    causes = Counter(filter(None, map(index.cause, index.rows)))
    outcomes = Counter(map(index.outcome, index.rows))
    failures = {row.cause for row in index.rows if row.outcome == "error"}
    return {
        **_about(index.directory, header, summary, load),
        "settings": header.settings,
        "lines": [line for line in summary.rows() if line[0] != "warning"],
        "reading": selection.reading,
        "read": len(index.rows),
        "distribution": distribution([row.reward for row in index.rows if row.reward is not None]),
        "outcomes": [(outcome, selection.outcomes[outcome]) for outcome, _ in outcomes.most_common()],
        "causes": [(cause, count, cause in failures) for cause, count in causes.most_common(_MAX_CAUSES)],
        "kinds_of_cause": len(causes),
        "fields": list(index.fields),
        "load": load,
        "limits": header.legs[-1].options.get("limits") if header.legs else None,
        "rows": listed_rows(index, selection.rows[query.page * PAGE_SIZE :][:PAGE_SIZE]),
        "is_task_id": selection.is_task_id,
        "count": len(selection.rows),
        "page_size": PAGE_SIZE,
    }


def breakdown_view(store: RunStore, name: str, by: str) -> dict[str, Any]:
    """The `breakdown` of `episodes show --by`, or the `problem` that it would report."""
    try:
        breakdown = break_down_results(store.results(name, by))
    except ConfigError as error:
        return {"problem": str(error)}
    # A list, because JavaScript would sort an object's numeric keys.
    return {"breakdown": breakdown, "values": list(breakdown.groups)}


def distribution(rewards: Sequence[float]) -> list[tuple[float, float, int]]:
    """Equal bins from the lowest reward to the highest, each as (from, to, count)."""
    if not rewards:
        return []
    low, high = min(rewards), max(rewards)
    if not (width := (high - low) / _BINS):
        return [(low, high, len(rewards))]
    edges = [low + at * width for at in range(_BINS)]
    # By the edges themselves, so that filtering on a bin's range gives the episodes that it counts.
    counts = Counter(bisect_right(edges, reward) - 1 for reward in rewards)
    return [(start, end, counts[at]) for at, (start, end) in enumerate(pairwise([*edges, high]))]


def model_of(description: Any) -> str | None:
    """The model name in a policy's description, through any wrappers. "" means its model is not loaded."""
    while isinstance(description, dict):
        if "model" in description:
            return str(description["model"] or "")
        description = description.get("policy")
    return None


def identity_of(header: Header) -> dict[str, Any]:
    """What a run played, with what, and when."""
    policy = header.settings.get("policy")
    return {
        "env": _name_of(header.settings.get("env")),
        "policy": _name_of(policy),
        "model": model_of(policy),
        "started": header.legs[0].started if header.legs else None,
    }


def _about(directory: Path, header: Header, summary: Summary, load: Sequence[LoadSample]) -> dict[str, Any]:
    # The page says which it is: a run that is going, or a dead one.
    warnings = [each for each in summary.warnings if each != STILL_RUNNING]
    return {
        **identity_of(header),
        "progress": progress_of(directory, header, load),
        "stopped_because": header.stopped_because,
        "is_feed": bool(header.settings.get("feed")),
        "summary": replace(summary, warnings=warnings),
    }


def _name_of(description: Any) -> Any:
    return description.get("name") if isinstance(description, dict) else description
