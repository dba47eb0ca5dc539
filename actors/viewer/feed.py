"""A training feed's figures by weight version, as `feed.jsonl` holds them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from actors.runs.feeds import VersionStats
from actors.runs.files import FEED, adapter, read_lines


def feed_view(directory: Path) -> dict[str, Any]:
    """The versions in ascending order. A version is written when the next begins, or the feed closes."""
    versions: list[VersionStats] = []
    for _, line in read_lines(directory / FEED):
        with suppress(ValueError):  # Torn by a kill, or still being written.
            latest = adapter(VersionStats).validate_json(line)
            # A restart from a checkpoint discards the training that came after it.
            while versions and versions[-1].version >= latest.version:
                versions.pop()
            versions.append(latest)
    return {"versions": versions}
