"""The runs under one directory. No name and no link leads out of it, and nothing in it is written."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from actors.runs.files import EPISODES, HEADER, LOAD, SUPERSEDED
from actors.viewer.index import RunIndex
from protocol.errors import ConfigError

MAX_DEPTH = 4
_KEPT_INDEXES = 4


class NotFound(ConfigError):
    """There is no such run, episode or match."""


class Library:
    """A run's name is its path from `root`, and `.` if `root` is itself a run. Its methods block."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.realpath(root))
        self._indexes: dict[Path, tuple[threading.Lock, RunIndex]] = {}
        self._table_lock = threading.Lock()

    def names(self) -> list[str]:
        """The most recently begun or ended first."""
        changed = {}
        for folder, folders, files in os.walk(self.root):
            place = Path(folder).relative_to(self.root)
            if HEADER in files:
                with suppress(NotFound, OSError):
                    changed[str(place)] = (self.directory(str(place)) / HEADER).stat().st_mtime
            goes_deeper = HEADER not in files and len(place.parts) < MAX_DEPTH
            folders[:] = [name for name in folders if goes_deeper and not name.startswith(".")]
        return sorted(changed, key=lambda name: (changed[name], name), reverse=True)

    def directory(self, name: str) -> Path:
        with suppress(OSError, ValueError, RuntimeError):  # A name too long, a null byte, a loop of links.
            directory = (self.root / name).resolve()
            read = [directory, *(directory / file for file in (HEADER, EPISODES, SUPERSEDED, LOAD))]
            is_inside = all(path.resolve().is_relative_to(self.root) for path in read)
            if is_inside and not Path(name).is_absolute() and (directory / HEADER).is_file():
                return directory
        raise NotFound("there is no such run in the directory that is being served")

    @contextmanager
    def index(self, name: str) -> Iterator[RunIndex]:
        """The caller has it to itself for the block."""
        directory = self.directory(name)
        with self._table_lock:
            entry = self._indexes.pop(directory, None) or (threading.Lock(), RunIndex(directory))
            self._indexes[directory] = lock, index = entry
            if len(self._indexes) > _KEPT_INDEXES:
                del self._indexes[next(iter(self._indexes))]
        with lock:
            yield index
