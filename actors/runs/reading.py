"""Opening a run directory."""

import os
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import overload

from actors.runs.files import EPISODES, SUPERSEDED, parse_episode, position_in, read_header, read_lines
from actors.runs.images import IMAGES, missing_images
from actors.runs.journal import Journal
from actors.runs.summary import Summary, plural
from actors.runs.summary_builder import SummaryBuilder
from actors.runs.superseding import count_unfinished, read_superseded
from protocol.errors import ConfigError
from protocol.records import Episode, episode_name

STILL_RUNNING = "This run is still going, or its process was killed."
FROM_A_FEED = "A feed keeps only its latest episodes, and they come from several versions of the weights."
_EXAMPLES = 3


@dataclass(frozen=True, slots=True, repr=False)
class RunResult:
    """What `run_episodes` and `open_run` return."""

    summary: Summary
    """The run's figures, over all its legs."""
    episodes: Sequence[Episode]
    """Ordered by task and then by sample. With a run directory, each is read from disk on access."""
    path: Path | None = None
    """The run directory, if the run has one."""

    def __repr__(self) -> str:
        # asyncio.run takes the repr of its result, which must not walk a million records.
        return f"<RunResult: {self.summary.status}, {plural(self.summary.episodes, 'episode')}>"


class RecordedEpisodes(Sequence[Episode]):
    """A run's episodes, each read from disk when it is asked for."""

    def __init__(self, directory: Path, damaged: Iterable[int] = ()) -> None:
        self._path = (directory / EPISODES).absolute()
        self._damaged = frozenset(damaged)
        self._indexed_file: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self._current_offsets())

    def __iter__(self) -> Iterator[Episode]:
        return self._read(self._current_offsets())

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return list(self._read(self._current_offsets()[index]))
        return self.at_offset(self._current_offsets()[index])

    def at_offset(self, offset: int) -> Episode:
        [episode] = self._read([offset])
        return episode

    def _current_offsets(self) -> "array[int]":
        # A resume may move lines out of the file, which shifts the rest and leaves no damaged one.
        superseded = self._path.with_name(SUPERSEDED)
        identity = (
            self._path.stat().st_ino if self._path.exists() else 0,
            superseded.stat().st_size if superseded.exists() else 0,
        )
        if self._indexed_file not in (None, identity):
            self._damaged = frozenset()
            del self._offsets
        self._indexed_file = identity
        return self._offsets

    @cached_property
    def _offsets(self) -> "array[int]":
        places = []
        for offset, line in read_lines(self._path):
            if offset not in self._damaged and (position := position_in(line)):
                places.append((*position, offset))
        return array("q", (offset for *_, offset in sorted(places)))

    def _read(self, offsets: Sequence[int]) -> Iterator[Episode]:
        if not offsets:
            return
        with self._path.open("rb") as file:
            for offset in offsets:
                file.seek(offset)
                if (episode := parse_episode(file.readline(), self._path.parent)) is None:
                    raise ConfigError(
                        f"{self._path} is damaged at byte {offset}; open_run() reads past damaged lines"
                    )
                yield episode


class RunReader:
    """Reads a run directory's episodes in the order they were written, and sums them up.

    It can stop and go on, so it also follows a run that is still being written. Its methods block.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.header = read_header(directory)
        self.path = directory / EPISODES
        self.rewind()

    def rewind(self) -> None:
        """Goes back to the first episode."""
        self.position = 0
        self.damaged: list[int] = []
        """The offsets of the lines so far that hold no episode."""
        samples = self.header.settings.get("samples")
        self._totals = SummaryBuilder(
            samples if isinstance(samples, int) and samples > 0 else 1, self.header.prices()
        )
        self._totals.counts_reuse = any(leg.options.get("reuse") for leg in self.header.legs)
        self._has_counted_unfinished = False
        self._missing_images: set[str] = set()

    def read_on(self) -> Iterator[tuple[int, Episode]]:
        """Yields each episode that has not been read yet, with its offset. Its images stay references."""
        if not self._has_counted_unfinished:  # First, so that each later record replaces its pending calls.
            self._has_counted_unfinished = True
            journal, replaced = Journal(self.directory), (each for _, each in read_superseded(self.directory))
            journal.load(_none_is_done)
            count_unfinished(replaced, journal, self._totals, _none_is_done)
        for offset, line in read_lines(self.path, self.position):
            episode = parse_episode(line)
            if episode is None and not line.endswith(b"\n"):  # Still being written, or torn by a kill.
                return
            self.position = offset + len(line)
            if episode is None:
                self.damaged.append(offset)
            else:
                self._totals.add(episode)
                self._missing_images |= missing_images(line, self.directory)
                yield offset, episode

    def summary(self) -> Summary:
        """The summary of the episodes read so far, with warnings about what is missing from the file."""
        header, damaged = self.header, self.damaged
        summary = self._totals.summary(header.status, header.legs[-1].pace if header.legs else None)
        summary.warnings.extend(header.warnings())
        if self._missing_images:
            summary.warnings.append(
                f"The folder {IMAGES} lacks {plural(len(self._missing_images), 'image')} that the records "
                "refer to. Copy the whole run directory."
            )
        if header.status == "running":
            summary.warnings.insert(0, STILL_RUNNING)
        recorded = header.summary.get("episodes") if isinstance(header.summary, dict) else None
        if header.settings.get("feed"):
            summary.warnings.insert(0, FROM_A_FEED)
        elif isinstance(recorded, int) and summary.episodes + len(damaged) < recorded:
            missing = f"{EPISODES} has only {summary.episodes:,} of the {recorded:,} that the run recorded."
            summary.warnings.insert(0, missing)
        if damaged:
            summary.warnings.insert(
                0,
                f"{EPISODES} has {plural(len(damaged), 'damaged line')}, the first at byte {damaged[0]}, "
                "left out of these figures. Resume the run to play them again.",
            )
        return summary

    def find(self, name: str) -> Episode:
        """The episode called `TASK#SAMPLE`, or a task's first sample, or the one at a position from 0."""
        self.rewind()
        of_task: tuple[int, int] | None = None
        examples, episodes = list[str](), RecordedEpisodes(self.directory)
        for offset, episode in self.read_on():
            if name == (full_name := episode_name(episode.task_id, episode.sample)):
                return episodes.at_offset(offset)
            if episode.task_id == name and (of_task is None or episode.sample < of_task[0]):
                of_task = episode.sample, offset
                if episode.sample == 0:
                    break
            if len(examples) < _EXAMPLES:
                examples.append(full_name)
        if of_task is not None:
            return episodes.at_offset(of_task[1])
        if name.isdecimal() and int(name) < self._totals.episodes:
            return RecordedEpisodes(self.directory, self.damaged)[int(name)]
        raise ConfigError(
            f"{self.directory} has no episode {name!r}; it has {plural(self._totals.episodes, 'episode')}"
            + (f", such as {', '.join(examples)}" if examples else "")
        )


def _none_is_done(task_id: str, sample: int) -> bool:
    return False


def open_run(path: str | os.PathLike[str]) -> RunResult:
    """Reads a run directory, finished or not, and sums it up afresh from its records.

    Damaged lines are left out, and the summary's warnings say so. The directory is not changed.

    Args:
        path: The directory that was a run's `out`.

    Raises:
        ConfigError: It holds no run, or one in a newer format.
    """
    reader = RunReader(Path(path))
    deque(reader.read_on(), maxlen=0)
    return RunResult(reader.summary(), RecordedEpisodes(reader.directory, reader.damaged), reader.directory)
