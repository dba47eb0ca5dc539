"""Reading a Harbor task's folder. What a task needs and cannot be given is refused by name."""

import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from actors.envs.datasets.text import BadRow, read_text
from actors.sandboxes.images import folder_digest
from protocol.errors import ConfigError, ContractError
from protocol.json_data import to_json_data
from protocol.records import Task
from protocol.sandboxes import SandboxSpec

CONFIG = "task.toml"
MAX_BYTES = 2**20
"""For `task.toml` and for `instruction.md`."""

_MAX_DEPTH = 4
_CANARY = re.compile(
    r"\A(?:[ \t]*(?:#.*canary.*|<!--.*canary.*-->[ \t]*)(?:\n|\Z))*(?:[ \t]*\n)*", re.IGNORECASE
)
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([KMG])(?:I?B)?", re.IGNORECASE)
_DEFAULT_DISK_MB = 10_240


class Unsupported(Exception):
    """Why a task cannot be played, in a few words."""


def _megabytes(value: Any) -> Any:
    size = _SIZE.fullmatch(value.strip()) if isinstance(value, str) else None
    return int(float(size[1]) * 1024.0 ** ("KMG".index(size[2].upper()) - 1)) if size else value


Seconds = Annotated[float, Field(gt=0)]
Megabytes = Annotated[int | None, BeforeValidator(_megabytes)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    env: dict[str, str] = {}
    user: str | None = None
    network_mode: str | None = None

    def has(self, name: str) -> bool:
        return bool((self.model_extra or {}).get(name))


class _Agent(_Section):
    timeout_sec: Seconds | None = None


class Verifier(_Section):
    timeout_sec: Seconds = 600.0
    environment_mode: str = "shared"


class Healthcheck(BaseModel):
    command: str
    interval_sec: float = 5.0
    timeout_sec: Seconds = 30.0
    start_period_sec: float = 0.0
    retries: int = 3


class _Environment(_Section):
    docker_image: str | None = None
    os: str = "linux"
    workdir: str | None = None
    cpus: float | None = None
    memory_mb: Megabytes = None
    memory: Megabytes = None
    storage_mb: Megabytes = None
    storage: Megabytes = None
    allow_internet: bool = True
    healthcheck: Healthcheck | None = None


class _Config(_Section):
    metadata: dict[str, Any] = {}
    agent: _Agent = _Agent()
    verifier: Verifier = Verifier()
    solution: _Section = _Section()
    environment: _Environment = _Environment()

    def network_modes(self) -> set[str]:
        usual = self.environment.network_mode or (
            "public" if self.environment.allow_internet else "no-network"
        )
        return {self.agent.network_mode or usual, self.verifier.network_mode or usual}


@dataclass(frozen=True, slots=True)
class TaskFolder:
    task: Task
    path: Path
    sandbox: SandboxSpec
    verifier: Verifier
    solution_env: dict[str, str]
    healthcheck: Healthcheck | None
    files: Path | None
    """What to copy into the working directory, for a task that builds no image."""


def task_folders(root: Path) -> dict[str, Path]:
    """By id, which is a task's path from `root`, or else the name of `root` itself."""
    if not root.is_dir():
        raise ConfigError(
            f"{root} is not a folder; write harbor:FOLDER for a task's folder or a folder of them"
        )
    if (root / CONFIG).is_file():
        return {root.resolve().name: root}
    if not (found := {path.relative_to(root).as_posix(): path for path in _below(root, _MAX_DEPTH)}):
        raise ConfigError(
            f"there is no {CONFIG} in {root}, or up to {_MAX_DEPTH} folders below it; check the path"
        )
    names = [path.name for path in found.values()]
    return dict(zip(names, found.values(), strict=True)) if len(set(names)) == len(names) else found


def _below(folder: Path, depth: int) -> Iterator[Path]:
    for path in sorted(folder.iterdir()) if depth else ():
        if path.is_dir() and not path.name.startswith((".", "__")):
            is_task = any((path / name).is_file() for name in (CONFIG, "task.yaml", "instruction.md"))
            yield from [path] if is_task else _below(path, depth - 1)


def read_task(task_id: str, folder: Path, root: Path) -> TaskFolder:
    """Raises Unsupported."""
    config = _read_config(folder)
    if needs := list(_unsupported(config, folder)):
        raise Unsupported(f"it needs {' and '.join(needs)}")
    instruction = _CANARY.sub("", _read(folder / "instruction.md"), count=1)
    if not instruction.strip():
        raise Unsupported("its instruction.md is empty")
    if not (folder / "tests" / "test.sh").is_file():
        raise Unsupported("it has no tests/test.sh")
    for script in (folder / "tests" / "test.sh", folder / "solution" / "solve.sh"):
        if script.is_file() and b"\r\n" in script.read_bytes()[:200].partition(b"\n")[0] + b"\n":
            raise Unsupported(f"its {script.name} has Windows line endings, which a shell cannot run")
    dockerfile, environment = folder / "environment" / "Dockerfile", config.environment
    try:
        metadata = to_json_data(config.metadata, "its metadata") | {"task_digest": folder_digest(folder)}
        spec = _sandbox(config, dockerfile if dockerfile.is_file() else None, [root, folder.resolve()])
    except (ConfigError, ContractError, OSError) as error:
        raise Unsupported(str(error).partition(";")[0]) from None
    files = dockerfile.parent if dockerfile.parent.is_dir() and not dockerfile.exists() else None
    task = Task(task_id, instruction, metadata=metadata)
    return TaskFolder(
        task, folder, spec, config.verifier, config.solution.env, environment.healthcheck, files
    )


def _read_config(folder: Path) -> _Config:
    if (folder / "task.yaml").is_file() and not (folder / CONFIG).exists():
        raise Unsupported("it is in Terminal-Bench's first format, which `harbor tasks migrate` converts")
    try:
        return _Config.model_validate(tomllib.loads(_read(folder / CONFIG)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Unsupported(f"its {CONFIG} is not TOML: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise Unsupported(f"in its {CONFIG}, {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Unsupported(f"its {path.name} is over {MAX_BYTES >> 20} MiB")
        return re.sub(r"\r\n?", "\n", "".join(read_text(path, None)))
    except FileNotFoundError:
        raise Unsupported(f"it has no {path.name}") from None
    except (OSError, BadRow) as error:
        cause = error.strerror if isinstance(error, OSError) else "save it as UTF-8"
        raise Unsupported(f"its {path.name} cannot be read: {cause}") from None


def _unsupported(config: _Config, folder: Path) -> Iterator[str]:
    environment, verifier, modes = config.environment, config.verifier, config.network_modes()
    needs = {
        "a compose file": any(folder.glob("environment/*compose.y*ml")),
        "several steps": config.has("steps") or (folder / "steps").is_dir(),
        "GPUs": environment.has("gpus"),
        "a TPU": environment.has("tpu"),
        environment.os: environment.os.lower() != "linux",
        "MCP servers": environment.has("mcp_servers"),
        "skills": environment.has("skills_dir"),
        "a separate verifier": verifier.environment_mode != "shared" or verifier.has("environment"),
        "a verifier that collects files": verifier.has("collect"),
        "a list of allowed hosts": bool(modes - {"public", "no-network"}),
        "the network for only the agent or only the verifier": modes == {"public", "no-network"},
    }
    return (name for name, is_needed in needs.items() if is_needed)


def _sandbox(config: _Config, dockerfile: Path | None, hidden: list[Path]) -> SandboxSpec:
    environment = config.environment
    has_image = bool(environment.docker_image or dockerfile)
    if not has_image and {config.agent.user, config.verifier.user} - {None, "root", "0"}:
        raise Unsupported("it names a user, and has no image that could have one")
    return SandboxSpec(
        image=environment.docker_image or None,
        dockerfile=None if environment.docker_image else dockerfile,
        workdir=environment.workdir or (None if has_image else "/app"),
        env=environment.env,
        user=config.agent.user,
        network=config.network_modes() == {"public"},
        hidden=[os.fspath(path) for path in hidden],
        memory_mb=environment.memory_mb or environment.memory or SandboxSpec().memory_mb,
        disk_mb=environment.storage_mb or environment.storage or _DEFAULT_DISK_MB,
        processes=4096,
        cpus=environment.cpus,
        seconds=config.agent.timeout_sec,
    )
