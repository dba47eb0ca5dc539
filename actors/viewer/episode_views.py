"""The data of an episode's page. Every function here blocks."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from actors.runs.files import Header
from actors.viewer.index import SLICE_SECONDS, Row, RunIndex
from actors.viewer.listing import PAGE_SIZE, Query, brief_row, select
from actors.viewer.outcomes import explanation_of
from actors.viewer.pictures import draw, picture_for
from actors.viewer.previews import answer_of
from actors.viewer.store import NotFound
from actors.viewer.timeline import timeline_of
from actors.viewer.transcript import format_entry, is_chat, transcript_of
from protocol.interfaces import Picture
from protocol.records import Episode

_PICTURE_BUDGET = 16 * 2**20
_FIRST_ENTRIES = 60


def episode_view(
    index: RunIndex,
    task_id: str,
    sample: int,
    pictures: Mapping[str, Picture | None],
    query: Query = Query(),  # noqa: B008 - it is never changed.
    among: Collection[str] | None = None,
    *,
    slice_seconds: float = SLICE_SECONDS,
) -> dict[str, Any]:
    """The page's data, or only `reading` if the episode may be in the part not yet read.

    The previous and the next episode are those of the list that `query` selects.
    """
    selection = select(index, query, among, slice_seconds)
    if (row := _find(index, task_id, sample)) is None:
        return {"reading": index.fraction_read}
    picture = picture_for(index.header.settings.get("env"), pictures)
    return {
        **episode_details(index, row, picture),
        **_place_in(selection.rows, row),
        "reading": selection.reading,
    }


def episode_details(index: RunIndex, row: Row, picture: Picture | None) -> dict[str, Any]:
    """All that does not depend on a list, except for the transcript."""
    episode = index.episode(row)
    is_game = picture is not None or not is_chat(episode.initial)
    samples = sorted(
        (each for each in index.rows if each.task_id == row.task_id), key=lambda each: each.sample
    )
    return {
        "row": brief_row(index, row),
        "samples": [brief_row(index, each) for each in samples],
        "episode": _without_bulk(episode, keeps_moves=is_game),
        "is_game": is_game,
        "has_trace": episode.trace is not None,
        "answer": answer_of(episode),
        "cause": row.cause,
        "explanation": explanation_of(episode),
        "tools": _tools_of(index.header),
        "pictures": _pictures_of(episode, picture),
        "timeline": timeline_of(episode, index.header.prices()),
    }


def find_episode(index: RunIndex, task_id: str, sample: int) -> Episode | None:
    """None if the episode may be in the part that has not been read."""
    index.advance(0)
    row = _find(index, task_id, sample)
    return None if row is None else index.episode(row)


def transcript_view(
    episode: Episode | None, start: int, *, slice_seconds: float = SLICE_SECONDS
) -> dict[str, Any]:
    """Some of the entries from `start` on, of `count` in all. The first are few, so they come at once."""
    if episode is None:
        return {"entries": [], "count": None}
    entries, formatted = transcript_of(episode), []
    deadline = time.monotonic() + slice_seconds
    for entry in entries[start:] if start else entries[:_FIRST_ENTRIES]:
        format_entry(entry)
        formatted.append(entry)
        if time.monotonic() > deadline:
            break
    return {"entries": formatted, "count": len(entries)}


def _find(index: RunIndex, task_id: str, sample: int) -> Row | None:
    """None if the episode may be in the part that has not been read."""
    row = next((row for row in index.rows if row.task_id == task_id and row.sample == sample), None)
    if row is None and index.fraction_read == 1:
        if index.header.settings.get("feed"):
            raise NotFound("this feed has no such episode; it keeps only its latest ones")
        raise NotFound("this run has no such episode")
    return row


def _place_in(rows: Sequence[Row], row: Row) -> dict[str, Any]:
    """An episode that is not in the list has no `position`, and the list's first as its next."""
    at = next((at for at, each in enumerate(rows) if each is row), -1)
    return {
        "position": at if at >= 0 else None,
        "count": len(rows),
        "page_size": PAGE_SIZE,
        "previous": rows[at - 1] if at > 0 else None,
        "next": rows[at + 1] if at + 1 < len(rows) else None,
    }


def _without_bulk(episode: Episode, *, keeps_moves: bool) -> Episode:
    """Leaves out token ids, and the messages that the transcript holds."""
    steps = [replace(step, calls=[call.without_tokens() for call in step.calls]) for step in episode.steps]
    if not keeps_moves:
        steps = [replace(step, action=None, observation=None, reply=None, calls=()) for step in steps]
    calls = [call.without_tokens() for call in episode.calls]
    return replace(
        episode, initial=episode.initial if keeps_moves else None, steps=steps, calls=calls, trace=None
    )


def _tools_of(header: Header) -> Any:
    """The tools that the environment offered. The first release recorded only an unnamed environment's."""
    env = header.settings.get("env")
    recorded = header.legs[-1].options.get("tools") if header.legs else None
    tools = recorded or (env.get("tools") if isinstance(env, dict) else None)
    return tools if isinstance(tools, list) else []


def _pictures_of(episode: Episode, picture: Picture | None) -> list[dict[str, str] | None]:
    """A picture of the reset and of each step, until `_PICTURE_BUDGET` is used up."""
    states = [(episode.initial, {}), *((step.observation, step.info) for step in episode.steps)]
    pictures, spent = [], 0
    for observation, info in states:
        drawn = draw(picture, observation, info, episode.task) if spent < _PICTURE_BUDGET else None
        spent += sum(map(len, (drawn or {}).values()))
        pictures.append(drawn)
    return pictures
