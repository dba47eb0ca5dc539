"""Exporting a run, or an environment's targets, to a file for a trainer or a spreadsheet."""

import math
import os
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal, get_args

from anyio.lowlevel import checkpoint

from actors.envs.built_in import BUILT_IN
from actors.envs.datasets import is_data_file
from actors.envs.loading import load_environment
from actors.policies.chat import ActionMode
from actors.runs.files import EPISODES, HEADER, JOURNAL, SUPERSEDED, read_header, sync
from actors.runs.images import IMAGES
from actors.runs.reading import open_run
from actors.training.chats import Row, preference_rows, sft_rows, target_rows
from actors.training.exchanges import ExchangeBuilder
from actors.training.filters import EpisodeFilter
from actors.training.report import ExportReport
from actors.training.styles import Style, styled
from actors.training.tables import Columns, columns_of, flat_row, write_csv, write_parquet
from actors.training.tokens import exported_rows
from protocol.errors import ConfigError, require_count
from protocol.interfaces import EnvFactory, Environment
from protocol.json_data import dumps
from protocol.records import Episode

Format = Literal["sft", "preference", "tokens", "table"]

_TABLE_WRITERS = {".csv": write_csv, ".parquet": write_parquet}


async def export_run(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: Format | None = None,
    min_reward: float | None = None,
    successful: bool = False,
    per_turn: bool = False,
    style: Style | None = None,
    env: Environment | EnvFactory | None = None,
    history: int | None = None,
    action_mode: ActionMode = "auto",
    model_version: str | None = None,
    overwrite: bool = False,
) -> ExportReport:
    """Writes a run as training data or as a table.

    The file is written atomically. Failed and cancelled episodes appear only in tables.

    Args:
        run: A run directory.
        out: The file to write: `.jsonl`, or `.csv` or `.parquet` for a table.
        format: `sft` for chats to fine-tune on, `preference` for chosen and rejected pairs, `tokens` for
            token ids with a loss mask, or `table` for one row for each episode. By default `table` for a
            `.csv` or `.parquet` file, and otherwise `sft`.
        min_reward: Keeps only episodes with at least this reward.
        successful: Keeps only episodes that succeeded.
        per_turn: For `sft`, writes each reply as a `prompt` and a `completion`, instead of each
            conversation as `messages`.
        style: How `sft` and `preference` write tool calls and images. With `trl`, a call's arguments are an
            object and images have a column. With `openai`, arguments are JSON text and images are in the
            messages. By default `openai` for `messages` rows, and `trl` for the others.
        env: The run's environment, for its prompt and tools. `sft` and `preference` need it, unless the
            environment is built in or a data file.
        history: For a scripted policy's run, how many earlier turns each prompt shows. By default all.
        action_mode: For a scripted policy's run, how an action is written as a reply, as in `ChatPolicy`.
        model_version: For `tokens`, the version to write in place of the one that the server reported.
        overwrite: Whether to replace `out` if it exists.

    Returns:
        How many rows were written, and what was left out and why.

    Raises:
        ConfigError: An argument does not fit the format, `env` is needed, `out` exists or cannot be
            written, or there is nothing to export. No file is written.

    Example:
        ```python
        from actors import export_run, load_environment, run_episodes

        sokoban = await load_environment("sokoban")
        await run_episodes(env=sokoban, policy="solver", max_tasks=5, out="runs/expert")
        report = await export_run("runs/expert", "expert.jsonl", successful=True)
        print(report.rows, report.left_out)
        ```
    """
    directory, report = Path(run), ExportReport(Path(out))
    format = _format_for(report.path, format)
    _check_style(style)
    for flag, is_given, formats in (
        ("--per-turn", per_turn, ("sft",)),
        ("--style", style is not None, ("sft", "preference")),
        ("--history", history is not None, ("sft", "preference")),
        ("--action-mode", action_mode != "auto", ("sft", "preference")),
        ("--model-version", model_version is not None, ("tokens",)),
    ):
        if is_given and format not in formats:
            raise ConfigError(f"{flag} is for --format {' or '.join(formats)}, not {format}; leave it out")
    if min_reward is not None and math.isnan(min_reward):
        raise ConfigError("--min-reward must be a number")

    header, result = read_header(directory), open_run(directory)
    if header.status != "complete":
        report.warn(f"The run is not complete ({header.status}), so some episodes may be missing.")
    report.warnings += (warning for warning in result.summary.warnings if "damaged" in warning)
    episodes, episode_filter = result.episodes, EpisodeFilter(min_reward, successful)
    if format == "table":
        columns = columns_of(episodes)
        rows = _flat_rows(
            episodes, columns, episode_filter, report, name_images=(directory / IMAGES).is_dir()
        )
        return await _write(rows, report, overwrite, columns)
    if format == "tokens":
        rows = exported_rows(episodes, episode_filter, report, model_version=model_version)
    else:
        exchanges = _exchange_builder(
            header.settings, await _environment_of(header.settings, env), history, action_mode
        )
        if format == "sft":
            rows = sft_rows(episodes, exchanges, episode_filter, report, per_turn=per_turn)
        else:
            rows = preference_rows(episodes, exchanges, episode_filter, report)
        rows = styled(rows, style, report)
    return await _write(rows, report, overwrite)


async def export_targets(
    env: Environment,
    out: str | os.PathLike[str],
    *,
    max_tasks: int | None = None,
    per_turn: bool = False,
    style: Style | None = None,
    overwrite: bool = False,
) -> ExportReport:
    """Writes each task's prompt and target in the `sft` format, without playing anything.

    Args:
        env: An environment with `tasks` and a `demonstration`, as one loaded from a data file has.
        out: The `.jsonl` file to write.
        max_tasks: Exports only the first so many tasks. By default the environment's `default_tasks`, or all.
        per_turn: Writes each reply as a `prompt` and a `completion`, instead of each task as `messages`.
        style: How tool calls and images are written, as in `export_run`.
        overwrite: Whether to replace `out` if it exists.

    Returns:
        How many rows were written, and how many tasks were left out for having no target.

    Raises:
        ConfigError: The environment has no targets, its `demonstration` raised, or `out` exists or cannot be
            written. No file is written.

    Example:
        ```python
        from pathlib import Path

        from actors import export_targets, load_environment

        Path("sums.jsonl").write_text('{"question": "What is 2 + 2?", "answer": "4"}')
        report = await export_targets(await load_environment("sums.jsonl"), "sft.jsonl")
        assert report.rows == 1
        ```
    """
    report = ExportReport(Path(out))
    _format_for(report.path, "sft")
    _check_style(style)
    if max_tasks is not None:
        require_count("max_tasks (-n)", max_tasks, least=1)
    rows = target_rows(env, max_tasks, report, per_turn=per_turn)
    return await _write(styled(rows, style, report), report, overwrite)


def _check_style(style: Style | None) -> None:
    if style not in (None, *get_args(Style)):
        raise ConfigError(f"the style is {' or '.join(get_args(Style))}, not {style!r}")


def _format_for(path: Path, format: Format | None) -> Format:
    is_table = path.suffix.lower() in _TABLE_WRITERS
    format = format or ("table" if is_table else "sft")
    if format not in get_args(Format):
        raise ConfigError(f"the format is one of {', '.join(get_args(Format))}, not {format!r}")
    endings = tuple(_TABLE_WRITERS) if format == "table" else (".jsonl",)
    if path.suffix.lower() not in endings:
        raise ConfigError(f"the {format} format needs a file that ends in {' or '.join(endings)}, not {path}")
    return format


async def _environment_of(
    settings: dict[str, Any], env: Environment | EnvFactory | None
) -> Environment | None:
    """None if no prompt is needed. A user's code is never loaded just because a run directory names it."""
    if env is not None:
        return Environment.of(env)
    name = str(settings["env"])
    is_agent = isinstance(policy := _inner_policy(settings), dict) and policy.get("name") == "Agent"
    if is_data_file(name) or (is_agent and name not in BUILT_IN):  # An agent's trace has its own prompts.
        return None
    if name not in BUILT_IN:
        raise ConfigError(f"the prompt and the tools of {name} are in its code; name that with --env (env=)")
    return await load_environment(name, settings["args"])


def _inner_policy(settings: dict[str, Any]) -> Any:
    policy = settings["policy"]
    while isinstance(policy, dict) and "policy" in policy:  # Unwrap fallbacks and guardrails.
        policy = policy["policy"]
    return policy


def _exchange_builder(
    settings: dict[str, Any], env: Environment | None, history: int | None, action_mode: ActionMode
) -> ExchangeBuilder:
    policy = _inner_policy(settings)
    if by_chat_policy := isinstance(policy, dict) and {"history", "action_mode"} <= policy.keys():
        if history not in (None, policy["history"]) or action_mode not in ("auto", policy["action_mode"]):
            raise ConfigError(
                "a model's episodes are exported as it was really prompted; "
                "leave out --history and --action-mode, which are for a scripted policy's"
            )
        history = policy["history"]
    make = partial(ExchangeBuilder, history=history, action_mode=action_mode, by_chat_policy=by_chat_policy)
    parts = {name: make(part.prompt, parts={}) for name, part in env.parts.items()} if env else {}
    return make(env.prompt if env else None, parts=parts)


async def _flat_rows(
    episodes: Iterable[Episode],
    columns: Columns,
    episode_filter: EpisodeFilter,
    report: ExportReport,
    *,
    name_images: bool,
) -> AsyncIterator[Row]:
    for episode in episodes:
        if why := episode_filter.why_rejected(episode):
            report.leave_out("episode", why)
        else:
            yield flat_row(episode, columns, name_images=name_images)


async def _write(
    rows: AsyncIterable[Row], report: ExportReport, overwrite: bool, columns: Columns | None = None
) -> ExportReport:
    async def counted() -> AsyncIterator[Row]:
        async for row in rows:
            report.rows += 1
            yield row
            await checkpoint()

    with _atomic_file(report.path, overwrite=overwrite) as file:
        if columns is None:
            await _write_lines(file, counted(), report.path.parent)
        else:
            await _TABLE_WRITERS[report.path.suffix.lower()](file, counted(), columns)
        if not report.rows:
            why = "".join(f"\n  left out {omission}" for omission in report.omissions())
            raise ConfigError(f"there is nothing to export, so {report.path} was not written{why}")
    return report


async def _write_lines(file: BinaryIO, rows: AsyncIterable[Row], scratch: Path) -> None:
    """If any row has `images`, all get the column, as TRL decides by the first row and reads each."""
    defaults: Row = {}
    async for row in rows:
        if "images" in row and not defaults:
            defaults = {"images": []}
            with tempfile.TemporaryFile(dir=scratch) as earlier:
                file.seek(0)
                shutil.copyfileobj(file, earlier)
                file.seek(0)
                earlier.seek(0)
                file.writelines(line.removesuffix(b"}\n") + b',"images":[]}\n' for line in earlier)
        file.write(dumps(row if "images" in row else row | defaults) + b"\n")


@contextmanager
def _atomic_file(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    """Yields a temporary file, which is renamed to `path` only if the block does not raise."""
    _check_destination(path, overwrite=overwrite)
    draft = path.with_name(f".export-{secrets.token_hex(4)}.new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = draft.open("x+b")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror or error}; name another path") from error
    try:
        with file:
            yield file
            sync(file)
        _check_destination(path, overwrite=overwrite)  # Another program may have created it meanwhile.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _check_destination(path: Path, *, overwrite: bool) -> None:
    if path.name in (EPISODES, JOURNAL, SUPERSEDED) and (path.parent / HEADER).exists():
        raise ConfigError(f"{path} is one of a run's own files; name another")
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a plain file; name the file to write")
    if os.path.lexists(path) and not overwrite:
        raise ConfigError(f"{path} exists; name another file, or pass --overwrite")
