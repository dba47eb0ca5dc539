"""A container engine's own commands, and having an image ready: each is built or pulled once."""

import fcntl
import hashlib
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from actors.hooks.threads import run_in_thread
from actors.processes.running import Launch, Process
from protocol.errors import SandboxError
from protocol.sandboxes import SandboxSpec

DEFAULT_IMAGE = "python:3.12-slim"
OWNER = "episode-actors.owner"
"""The label that names the process which started a container."""

_LOCK_POLL = 0.1


class Engine:
    """Docker or Podman, which `program` names. A runtime's sandboxes share one."""

    def __init__(self, program: str) -> None:
        self.program = program
        self.storage: str | None = None
        """The folder in which containers' files are kept, if it is on this machine."""
        self._ready: dict[tuple[object, bool], str | SandboxError] = {}

    @property
    def is_podman(self) -> bool:
        return self.program == "podman"

    async def ask(self, *arguments: str) -> tuple[bool, str]:
        """Runs one of its commands. Returns whether that succeeded, and its output or its last words."""
        process = Process()
        with tempfile.TemporaryDirectory(prefix="episode-") as folder:
            await process.run(Launch([self.program, *arguments], os.environ, "/"), Path(folder))
        if process.exit_status == 0:
            return True, process.stdout.text().strip()
        lines = (process.stdout.text() + process.stderr.text()).strip().splitlines()
        return False, " | ".join(line.strip() for line in lines[-3:])[-600:]

    async def prepare(self) -> None:
        """Checks that it works, and removes the containers that a killed process has left."""
        field = "{{.Store.GraphRoot}}" if self.is_podman else "{{.DockerRootDir}}"
        works, said = await self.ask("info", "--format", field)
        if not (works and said):
            raise SandboxError(f"{self.program} does not work ({said or 'its daemon does not answer'})")
        self.storage = said if await anyio.Path(said).parent.is_dir() else None
        _, names = await self.ask(
            "ps", "--all", "--filter", f"label={OWNER}={_host()}", "--format", "{{.Names}}"
        )
        if left := [name for name in names.split() if not _has_owner(name)]:
            await self.remove(*left)

    async def remove(self, *names: str) -> None:
        await self.ask("rm", "--force", "--volumes", *["--time=0"] * self.is_podman, *names)

    def naming(self) -> tuple[str, list[str]]:
        """A name for a new container, and the arguments that mark it as this process's."""
        name = f"episode-{os.getpid()}-{os.urandom(6).hex()}"
        return name, ["--name", name, "--label", f"{OWNER}={_host()}"]

    async def image_for(self, spec: SandboxSpec, *, may_fetch: bool) -> str:
        """Builds or pulls the image if it is not there. A failure is remembered, and not tried again."""
        key = Path.cwd() / spec.dockerfile if spec.dockerfile else spec.image or DEFAULT_IMAGE, may_fetch
        if key not in self._ready:
            name = await run_in_thread(_tag_for, key[0]) if isinstance(key[0], Path) else str(key[0])
            async with _lock_on(name):
                try:
                    self._ready[key] = self._ready.get(key) or await self._make_ready(name, *key)
                except SandboxError as error:
                    self._ready[key] = error
        if isinstance(ready := self._ready[key], SandboxError):
            raise SandboxError(str(ready))
        return ready

    def forget_images(self) -> None:
        """For a new run, as a Dockerfile may have been edited or an image pulled since the last."""
        self._ready = {}

    async def _make_ready(self, name: str, source: object, may_fetch: bool) -> str:
        if (await self.ask("image", "inspect", "--format", "{{.Id}}", name))[0]:
            return name
        hint = "" if may_fetch else "; if it needs the network, pass --sandbox-network"
        if isinstance(source, Path):
            closed = [] if may_fetch else ["--network=none", *["--pull=never"] * self.is_podman]
            arguments: Sequence[str] = ["build", *closed, "--force-rm", "--tag", name, "--file", str(source)]
            works, said = await self.ask(*arguments, str(source.parent))
            if not works:
                raise SandboxError(f"{source} did not build: {said}{hint}")
        elif not may_fetch:
            pull = f"{self.program} pull {_in_full(name)}"
            raise SandboxError(f"there is no image {name} here; run `{pull}`, or pass --sandbox-network")
        elif not (pulled := await self.ask("pull", _in_full(name)))[0]:
            raise SandboxError(f"the image {name} cannot be pulled: {pulled[1]}")
        return name


def _in_full(image: str) -> str:
    """Podman does not assume Docker's registry, as tasks do."""
    first, has_slash, _ = image.partition("/")
    has_registry = has_slash and ("." in first or ":" in first or first == "localhost")
    return image if has_registry else f"docker.io/{image}"


def _host() -> str:
    """Within which process ids mean the same. Several machines or containers may share one engine."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}-{namespace.stat().st_ino if namespace.exists() else 0}"


def _has_owner(container: str) -> bool:
    try:
        os.kill(int(container.split("-")[1]), 0)
    except ProcessLookupError:
        return False
    except (PermissionError, ValueError, IndexError):
        pass
    return True


def _tag_for(dockerfile: Path) -> str:
    if not dockerfile.is_file():
        raise SandboxError(f"there is no Dockerfile at {dockerfile}")
    return f"localhost/episode-actors:{folder_digest(dockerfile.parent, dockerfile.name)}"


def folder_digest(folder: Path, salt: str = "") -> str:
    """Of the names, contents and links in a folder, and of which files can be run. It blocks."""
    digest = hashlib.sha256(os.fsencode(salt))
    for path in sorted(folder.rglob("*")):
        digest.update(os.fsencode(path.relative_to(folder)) + b"\0")
        if path.is_symlink():
            digest.update(os.fsencode(path.readlink()))
        elif path.is_file():
            with path.open("rb") as file:
                digest.update(
                    hashlib.file_digest(file, "sha256").digest() + b"x" * (path.stat().st_mode >> 6 & 1)
                )
    return digest.hexdigest()[:24]


@asynccontextmanager
async def _lock_on(image: str) -> AsyncIterator[None]:
    """Between this process's episodes, and between workers."""
    name = f"episode-actors-{os.getuid()}-{hashlib.sha256(image.encode()).hexdigest()[:16]}.lock"
    descriptor = os.open(Path(tempfile.gettempdir(), name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await anyio.sleep(_LOCK_POLL)
        yield
    finally:
        os.close(descriptor)
