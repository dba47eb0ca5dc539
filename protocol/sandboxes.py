"""What a task asks of a sandbox, what the user allows, and what a command gives back."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from protocol.errors import ConfigError, require_count

HOST_VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}", re.DOTALL)
"""A value of `SandboxSpec.env` that asks for one of the host's variables."""
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
NO_NETWORK = "the task asks for the network and was played without it"
"""How that note begins. The summary warns of it."""

_SIZES = ("memory_mb", "disk_mb", "processes")


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxSpec:
    """The sandbox that an environment or a scorer asks for. The run's `sandbox` option says how it is made.

    Raises:
        ConfigError: A limit is not above 0, a path is not absolute, or both kinds of image are given.

    Example:
        ```python
        from actors import SandboxSpec

        spec = SandboxSpec(workdir="/app", memory_mb=512)
        ```
    """

    image: str | None = None
    """A container image. It needs Docker or Podman, and is never ignored."""
    dockerfile: str | os.PathLike[str] | None = None
    """A Dockerfile to build the image from, with its folder as the context."""
    workdir: str | None = None
    """Where commands start. By default the image's own, or else `/sandbox`."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Variables for every command. `${NAME}` or `${NAME:-default}` asks for the host's, if allowed."""
    user: str | None = None
    """The image's user who runs commands. By default the image's own."""
    network: bool = False
    """Asks for the network, which it gets only if the user allows that."""
    mounts: Sequence[str | os.PathLike[str]] = ()
    """The host's files and folders to show, read-only, each at its own path."""
    hidden: Sequence[str | os.PathLike[str]] = ()
    """The host's folders to keep out of sight, even if they lie in its system or in one of `mounts`."""
    memory_mb: int = 2048
    """For all its processes together."""
    disk_mb: int = 1024
    """For all that is written."""
    processes: int = 512
    """Processes and threads at once."""
    cpus: float | None = None
    """Cores that it may keep busy. Only a container keeps to this."""
    seconds: float | None = None
    """For an episode's sandbox, how long play may last. The episode is then truncated, and graded."""

    def __post_init__(self) -> None:
        for name in _SIZES:
            require_count(f"a sandbox's {name}", getattr(self, name), least=8)
        for name in ("cpus", "seconds"):
            if (amount := getattr(self, name)) is not None:
                require_seconds(f"a sandbox's {name}", amount)
        if self.image is not None and self.dockerfile is not None:
            raise ConfigError("a sandbox has an image or a dockerfile; keep one")
        if self.image is not None and not re.fullmatch(r"\w[\w.:/@-]*", self.image):
            raise ConfigError(f"{self.image!r:.80} is not the name of an image, such as python:3.12-slim")
        if self.workdir is not None and not self.workdir.startswith("/"):
            raise ConfigError(
                f"a sandbox's workdir is an absolute path, such as /app, not {self.workdir!r:.80}"
            )
        if isinstance(self.mounts, str | os.PathLike) or isinstance(self.hidden, str | os.PathLike):
            raise ConfigError("a sandbox's mounts and hidden are lists of paths; put the path in a list")
        require_variables(self.env)

    @property
    def has_image(self) -> bool:
        """Internal: whether only a container can give it."""
        return self.image is not None or self.dockerfile is not None


@dataclass(frozen=True, slots=True, kw_only=True)
class SandboxOptions:
    """A run's `sandbox` option: which back end makes its sandboxes, and what they are allowed.

    Raises:
        ConfigError: A limit is not above 0.

    Example:
        ```python
        from actors import SandboxOptions

        options = {"sandbox": SandboxOptions(backend="podman", network=True)}
        ```
    """

    backend: str = "auto"
    """`auto`, `bubblewrap`, `docker`, `podman`, a plugin's name, or `none`, which isolates nothing."""
    network: bool = False
    """Lets images be pulled and built with the network, and gives it to the tasks that ask."""
    variables: Sequence[str] = ()
    """The names of the host's variables that a task may ask for."""
    image: str | None = None
    """The image for a sandbox that names none. In a container, by default `python:3.12-slim`."""
    memory_mb: int | None = None
    """Replaces what each sandbox asks for."""
    disk_mb: int | None = None
    """Likewise."""
    processes: int | None = None
    """Likewise."""

    def __post_init__(self) -> None:
        if isinstance(self.variables, str):
            raise ConfigError(f"variables is a list of names, as in [{self.variables!r:.40}]")
        SandboxSpec(image=self.image, **self.sizes())

    def sizes(self) -> dict[str, Any]:
        """Internal: the limits that are given."""
        return {name: getattr(self, name) for name in _SIZES if getattr(self, name) is not None}


@dataclass(frozen=True, slots=True, kw_only=True)
class Command:
    """One command, as a back end's `execute` is given it."""

    argv: Sequence[str]
    """The program and its arguments."""
    stdin: bytes
    """All of its standard input."""
    cwd: str | None
    """None is the sandbox's working directory, from which a relative path starts too."""
    env: Mapping[str, str]
    """Variables to add to those of the sandbox's system."""
    user: str | None
    """None is the image's own."""
    timeout: float
    """Seconds after which its process group is killed. It may be infinite."""
    max_output: int
    """The most bytes to keep of each output."""
    reserves_memory: bool = False
    """Whether it maps far more memory than it uses, as agents' runtimes do. Only its use is then limited."""


@dataclass(frozen=True, slots=True)
class CommandResult:
    """How a command in a sandbox ended."""

    exit_status: int
    """As a shell gives it: 127 if there is no such program, and 128 + N if signal N killed it."""
    stdout_bytes: bytes = b""
    """Its standard output."""
    stderr_bytes: bytes = b""
    """Its standard error."""
    timed_out: bool = False
    """Whether it was killed at its timeout."""
    was_cut: bool = False
    """Whether an output was over the limit, and so has lost its middle."""

    @property
    def stdout(self) -> str:
        """Its standard output as text."""
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        """Its standard error as text."""
        return self.stderr_bytes.decode(errors="replace")


def require_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= math.inf:
        raise ConfigError(f"{name} must be a number above 0, not {value!r:.40}")


def require_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if not (isinstance(name, str) and VARIABLE_NAME.fullmatch(name) and isinstance(value, str)):
            raise ConfigError(f"{name!r:.80} is not a variable's name with text as its value; fix it")


def as_sandbox_options(given: SandboxOptions | str | None) -> SandboxOptions | None:
    """A back end's name stands for its default options."""
    return SandboxOptions(backend=given) if isinstance(given, str) else given
