"""One flat row for each episode, as CSV or Parquet."""

import csv
import io
from collections.abc import AsyncIterable, Iterable
from typing import Any, BinaryIO

import orjson

from actors.runs.images import with_references
from actors.spreadsheets import escape_formula
from protocol.chat import without_provider_fields
from protocol.errors import ConfigError, missing_extra
from protocol.json_data import as_text, dumps
from protocol.records import Episode

Row = dict[str, Any]
Columns = dict[str, str]
"""Each column's Arrow type, by its name."""

MAX_SCORES = 1_000
MAX_METADATA = 200
"""Further fields share the column `metadata`, as JSON."""
_BATCH_ROWS, _BATCH_CHARACTERS = 10_000, 2**23

_COLUMNS = {
    "task_id": "string",
    "task_index": "int64",
    "sample": "int64",
    "stop": "string",
    "ending": "string",
    "reward": "float64",
    "success": "bool",
    **dict.fromkeys(("steps", "invalid_steps", "fallback_steps", "guardrail_steps"), "int64"),
    **dict.fromkeys(("input_tokens", "output_tokens"), "int64"),
    **dict.fromkeys(("cost", "seconds"), "float64"),
    **dict.fromkeys(("input", "target", "last_action", "explanation", "error"), "string"),
}


def columns_of(episodes: Iterable[Episode]) -> Columns:
    names: set[str] = set()
    metadata: dict[str, set[str]] = {}
    has_more = False
    for episode in episodes:
        for name, value in episode.task.metadata.items():
            if name in metadata or len(metadata) < MAX_METADATA:
                metadata.setdefault(name, set()).update(() if value is None else [_type_of(value)])
            else:
                has_more = True
        names.update(episode.scores)
        if len(names) > MAX_SCORES:
            raise ConfigError(
                f"the run has over {MAX_SCORES:,} different score names; read episodes.jsonl instead"
            )
    columns = _COLUMNS | {f"score.{name}": "float64" for name in sorted(names)}
    for name, types in sorted(metadata.items()):
        is_number = types == {"int64", "float64"}
        columns[f"metadata.{name}"] = types.pop() if len(types) == 1 else "float64" if is_number else "string"
    return columns | ({"metadata": "string"} if has_more else {})


def _type_of(value: Any) -> str:
    """A larger whole number would lose digits among floats, or in a spreadsheet."""
    if type(value) is int and abs(value) < 10**15:
        return "int64"
    return {bool: "bool", float: "float64"}.get(type(value), "string")


def flat_row(episode: Episode, columns: Columns, *, name_images: bool = False) -> Row:
    """With `name_images`, an image is its file's name in the run, as its data would not fit in a cell."""
    steps, calls = episode.steps, list(episode.model_calls())
    valid = [step for step in steps if step.invalid is None]
    action = valid[-1].action if valid else None
    if isinstance(action, dict) and "role" in action:
        action = without_provider_fields(action) if action.get("tool_calls") else action.get("content")
    texts = {"input": episode.task.input, "target": episode.task.target, "last_action": action}
    metadata = {f"metadata.{name}": value for name, value in episode.task.metadata.items()}
    texts |= {name: value for name, value in metadata.items() if columns.get(name) == "string"}
    texts["metadata"] = {
        name.partition(".")[2]: each for name, each in metadata.items() if name not in columns
    } or None
    if name_images:
        texts = orjson.loads(with_references(dumps(texts)))
    return {
        **metadata,
        **{name: getattr(episode, name) for name in ("task_id", "task_index", "sample", "stop", "ending")},
        **{name: getattr(episode, name) for name in ("reward", "success", "explanation")},
        "steps": len(steps),
        "invalid_steps": len(steps) - len(valid),
        "fallback_steps": sum(step.source == "fallback" for step in valid),
        "guardrail_steps": sum(step.source == "guardrail" for step in valid),
        "input_tokens": _total([call.usage and call.usage.input_tokens for call in calls]),
        "output_tokens": _total([call.usage and call.usage.output_tokens for call in calls]),
        "cost": _total([call.cost for call in calls]),
        "seconds": round(episode.ended - episode.started, 6),
        **{name: None if value is None else as_text(value) for name, value in texts.items()},
        "error": episode.error and f"{episode.error.stage}: {episode.error.type}: {episode.error.message}",
        **{f"score.{name}": value for name, value in episode.scores.items()},
    }


def _total(parts: list[Any]) -> Any:
    """The sum of `parts`, or None if there are none or any is unknown."""
    return sum(parts) if parts and None not in parts else None


async def write_csv(file: BinaryIO, rows: AsyncIterable[Row], columns: Columns) -> None:
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # Excel needs the BOM to read UTF-8.
    try:
        # Quote text, or a reader that splits at semicolons or tabs could find a formula inside a cell.
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(columns)
        async for row in rows:
            writer.writerow(escape_formula(row.get(name)) for name in columns)
    finally:
        text.detach()


async def write_parquet(file: BinaryIO, rows: AsyncIterable[Row], columns: Columns) -> None:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra("Parquet", "parquet", error) from error
    schema = pyarrow.schema(list(columns.items()))
    batch, size = [], 0
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        async for row in rows:
            batch.append(row)
            size += sum(len(value) for value in row.values() if isinstance(value, str))
            if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
                writer.write_table(pyarrow.Table.from_pylist(batch, schema))
                batch, size = [], 0
        if batch:
            writer.write_table(pyarrow.Table.from_pylist(batch, schema))
