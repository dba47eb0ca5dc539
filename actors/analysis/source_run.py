"""Read-only access to the source run of a comparison, rescore, replay or fork."""

import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any, BinaryIO

from actors.engine.limits import Limits
from actors.engine.tasks import DerivedTasks
from actors.hooks.threads import run_in_thread
from actors.paths import expanded
from actors.runs.files import EPISODES, HEADER, parse_episode, run_directory
from actors.runs.reading import RunReader, RunResult
from actors.runs.spill_dict import SpillDict
from actors.runs.summary import plural
from protocol.errors import ConfigError
from protocol.interfaces import Environment, Scorer
from protocol.records import Episode, Task

RunLike = RunResult | str | os.PathLike[str]
_REQUIRED_SETTINGS = {"env", "args", "policy", "samples", "max_turns", "max_invalid", "episode_budget"}


class SourceRun:
    """An existing run directory, with its header validated."""

    def __init__(self, run: RunLike) -> None:
        path = run.path if isinstance(run, RunResult) else run
        if path is None:
            raise ConfigError("this run was kept in memory only; play it with out=DIR")
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"a run is a directory or the result of one, not {run!r:.80}")
        self.path = run_directory(expanded(path))
        self.reader = RunReader(self.path)
        self.header = self.reader.header
        self.settings = self.header.settings
        if missing := _REQUIRED_SETTINGS - self.settings.keys():
            raise ConfigError(
                f"{self.path / HEADER} lacks the setting {min(missing)}; restore it from a copy"
            )

    @property
    def reference(self) -> str | None:
        """The reference that loads the run's environment. None if the run was given a Python object."""
        references = (leg.options.get("env") for leg in reversed(self.header.legs))
        return next((reference for reference in references if isinstance(reference, str)), None)

    @property
    def damaged(self) -> int:
        """How many lines held no episode. Valid once `episodes` has been read to the end."""
        return len(self.reader.damaged)

    def episodes(self) -> Iterator[tuple[int, Episode]]:
        """Yields each episode with its offset, in the order they finished."""
        self.reader.rewind()
        return self.reader.read_on()

    def limits(self) -> Limits:
        """The default limits, raised if necessary to fit one of this run's groups."""
        return Limits(episodes=max(Limits().episodes, self.settings["samples"]))

    def lineage(self) -> dict[str, Any]:
        """The fields with which a derived run's `run.json` names this run as its source."""
        return {"run": self.header.id, "source_path": str(self.path.absolute())}

    def refuse_as_output(self, out: str | os.PathLike[str] | None) -> None:
        """Raises ConfigError if `out` is this run's directory or inside it."""
        if out is not None and Path(out).resolve().is_relative_to(self.path.resolve()):
            raise ConfigError(
                f"{self.path} is the source, which is never changed; name a directory outside it"
            )

    def missing_data(self) -> list[str]:
        """Phrases that say why episodes may be missing. Read `episodes` to the end first."""
        missing_data = []
        if self.settings.get("feed"):
            missing_data.append("is a feed's, which keeps only its latest episodes, from changing weights")
        elif self.header.status != "complete":
            missing_data.append(
                f"did not play all its episodes ({self.header.status}), and short ones finish first"
            )
        if self.damaged:
            missing_data.append(f"has {plural(self.damaged, 'damaged line')}, which could not be read")
        return missing_data


def refuse_side_effects(env: Environment, *, force: bool) -> None:
    if not env.replayable and not force:
        raise ConfigError(
            f"{env.name or 'this environment'} is not replayable: stepping its actions again would repeat "
            "their side effects. If that is safe, pass --force (force=True)"
        )


def refuse_simulated_user(source: SourceRun | None) -> None:
    if source is not None and "user" in source.settings:
        raise ConfigError(f"{source.path} has a simulated user, who would not say the same again; rescore it")


def refuse_options(options: Mapping[str, Any], names: Iterable[str], *, because: str) -> None:
    for name in names:
        if options.get(name) is not None:
            raise ConfigError(f"{name} does not apply, as {because}; leave it out")


def was_reset(episode: Episode) -> bool:
    """Whether the record shows that the episode's environment was reset."""
    return bool(episode.steps or episode.ending) or episode.initial is not None


MakeOrigin = Callable[[Episode], Episode | None]
"""Converts a recorded episode to the one that the engine starts from. None leaves it out."""


class RecordedTasks(DerivedTasks):
    """A snapshot of a source run's episodes, given to the engine task by task.

    Only file offsets are kept, and they spill to disk, so memory does not grow with the run.
    """

    def __init__(self, source: SourceRun, origin: MakeOrigin, file: BinaryIO, offsets: SpillDict) -> None:
        self.settings: Mapping[str, Any] = {}
        self._source, self._origin, self._file, self._offsets = source, origin, file, offsets
        self._count = self.episodes = 0

    def __iter__(self) -> Iterator[Task]:
        return (episode.task for n in range(self._count) if (episode := self._read(f"task {n}")))

    async def validate_tasks(self, most: int | None, scorer: Scorer | None) -> int:
        return min(self._count, most or self._count)

    def origins(self, index: int) -> dict[int, Episode]:
        member = self._read(f"task {index}")
        assert member is not None
        episodes = (self.episode(member.task_id, sample) for sample in self._group_of(member))
        origins = (self._origin(episode) for episode in episodes if episode)
        return {origin.sample: origin for origin in origins if origin}

    def episode(self, task_id: str, sample: int) -> Episode | None:
        return self._read(f"{sample}:{task_id}")

    def index(self, check_task: Callable[[Task], object]) -> None:
        """Records each episode's offset. It blocks. A task's samples may be anywhere in the file."""
        offsets = self._offsets
        for offset, episode in self._source.episodes():
            self.episodes += 1
            if offsets.get(seen := f"seen {self._group_of(episode).start}:{episode.task_id}") is None:
                try:
                    check_task(episode.task)
                except ValueError as error:
                    raise ConfigError(f"task {episode.task_id!r} cannot be scored: {error}") from None
                offsets[seen] = offsets[f"task {self._count}"] = offset
                self._count += 1
            offsets[f"{episode.sample}:{episode.task_id}"] = offset

    def _group_of(self, episode: Episode) -> range:
        """The numbers of its group's samples. A feed's go on from one epoch to the next."""
        size = self._source.settings["samples"]
        first = episode.sample - episode.sample % size
        return range(first, first + size)

    def _read(self, key: str) -> Episode | None:
        if (offset := self._offsets.get(key)) is None:
            return None
        self._file.seek(offset)
        if (episode := parse_episode(self._file.readline(), self._source.path)) is None:
            raise ConfigError(f"{self._source.path} changed while it was read; try again")
        return episode


@asynccontextmanager
async def recorded_tasks(
    source: SourceRun, origin: MakeOrigin, check_task: Callable[[Task], object] = lambda _: None
) -> AsyncIterator[RecordedTasks]:
    """Indexes `source` and yields its tasks. `check_task` raises ValueError to refuse a task."""
    if next(source.episodes(), None) is None:
        raise ConfigError(f"{source.path} holds no episodes; resume it, or name another run")
    # Hold the file open, because resuming the source run would replace it.
    with (source.path / EPISODES).open("rb") as file, closing(SpillDict()) as offsets:
        tasks = RecordedTasks(source, origin, file, offsets)
        await run_in_thread(tasks.index, check_task)
        yield tasks
