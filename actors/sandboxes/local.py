"""The sandboxes that need no daemon: bubblewrap, and `none`, which is only a folder."""

import functools
import json
import marshal
import os
import re
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import anyio

from actors.hooks.loop import despite_task_cancel
from actors.sandboxes import server
from actors.sandboxes.base import WORKDIR, Sandbox
from actors.sandboxes.streams import receive, receive_all, socket_pair, unnamed_file
from actors.sandboxes.system import SYSTEM_PATH, hiding, is_in_system, outermost, own_python, system_arguments
from protocol.errors import SandboxError
from protocol.sandboxes import Command, CommandResult, SandboxSpec

_NOBODY = 65534
_STOP_SECONDS = 5.0
_HOME = "/home/user"
_FILES = {
    "/etc/passwd": f"user:x:{server.USER}:{server.USER}::{_HOME}:/bin/sh\n",
    "/etc/group": f"user:x:{server.USER}:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}
_ROOTS_CAPABILITIES = ("CAP_SETUID", "CAP_SETGID", "CAP_CHOWN", "CAP_SYS_RESOURCE", "CAP_DAC_READ_SEARCH")
"""The server needs these to give up root, and loses them in doing so."""
_LOAD_SERVER = "import marshal;c,s=marshal.loads(open(%d,'rb').read());exec(c);main(s)"


class _LocalSandbox(Sandbox):
    """Its commands are started by `server`, over a socket whose closing ends the sandbox."""

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._descriptors = ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._server_pid: int | None = None
        self._env = {"PATH": f"{Path(sys.executable).parent}:{SYSTEM_PATH}", "LANG": "C.UTF-8"}

    async def _start_server(
        self, wrapper: Sequence[str], settings: dict[str, Any], *passed: socket.socket
    ) -> None:
        self._control, theirs = self._socket_pair()
        settings = settings | {"packages": site.getsitepackages()}
        self._errors = self._descriptors.enter_context(unnamed_file())
        with theirs, unnamed_file(marshal.dumps((_server_code(), settings))) as program:
            self._process = subprocess.Popen(  # noqa: ASYNC220 - it does not wait.
                [*wrapper, sys.executable, "-I", "-S", "-X", "utf8", "-c", _LOAD_SERVER % program.fileno()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[each.fileno() for each in passed] + [program.fileno()],
                env={},
                cwd="/",
                start_new_session=True,
            )

    async def _until_ready(self) -> None:
        if not await receive(self._control):
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise SandboxError(f"the sandbox did not start: {said[:500] or 'it was killed'}")

    def _socket_pair(self) -> tuple[socket.socket, socket.socket]:
        ours, theirs = map(self._descriptors.enter_context, socket_pair())
        return ours, theirs

    async def execute(self, command: Command) -> CommandResult:
        fields: dict[str, Any] = {
            "argv": [*command.argv],
            "env": self._env | dict(command.env),
            "cwd": command.cwd or "",
        }
        fields |= {"max_output": command.max_output, "reserves_memory": command.reserves_memory}
        with unnamed_file(command.stdin) as stdin:
            answer = await self._submit(fields | {"is_attached": False}, stdin)
        content = bytearray()

        def take(chunk: bytes) -> None:
            content.extend(chunk)
            if len(content) > 2 * command.max_output + 2**10:
                raise SandboxError("the sandbox's server sent more than was asked for")

        with answer:
            with anyio.move_on_after(command.timeout) as limit:
                await receive_all(answer, take)
            if limit.cancelled_caught:
                with suppress(OSError), anyio.move_on_after(6 * _STOP_SECONDS):
                    answer.shutdown(socket.SHUT_WR)
                    await receive_all(answer, take)
        if not (head := re.match(rb"(\d+) ([01]) (\d+)\n", content)):
            raise SandboxError(
                "the sandbox ended in the middle of a command; the host may be short of memory"
            )
        middle = head.end() + int(head[3])
        outputs = bytes(content[head.end() : middle]), bytes(content[middle:])
        return CommandResult(int(head[1]), *outputs, limit.cancelled_caught, head[2] == b"1")

    async def run_python(self, source: str, stdin: str, seconds: float) -> CommandResult:
        """In a fork of the server, which saves the start of a second Python."""
        return await self.run([server.PYTHON, source], stdin=stdin, timeout=seconds)

    async def attach(self, argv: Sequence[str], stream: socket.socket) -> None:
        fields = {"argv": [*argv], "env": self._env, "cwd": "", "max_output": 0, "reserves_memory": False}
        (await self._submit(fields | {"is_attached": True}, stream)).close()

    async def _submit(self, command: dict[str, Any], stdin: IO[bytes] | socket.socket) -> socket.socket:
        """Returns the socket on which the result will come."""
        ours, theirs = socket_pair()
        with theirs, unnamed_file(marshal.dumps(command)) as request, ExitStack() as unless_sent:
            unless_sent.enter_context(ours)
            while True:
                try:
                    socket.send_fds(
                        self._control, [b"."], [each.fileno() for each in (request, stdin, theirs)]
                    )
                    break
                except BlockingIOError:
                    await anyio.sleep(0.001)
                except ConnectionError:
                    raise SandboxError("the sandbox has ended; the host may be short of memory") from None
            unless_sent.pop_all()
        return ours

    async def close(self) -> None:
        with self._descriptors:
            if self._process is None:
                return
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_WR)
            with anyio.move_on_after(_STOP_SECONDS, shield=True) as waiting:
                await despite_task_cancel(self._until_ended)
            if waiting.cancelled_caught:
                self._kill()
            self._process.wait()

    def _kill(self) -> None:
        assert self._process is not None
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self._server_pid or self._process.pid, signal.SIGKILL)
            self._process.kill()

    async def _until_ended(self) -> None:
        await receive_all(self._control)


class BubblewrapSandbox(_LocalSandbox):
    """New namespaces of every kind, on a root in memory, with the host's system read-only."""

    async def start(self) -> None:
        spec, is_root = self.spec, os.getuid() == 0
        workdir = spec.workdir or WORKDIR
        # Libraries would start a thread for each of the host's cores, and pass the limits.
        self._env |= {"HOME": _HOME, "OMP_NUM_THREADS": "1"}
        settings = {
            "is_isolated": True,
            "workdir": workdir,
            "folders": [workdir, _HOME, "/tmp", "/var/tmp", "/etc"],
            "files": _FILES,
            "memory": spec.memory_mb << 20,
            "disk": spec.disk_mb << 20,
            "processes": spec.processes if _counts_processes_by_namespace() else None,
        }
        (self._status, status), (info, their_info), (self._gate, gate) = (
            self._socket_pair() for _ in range(3)
        )
        arguments = [shutil.which("bwrap") or "bwrap", *_namespaces(spec), *_files(spec)]
        arguments += ["--json-status-fd", str(status.fileno()), "--info-fd", str(their_info.fileno())]
        arguments += _as_root(gate) if is_root else _as_user()
        with status, their_info, gate:
            await self._start_server(arguments, settings, status, their_info, *[gate] * is_root)
        described = bytearray()
        while not described.rstrip().endswith(b"}") and (chunk := await receive(info)):
            described += chunk
        if described:
            self._server_pid = json.loads(described)["child-pid"]
            if is_root:
                self._map_users()
        await self._until_ready()

    def _map_users(self) -> None:
        """bubblewrap maps one user. This maps root, who sets the sandbox up, and nobody, who uses it."""
        try:
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{self._server_pid}/{name}").write_text(f"0 0 1\n{server.USER} {_NOBODY} 1\n")
        except OSError as error:
            raise SandboxError(f"the sandbox cannot be given to the user nobody: {error.strerror}") from None
        self._gate.send(b".")

    @property
    def shares_loopback(self) -> bool:
        return self.spec.network

    async def _until_ended(self) -> None:
        self._gate.close()  # If it is still waiting for its users, it fails now.
        await receive_all(self._status)  # bubblewrap ends once every process inside has.


class NoSandbox(_LocalSandbox):
    """A temporary folder and a bare environment, which stop nothing. Only time and output are limited."""

    async def start(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="episode-")
        self._descriptors.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self._env |= {"HOME": self.folder}
        await self._start_server(
            [], {"is_isolated": False, "workdir": self.folder, "folders": [], "files": {}}
        )
        await self._until_ready()

    @property
    def shares_loopback(self) -> bool:
        return True


def _namespaces(spec: SandboxSpec) -> list[str]:
    arguments = ["--unshare-all", "--unshare-user", "--hostname", "sandbox", *["--share-net"] * spec.network]
    return [*arguments, "--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]


def _files(spec: SandboxSpec) -> list[str]:
    size = ["--size", str(spec.disk_mb << 20)]
    arguments = [
        *size,
        "--tmpfs",
        "/",
        *system_arguments(network=spec.network),
        "--proc",
        "/proc",
        "--dev",
        "/dev",
    ]
    arguments += [*size, "--perms", "1777", "--tmpfs", "/dev/shm", "--remount-ro", "/dev"]
    shown, binds = _showing(*(Path(path).absolute() for path in spec.mounts))
    arguments += binds
    for folder in {path for each in spec.hidden for path in (Path(each).absolute(), Path(each).resolve())}:
        if is_in_system(folder) or any(map(folder.is_relative_to, shown)):
            arguments += hiding(folder)
    return arguments


@functools.lru_cache(maxsize=64)
def _showing(*mounts: Path) -> tuple[list[Path], list[str]]:
    """The paths that are shown besides the system, and the arguments for them."""
    shown = [path for path in outermost([*own_python(), *mounts]) if not is_in_system(path)]
    # Made one by one, or else bubblewrap copies the host's permissions, which may shut the user out.
    folders = dict.fromkeys(parent for path in shown for parent in path.parents[-2::-1])
    arguments = [word for folder in folders for word in ("--dir", str(folder))]
    return shown, arguments + [word for path in shown for word in ("--ro-bind", str(path), str(path))]


def _as_user() -> list[str]:
    return ["--uid", str(server.USER), "--gid", str(server.USER), "--disable-userns"]


def _as_root(gate: socket.socket) -> list[str]:
    capabilities = (word for name in _ROOTS_CAPABILITIES for word in ("--cap-add", name))
    limits = "/proc/sys/user"  # Whoever opens these files gets those of their own namespace.
    return ["--userns-block-fd", str(gate.fileno()), *capabilities, "--bind", limits, limits]


def _counts_processes_by_namespace() -> bool:
    """Before Linux 5.14 the limit would count all of the user's processes on the host."""
    return [*map(int, re.findall(r"\d+", os.uname().release)[:2])] >= [5, 14]


@functools.cache
def _server_code() -> Any:
    """Compiled once, as compiling it in each sandbox would take a third of the time to start one."""
    return compile(Path(server.__file__).read_text(encoding="utf-8"), "sandbox server", "exec")
