"""Read-only access to the runs and suites under one directory. No name can lead out of it."""

import copy
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from actors.analysis.results import RunResults
from actors.analysis.suite_table import TABLE
from actors.runs.files import EPISODES, FEED, HEADER, LOAD, SUPERSEDED
from actors.viewer.index import RunIndex
from protocol.errors import ConfigError

MAX_DEPTH = 4
_MAX_CACHED_INDEXES = 4
_MAX_CACHED_TOTALS = 200
_MAX_CACHED_RESULTS = 4
_QUICK_SECONDS = 0.2
_REST_FACTOR = 10

T = TypeVar("T")


class NotFound(ConfigError):
    """There is no such run, suite or episode."""


class _RecentlyUsed(Generic[T]):
    """Keeps the `size` values that were used last. Each is used by one thread at a time."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[Hashable, tuple[threading.Lock, T]] = {}
        self._table_lock = threading.Lock()

    @contextmanager
    def use(self, key: Hashable, make: Callable[[], T]) -> Iterator[T]:
        with self._table_lock:
            entry = self._entries.pop(key) if key in self._entries else (threading.Lock(), make())
            self._entries[key] = lock, value = entry
            if len(self._entries) > self._size:
                del self._entries[next(iter(self._entries))]
        with lock:
            yield value


@dataclass(slots=True)
class _ReadResults:
    results: RunResults | None = None
    version: object = None
    keep_until: float = 0.0


class RunStore:
    """Finds runs and suites, and caches what was read of the most recent ones. Its methods block.

    A name is a path from `root`, or `.` for `root` itself. Only with `follows_links`, which is for a user's
    own command and never for a server, may a symlink lead out of it.
    """

    def __init__(self, root: Path, *, follows_links: bool = False) -> None:
        self._follows_links = follows_links
        self.root = Path(os.path.realpath(root))
        self._indexes = _RecentlyUsed[RunIndex](_MAX_CACHED_INDEXES)
        self._totals = _RecentlyUsed[RunIndex](_MAX_CACHED_TOTALS)
        self._results = _RecentlyUsed[_ReadResults](_MAX_CACHED_RESULTS)

    def find(self) -> tuple[list[str], list[str]]:
        """The names of all runs and of all suites, the most recently started or ended first."""
        runs, suites = dict[str, float](), dict[str, float]()
        for folder, folders, files in os.walk(self.root):
            relative = Path(folder).relative_to(self.root)
            name = str(relative)
            with suppress(NotFound, OSError):
                if HEADER in files:
                    runs[name] = (self.directory(name) / HEADER).stat().st_mtime
                elif TABLE in files:
                    suites[name] = (self.suite_directory(name) / TABLE).stat().st_mtime
            goes_deeper = HEADER not in files and len(relative.parts) < MAX_DEPTH
            folders[:] = [each for each in folders if goes_deeper and not each.startswith(".")]
        return _newest_first(runs), _newest_first(suites)

    def title(self, name: str) -> str:
        return self.root.name if name == "." else name

    def directory(self, name: str) -> Path:
        """The run's directory. Raises NotFound if it, or any file that is read, lies outside `root`."""
        return self._inside(name, "run", HEADER, EPISODES, SUPERSEDED, LOAD, FEED)

    def suite_directory(self, name: str) -> Path:
        return self._inside(name, "suite", TABLE)

    def _inside(self, name: str, kind: str, required: str, *optional: str) -> Path:
        with suppress(OSError, ValueError, RuntimeError):  # A name too long, a null byte, a loop of links.
            directory = (self.root / name).resolve()
            read = [directory, *(directory / file for file in (required, *optional))]
            if self._follows_links:
                is_inside = ".." not in Path(name).parts
            else:
                is_inside = all(path.resolve().is_relative_to(self.root) for path in read)
            if is_inside and not Path(name).is_absolute() and (directory / required).is_file():
                return directory
        raise NotFound(f"there is no such {kind} in the directory that is being served")

    @contextmanager
    def index(self, name: str) -> Iterator[RunIndex]:
        """Yields the run's index, locked for the length of the block."""
        directory = self.directory(name)
        with self._indexes.use(directory, lambda: RunIndex(directory)) as index:
            yield index

    @contextmanager
    def totals(self, name: str) -> Iterator[RunIndex]:
        """Like `index`, for one that keeps no rows, so that a list can follow many runs."""
        directory = self.directory(name)
        with self._totals.use(directory, lambda: RunIndex(directory, keeps_rows=False)) as index:
            yield index

    def results(self, name: str, by: str | None, called: str = "the run") -> RunResults:
        """The run's rewards by task, as the command line reads them. Messages refer to it as `called`."""
        directory = self.directory(name)
        with self._results.use((directory, by), _ReadResults) as read:
            version, began = _version_of(directory), time.monotonic()
            if read.results is None or (version != read.version and began >= read.keep_until):
                read.results, read.version = RunResults(called, directory, by), version
                # They are read whole, so a large run that is growing must not be read over and over.
                took = time.monotonic() - began
                read.keep_until = began + _REST_FACTOR * took if took > _QUICK_SECONDS else 0.0
            results = copy.copy(read.results)
        results.name = called
        return results


def _newest_first(changed: dict[str, float]) -> list[str]:
    return sorted(changed, key=lambda name: (changed[name], name), reverse=True)


def _version_of(directory: Path) -> object:
    stats = (path.stat() for path in (directory / HEADER, directory / EPISODES) if path.exists())
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]
