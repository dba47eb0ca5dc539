"""Runs one program, and kills all that it started once it ends, the engine says so, or the engine dies.

It is a process of its own, as nothing in the engine can act after `kill -9`. It is run as a script, with
only the standard library. Its argument names a JSON file with the launch, and its standard input is a socket
to the engine, on which it reports `pid N`, and then `status N` or `errno N`.
"""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_ENGINE = 0
_PR_SET_CHILD_SUBREAPER = 36


def main(launch_file: Path) -> None:
    launch = json.loads(launch_file.read_bytes())
    launch_file.unlink()
    woken = _wake_on_signals()
    _adopt_orphans()
    try:
        with Path(launch["stdin"]).open("rb") as stdin:
            program = subprocess.Popen(
                launch["argv"], cwd=launch["cwd"], env=launch["env"], stdin=stdin, start_new_session=True
            )
    except OSError as error:
        _report("errno", error.errno or 0)
        return
    _report("pid", program.pid)
    status = _wait(program.pid, woken, launch["engine"])
    _kill_all(program.pid)
    if status is not None:
        _report("status", status)
    elif not _engine_asked():
        remove_folder(launch_file.parent)
    os._exit(0)  # `program` was reaped behind its back, and would complain.


def _wake_on_signals() -> int:
    """Returns a descriptor from which the number of each signal can be read."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    return reader


def _adopt_orphans() -> None:
    """Agents start their tools in new process groups. Linux can make those ours when their parents die."""
    with suppress(ImportError, AttributeError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _wait(program: int, woken: int, engine: int) -> int | None:
    """The program's exit status, or None if it is to be stopped."""
    while os.getppid() == engine:  # A fork of the engine may hold its socket open after its death.
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == program:
                return os.waitstatus_to_exitcode(ended[1])
        ready = select.select([_ENGINE, woken], [], [], 1.0)[0]
        if _ENGINE in ready:
            break
        if ready and (others := set(os.read(woken, 4096)) - {signal.SIGCHLD}):
            return -min(others)
    return None


def _kill_all(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    with suppress(ChildProcessError):  # No child is left.
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for child in _children():
                    with suppress(ProcessLookupError, PermissionError):
                        os.kill(child, signal.SIGKILL)
                os.waitpid(-1, 0)


def _children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.name))
    return found


def _engine_asked() -> bool:
    """Whether the engine sent a byte to stop the program. One that died has sent none."""
    with suppress(OSError):
        return bool(select.select([_ENGINE], [], [], 0)[0] and os.read(_ENGINE, 1))
    return False


def _report(name: str, number: int) -> None:
    with suppress(OSError):
        os.write(_ENGINE, f"{name} {number}\n".encode())


def remove_folder(folder: Path) -> None:
    """Removes what it can, including the read-only folders that some tools make."""
    import shutil

    shutil.rmtree(folder, ignore_errors=True)
    if folder.is_dir() and not folder.is_symlink():
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                with suppress(OSError):
                    if not path.is_symlink():
                        path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
