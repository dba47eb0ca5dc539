"""Importing what a user names as `file.py`, `file.py:name` or `module:name`."""

import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from protocol.errors import ConfigError, explain

_REFERENCE = re.compile(r"(?P<place>.+?)(?::(?P<name>[^\W\d][\w.]*))?")
_OUR_PACKAGES = ("actors", "protocol")


def names_code(reference: str) -> bool:
    return reference.endswith(".py") or ":" in reference


def import_reference(reference: str) -> tuple[ModuleType, Any]:
    """The module, and the object named after the colon if there is one. Runs the module's code."""
    match = _REFERENCE.fullmatch(reference)
    place, name = (match["place"], match["name"]) if match else (reference, None)
    is_file = place.endswith(".py")
    folder = Path(place).expanduser().resolve().parent if is_file else Path.cwd()
    if is_file and not Path(place).expanduser().is_file():
        raise ConfigError(f"there is no file {place}; check the path")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # Last, so that a user's `random.py` cannot replace the library's.
    try:
        module = (
            _import_file(Path(place).expanduser().resolve()) if is_file else importlib.import_module(place)
        )
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot import {place}: {describe_error(error)}{_clash(folder)}") from error

    found: Any = None if name is None else module
    for part in name.split(".") if name else ():
        if not hasattr(found, part):
            raise ConfigError(f"{place} has nothing called {name!r}; check the name after the colon")
        found = getattr(found, part)
    return module, found


def describe_error(error: BaseException) -> str:
    """An error in a user's code, with the line that raised it in place of a traceback."""
    ours = str(Path(__file__).parent)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((ours, "<")) and "importlib" not in frame.filename
    ]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return explain(error) + where


def _import_file(path: Path) -> ModuleType:
    # Named by its path: two files called env.py must not be taken for each other.
    name = f"{path.stem.replace('.', '_')}_{hashlib.blake2b(bytes(path), digest_size=4).hexdigest()}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _clash(folder: Path) -> str:
    for package in _OUR_PACKAGES:
        ours = Path(sys.modules[package].__file__ or "").resolve()
        for theirs in (folder / f"{package}.py", folder / package / "__init__.py"):
            if theirs.is_file() and theirs != ours:
                return f". {theirs} has the name of episode-actors' own `{package}` package; rename it"
    return ""
