"""Where an agent's program runs: on the host, or in its episode's sandbox."""

import errno
import hashlib
import math
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import anyio

from actors.agents.session import Session
from actors.hooks.shortages import as_shortage
from actors.hooks.threads import run_in_thread
from actors.processes.running import MAX_OUTPUT_BYTES, Launch, Process
from actors.processes.supervisor import remove_folder
from actors.sandboxes.base import Sandbox
from actors.sandboxes.forwarding import forwarding
from actors.sandboxes.local import NoSandbox
from actors.sandboxes.system import interpreter_of
from protocol.context import EpisodeContext
from protocol.errors import FatalError, SandboxError
from protocol.json_data import safe_text
from protocol.sandboxes import Command

_SECRET_NAME = re.compile(
    r"(?i)(^|_)((API_?|ACCESS_?)KEYS?|KEY|TOKEN|SECRETS?|CREDENTIALS?|HEADERS)\d*(_|$)|PASSW(OR)?D"
    r"|^GIT_CONFIG_(COUNT|VALUE_)"  # These go with GIT_CONFIG_KEY_0, and git fails on a part of them.
)
_READ_SECONDS = 5.0


@dataclass(slots=True)
class Ending:
    """What `Place.run` fills in, even if it is cancelled."""

    exit_status: int | None = None
    stdout: str = ""
    stderr: str = ""
    was_cut: bool = False


class Place(Protocol):
    folder: Path
    """For the episode's own files. It is the same on a resume, as the path is in the agent's requests."""

    def inherited(self, session: Session) -> dict[str, str]:
        """The host's variables that the program gets."""

    async def write(self, files: Mapping[str, bytes]) -> None:
        """Their paths are relative to `folder`."""

    async def read(self, name: str) -> bytes:
        """Empty if there is no such file."""

    async def run(self, launch: Launch, ending: Ending) -> None: ...

    async def close(self) -> None: ...


def place_for(context: EpisodeContext, gateway_port: int) -> Place:
    if not isinstance(sandbox := context.sandbox, Sandbox):
        return Host(context.run, context.episode)
    if isinstance(sandbox, NoSandbox):
        return Host(context.run, context.episode, sandbox.folder)
    return InSandbox(sandbox, gateway_port)


class Host:
    """`workdir` is the environment's own, under `--sandbox none`."""

    def __init__(self, run: str, episode: str, workdir: str | None = None) -> None:
        self._workdir = workdir
        name = hashlib.sha256(safe_text(episode).encode()).hexdigest()[:12]
        self.folder = Path(tempfile.gettempdir()).resolve() / f"episode-{run}-{name}"
        self._is_made = False

    def inherited(self, session: Session) -> dict[str, str]:
        """This process's variables, less those that are named as secrets or that hold a model's key."""
        return {
            name: value
            for name, value in os.environ.items()
            if not _SECRET_NAME.search(name) and session.scrub(value) == value
        }

    async def write(self, files: Mapping[str, bytes]) -> None:
        await run_in_thread(self._write, files)

    def _write(self, files: Mapping[str, bytes]) -> None:
        if not self._is_made:
            remove_folder(self.folder)
            self.folder.mkdir(mode=0o700)
            (self.folder / "work").mkdir()
            self._is_made = True
        for name, content in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    async def read(self, name: str) -> bytes:
        path = self.folder / name
        return await run_in_thread(lambda: path.read_bytes() if path.is_file() else b"")

    async def run(self, launch: Launch, ending: Ending) -> None:
        process = Process()
        try:
            cwd = self._workdir or launch.cwd or str(self.folder / "work")
            await process.run(replace(launch, cwd=cwd, env={**launch.env, "PWD": cwd}), self.folder)
        except OSError as error:
            if error.errno == errno.E2BIG or as_shortage(error):
                raise
            raise FatalError(f"cannot start the agent {launch.argv[0]}: {error.strerror}") from None
        finally:
            ending.exit_status, ending.was_cut = process.exit_status, process.stdout.was_cut
            ending.stdout, ending.stderr = process.stdout.text(), process.stderr.text()

    async def close(self) -> None:
        await run_in_thread(remove_folder, self.folder)


class InSandbox:
    def __init__(self, sandbox: Sandbox, gateway_port: int) -> None:
        self.folder = Path("/tmp/.agent")
        self.sandbox, self._port = sandbox, gateway_port

    def inherited(self, session: Session) -> dict[str, str]:
        return {}

    async def write(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            await self.sandbox.write(str(self.folder / name), content)

    async def read(self, name: str) -> bytes:
        with suppress(OSError):
            return await self.sandbox.read(str(self.folder / name))
        return b""

    async def run(self, launch: Launch, ending: Ending) -> None:
        # Through files, so that the end of its output is still there after it has been stopped.
        script = 'i=$1 d=$2 PATH=$PATH${3:+:$3}; shift 3; exec "$@" <"$i" >"$d/stdout" 2>"$d/stderr"'
        # A first line such as `#!/usr/bin/env node` looks on PATH.
        interpreter = await run_in_thread(interpreter_of, Path(launch.argv[0]))
        folder = str(interpreter.parent) if interpreter else ""
        command = Command(
            argv=["/bin/sh", "-c", script, "sh", launch.stdin, str(self.folder), folder, *launch.argv],
            stdin=b"",
            cwd=None,
            env=launch.env,
            user=None,
            timeout=math.inf,
            max_output=MAX_OUTPUT_BYTES,
            reserves_memory=True,
        )
        said = ""
        try:
            async with forwarding(self.sandbox, self._port):
                result = await self.sandbox.run_command(command)
            ending.exit_status, said = result.exit_status, result.stderr
        finally:
            with anyio.move_on_after(_READ_SECONDS, shield=True), suppress(SandboxError):
                stdout, stderr = [await self._end_of(name) for name in ("stdout", "stderr")]
                ending.stdout, ending.stderr = (
                    stdout.decode(errors="replace"),
                    stderr.decode(errors="replace") + said,
                )
                ending.was_cut = len(stdout) == MAX_OUTPUT_BYTES
        if "rgument list too long" in said:
            raise OSError(errno.E2BIG, os.strerror(errno.E2BIG))

    async def _end_of(self, name: str) -> bytes:
        return (
            await self.sandbox.run(["tail", "-c", str(MAX_OUTPUT_BYTES), str(self.folder / name)], cwd="/")
        ).stdout_bytes

    async def close(self) -> None:
        """Its files go with the sandbox."""
