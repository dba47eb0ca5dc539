"""A feed's run directory. It keeps only the latest episodes, and a line of figures for each version."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from actors.runs.files import EPISODES, FEED, HEADER, Header, position_in, read_header, read_lines, sync
from actors.runs.images import IMAGES, REFERENCE, with_references
from actors.runs.writing import RunWriter
from protocol.errors import ConfigError
from protocol.json_data import dumps


@dataclass(slots=True)
class VersionStats:
    """What a feed did while one version of the weights was current. It is a line of `feed.jsonl`."""

    version: int
    """The version."""
    time: float
    """When it became current, in Unix seconds."""
    groups: int = 0
    """The groups that were handed over."""
    episodes: int = 0
    """The episodes with a reward, in the groups that finished. Dropped groups count."""
    reward: float | None = None
    """Their mean reward. Unlike that of the groups handed over, it is not biased by what is dropped."""
    staleness: float | None = None
    """The mean over the groups that were handed over."""
    max_staleness: int | None = None
    """The highest."""
    dropped: dict[str, int] = field(default_factory=dict)
    """How many groups were dropped, by reason: `equal` rewards, `stale`, or `failed`."""
    tokens: int = 0
    """The sampled tokens that were handed over to train on."""
    dropped_tokens: dict[str, int] = field(default_factory=dict)
    """The other sampled tokens, by the same reasons, or as `masked` if a step was rescued or cut short."""
    reread_tokens: int = 0
    """The prompt tokens of further rows, for episodes that were handed over as several."""


class FeedWriter(RunWriter):
    """Keeps `episodes.jsonl` and the images within `max_bytes`, the copy made to trim them included.

    `is_played_again` is given on a restart. It takes a task's index, whose earlier records are then removed.
    """

    def __init__(
        self, directory: Path, max_bytes: int, is_played_again: Callable[[int], bool] | None
    ) -> None:
        super().__init__(directory)
        self._max_bytes, self._is_played_again = max_bytes, is_played_again
        self._image_sizes: dict[bytes, int] = {}
        self._bytes = 0

    def claim(self, run_id: str, settings: dict[str, Any], *, resume: bool) -> Header:
        is_used = (self.directory / HEADER).exists()
        if is_used and read_header(self.directory).settings.get("feed") != settings["feed"]:
            raise ConfigError(
                f"{self.directory} already holds another run; "
                "go on from a checkpoint of that with state=, or name a new directory"
            )
        return super().claim(run_id, settings, resume=True)

    @contextmanager
    def beginning(self, options: dict[str, Any]) -> Iterator[None]:
        with super().beginning(options):
            yield
        if self._is_played_again is not None:
            self._keep_latest(self._max_bytes * 2 // 3, self._is_played_again)

    def append(self, lines: bytes) -> None:
        if self._bytes + len(lines) > self._max_bytes * 2 // 3:
            self._keep_latest(self._max_bytes // 3, lambda _: False)
        lines = with_references(lines, self.directory)
        super().append(lines)
        self._bytes += len(lines) + self._size_of_new_images(lines, self._image_sizes)

    def note_version(self, stats: VersionStats) -> None:
        # A gap in a chart is no reason to stop training.
        with suppress(OSError), (self.directory / FEED).open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * is_torn + dumps(stats) + b"\n")

    def _keep_latest(self, room: int, is_void: Callable[[int], bool]) -> None:
        """A group is kept or removed whole, or its advantages would be wrong in an export."""
        path, draft = self.directory / EPISODES, self.directory / f".{EPISODES}.trimmed"
        groups: dict[int, list[tuple[int, int, bytes]]] = {}
        for offset, line in read_lines(path):
            if line.endswith(b"\n") and (position := position_in(line)) and not is_void(position[0]):
                references = (
                    b"".join(match[0] for match in REFERENCE.finditer(line)) if b'"image:' in line else b""
                )
                groups[position[0]] = [*groups.pop(position[0], ()), (offset, len(line), references)]
        kept, images, used = set[int](), dict[bytes, int](), 0
        for lines in reversed(groups.values()):
            more = dict(images)
            size = sum(length + self._size_of_new_images(references, more) for _, length, references in lines)
            if used + size > room:
                break
            kept.update(offset for offset, _, _ in lines)
            images, used = more, used + size
        try:
            with draft.open("wb") as file:
                file.writelines(line for offset, line in read_lines(path) if offset in kept)
                sync(file)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        self.reopen_episodes()
        for image in (self.directory / IMAGES).glob("*"):
            if image.name.encode() not in images:
                image.unlink(missing_ok=True)
        self._image_sizes, self._bytes = images, used

    def _size_of_new_images(self, lines: bytes, known: dict[bytes, int]) -> int:
        """Adds them to `known`."""
        new = {name for name, _ in REFERENCE.findall(lines)} - known.keys() if b'"image:' in lines else set()
        for name in new:
            path = self.directory / IMAGES / name.decode()
            known[name] = path.stat().st_size if path.exists() else 0
        return sum(known[name] for name in new)
