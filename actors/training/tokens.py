"""Token rows for a trainer, in memory or as the export's `tokens` format."""

import logging
import math
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any

from actors.runs.summary import plural
from actors.runs.token_rows import (
    NoTokensError,
    TokenRow,
    baseline_of,
    reread_tokens,
    rows_of,
    sampled_tokens,
    trained_tokens,
)
from actors.training.filters import EpisodeFilter, scored_groups, why_masked
from actors.training.report import ExportReport
from protocol.logs import log
from protocol.records import Episode


def token_rows(episodes: Iterable[Episode]) -> list[TokenRow]:
    """Returns the rows that the `tokens` export would write for a run's episodes.

    Whatever is left out, such as an episode with no reward, is logged as a warning.

    Args:
        episodes: Episodes of one run, in any order. A task's samples are the group for their advantages.

    Example:
        ```py
        from actors import ChatPolicy, run_episodes, token_rows

        result = await run_episodes(env=env, policy=ChatPolicy(token_model), samples=8)
        for row in token_rows(result.episodes):
            print(len(row.input_ids), row.advantage)
        ```
    """
    report = ExportReport(Path())
    rows = list(_rows(sorted(episodes, key=attrgetter("task_index", "sample")), EpisodeFilter(), report))
    for problem in (*(f"left out {each}" for each in report.omissions()), *report.warnings):
        log(logging.WARNING, "token_rows", problem=problem)
    return rows


async def exported_rows(
    episodes: Iterable[Episode],
    episode_filter: EpisodeFilter,
    report: ExportReport,
    *,
    model_version: str | None,
) -> AsyncIterator[dict[str, Any]]:
    for row in _rows(episodes, episode_filter, report):
        if (version := model_version or row.versions[0].version) is None:
            report.warn("The model gave no version, so model_version is null; pass --model-version.")
        yield {each.name: getattr(row, each.name) for each in fields(row)} | {"model_version": version}


def _rows(
    episodes: Iterable[Episode], episode_filter: EpisodeFilter, report: ExportReport
) -> Iterator[TokenRow]:
    split = reread = total = unused = 0
    for group in scored_groups(episodes, report):
        # From before the filter, or kept episodes would be measured only against each other.
        baseline = baseline_of([episode for episode, _ in group])
        for episode, _ in group:
            try:
                if why := episode_filter.why_rejected(episode):
                    raise NoTokensError(why)
                rows = rows_of(episode, baseline)
            except NoTokensError as error:
                report.leave_out("episode", str(error))
                continue
            for why in filter(None, map(why_masked, episode.steps)):
                report.leave_out("step", f"{why}, so masked")
            if baseline is None:
                report.warn("A task with one scored episode has no baseline, so its advantage is null.")
            if any(math.isnan(sum(row.logprobs)) for row in rows):
                report.warn("The server left out some logprobs, which are null.")
            split += len(rows) > 1
            reread += sum(map(reread_tokens, rows))
            total += sum(len(row.input_ids) for row in rows)
            unused += sampled_tokens(episode) - sum(map(trained_tokens, rows))
            yield from rows
    if split:
        report.warn(
            f"{plural(split, 'episode')} took several rows, as a prompt did not extend the tokens before it. "
            f"The further rows' prompts cost {reread:,} of the {total:,} tokens."
        )
    if unused:
        report.warn(f"The episodes here had {plural(unused, 'sampled token')} more, masked or in no step.")
