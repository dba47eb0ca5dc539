"""A run's rewards by task, which comparisons, breakdowns and gates all start from."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import orjson

from actors.analysis.source_run import RunLike, SourceRun
from actors.envs.datasets.fields import describe_columns, find_field, is_empty, value_at
from actors.runs.reading import RunResult
from protocol.errors import ConfigError
from protocol.json_data import as_text
from protocol.records import Episode

MAX_GROUPS = 1_000
NO_VALUE = "(none)"
_LONGEST_VALUE = 200


@dataclass(slots=True)
class TaskResults:
    content_hash: int
    seed: int | None
    groups: tuple[str, ...]
    episodes: int = 0
    rewards: list[float] = field(default_factory=list)
    successes: list[float] = field(default_factory=list)


class RunResults:
    """One run's rewards and successes by task. It keeps a few numbers for each episode, and no text."""

    def __init__(self, name: str, run: RunLike, by: str | None = None) -> None:
        """`by` names the field of the tasks' metadata that gives their groups."""
        self.name, self.by = name, by
        self._groups: set[str] = set()
        self._columns: dict[str, Any] = {}
        self._has_column = False
        self.source = None if isinstance(run, RunResult) and run.path is None else SourceRun(run)
        self.tasks: dict[str, TaskResults] = {}
        self.reports_success = False
        self.episodes = 0
        self.missing: Counter[str] = Counter()
        self.steps: Counter[str] = Counter()
        if self.source is not None:
            self._add(episode for _, episode in self.source.episodes())
        elif isinstance(run, RunResult):
            self._add(run.episodes)
        if by is not None and self.tasks and not self._has_column:
            known = (
                f"name one of {describe_columns(self._columns)}" if self._columns else "its tasks have none"
            )
            raise ConfigError(f"there is no {by!r:.80} in the metadata of the run; {known}")

    def _add(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self.episodes += 1
            if (task := self.tasks.get(episode.task_id)) is None:
                given = episode.task
                content_hash = orjson.dumps([given.input, given.target], option=orjson.OPT_SORT_KEYS)
                task = self.tasks[episode.task_id] = TaskResults(
                    hash(content_hash), given.seed, self._groups_of(dict(given.metadata))
                )
            task.episodes += 1
            own = (step for step in episode.steps if not step.inherited)
            self.steps.update(step.source if step.invalid is None else "invalid" for step in own)
            if episode.reward is None:
                self.missing[{"error": "failed", "cancelled": "cancelled"}.get(episode.stop, "unscored")] += 1
            else:
                task.rewards.append(episode.reward)
                task.successes.append(bool(episode.success))
                self.reports_success |= episode.success is not None

    @property
    def has_negative_rewards(self) -> bool:
        return any(reward < 0 for task in self.tasks.values() for reward in task.rewards)

    def _groups_of(self, metadata: dict[str, Any]) -> tuple[str, ...]:
        """A list, such as a task's tags, puts it in a group for each item."""
        if self.by is None:
            return ()
        value = value_at(metadata, found) if (found := find_field(metadata, self.by)) else None
        self._has_column |= found is not None
        self._columns = self._columns or metadata
        texts = (
            as_text(each).strip()
            for each in (value if isinstance(value, list) else [value])
            if not is_empty(each)
        )
        groups = tuple(dict.fromkeys(filter(None, texts))) or (NO_VALUE,)
        self._groups.update(groups)
        if len(self._groups) > MAX_GROUPS or max(map(len, groups)) > _LONGEST_VALUE:
            raise ConfigError(
                f"{self.by!r} has over {MAX_GROUPS:,} values, or one of over {_LONGEST_VALUE} characters; "
                "name a column of categories"
            )
        return groups
