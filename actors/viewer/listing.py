"""A run's list of episodes: which rows a query selects, in what order, and what is shown of each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from actors.viewer.index import SLICE_SECONDS, Row, RunIndex
from actors.viewer.outcomes import WINS
from actors.viewer.store import RunStore

PAGE_SIZE = 50

Count = Annotated[int, Field(ge=0, le=2**31)]
Text = Annotated[str, Field(max_length=4_096)]

_ORDERS: dict[str, Callable[[Sequence[Row]], Any]] = {
    "lowest": lambda rows: _reward_key(rows, 1),
    "highest": lambda rows: _reward_key(rows, -1),
    "longest": lambda rows: -max(sum(row.labels) for row in rows),
    "newest": lambda rows: -max(row.offset for row in rows),
}
"""Each gives the sort key of one episode, or of the samples of one task."""


class Query(BaseModel):
    """The filters, order and page of an episode list. They are the parameters in the page's address."""

    model_config = ConfigDict(extra="forbid")

    run: Text = "."
    outcome: Text = ""
    cause: Text = ""
    error: Text = ""
    """An error's type and stage, as in `KeyError in env`. Links from the first release have it."""
    text: Text = ""
    anywhere: bool = False
    """Whether to search every value for `text` even though it is a task's id."""
    low: float | None = None
    high: float | None = None
    """With `low`, a range of rewards that leaves this end out."""
    by: Text = ""
    value: Text = ""
    """With `by`, the one group of tasks to list."""
    order: Literal["", "lowest", "highest", "longest", "newest"] = ""
    ungrouped: bool = False
    """Whether an order may part the samples of a task."""
    page: Count = 0


@dataclass(frozen=True, slots=True)
class Selection:
    rows: list[Row]
    reading: float
    """The share of the run that has been read and searched. While it is under 1, `rows` is partial."""
    is_task_id: bool
    """Whether the text was taken as a task's id."""
    outcomes: Counter[str]
    """How many rows each outcome would give, together with the query's other filters."""


def tasks_in_group(store: RunStore, query: Query) -> Collection[str] | None:
    """The ids of the tasks in the query's group, or None if it names no group."""
    if not (query.by and query.value):
        return None
    tasks = store.results(query.run, query.by).tasks
    return {task_id for task_id, task in tasks.items() if query.value in task.groups}


def select(
    index: RunIndex, query: Query, among: Collection[str] | None, seconds: float = SLICE_SECONDS
) -> Selection:
    """Reads on for about `seconds`, and returns the matching rows in order."""
    index.advance(seconds)
    rows, reading = index.rows, index.fraction_read
    of_task = [row for row in rows if row.task_id == query.text] if query.text and not query.anywhere else []
    if of_task:
        rows = of_task
    elif query.text and rows:
        search = index.search(query.text, seconds)
        reading *= search.searched / len(rows)
        rows = [row for row in rows if row.offset in search.found]
    if query.error:
        rows = [row for row in rows if row.cause and row.cause.partition(": ")[0] == query.error]
    if query.cause:
        rows = [row for row in rows if index.cause(row) == query.cause]
    if query.low is not None:
        rows = [row for row in rows if row.reward is not None and row.reward >= query.low]
    if query.high is not None:
        rows = [row for row in rows if row.reward is not None and row.reward < query.high]
    if among is not None:
        rows = [row for row in rows if row.task_id in among]
    outcomes = Counter(map(index.outcome, rows))
    if query.outcome:
        rows = [row for row in rows if index.outcome(row) == query.outcome]
    return Selection(_in_order(rows, query), reading, bool(of_task), outcomes)


def _in_order(rows: Iterable[Row], query: Query) -> list[Row]:
    by_task = sorted(rows, key=lambda row: (row.task_index, row.sample))
    if not query.order:
        return by_task
    groups = [[row] for row in by_task] if query.ungrouped else samples_by_task(by_task).values()
    return [row for group in sorted(groups, key=_ORDERS[query.order]) for row in group]


def _reward_key(rows: Sequence[Row], sign: int) -> tuple[bool, float]:
    rewards = [row.reward for row in rows if row.reward is not None]
    return not rewards, sign * fmean(rewards or [0])


def samples_by_task(rows: Iterable[Row]) -> dict[str, list[Row]]:
    samples = defaultdict[str, list[Row]](list)
    for row in rows:
        samples[row.task_id].append(row)
    return samples


def brief_row(index: RunIndex, row: Row) -> dict[str, Any]:
    """A row as a page is given it, without the columns that must be read from the file."""
    return {
        "task_id": row.task_id,
        "sample": row.sample,
        "outcome": index.outcome(row),
        "cause": index.cause(row),
        "reward": row.reward,
        "labels": row.labels,
    }


def listed_rows(index: RunIndex, rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Rows with their columns of text, and with the figures of all their task's samples."""
    shown = {row.task_id for row in rows}
    samples = samples_by_task(row for row in index.rows if row.task_id in shown)
    tasks = {task_id: _task_figures(index, each) for task_id, each in samples.items()}
    return [
        brief_row(index, row) | {"preview": index.preview(row), "task": tasks[row.task_id]} for row in rows
    ]


def _task_figures(index: RunIndex, samples: Sequence[Row]) -> dict[str, Any]:
    scored = [row for row in samples if row.reward is not None]
    outcomes = [index.outcome(row) for row in scored]
    return {
        "samples": len(samples),
        "scored": len(scored),
        "won": None if "scored" in outcomes else sum(outcome in WINS for outcome in outcomes),
        "reward": fmean(row.reward or 0 for row in scored) if scored else None,
    }
