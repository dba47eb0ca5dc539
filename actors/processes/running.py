"""Running a program under its supervisor, and keeping the end of its output."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

from actors.hooks.loop import despite_task_cancel
from actors.processes import supervisor

MAX_OUTPUT_BYTES = 2**20
_STOP_SECONDS = 5.0
_CHUNK = 2**16


@dataclass(frozen=True, slots=True)
class Launch:
    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: str
    stdin: str = os.devnull


class Output:
    """The last `MAX_OUTPUT_BYTES` that were written to a descriptor."""

    def __init__(self) -> None:
        self.was_cut = False
        self._content = bytearray()

    def text(self) -> str:
        return self._content.decode(errors="replace")

    async def read_to_end(self, descriptor: int) -> None:
        while True:
            await anyio.wait_readable(descriptor)
            if self._read(descriptor) == b"":
                return

    def read_what_is_there(self, descriptor: int) -> None:
        for _ in range(MAX_OUTPUT_BYTES // _CHUNK):  # A process that escaped may write for ever.
            if not self._read(descriptor):
                return

    def _read(self, descriptor: int) -> bytes | None:
        try:
            chunk = os.read(descriptor, _CHUNK)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            return b""
        self._content += chunk
        if len(self._content) > MAX_OUTPUT_BYTES:
            del self._content[:-MAX_OUTPUT_BYTES]
            self.was_cut = True
        return chunk


class Process:
    """One run of a program. Its output and status can be read however `run` ends."""

    def __init__(self) -> None:
        self.stdout, self.stderr, self._reports = Output(), Output(), Output()
        self.exit_status: int | None = None
        """Negative for a signal. None if it was stopped."""

    async def run(self, launch: Launch, folder: Path) -> None:
        """Returns once the program has ended, and all that it started is killed. Cancelling kills it too.

        Raises OSError if it cannot be started. The supervisor removes `folder` if this process dies.
        """
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                child = _start_supervisor(launch, folder, theirs)
            assert child.stdout is not None
            assert child.stderr is not None
            outputs = {child.stdout.fileno(): self.stdout, child.stderr.fileno(): self.stderr}
            with child.stdout, child.stderr:
                try:
                    await self._read_until_it_ends(ours, outputs)
                finally:
                    await self._stop(child, ours)
                    for descriptor, output in outputs.items():
                        output.read_what_is_there(descriptor)
        if (errno := self._reported("errno")) is not None:
            raise OSError(errno, os.strerror(errno), launch.argv[0])
        self.exit_status = self._reported("status")
        if self.exit_status is None:  # The supervisor itself was killed.
            self.exit_status = child.returncode or -signal.SIGKILL

    async def _read_until_it_ends(self, reports: socket.socket, outputs: Mapping[int, Output]) -> None:
        for descriptor in (reports.fileno(), *outputs):
            os.set_blocking(descriptor, False)
        async with anyio.create_task_group() as readers:
            for descriptor, output in outputs.items():
                readers.start_soon(output.read_to_end, descriptor)
            await self._reports.read_to_end(reports.fileno())
            readers.cancel_scope.cancel()

    async def _stop(self, child: "subprocess.Popen[bytes]", reports: socket.socket) -> None:
        with suppress(OSError):
            reports.send(b".")
        with anyio.move_on_after(_STOP_SECONDS, shield=True) as waiting:
            await despite_task_cancel(lambda: self._reports.read_to_end(reports.fileno()))
        if waiting.cancelled_caught:
            child.kill()
        if child.wait() != 0 and (group := self._reported("pid")):
            with suppress(OSError):
                os.killpg(group, signal.SIGKILL)

    def _reported(self, name: str) -> int | None:
        words = self._reports.text().split()
        return int(words[words.index(name) + 1]) if name in words else None


def _start_supervisor(launch: Launch, folder: Path, reports: socket.socket) -> "subprocess.Popen[bytes]":
    fields = {"argv": launch.argv, "env": dict(launch.env), "cwd": launch.cwd, "stdin": launch.stdin}
    (path := folder / "launch.json").write_text(json.dumps(fields | {"engine": os.getpid()}))
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-X", "utf8", supervisor.__file__, str(path)],
        env={name: value for name, value in os.environ.items() if name.endswith("LD_LIBRARY_PATH")},
        stdin=reports.fileno(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # So that Ctrl-C, or a kill of the engine's group, leaves it to clear up.
    )
