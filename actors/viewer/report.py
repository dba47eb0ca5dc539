"""A run, a comparison or a suite as one HTML file: the viewer's own page, with the data inside it."""

import gzip
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, TypeVar

import orjson

from actors.runs.images import with_references
from actors.viewer.comparisons import compare, comparison_page, side_of, telling_sample
from actors.viewer.episode_views import episode_details
from actors.viewer.feed import feed_view
from actors.viewer.index import Row, RunIndex, caseless, texts_in
from actors.viewer.listing import Query, listed_rows, samples_by_task
from actors.viewer.page import render
from actors.viewer.pictures import picture_for
from actors.viewer.run_views import breakdown_view, run_view
from actors.viewer.store import RunStore
from actors.viewer.suites import suite_view
from actors.viewer.transcript import format_entry, transcript_of
from protocol.errors import ConfigError
from protocol.images import DATA_URL
from protocol.interfaces import Picture
from protocol.json_data import dumps

MAX_BYTES = 128 * 2**20
"""The limit on a report's episodes and images, as uncompressed JSON. A browser holds them all in memory."""
_MAX_BREAKDOWNS = 8
_MAX_LISTED_FLIPS = 1_000

T = TypeVar("T")
_Choice = tuple[str, Row]
"""A run's name, and one of its episodes."""


@dataclass(frozen=True, slots=True)
class Report:
    html: str
    included: int
    """The episodes that it holds in full."""
    covered: int
    """The episodes that its figures cover."""
    kinds_left_out: int
    """The kinds of loss or failure, counted in each run, of which it holds no example."""


def report_of_run(directory: Path, max_episodes: int, picture: Picture | None) -> Report:
    builder = _Builder(RunStore(directory, follows_links=True), ["."], picture)
    return builder.build("run", {"run": "."}, max_episodes)


def report_of_comparison(a: Path, b: Path, max_episodes: int, picture: Picture | None) -> Report:
    paths = a.resolve(), b.resolve()
    root = Path(os.path.commonpath([path.parent for path in paths]))
    name_a, name_b = (str(path.relative_to(root)) for path in paths)
    builder = _Builder(RunStore(root, follows_links=True), [name_a, name_b], picture)
    builder.add_comparison(name_a, name_b)
    return builder.build("compare", {"a": name_a, "b": name_b}, max_episodes)


def report_of_suite(directory: Path, max_episodes: int, picture: Picture | None) -> Report:
    """It also compares each run with the one that leads in its environment, as the table's links do."""
    store = RunStore(directory, follows_links=True)
    suite = suite_view(store, ".")
    rows = [row for row in suite["rows"] if row["run"] and row["group"] is None]
    builder = _Builder(store, [row["run"] for row in rows], picture)
    builder.suite = suite
    for row in rows:
        if row["leader"] is not None:
            with suppress(ConfigError):  # They share no task with a reward, which the page then says.
                builder.add_comparison(row["leader"], row["run"])
    return builder.build("suite", {"suite": "."}, max_episodes)


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b'data-mode="report"' in file.read(80)


class _Builder:
    """Collects what the page would have asked a server for."""

    def __init__(self, store: RunStore, names: Iterable[str], picture: Picture | None) -> None:
        self.suite: dict[str, Any] | None = None
        self._store, self._picture = store, picture
        self._indexes = {name: RunIndex(store.directory(name)) for name in names}
        for index in self._indexes.values():
            index.advance()
        self._comparisons: list[dict[str, Any]] = []
        self._flipped: list[list[list[_Choice]]] = []
        """For each list of tasks that flipped, each task's two attempts."""
        self._images: dict[str, str] = {}

    def add_comparison(self, a: str, b: str) -> None:
        comparison = compare(self._store, a, b)
        names = {"a": a, "b": b}
        samples = {side: samples_by_task(self._indexes[name].rows) for side, name in names.items()}
        views = {}
        for kind in ("lost", "gained"):
            flips = getattr(comparison, kind)[:_MAX_LISTED_FLIPS]
            sides = {side: side_of(self._indexes[name], name, side, flips) for side, name in names.items()}
            views[kind] = comparison_page(comparison, sides, flips)
            pairs = []
            for flip in flips:
                rows = {side: sorted(samples[side][flip.task_id], key=_position) for side in names}
                pairs.append([(names[side], telling_sample(rows[side], side, flip)) for side in names])
            self._flipped.append(pairs)
        self._comparisons.append({**names, **views, "breakdowns": self._differences_by_field(a, b)})

    def _differences_by_field(self, a: str, b: str) -> list[dict[str, Any]]:
        found = []
        for by in list(self._indexes[a].fields)[:_MAX_BREAKDOWNS]:
            with suppress(ConfigError):  # It is not a field of categories.
                if breakdown := compare(self._store, a, b, by).breakdown:
                    found.append({"by": by, "breakdown": breakdown, "values": list(breakdown.groups)})
        return found

    def build(self, page: str, params: dict[str, str], max_episodes: int) -> Report:
        held = self._hold_episodes(max_episodes)
        data = {
            "start": {"page": page, "params": params},
            "runs": [self._run(name, held[name]) for name in self._indexes],
            "comparisons": self._comparisons,
            "suite": self.suite,
            "images": self._images,
        }
        left_out = sum(
            len(_causes(index, index.rows) - _causes(index, held[name]))
            for name, index in self._indexes.items()
        )
        html = render("report", gzip.compress(dumps(data), mtime=0))
        covered = sum(len(index.rows) for index in self._indexes.values())
        return Report(html, sum(map(len, held.values())), covered, left_out)

    def _hold_episodes(self, max_episodes: int) -> dict[str, dict[Row, bytes]]:
        """Encodes the episodes that matter most, until there are enough or the file would be too large."""
        held: dict[str, dict[Row, bytes]] = {name: {} for name in self._indexes}
        room, free_bytes = max_episodes, MAX_BYTES
        for together in self._in_order_of_worth(max_episodes):
            if not room:
                break
            new = [(name, row) for name, row in dict.fromkeys(together) if row not in held[name]]
            for name, row in new if len(new) <= room else ():
                encoded = self._encode(name, row)
                images = {ref: url for ref, url in _images_of(encoded).items() if ref not in self._images}
                encoded = with_references(encoded)  # The page holds each image once, as a run does.
                if (free_bytes := free_bytes - len(encoded) - sum(map(len, images.values()))) < 0:
                    return held
                held[name][row], room = encoded, room - 1
                self._images |= images
        return held

    def _in_order_of_worth(self, max_episodes: int) -> Iterator[list[_Choice]]:
        """An example of each kind in each run, then the tasks that flipped, then more of each kind."""
        examples, others = [], []
        for name, index in self._indexes.items():
            kinds = _rows_by_kind(index)
            share = max(1, max_episodes // max(1, len(kinds) * len(self._indexes)))
            examples.append([[(name, rows[0])] for rows in kinds])
            others.append([[(name, row)] for row in _in_turn(_spread(rows, share) for rows in kinds)])
        return chain(_in_turn(examples), _in_turn(self._flipped), _in_turn(others))

    def _encode(self, name: str, row: Row) -> bytes:
        index = self._indexes[name]
        picture = self._picture or picture_for(index.header.settings.get("env"), {})
        entries = transcript_of(index.episode(row))
        format_entry(entries)
        record = orjson.loads(dumps(index.episode(row, with_images=False)))
        text = caseless("\n".join(dict.fromkeys(texts_in(record))))
        return dumps({"details": episode_details(index, row, picture), "entries": entries, "text": text})

    def _run(self, name: str, held: dict[Row, bytes]) -> dict[str, Any]:
        index, rows = self._indexes[name], sorted(held, key=_position)
        breakdowns = []
        for by in list(index.fields)[:_MAX_BREAKDOWNS]:
            view = breakdown_view(self._store, name, by)
            tasks = self._store.results(name, by).tasks if "breakdown" in view else {}
            groups = [tasks[row.task_id].groups if row.task_id in tasks else () for row in rows]
            breakdowns.append({"by": by, "view": view, "groups": groups})
        return {
            "name": name,
            "view": run_view(index, Query()) | {"title": self._store.title(name), "rows": [], "reading": 1},
            "feed": feed_view(index.directory),
            "breakdowns": breakdowns,
            "episodes": [
                {"row": listed, "order": row.offset, "held": orjson.Fragment(held[row])}
                for row, listed in zip(rows, listed_rows(index, rows), strict=True)
            ],
        }


def _position(row: Row) -> tuple[int, int]:
    return row.task_index, row.sample


def _causes(index: RunIndex, rows: Iterable[Row]) -> set[str]:
    return set(filter(None, map(index.cause, rows)))


def _rows_by_kind(index: RunIndex) -> list[list[Row]]:
    """A kind is an outcome with a cause. Outcomes take turns, so that the first few kinds show them all."""
    by_outcome = defaultdict[str, dict[str | None, list[Row]]](dict)
    for row in index.rows:
        by_outcome[index.outcome(row)].setdefault(index.cause(row), []).append(row)
    return list(_in_turn(list(kinds.values()) for kinds in by_outcome.values()))


def _spread(rows: Sequence[Row], count: int) -> list[Row]:
    """Orders rows so that the first `count` are spread over them all."""
    stride = max(1, len(rows) // count)
    return [row for start in range(stride) for row in rows[start::stride]]


def _in_turn(queues: Iterable[Sequence[T]]) -> Iterator[T]:
    return (item for turn in zip_longest(*queues) for item in turn if item is not None)


def _images_of(encoded: bytes) -> dict[str, str]:
    """The data URL of each image in some JSON, by the reference that stands for it."""
    urls = {match[0] for match in DATA_URL.finditer(encoded)}
    # A data URL is known by the bracket before it.
    return {orjson.loads(with_references(b"[%b]" % url))[0]: orjson.loads(url) for url in sorted(urls)}
