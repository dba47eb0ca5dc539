"""The files of a run directory, and how each is read."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import orjson

from actors.runs.images import with_images
from actors.runs.pace import Pace
from actors.runs.prices import Price
from actors.runs.summary import Status
from protocol.errors import ConfigError
from protocol.json_data import dumps
from protocol.records import Episode

if TYPE_CHECKING:
    from pydantic import TypeAdapter

FORMAT = 1
HEADER = "run.json"
EPISODES = "episodes.jsonl"
SUPERSEDED = "superseded.jsonl"
JOURNAL = "journal.jsonl"
LOAD = "load.jsonl"
FEED = "feed.jsonl"
_POSITION = re.compile(rb'\{"task_index":(\d+),"sample":(\d+),')
_BOM = b"\xef\xbb\xbf"


@dataclass(slots=True)
class Leg:
    """One start of a run: the first, or a resume. `pace` is None while it runs, or if it was killed."""

    started: float
    versions: dict[str, str]
    options: dict[str, Any]
    pace: Pace | None = None


@dataclass(slots=True, kw_only=True)
class Header:
    """The content of `run.json`."""

    format: int = FORMAT
    id: str
    status: Status = "running"
    stopped_because: str | None = None
    settings: dict[str, Any]
    versions: dict[str, str]
    legs: list[Leg] = field(default_factory=list)
    summary: Any = None

    def prices(self) -> dict[str, Price]:
        """The latest leg's. They also price the calls that earlier legs made without a price."""
        with suppress(LookupError, TypeError, AttributeError, ConfigError):
            return {model: Price(**price) for model, price in self.legs[-1].options["prices"].items()}
        return {}

    def reused_run(self) -> Path | None:
        paths = (leg.options.get("reuse") for leg in reversed(self.legs))
        return next((Path(path) for path in paths if isinstance(path, str)), None)

    def edited_sources(self, digests: Mapping[str, str]) -> str:
        """The names of the user's files whose digests were not these in the latest leg."""
        before = self.legs[-1].options.get("sources") if self.legs else None
        known = before if isinstance(before, dict) else {}
        return ", ".join(name for name, digest in digests.items() if known.get(name, digest) != digest)

    def warnings(self) -> list[str]:
        of_legs = (each for leg in self.legs if isinstance(each := leg.options.get("warnings"), list))
        return [*dict.fromkeys(str(text) for each in of_legs for text in each), *self._price_warnings()]

    def _price_warnings(self) -> list[str]:
        """A warning if some model had different prices in different legs."""
        seen: dict[str, object] = {}
        for prices in (leg.options.get("prices") for leg in self.legs):
            for model, price in prices.items() if isinstance(prices, dict) else ():
                if isinstance(price, dict):  # An older leg does not list the amounts added since.
                    price = {name: amount for name, amount in price.items() if amount is not None}
                if seen.setdefault(model, price) != price:
                    return ["Prices changed between legs. Each call counts at the price that applied to it."]
        return []


@functools.cache
def adapter(kind: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter  # Slow to import, and a fresh run never reads.

    return TypeAdapter(kind)


def run_directory(path: Path) -> Path:
    """The run that a person means, who may have named one of its files."""
    directory = path.parent if path.is_file() and path.name in (EPISODES, HEADER) else path
    if not (directory / HEADER).exists() and (inside := sorted(directory.glob(f"*/{HEADER}"))):
        raise ConfigError(f"{directory} is a folder of runs; name one, such as {inside[-1].parent}")
    return directory


def read_header(directory: Path) -> Header:
    path = directory / HEADER
    if not path.is_file():
        raise ConfigError(
            f"{directory} is not a run directory: it has no {HEADER}; "
            "name the directory that a run's summary gives"
        )
    try:
        content = orjson.loads(path.read_bytes().removeprefix(_BOM))
        if (found := content["format"]) > FORMAT:
            raise ConfigError(
                f"{directory} is in format {found} and this version reads up to {FORMAT}; "
                "upgrade episode-actors"
            )
        header: Header = adapter(Header).validate_python(content)
    except ConfigError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(
            f"{path} cannot be read ({cause}); restore it from a copy. {EPISODES} is untouched"
        ) from None
    return header


@contextmanager
def writing_header(directory: Path, header: Header) -> Iterator[None]:
    """Writes a draft at once, and makes it the header in one step, unless the block raises."""
    draft = directory / f".{HEADER}.new"
    try:
        with draft.open("wb") as file:
            file.write(orjson.dumps(orjson.loads(dumps(header)), option=orjson.OPT_INDENT_2) + b"\n")
            sync(file)
        yield
        draft.replace(directory / HEADER)
    finally:
        draft.unlink(missing_ok=True)


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def read_lines(path: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its offset. A file that is not there has none."""
    if not path.exists():
        return
    with path.open("rb") as file:
        offset = start or (len(_BOM) if file.read(len(_BOM)) == _BOM else 0)
        file.seek(offset)
        for line in file:
            if not line.isspace():
                yield offset, line
            offset += len(line)


def position_in(line: bytes) -> tuple[int, int] | None:
    """An episode's task index and sample, without parsing its line if that is as it was written."""
    if line.endswith(b"\n") and (found := _POSITION.match(line)):
        return int(found[1]), int(found[2])
    return (episode.task_index, episode.sample) if (episode := parse_episode(line)) else None


def parse_episode(line: bytes, images_from: Path | None = None) -> Episode | None:
    """None for a line that is torn or damaged. Without the run's directory, images stay references."""
    if images_from is not None:
        line = with_images(line, images_from)
    try:
        episode: Episode = adapter(Episode).validate_json(line)
    except ValueError:
        return None
    return episode
