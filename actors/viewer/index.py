"""An index of a run's episodes. It is built incrementally, so no request waits for a whole file."""

import math
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from actors.runs.files import EPISODES, Header, adapter, parse_episode, read_header
from actors.runs.reading import RunReader
from actors.runs.summary import Summary
from actors.viewer.outcomes import cause_of, outcome_of
from actors.viewer.previews import Preview
from protocol.errors import ConfigError
from protocol.json_data import dumps
from protocol.records import Episode

LABELS = ("native", "fallback", "guardrail", "invalid")
SLICE_SECONDS = 0.2
"""How long one request reads or formats before it answers with what it has."""
_MAX_CACHED_SEARCHES = 4
_MAX_CACHED_PREVIEWS = 500
_MAX_FIELDS = 100
_OPENING_BYTES = 256


class FileReplaced(ConfigError):
    """A run's records were replaced during a request. Asking again reads the new ones."""

    def __init__(self) -> None:
        super().__init__(f"{EPISODES} changed while it was being read; reload the page")


@dataclass(frozen=True, slots=True)
class Row:
    """What is kept in memory of one episode. `labels` counts its own steps, in the order of `LABELS`."""

    task_index: int
    sample: int
    task_id: str
    outcome: str
    cause: str | None
    reward: float | None
    labels: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, episode: Episode, offset: int = 0) -> "Row":
        own = (step for step in episode.steps if not step.inherited)
        counts = Counter(step.source if step.invalid is None else "invalid" for step in own)
        cause = cause_of(episode)
        return cls(
            episode.task_index,
            episode.sample,
            episode.task_id,
            outcome_of(episode),
            cause and sys.intern(cause),
            episode.reward,
            tuple(counts[label] for label in LABELS),
            offset,
        )


@dataclass(slots=True)
class Search:
    """A text search in progress: the offsets of the matching episodes among the first `searched` rows."""

    searched: int = 0
    found: set[int] = field(default_factory=set)


class RunIndex:
    """The rows read so far from one run. Its methods block, and are not thread-safe.

    Without `keeps_rows` it only follows the run's summary, in memory that does not grow.
    """

    def __init__(self, directory: Path, *, keeps_rows: bool = True) -> None:
        self.directory = directory
        self._keeps_rows = keeps_rows
        self._reader = RunReader(directory)
        self._path = self._reader.path
        self._identity: object = None
        self._restart()

    @property
    def header(self) -> Header:
        return self._reader.header

    def _restart(self) -> None:
        self.rows: list[Row] = []
        self.fields: dict[str, None] = {}
        """The names in the tasks' metadata, in the order first seen."""
        self.fraction_read = 0.0
        self._reports_success, self._is_binary = False, True
        self._searches: dict[str, Search] = {}
        self._previews: dict[int, Preview] = {}
        self._reader.rewind()

    def advance(self, seconds: float = math.inf) -> None:
        """Reads more episodes, for about `seconds` at most. It starts over if the file was replaced."""
        self._reader.header = read_header(self.directory)
        identity, size = self._look_at_file()
        if identity != self._identity or size < self._reader.position:
            self._identity = identity
            self._restart()
        self.fraction_read = self._read_until(time.monotonic() + seconds, size)
        if size >= _OPENING_BYTES and self._look_at_file()[0] != identity:
            raise FileReplaced

    def _look_at_file(self) -> tuple[object, int]:
        """What tells the file from one that replaces it, as a resume or a feed does; and its size."""
        leg = self.header.id, len(self.header.legs)
        try:
            with self._path.open("rb") as file:
                stat = os.fstat(file.fileno())
                # The inode is not enough, because the system gives a freed one to the next new file.
                return (leg, stat.st_ino, file.read(_OPENING_BYTES)), stat.st_size
        except FileNotFoundError:
            return leg, 0

    def _read_until(self, deadline: float, size: int) -> float:
        for offset, episode in self._reader.read_on():
            if self._keeps_rows:
                self._add(episode, offset)
            if time.monotonic() > deadline and self._reader.position < size:
                return self._reader.position / size
        return 1.0

    def _add(self, episode: Episode, offset: int) -> None:
        self.rows.append(Row.of(episode, offset))
        if episode.reward is not None:
            self._reports_success |= episode.success is not None
            self._is_binary &= episode.reward in (0, 1)
        if episode.task.metadata and len(self.fields) < _MAX_FIELDS:
            self.fields |= dict.fromkeys(episode.task.metadata)

    def outcome(self, row: Row) -> str:
        """The row's outcome within its run, so that the counts agree with the summary's success rate."""
        if row.outcome != "scored":
            return row.outcome
        if self._reports_success:
            return "no success"
        return f"reward {row.reward:.0f}" if self._is_binary else "scored"

    def cause(self, row: Row) -> str | None:
        """Why the episode was lost. None if it was won, or if nothing says that it was lost."""
        outcome = self.outcome(row)
        if outcome in ("no success", "reward 0"):
            return row.cause or "Played to the end, and lost"
        return None if outcome == "reward 1" else row.cause

    def summary(self) -> Summary:
        """The summary of the records. Until all are read, the one in `run.json` is used if it exists."""
        if self.fraction_read < 1 and (written := header_summary(self.header)):
            return written
        summary = self._reader.summary()
        if self.fraction_read < 1:
            summary.warnings.insert(0, "These figures cover only the episodes that have been read so far.")
        return summary

    def episode(self, row: Row, *, with_images: bool = True) -> Episode:
        with self._path.open("rb") as file:
            episode = parse_episode(_line_of(row, file), self.directory if with_images else None)
        if episode is None or (episode.task_id, episode.sample) != (row.task_id, row.sample):
            self._identity = None
            raise FileReplaced
        return episode

    def preview(self, row: Row) -> Preview:
        """The row's columns of text. They are cached, as a live page asks for the same ones every second."""
        if row.offset not in self._previews:
            if len(self._previews) == _MAX_CACHED_PREVIEWS:
                del self._previews[next(iter(self._previews))]
            self._previews[row.offset] = Preview.of(self.episode(row, with_images=False))
        return self._previews[row.offset]

    def search(self, text: str, seconds: float) -> Search:
        """Continues a case-insensitive search for `text` in every value, for about `seconds` at most."""
        text = caseless(text)
        self._searches[text] = search = self._searches.pop(text, Search())
        if len(self._searches) > _MAX_CACHED_SEARCHES:
            del self._searches[next(iter(self._searches))]
        if search.searched == len(self.rows):
            return search
        as_written, deadline = caseless(dumps(text)[1:-1].decode()), time.monotonic() + seconds
        with self._path.open("rb") as file:
            for row in self.rows[search.searched :]:
                line = _line_of(row, file).decode(errors="replace")
                may_match = as_written in caseless(line) or "\\u" in line
                if may_match and any(text in caseless(each) for each in _texts_of_line(line)):
                    search.found.add(row.offset)
                search.searched += 1
                if time.monotonic() > deadline:
                    break
        return search


def header_summary(header: Header) -> Summary | None:
    """The summary stored in `run.json`, or None if it is missing or invalid."""
    try:
        summary: Summary = adapter(Summary).validate_python(header.summary)
    except ValueError:
        return None
    return summary


def caseless(text: str) -> str:
    """Like `casefold`, which JavaScript lacks. A report's search does the same, and so finds the same."""
    return text.lower().upper()


def texts_in(value: Any) -> Iterator[str]:
    """Yields the string values in JSON data. Keys are skipped, or `error` would match every record."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def _texts_of_line(line: str) -> Iterator[str]:
    try:
        return texts_in(orjson.loads(line))
    except ValueError:
        raise FileReplaced from None


def _line_of(row: Row, file: BinaryIO) -> bytes:
    file.seek(row.offset)
    return file.readline()
