"""Builds the data that each page shows. Every function here blocks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from actors.runs.conversations import shown_conversations
from actors.runs.files import Header, read_header
from actors.runs.load import read_load
from actors.runs.reading import STILL_RUNNING
from actors.viewer.index import Row, RunIndex, header_summary
from actors.viewer.pictures import draw, picture_for
from actors.viewer.store import NotFound, RunStore
from protocol.errors import ConfigError
from protocol.interfaces import Picture
from protocol.records import Episode

PAGE_SIZE = 50
SLICE_SECONDS = 0.2
_BINS = 20
_MAX_ERROR_KINDS = 50
_PICTURE_BUDGET = 16 * 2**20
_ORDERS: dict[str, Callable[[Row], Any]] = {
    "": lambda row: (row.task_index, row.sample),
    "lowest": lambda row: (row.reward is None, row.reward or 0),
    "highest": lambda row: (row.reward is None, -(row.reward or 0)),
    "longest": lambda row: -sum(row.labels),
    "newest": lambda row: -row.offset,
}


@dataclass(frozen=True, slots=True)
class Query:
    """The filters, order and page of a run's episode list."""

    outcome: str = ""
    error: str = ""
    text: str = ""
    order: str = ""
    page: int = 0


def runs_view(store: RunStore, page: int) -> dict[str, Any]:
    names = store.names()
    shown = [_list_entry(store, name) for name in names[page * PAGE_SIZE :][:PAGE_SIZE]]
    return {"runs": shown, "count": len(names), "page_size": PAGE_SIZE}


def run_view(index: RunIndex, query: Query, *, slice_seconds: float = SLICE_SECONDS) -> dict[str, Any]:
    """The run page's data. While `reading` is under 1 the lists are partial, and each call reads more."""
    if query.order not in _ORDERS:
        raise ConfigError(f"episodes can be ordered by {', '.join(filter(None, _ORDERS))}")
    index.advance(slice_seconds)
    rows, reading, summary = index.rows, index.fraction_read, index.summary()
    if query.text and rows:
        search = index.search(query.text, slice_seconds)
        reading *= search.searched / len(rows)
        rows = [row for row in rows if row.offset in search.found]
    rows = [row for row in rows if query.outcome in ("", row.outcome) and query.error in ("", row.error)]
    rows.sort(key=_ORDERS[query.order])
    return {
        **_run_fields(index.header),
        "settings": index.header.settings,
        "summary": summary,
        "lines": [line for line in summary.rows() if line[0] != "warning"],
        "reading": reading,
        "read": len(index.rows),
        "distribution": distribution([row.reward for row in index.rows if row.reward is not None]),
        "outcomes": Counter(row.outcome for row in index.rows).most_common(),
        "errors": Counter(row.error for row in index.rows if row.error).most_common(_MAX_ERROR_KINDS),
        "load": read_load(index.directory),
        "limits": [leg.options.get("limits") for leg in index.header.legs],
        "rows": rows[query.page * PAGE_SIZE :][:PAGE_SIZE],
        "count": len(rows),
        "page_size": PAGE_SIZE,
    }


def episode_view(
    index: RunIndex,
    task_id: str,
    sample: int,
    pictures: Mapping[str, Picture | None],
    *,
    slice_seconds: float = SLICE_SECONDS,
) -> dict[str, Any]:
    """The episode page's data, or only `reading` if the episode may be in the part not yet read."""
    index.advance(slice_seconds)
    rows = sorted(index.rows, key=_ORDERS[""])
    at = next((at for at, row in enumerate(rows) if row.task_id == task_id and row.sample == sample), None)
    if at is None:
        if index.fraction_read < 1:
            return {"reading": index.fraction_read}
        raise NotFound("this run has no such episode")
    picture = picture_for(index.header.settings.get("env"), pictures)
    return {
        **episode_with_pictures(index.episode(rows[at]), picture),
        "previous": rows[at - 1] if at else None,
        "next": rows[at + 1] if at + 1 < len(rows) else None,
    }


def episode_with_pictures(episode: Episode, picture: Picture | None) -> dict[str, Any]:
    """The episode, with a picture of its reset and of each step until `_PICTURE_BUDGET` is used up."""
    states = [(episode.initial, {}), *((step.observation, step.info) for step in episode.steps)]
    pictures, spent = [], 0
    for observation, info in states:
        drawn = draw(picture, observation, info, episode.task) if spent < _PICTURE_BUDGET else None
        spent += sum(map(len, (drawn or {}).values()))
        pictures.append(drawn)
    conversations = shown_conversations(episode)
    return {"episode": episode, "row": Row.of(episode), "pictures": pictures, "conversations": conversations}


def distribution(rewards: Sequence[float]) -> list[tuple[float, float, int]]:
    """Equal bins from the lowest reward to the highest, each as (from, to, count)."""
    if not rewards:
        return []
    low, high = min(rewards), max(rewards)
    if not (width := (high - low) / _BINS):
        return [(low, high, len(rewards))]
    counts = Counter(min(int((reward - low) / width), _BINS - 1) for reward in rewards)
    return [(low + at * width, low + (at + 1) * width, counts[at]) for at in range(_BINS)]


def model_of(description: Any) -> str | None:
    """The model name in a policy's description, through any wrappers. "" means its model is not loaded."""
    while isinstance(description, dict):
        if "model" in description:
            return str(description["model"] or "")
        description = description.get("policy")
    return None


def _list_entry(store: RunStore, name: str) -> dict[str, Any]:
    try:
        header = read_header(store.directory(name))
    except ConfigError as error:  # One damaged directory must not hide the others.
        return {"name": name, "status": "unreadable", "warnings": [str(error)]}
    summary = header_summary(header)
    warnings = summary.warnings if summary else [STILL_RUNNING] if header.status == "running" else []
    return {"name": name, **_run_fields(header), "summary": summary, "warnings": warnings}


def _run_fields(header: Header) -> dict[str, Any]:
    policy = header.settings.get("policy")
    return {
        "env": _name_of(header.settings.get("env")),
        "policy": _name_of(policy),
        "model": model_of(policy),
        "status": header.status,
        "stopped_because": header.stopped_because,
        "started": header.legs[0].started if header.legs else None,
    }


def _name_of(description: Any) -> Any:
    return description.get("name") if isinstance(description, dict) else description
