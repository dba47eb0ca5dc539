"""A shell that is kept open in a container, since each `exec` of the engine's own takes up to half a second.

It runs one command at a time. The command writes straight to the shell's outputs, and the shell adds lines
`MARK NAME VALUE`, with a random mark, to say how far it has got.
"""

import re
import secrets
import shlex
import socket
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress

import anyio

from actors.sandboxes.server import Capture
from actors.sandboxes.streams import receive, send_all, socket_pair
from protocol.sandboxes import Command

_SET_UP = "SETSID=$(command -v setsid)\n"
_LONGEST_LINE = 64


class Shell:
    """`argv` starts `sh` in the container."""

    def __init__(self, argv: Sequence[str]) -> None:
        (self._stdio, stdio), (self._stderr, stderr) = socket_pair(), socket_pair()
        with stdio, stderr:
            self.process = subprocess.Popen(
                argv,
                stdin=stdio.fileno(),
                stdout=stdio.fileno(),
                stderr=stderr.fileno(),
                start_new_session=True,
            )
        self.streams = (self._stdio, self._stderr)
        self.said: dict[str, int] = {}
        """The marked lines of the latest command: `pid`, `status`, and `end` once it is over."""
        self._stdio.send(_SET_UP.encode())

    async def run(self, command: Command, stdout: Capture, stderr: Capture) -> None:
        """Returns when the command is over, or else when the shell is."""
        mark, self.said = secrets.token_hex(12), {}
        is_listening = anyio.Event()

        def take_line(name: str, value: int) -> bool:
            self.said[name] = value
            is_listening.set()
            return name == "end"

        async def write() -> None:
            with suppress(ConnectionError):
                await send_all(self._stdio, _script(command, mark).encode())
                await is_listening.wait()  # Or else the shell would read ahead, into the command's input.
                await send_all(self._stdio, command.stdin)

        async with anyio.create_task_group() as writing:
            writing.start_soon(write)
            async with anyio.create_task_group() as reading:
                reading.start_soon(_read, self._stdio, mark, stdout, take_line)
                reading.start_soon(_read, self._stderr, mark, stderr, lambda name, value: True)
            writing.cancel_scope.cancel()

    async def has_left_processes(self) -> bool:
        """Whether the latest command has left some in the background, which would write into the next one."""
        mark, statuses = secrets.token_hex(12), list[int]()

        def take_line(name: str, value: int) -> bool:
            statuses.append(value)
            return True

        with suppress(ConnectionError):
            line = f"kill -0 -{self.said['pid']} 2>/dev/null; echo {mark} status $?\n"
            await send_all(self._stdio, line.encode())
            await _read(self._stdio, mark, Capture(0), take_line)
        return statuses != [1]

    def close(self) -> None:
        for stream in self.streams:
            stream.close()
        self.process.kill()
        self.process.wait()


def _script(command: Command, mark: str) -> str:
    exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in command.env.items())
    # In a process group of its own, so that it can be killed with all that it has started.
    inner = f'echo {mark} pid $$; cd -- "$1" || exit 127; shift; exec "$@"'
    words = shlex.join(["/bin/sh", "-c", inner, "sh", command.cwd or ".", *command.argv])
    # The shell's own words, such as "Killed", are not the command's.
    run = f"{{ ({exports}exec $SETSID {words} 2>&3 3>&-); echo {mark} status $?; }} 3>&2 2>/dev/null"
    if command.stdin:  # What the command leaves unread must not be taken for the shell's next line.
        run = f"head -c {len(command.stdin)} | {{ {run}; cat >/dev/null; }}"
    else:
        run = f"{{ {run}; }} </dev/null"
    return f"echo {mark} ready 0; {run}; echo {mark} end 0; echo {mark} end 0 >&2\n"


async def _read(
    stream: socket.socket, mark: str, output: Capture, take_line: Callable[[str, int], bool]
) -> None:
    """Reads until the stream ends, or `take_line` returns True for a marked line."""
    marked, pending = re.compile(rb"%b (\w+) (\d+)\n" % mark.encode()), b""
    try:
        while chunk := await receive(stream):
            pending += chunk
            while line := marked.search(pending):
                output.add(pending[: line.start()])
                pending = pending[line.end() :]
                if take_line(line[1].decode(), int(line[2])):
                    pending = b""
                    return
            output.add(pending[:-_LONGEST_LINE])
            pending = pending[-_LONGEST_LINE:]
    finally:
        output.add(pending)
