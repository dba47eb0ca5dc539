"""How a run stands: its total, what it is waiting for, and whether its process is still there."""

import fcntl
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from actors.runs.files import EPISODES, HEADER, LOAD, Header, read_header
from actors.runs.load import LoadSample, pause_after

_GRACE_SECONDS = 2.0
_MAX_REMEMBERED = 10_000
_found_unlocked: set[tuple[Path, float]] = set()
"""Each run's directory, with the start of its leg."""


@dataclass(frozen=True, slots=True)
class Progress:
    status: str
    """The run's own, or else `waiting` in an outage, `dead` once it is killed, or for a feed, `closed`."""
    expected: int | None
    """How many episodes the whole run has, if that was recorded."""
    waiting: Sequence[str] = ()
    last_written: float | None = None
    """For a dead run, in Unix seconds."""


def progress_of(directory: Path, header: Header, load: Sequence[LoadSample]) -> Progress:
    recorded = header.legs[-1].options.get("expected_episodes") if header.legs else None
    expected = recorded if isinstance(recorded, int) else None
    if header.status == "interrupted" and header.settings.get("feed"):  # A feed has no end of its own.
        return Progress("closed", expected)
    if header.status != "running" or not header.legs:
        return Progress(header.status, expected)
    files = (directory / name for name in (HEADER, EPISODES, LOAD))
    last_written = max(path.stat().st_mtime for path in files if path.exists())
    if _has_died(directory, header.legs[-1].started, last_written):
        return Progress("dead", expected, last_written=last_written)
    waiting = load[-1].waiting if load and load[-1].leg == len(header.legs) - 1 else ()
    return Progress("waiting" if waiting else "running", expected, waiting)


def _has_died(directory: Path, leg_started: float, last_written: float) -> bool:
    """A free lock alone proves nothing, as a network file system may not show another machine's."""
    next_sample = last_written + pause_after(last_written - leg_started)
    if time.time() < next_sample + _GRACE_SECONDS:
        return False
    # Testing the lock holds it for an instant, in which a resume would be refused. So it is done only once.
    if (directory, leg_started) not in _found_unlocked:
        if _is_locked(directory) or read_header(directory).status != "running":
            return False
        if len(_found_unlocked) < _MAX_REMEMBERED:
            _found_unlocked.add((directory, leg_started))
    return True


def _is_locked(directory: Path) -> bool:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False
