"""Rows from CSV and TSV as spreadsheets save them, and from Parquet."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from actors.envs.datasets.columns import Columns, folded
from actors.envs.datasets.text import MAX_ROW, BadRow, Rows, read_text
from protocol.errors import ConfigError

MAX_TITLE_LINES = 50
_PARQUET_BATCH = 256
_TOTALS = ("total", "totals", "grand_total")


def read_table(path: Path, encoding: str | None, columns: Columns) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))  # The module has no limit for one reader.
    lines = read_text(path, encoding)
    top = list(islice(lines, MAX_TITLE_LINES))
    separator, skipped = _find_header(top, "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", columns)
    records = _records(chain(top[skipped:], lines), separator, skipped)
    line, header = next(records, (0, []))
    names = [name or f"column_{number}" for number, name in enumerate(header, 1)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise BadRow(line, f"two columns are called {twice[0]!r}; rename one")
    width = max((number for number, name in enumerate(header, 1) if name), default=0)
    cells = [""]
    for line, cells in records:
        if any(cells[width:]):
            raise BadRow(
                line,
                f"it has more cells than the header's {width}; "
                f'name every column, and put "quotes" round a value that holds {separator!r}',
            )
        if cells != header:  # Files that were joined repeat it.
            row = dict(zip(names[:width], chain(cells, [""] * width), strict=False))
            if separator == ";":
                columns.refuse_ambiguous_number(line, row)
            yield line, row
    if folded(cells[0]).rstrip(":") in _TOTALS:
        raise BadRow(line, "it looks like a row of totals; remove it, or move it up if it is a task")


def read_parquet(path: Path) -> Rows:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise ConfigError(
            f'Parquet needs an extra ({error}); run `pip install ".[parquet]"` in the checkout'
        ) from error
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(_PARQUET_BATCH, use_threads=False)
            yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)
    except pyarrow.ArrowException as error:
        raise ConfigError(f"cannot read {path} as Parquet ({error}); write it again") from error


def _records(lines: Iterable[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    line = skipped + 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadRow(
            line, f'its quotes do not pair up ({error}); quote the whole value, and write a " in it as ""'
        ) from None


def _find_header(top: list[str], separators: str, columns: Columns) -> tuple[str, int]:
    """The separator, and how many lines lie above the header."""
    candidates = []
    for index, line in enumerate(top):
        for preference, separator in enumerate(separators):
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                names = {folded(cell) for cell in cells} - {""}
                # A title may be the word `Question` too, but it stands alone on its line.
                rank = (bool(names & columns.prompt_names), min(len(names), 2), -index, len(cells))
                candidates.append((rank, -preference, separator, index))
    return max(candidates)[2:] if candidates else (separators[0], 0)
