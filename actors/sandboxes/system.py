"""The parts of the host that a sandbox is shown, read-only: its system, and installed programs."""

import functools
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_TOP = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_ETC = ("alternatives", "ld.so.cache")
_ETC_FOR_NETWORK = ("resolv.conf", "ssl/certs", "pki/ca-trust", "pki/tls/certs")
_PREFIX_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg")
"""Not the whole prefix, which may be a project's folder or ~/.local."""


@functools.cache
def system_arguments(*, network: bool) -> list[str]:
    """For bubblewrap. /usr/src is left out, because images keep a user's own project there."""
    arguments = ["--ro-bind", "/usr", "/usr"]
    for path in map(Path, _TOP):
        if path.is_symlink():
            arguments += ["--symlink", str(path.readlink()), str(path)]
        elif path.is_dir():
            arguments += ["--ro-bind", str(path), str(path)]
    named = (Path("/etc", name) for name in _ETC + _ETC_FOR_NETWORK * network)
    for path in filter(Path.exists, [*named, *sorted(Path("/etc").glob("java*"))]):
        arguments += ["--ro-bind", str(path), str(path)]
    return arguments + hiding(Path("/usr/src"))


def hiding(folder: Path) -> list[str]:
    return ["--size", "4096", "--tmpfs", str(folder)] if folder.is_dir() else []


def is_in_system(path: Path) -> bool:
    return any(map(path.is_relative_to, ("/usr", *_TOP))) and not path.is_relative_to("/usr/src")


@functools.cache
def own_python() -> list[Path]:
    """The Python that runs the engine, with its packages."""
    return installation(Path(sys.executable))


@functools.lru_cache(maxsize=64)
def installation(program: Path) -> list[Path]:
    """What an installed program needs in order to run, as far as its place and its first line show."""
    return list(dict.fromkeys(_needed(program)))


def _needed(program: Path) -> Iterator[Path]:
    prefix = program.parent.parent
    if (prefix / "pyvenv.cfg").is_file() or (
        program.name.startswith("python") and any(prefix.glob("lib/python3*"))
    ):
        yield from filter(Path.exists, (prefix / part for part in _PREFIX_PARTS))
    if program.is_symlink():
        yield from _needed(Path(os.path.normpath(program.parent / program.readlink())))
    elif "node_modules" in program.parts:
        yield Path(*program.parts[: program.parts.index("node_modules") + 1])
    else:
        yield program
    if (config := prefix / "pyvenv.cfg").is_file():  # Its Python may be a copy, which is no link to follow.
        for home in re.findall(r"(?m)^home *= *(.+?)\s*$", config.read_text()):
            yield from filter(Path.exists, (Path(home).parent / part for part in _PREFIX_PARTS))
    if interpreter := interpreter_of(program):
        yield from _needed(interpreter)


def interpreter_of(script: Path) -> Path | None:
    """The program that a script's first line names."""
    if not (script.is_absolute() and script.is_file()):
        return None
    with script.open("rb") as file:
        line = os.fsdecode(file.readline(300))
    words = line.removeprefix("#!").split() if line.startswith("#!") else []
    if words[1:] and words[0].endswith("/env"):
        words = [shutil.which(words[1]) or ""]
    return Path(words[0]) if words and Path(words[0]).is_file() and Path(words[0]) != script else None


def outermost(paths: list[Path]) -> list[Path]:
    """`paths` without those that are inside another."""
    return [path for path in dict.fromkeys(paths) if not any(parent in paths for parent in path.parents)]
