"""Writing an export so that it is there whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from actors.runs.files import EPISODES, HEADER, JOURNAL, SUPERSEDED, sync
from protocol.errors import ConfigError


@contextmanager
def new_file(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    """The file takes its name only if the block ends well."""
    _check(path, overwrite=overwrite)
    draft = path.with_name(f".export-{secrets.token_hex(4)}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = draft.open("xb")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror or error}; name another place") from error
    try:
        with file:
            yield file
            sync(file)
        _check(path, overwrite=overwrite)  # A long export gives another program time to take the name.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _check(path: Path, *, overwrite: bool) -> None:
    if path.name in (EPISODES, JOURNAL, SUPERSEDED) and (path.parent / HEADER).exists():
        raise ConfigError(f"{path} is one of a run's own files; name another")
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a plain file; name the file to write")
    if os.path.lexists(path) and not overwrite:
        raise ConfigError(f"{path} exists; name another file, or pass --overwrite")
