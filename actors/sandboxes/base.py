"""`Sandbox`: what every back end offers, on the one primitive that each implements."""

import errno
import io
import math
import os
import socket
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from actors.hooks.threads import run_in_thread
from protocol.context import current_episode
from protocol.errors import ConfigError, SandboxError
from protocol.json_data import safe_text
from protocol.sandboxes import Command, CommandResult, SandboxSpec, require_seconds, require_variables

MAX_OUTPUT_BYTES = 2**20
MAX_TRANSFER_BYTES = 128 * 2**20
WORKDIR = "/sandbox"
OWN_PATH = "PATH=/usr/bin:/bin:$PATH; "
"""Begins a script of the engine's own, as a task may have set any PATH."""
KILLED = 137
CANNOT_RUN = 126

_TRANSFER_SECONDS = 120.0
_SHELL = 'if command -v bash >/dev/null; then exec bash -c "$1"; else exec /bin/sh -c "$1"; fi'


class Sandbox:
    """A place apart from the host, in which files and background processes last between commands.

    Get one from `current_sandbox` or `open_sandbox`. A command that fails is a result. `SandboxError` means
    that the sandbox itself is broken, and fails the episode even if it is caught.

    A back end of your own is a subclass that implements `start`, `execute` and `close`.

    Args:
        spec: What to make. The user's choices have been applied to it.
    """

    def __init__(self, spec: SandboxSpec) -> None:
        self.spec = spec
        self._failure: SandboxError | None = None

    async def start(self) -> None:
        """For a back end: makes the sandbox, or raises `SandboxError`. The engine calls it once."""
        raise NotImplementedError

    async def execute(self, command: Command) -> CommandResult:
        """For a back end: runs a command to its end. It may be called concurrently, and cancelling kills it.

        Args:
            command: What to run.
        """
        raise NotImplementedError

    async def close(self) -> None:
        """For a back end: removes the sandbox. The engine calls it once, even if `start` did not finish."""
        raise NotImplementedError

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: str | bytes = b"",
        timeout: float = 60.0,  # noqa: ASYNC109 - what was printed until then is part of the result.
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        max_output: int = MAX_OUTPUT_BYTES,
    ) -> CommandResult:
        """Runs a command and waits for it, but not for what it leaves in the background.

        Args:
            command: A line for bash (or sh, if there is no bash), or a program and its arguments.
            stdin: Its standard input.
            timeout: Seconds after which its process group is killed.
            cwd: Where it starts. By default the sandbox's working directory.
            env: Further variables.
            user: Who runs it, in place of the spec's user. `""` is the image's own. bubblewrap has only one.
            max_output: The most bytes to keep of each output. The middle is left out.

        Raises:
            SandboxError: The sandbox is broken.

        Example:
            ```py
            result = await sandbox.run("pytest -q", timeout=300)
            print(result.exit_status, result.stdout)
            ```
        """
        require_seconds("a command's timeout", timeout)
        require_variables(env or {})
        argv = (
            ["/bin/sh", "-c", _SHELL, "sh", command]
            if isinstance(command, str)
            else [*map(os.fspath, command)]
        )
        if not argv:
            raise ConfigError("a command needs at least its program")
        return await self.run_command(
            Command(
                argv=argv,
                stdin=_as_bytes(stdin),
                cwd=cwd,
                env=env or {},
                user=user,
                timeout=timeout,
                max_output=max_output,
            )
        )

    async def run_python(self, source: str, stdin: str, seconds: float) -> CommandResult:
        """Internal: `python3 -c SOURCE`. A back end may have a quicker way."""
        return await self.run(["python3", "-c", source], stdin=stdin, timeout=seconds)

    async def run_command(self, command: Command) -> CommandResult:
        """Internal: `execute`, with the sandbox's own settings and its record of being broken."""
        self.require_unbroken()
        if any("\0" in text for text in (*command.argv, *command.env.values(), command.cwd or "")):
            return CommandResult(CANNOT_RUN, b"", b"a command cannot hold a NUL character\n")
        argv, env = [*map(safe_text, command.argv)], {**self.spec.env, **command.env}
        command = replace(
            command, argv=argv, env=env, user=self.spec.user if command.user is None else command.user or None
        )
        context = current_episode.get()
        # An agent's deadline is for all that it does. Any other hook's gives way to the command's own.
        if context and (context.stage == "policy" or command.timeout == math.inf):
            context = None
        try:
            with (
                context.outside_deadline()
                if context and context.resources.on_runtime_thread
                else nullcontext()
            ):
                return await self.execute(command)
        except SandboxError as error:
            self._failure = error
            raise

    def require_unbroken(self) -> None:
        """Internal: raises the error that broke the sandbox, if one has."""
        if self._failure is not None:
            raise SandboxError(str(self._failure))

    def mark_closed(self) -> None:
        """Internal: a thread that could not be cancelled may still try to use it."""
        self._failure = self._failure or SandboxError(
            "the sandbox has been closed; use it inside its episode"
        )

    async def read(self, path: str) -> bytes:
        """Returns a file's content, of up to 128 MiB.

        Args:
            path: In the sandbox. A relative one starts from its working directory.

        Raises:
            OSError: It is not a file that can be read, or is too large.
        """
        script = (
            '[ -e "$1" ] || exit 2; [ -f "$1" ] || { echo "it is not a file" >&2; exit 1; }; exec cat <"$1"'
        )
        return await self._transfer(script, path)

    async def write(self, path: str, content: str | bytes) -> None:
        """Writes a file, and makes its folder if that is missing.

        Args:
            path: In the sandbox. A relative one starts from its working directory.
            content: Text is written as UTF-8.

        Raises:
            OSError: It cannot be written, as when the sandbox's disk is full.
        """
        script = 'case "$1" in ?*/*) mkdir -p -- "${1%/*}" || exit 1;; esac; cat >"$1" || exit 1'
        await self._transfer(script, path, _as_bytes(content))

    async def copy_in(self, source: str | os.PathLike[str], folder: str, *, user: str | None = None) -> None:
        """Copies a file of the host, or all that is in a folder of the host, into a folder of the sandbox.

        Args:
            source: On the host. A link in a folder is copied as a link. The limit is 128 MiB.
            folder: In the sandbox. It is made if it is missing.
            user: The image's user who is to own the copies.

        Raises:
            OSError: It cannot be read or written, or is too large.
        """
        archive = await run_in_thread(_pack, Path(source))
        await self._transfer('mkdir -p -- "$1" && tar -x -o -f - -C "$1" || exit 1', folder, archive, user)

    async def copy_out(self, path: str, folder: str | os.PathLike[str]) -> None:
        """Copies a file of the sandbox, or all that is in a folder of it, into a folder of the host.

        Args:
            path: In the sandbox. Only plain files and folders are copied, up to 128 MiB.
            folder: On the host. It is made if it is missing, and nothing is written outside it.

        Raises:
            OSError: It cannot be read or written, or is too large.
        """
        script = (
            '[ -e "$1" ] || exit 2; if [ -d "$1" ]; then tar -c -f - -C "$1" .; '
            'else tar -c -f - -C "$(dirname -- "$1")" "./${1##*/}"; fi || exit 1'
        )
        await run_in_thread(_unpack, await self._transfer(script, path), Path(folder))

    async def attach(self, argv: Sequence[str], stream: socket.socket) -> None:
        """Internal: starts a program whose standard input and output are `stream`, and does not wait."""
        raise SandboxError(f"an agent's program cannot reach the gateway from a {type(self).__name__}")

    @property
    def shares_loopback(self) -> bool:
        """Internal: whether 127.0.0.1 is the host's own."""
        return False

    async def _transfer(self, script: str, path: str, content: bytes = b"", user: str | None = None) -> bytes:
        result = await self.run(
            ["/bin/sh", "-c", OWN_PATH + script, "sh", path := os.fspath(path)],
            cwd="/" if path.startswith("/") else None,  # The working directory may have been removed.
            stdin=content,
            timeout=_TRANSFER_SECONDS,
            user=user,
            max_output=MAX_TRANSFER_BYTES,
        )
        # Not with the errno of a full disk, which the engine would take for the host's and wait out.
        if result.exit_status == 2:
            raise FileNotFoundError(errno.ENOENT, "there is no such file in the sandbox", path)
        if result.was_cut:
            raise _too_large(path)
        if result.exit_status:
            raise OSError(f"{path} in the sandbox: {result.stderr.strip()[-300:] or 'it was killed'}")
        return result.stdout_bytes


def _as_bytes(content: str | bytes) -> bytes:
    return safe_text(content).encode() if isinstance(content, str) else bytes(content)


def _too_large(path: object) -> OSError:
    return OSError(f"{path} is over {MAX_TRANSFER_BYTES >> 20} MiB, the most that is copied at once")


def _pack(source: Path) -> bytes:
    size, buffer = 0, io.BytesIO()

    def checked(member: tarfile.TarInfo) -> tarfile.TarInfo:
        nonlocal size
        if (size := size + member.size) > MAX_TRANSFER_BYTES:
            raise _too_large(source)
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        if source.is_dir():
            for path in sorted(source.iterdir()):
                archive.add(path, path.name, filter=checked)
        else:
            archive.add(source.resolve(), source.name, filter=checked)
    return buffer.getvalue()


def _unpack(content: bytes, folder: Path) -> None:
    """The archive is the model's work, so it gets no link, no special file and no path that leads out."""
    folder, size = folder.resolve(), 0
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            for member in archive:
                if (size := size + member.size) > MAX_TRANSFER_BYTES:
                    raise _too_large(member.name)
                if not (path := (folder / member.name).resolve()).is_relative_to(folder):
                    raise OSError(f"{member.name!r:.80} would be written outside {folder}")
                if member.isdir():
                    path.mkdir(parents=True, exist_ok=True)
                elif member.isfile() and (file := archive.extractfile(member)):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(file.read())
    except tarfile.TarError as error:
        raise OSError(f"the sandbox's archive is damaged: {error}") from None
