"""A sandbox in a Docker or Podman container."""

import os
import select
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import anyio

from actors.hooks.loop import despite_task_cancel
from actors.hooks.threads import run_in_thread
from actors.sandboxes.base import CANNOT_RUN, KILLED, OWN_PATH, WORKDIR, Sandbox
from actors.sandboxes.images import Engine
from actors.sandboxes.server import Capture
from actors.sandboxes.shells import Shell
from actors.sandboxes.streams import receive, receive_all, socket_pair
from actors.sandboxes.system import is_in_system, outermost
from protocol.errors import ConfigError, SandboxError
from protocol.sandboxes import Command, CommandResult, SandboxSpec

_READY = b"the sandbox is ready"
_HAS_KILLED = b"the sandbox has killed its processes"
_STOP_SECONDS = 5.0
_MAX_BUSY_SHELLS = 8
"""Those that are kept only because processes in the background write to them."""
_TICK = 0.25
_MEASURE_SECONDS = 30.0


class ContainerSandbox(Sandbox):
    """The container's own command is a shell that reads from this process, and so ends when this does.

    That shell only ever kills. It starts nothing, as it would exit if the limit on processes were reached.
    """

    def __init__(self, spec: SandboxSpec, engine: Engine, *, may_fetch: bool) -> None:
        super().__init__(spec)
        self._engine, self._may_fetch = engine, may_fetch
        self._name, self._labels = engine.naming()
        self._main: subprocess.Popen[bytes] | None = None
        self._idle: defaultdict[str | None, list[Shell]] = defaultdict(list)
        self._busy: list[Shell] = []
        self._attached: list[subprocess.Popen[bytes]] = []
        self._disk = _DiskUse(engine, self._name, spec.disk_mb << 20)
        self._kills = 0
        """How many of the disk's excesses the container has answered by killing its processes."""
        self._is_closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="episode-actors container", daemon=True)

    async def require_image(self) -> None:
        """Raises ConfigError if it has an image that is not here and may not be pulled."""
        if self.spec.dockerfile is None and not self._may_fetch:
            try:
                await self._engine.image_for(self.spec, may_fetch=False)
            except SandboxError as error:
                raise ConfigError(str(error)) from None

    async def start(self) -> None:
        image = await self._engine.image_for(self.spec, may_fetch=self._may_fetch)
        self._control, theirs = socket_pair()
        with theirs:
            argv = [self._engine.program, "run", *self._labels, *self._arguments(), image, "sh"]
            self._main = _start(argv, theirs)
        self._workdir = self.spec.workdir or (None if self.spec.has_image else WORKDIR)
        self._tell(f"echo {_READY.decode()}")
        said = b""
        while _READY not in said:
            if not (chunk := await receive(self._control)):
                cause = (
                    said.decode(errors="replace").strip()[-500:] or "its ENTRYPOINT must run its arguments"
                )
                raise SandboxError(f"the container of {image} did not start: {cause}")
            said = said[-2000:] + chunk
        self._watcher.start()
        await self._make_workdir()

    async def _make_workdir(self) -> None:
        """Docker would make it for root alone, and Podman not at all. It also shows that commands work."""
        workdir, self._workdir = self._workdir, None
        script = '[ -d "$1" ] || mkdir -p -m 777 "$1"; command -v head cat >/dev/null'
        made = await self.run(["/bin/sh", "-c", OWN_PATH + script, "sh", workdir or "."], user="0")
        self._workdir = workdir
        if made.exit_status:
            raise SandboxError(
                f"the image cannot run commands; it needs sh, cat and head: {made.stderr[-300:]}"
            )

    def _arguments(self) -> Iterator[str]:
        spec = self.spec
        yield from ("--rm", "--interactive", "--pull=never", "--log-driver=none", "--hostname=sandbox")
        yield from (f"--memory={spec.memory_mb}m", f"--memory-swap={spec.memory_mb}m")
        yield from (f"--pids-limit={spec.processes}", "--security-opt=no-new-privileges")
        if not spec.network:
            yield "--network=none"
        if spec.cpus:
            yield f"--cpus={min(spec.cpus, os.cpu_count() or 1)}"
        if self._engine.is_podman:
            yield "--http-proxy=false"
        else:  # Docker adds the proxies of its own settings, unless they are given.
            names = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
            yield from (f"--env={each}=" for name in names for each in (name, name.upper()))
        shown = outermost([Path(each).absolute() for each in spec.mounts])
        for path in shown:
            if is_in_system(path) or set(str(path)) & set(',"'):
                raise SandboxError(
                    f"{path} cannot be shown in a container, for its place or its name; move it"
                )
            yield f"--mount=type=bind,source={path},target={path},readonly"
        for folder in (Path(each).absolute() for each in spec.hidden):
            if any(map(folder.is_relative_to, shown)):
                yield f"--tmpfs={folder}:size=4k" + ",notmpcopyup" * self._engine.is_podman

    async def execute(self, command: Command) -> CommandResult:
        await self._wait_for_kills()
        idle = self._idle[command.user]
        while idle:
            if (shell := idle.pop()).process.poll() is not None:
                shell.close()
                continue
            # A killed shell's `exec` outlives it briefly. Such a shell never begins the command.
            result, has_begun = await self._run(shell, command)
            if has_begun or result.timed_out:
                return result
        result, _ = await self._run(Shell([*self._exec(command.user), "sh"]), command)
        return result

    async def _run(self, shell: Shell, command: Command) -> tuple[CommandResult, bool]:
        """The result, and whether the shell began the command. Another command may have the shell by then."""
        cwd = str(Path(self._workdir or ".", command.cwd or "."))
        outputs = stdout, stderr = Capture(command.max_output), Capture(command.max_output)
        excesses, timed_out = self._disk.excesses, False

        async def stop_at_timeout(running: anyio.CancelScope) -> None:
            nonlocal timed_out
            await anyio.sleep(command.timeout)
            timed_out, running.deadline = True, anyio.current_time() + _STOP_SECONDS
            while True:
                self._kill(shell)  # Again and again, as it may not have said its id yet.
                await anyio.sleep(0.05)

        try:
            async with anyio.create_task_group() as running:
                running.start_soon(stop_at_timeout, running.cancel_scope)
                await shell.run(replace(command, cwd=cwd), *outputs)
                running.cancel_scope.cancel()
            said = dict(shell.said)
            is_reusable = "end" in said and "pid" in said
            is_busy = is_reusable and await shell.has_left_processes() and len(self._busy) < _MAX_BUSY_SHELLS
        except BaseException:
            self._kill(shell)
            shell.close()
            raise
        if is_reusable:
            (self._busy if is_busy else self._idle[command.user]).append(shell)
        else:
            self._kill(shell)
            shell.close()
            await self._require_running(stderr)
        self._tell("wait")  # As process 1, it collects the orphans that have ended.

        status = said.get("status", KILLED if "pid" in said or timed_out else CANNOT_RUN)
        if self._disk.was_over or self._disk.may_be_over():
            await run_in_thread(self._limit_disk)
        if self._disk.excesses != excesses:
            stderr.add(b"\nNo space left: the sandbox has passed its limit of %d MB\n" % self.spec.disk_mb)
            status = status or KILLED
        was_cut = bool(stdout.left_out or stderr.left_out)
        return CommandResult(status, stdout.content(), stderr.content(), timed_out, was_cut), bool(said)

    def _exec(self, user: str | None) -> list[str]:
        return [self._engine.program, "exec", "--interactive", *[f"--user={user}"] * bool(user), self._name]

    async def _require_running(self, said: Capture) -> None:
        """A command may kill its own shell, which is its own doing. Only the container's end is a fault."""
        _, state = await self._engine.ask(
            "container", "inspect", "--format", "{{.State.Running}}", self._name
        )
        words = said.content().decode(errors="replace").strip()[-300:]
        if state != "true":
            raise SandboxError(f"the container has ended in the middle of a command: {words or state}")
        if "unable to find user" in words:
            raise SandboxError(f"the image has no such user: {words}")

    async def attach(self, argv: Sequence[str], stream: socket.socket) -> None:
        self._attached.append(_start([*self._exec(None), *argv], stream))

    def _kill(self, shell: Shell) -> None:
        if pid := shell.said.get("pid"):
            self._tell(f"kill -9 -{pid} {pid} 2>/dev/null")

    def _tell(self, line: str) -> None:
        with suppress(OSError):
            self._control.send(f"{line}\n".encode())

    def _limit_disk(self) -> None:
        if self._disk.measure():
            self._tell(f"kill -9 -1; echo {_HAS_KILLED.decode()}")

    async def _wait_for_kills(self) -> None:
        """A kill that is still on its way would hit the next command, which may be the one to make room."""
        with anyio.move_on_after(_STOP_SECONDS):
            while self._kills < self._disk.excesses:  # noqa: ASYNC110 - the watcher's thread counts them.
                await anyio.sleep(0.01)

    def _watch(self) -> None:
        """On a thread: discards what is written in the background, and keeps to the limit on disk."""
        ended: set[socket.socket] = set()
        while not self._is_closing.is_set():
            poller, streams = (
                select.poll(),
                [self._control, *(s for each in self._busy for s in each.streams)],
            )
            by_descriptor = {stream.fileno(): stream for stream in streams if stream not in ended}
            for descriptor in by_descriptor:
                poller.register(descriptor, select.POLLIN)
            for descriptor, _ in poller.poll(_TICK * 1000):
                stream = by_descriptor[descriptor]
                with suppress(BlockingIOError, ConnectionError):
                    if not (chunk := stream.recv(2**18)):
                        ended.add(stream)
                    elif stream is self._control:
                        self._kills += chunk.count(_HAS_KILLED)
            if self._disk.may_be_over() and not self._is_closing.is_set():
                self._limit_disk()

    async def close(self) -> None:
        self._is_closing.set()
        if (main := self._main) is None:
            return
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        with anyio.CancelScope(shield=True):
            with anyio.move_on_after(_STOP_SECONDS) as waiting:
                await despite_task_cancel(lambda: receive_all(self._control))
            if waiting.cancelled_caught:
                with anyio.move_on_after(4 * _STOP_SECONDS):
                    await despite_task_cancel(lambda: self._engine.remove(self._name))
            if self._watcher.is_alive():
                await despite_task_cancel(lambda: run_in_thread(self._watcher.join))
        for shell in (*self._busy, *(each for shells in self._idle.values() for each in shells)):
            shell.close()
        for process in (main, *self._attached):
            process.kill()
            process.wait()
        self._control.close()


class _DiskUse:
    """What a container has written. Few storage drivers can limit that, so it is measured.

    Measuring is slow. It is done when the host's free space has fallen by enough, and otherwise seldom.
    """

    def __init__(self, engine: Engine, container: str, limit: int) -> None:
        self.excesses = 0
        """How often it was found to have grown past the limit."""
        self._argv = [engine.program, "container", "inspect", "--size", "--format", "{{.SizeRw}}", container]
        self._storage, self._limit = engine.storage, limit
        self._size, self._most_free, self._measured = 0, self._free(), time.monotonic()
        self._lock = threading.Lock()

    @property
    def was_over(self) -> bool:
        """At the last measure. A removal must then be seen, or writing as much again would not be growth."""
        return self._size > self._limit

    def may_be_over(self) -> bool:
        self._most_free = max(self._most_free, free := self._free())
        room = max(self._limit - self._size, 2**20)
        is_due = time.monotonic() - self._measured > (_MEASURE_SECONDS if free else _MEASURE_SECONDS / 6)
        return self._most_free - free > room or is_due or self._lock.locked()

    def measure(self) -> bool:
        """Returns whether it has grown past the limit. It blocks."""
        with self._lock, suppress(subprocess.SubprocessError, OSError, ValueError):
            self._most_free, self._measured = self._free(), time.monotonic()
            answer = subprocess.run(self._argv, capture_output=True, timeout=_MEASURE_SECONDS, check=True)
            before, self._size = self._size, int(answer.stdout)
            # One that is over may still run the command that removes its files.
            has_grown = self._size > max(self._limit, before + 2**19 * (before > self._limit))
            self.excesses += has_grown
            return has_grown
        return False

    def _free(self) -> int:
        with suppress(OSError):
            return shutil.disk_usage(self._storage).free if self._storage else 0
        return 0


def _start(argv: Sequence[str], stream: socket.socket) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that it outlives Ctrl-C for long enough to remove its container."""
    descriptor = stream.fileno()
    return subprocess.Popen(
        argv,
        stdin=descriptor,
        stdout=descriptor,
        stderr=descriptor,
        cwd=tempfile.gettempdir(),  # Podman leaves a file named `oom` here when memory runs out.
        start_new_session=True,
    )
