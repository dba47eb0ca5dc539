"""The one writer of a run directory. Every method blocks, so the recorder calls them on a thread."""

import fcntl
import os
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from actors.runs.files import EPISODES, HEADER, JOURNAL, LOAD, Header, Leg, read_header, sync, writing_header
from actors.runs.images import with_references
from actors.runs.load import LoadSample
from actors.runs.settings import changes, without_secrets
from actors.runs.summary import Summary
from protocol import __version__
from protocol.errors import ConfigError
from protocol.json_data import dumps


class RunWriter:
    """Holds the directory's lock from `claim` until `close`. The system frees it if the process dies."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._held = ExitStack()
        self._header: Header
        self._episodes: BinaryIO
        self._spare: BinaryIO

    def claim(self, run_id: str, settings: dict[str, Any], *, resume: bool) -> Header:
        """Locks the directory, and checks that writing to it can destroy nothing."""
        directory = self.directory
        if directory.exists() and not directory.is_dir():
            raise ConfigError(f"{directory} is a file; a run needs a new directory (--out)")
        directory.mkdir(parents=True, exist_ok=True)
        self._lock()
        if (directory / HEADER).exists():
            if not resume:
                raise ConfigError(
                    f"{directory} already holds a run; continue it with resume=True (--resume), "
                    "or name a new directory"
                )
            self._header = read_header(directory)
            # An earlier release hid fewer names, so its run may hold a value that is hidden now.
            if changed := list(changes(without_secrets(self._header.settings), settings)):
                raise ConfigError(
                    f"cannot resume {directory}: {'; '.join(changed)}. "
                    "Restore the settings, or name a new directory (--out); with --reuse, a run or a suite "
                    "takes over what is unchanged"
                )
        elif any(entry.name not in (f".{HEADER}.new", f".{JOURNAL}.new") for entry in directory.iterdir()):
            raise ConfigError(f"{directory} is not empty and holds no run; name a new directory (--out)")
        else:
            self._header = Header(id=run_id, settings=settings, versions=_versions())
        return self._header

    @property
    def header(self) -> Header:
        return self._header

    @contextmanager
    def beginning(self, options: dict[str, Any]) -> Iterator[None]:
        """Adds a leg to the header and opens the records, unless the block raises."""
        header = self._header
        header.status, header.stopped_because, header.summary = "running", None, None
        header.legs.append(Leg(time.time(), _versions(), options))
        # Held back for the last write of run.json, which must work even if sockets took every descriptor.
        self._spare = self._held.enter_context(Path(os.devnull).open("rb"))  # noqa: SIM115
        with writing_header(self.directory, header):
            yield
        self._episodes = (self.directory / EPISODES).open("ab", buffering=0)
        self._held.callback(lambda: self._episodes.close())

    def reopen_episodes(self) -> None:
        """Call it after the file has been replaced."""
        replaced, self._episodes = self._episodes, (self.directory / EPISODES).open("ab", buffering=0)
        replaced.close()

    def append(self, lines: bytes) -> None:
        """Once this returns, the lines outlive the process. If it raises, none of them was written."""
        lines = with_references(lines, self.directory)
        size, remaining = self._episodes.seek(0, os.SEEK_END), memoryview(lines)
        try:
            while remaining:
                remaining = remaining[self._episodes.write(remaining) :]
        except OSError:
            self._episodes.truncate(size)
            raise

    def note_load(
        self, seconds: float, active: dict[str, int], queued: dict[str, int], waiting: list[str]
    ) -> None:
        sample = LoadSample(len(self._header.legs) - 1, round(seconds, 3), active, queued, tuple(waiting))
        # A gap in a chart is no reason to stop a run.
        with suppress(OSError), (self.directory / LOAD).open("ab") as file:
            file.write(dumps(sample) + b"\n")

    def finish(self, summary: Summary, stopped_because: str | None) -> None:
        sync(self._episodes)
        self._spare.close()
        header = self._header
        header.status, header.stopped_because, header.summary = summary.status, stopped_because, summary
        header.legs[-1].pace = summary.pace
        with writing_header(self.directory, header):
            pass

    def close(self) -> None:
        self._held.close()

    def _lock(self) -> None:
        descriptor = os.open(self.directory, os.O_RDONLY)
        self._held.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"another run is writing to {self.directory}; wait for it to end, or name another directory"
            ) from None
        # A child that an environment forked shares the descriptor, so closing ours would not be enough.
        self._held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)


def _versions() -> dict[str, str]:
    return {"episode-actors": __version__, "python": platform.python_version()}
