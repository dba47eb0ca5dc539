"""Opening a run directory."""

import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import overload

from actors.runs.files import EPISODES, SUPERSEDED, parse_episode, read_header, read_lines
from actors.runs.summary import Summary, plural
from actors.runs.tally import Tally
from protocol.chat import ModelCall
from protocol.errors import ConfigError
from protocol.records import Episode

_POSITION = re.compile(rb'\{"task_index":(\d+),"sample":(\d+),')


@dataclass(frozen=True, slots=True, repr=False)
class RunResult:
    """A run's summary and its episodes, ordered by task and then by sample."""

    summary: Summary
    episodes: Sequence[Episode]
    path: Path | None = None

    def __repr__(self) -> str:
        # asyncio.run takes the repr of its result, which must not walk a million records.
        return f"<RunResult: {self.summary.status}, {plural(self.summary.episodes, 'episode')}>"


class RecordedEpisodes(Sequence[Episode]):
    """A run's episodes, each read from disk when it is asked for."""

    def __init__(self, directory: Path, damaged: Iterable[int] = ()) -> None:
        self._path = (directory / EPISODES).absolute()
        self._damaged = frozenset(damaged)
        self._indexed_file: int | None = None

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
        [episode] = self._read([self._current_offsets()[index]])
        return episode

    def _current_offsets(self) -> "array[int]":
        # A resume may replace the file, which moves every line and leaves no damaged one.
        identity = self._path.stat().st_ino if self._path.exists() else 0
        if self._indexed_file not in (None, identity):
            self._damaged = frozenset()
            del self._offsets
        self._indexed_file = identity
        return self._offsets

    @cached_property
    def _offsets(self) -> "array[int]":
        places = []
        for offset, line in read_lines(self._path):
            if offset in self._damaged:
                continue
            if line.endswith(b"\n") and (position := _POSITION.match(line)):
                places.append((int(position[1]), int(position[2]), offset))
            elif episode := parse_episode(line):
                places.append((episode.task_index, episode.sample, offset))
        return array("q", (offset for *_, offset in sorted(places)))

    def _read(self, offsets: Sequence[int]) -> Iterator[Episode]:
        if not offsets:
            return
        with self._path.open("rb") as file:
            for offset in offsets:
                file.seek(offset)
                if (episode := parse_episode(file.readline())) is None:
                    raise ConfigError(
                        f"{self._path} is damaged at byte {offset}; open_run() reads past damaged lines"
                    )
                yield episode


def open_run(path: str | os.PathLike[str]) -> RunResult:
    """Reads a run directory, finished or not, and sums it up afresh from its records."""
    directory = Path(path)
    header = read_header(directory)
    tally = Tally(header.settings["samples"])
    # In this order, each record that has been done again cancels what was expected of it.
    for _ in count_superseded(directory, tally, lambda task_id, sample: False):
        pass
    damaged = []
    for offset, line in read_lines(directory / EPISODES):
        if episode := parse_episode(line):
            tally.add(episode)
        elif line.endswith(b"\n"):  # Without a line end it is still being written, or was torn by a kill.
            damaged.append(offset)
    summary = tally.summary(header.status, header.legs[-1].pace if header.legs else None)
    if header.status == "running":
        summary.warnings.insert(0, "This run is still going, or its process was killed.")
    recorded = header.summary.get("episodes") if isinstance(header.summary, dict) else None
    if isinstance(recorded, int) and summary.episodes + len(damaged) < recorded:
        missing = f"{EPISODES} has only {summary.episodes:,} of the {recorded:,} that the run recorded."
        summary.warnings.insert(0, missing)
    if damaged:
        summary.warnings.insert(
            0,
            f"{EPISODES} has {plural(len(damaged), 'damaged line')}, the first at byte {damaged[0]}, "
            "left out of these figures. Resume the run to play them again.",
        )
    return RunResult(summary, RecordedEpisodes(directory, damaged), directory)


def count_superseded(
    directory: Path, tally: Tally, is_done: Callable[[str, int], bool]
) -> Iterator[tuple[int, Episode]]:
    """Adds what superseded episodes cost to `tally`, and gives those that have not been done again yet."""
    for offset, line in read_lines(directory / SUPERSEDED):
        if (episode := parse_episode(line)) is None:
            continue
        carried, spent = _split_calls(episode)
        tally.add_spend(spent)
        if not is_done(episode.task_id, episode.sample):
            tally.expect(episode.task_id, episode.sample, carried)
            yield offset, episode


def _split_calls(episode: Episode) -> tuple[list[ModelCall], list[ModelCall]]:
    """A superseded record's calls: those that its successor will hold and count, and the rest.

    A successor takes over the steps of a whole play, and the journalled replies of an unfinished episode.
    """
    calls = list(episode.model_calls())
    whole_play = len(calls) - len(episode.calls) if episode.ending is not None else 0
    carried, spent = calls[:whole_play], list[ModelCall]()
    for call in calls[whole_play:]:
        (carried if call.journal and episode.is_unfinished else spent).append(call)
    return carried, spent
