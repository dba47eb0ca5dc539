"""Paths as users write them."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """Not every shell expands the ~ in `key=~/file`, and `Path.expanduser` raises for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
