"""Calling a Freesolo loader, and finding the rows and the contract that go with what it gives."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from actors.envs.arguments import accepts, fit_arguments
from actors.envs.freesolo import is_environment
from actors.envs.freesolo.instance import Instance, Lane
from actors.envs.freesolo.playing import Plays
from actors.envs.freesolo.rows import decode, tasks_from
from actors.envs.freesolo.scoring import Scoring
from actors.paths import expanded
from protocol.errors import ConfigError
from protocol.interfaces import Environment
from protocol.records import Task

_CONTRACT_FILE = "TRAINING_CONTRACT.md"
_PASSED_ON = ("dataset_path", "split", "contract_path")


@dataclass(frozen=True, kw_only=True)
class _Options:
    """The arguments that mean something here. Any other is the loader's alone."""

    records: Any = None
    dataset_path: Path | None = None
    split: str = "train"
    contract_path: Path | None = None
    contract_text: str = ""
    turn_ceiling: int | None = None
    keep_error_scores: bool = False


def load_with_sdk(
    loader: Callable[..., Any], name: str, args: Mapping[str, Any], base: Path
) -> tuple[Any, dict[str, Any]]:
    ours = {part.name for part in fields(_Options)}
    given = fit_arguments(_Options, {k: v for k, v in args.items() if k in ours and v is not None}, name)
    options = _Options(**given)
    split = options.split.strip()
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", split):
        raise ConfigError(f"split={options.split!r:.80} will not do; a split has a name such as test")
    if options.turn_ceiling is not None and options.turn_ceiling < 1:
        raise ConfigError(f"turn_ceiling must be 1 or more, not {options.turn_ceiling}")

    dataset = _located(options.dataset_path, base) or _discovered(base, split)
    contract = _located(options.contract_path, base) or base / _CONTRACT_FILE
    if split != "train" and dataset is None and options.records is None and not accepts(loader, "split"):
        raise ConfigError(f"{name} has no split {split!r}; add dataset/{split}.jsonl, or pass dataset_path")
    offered = zip(_PASSED_ON, (dataset, split if "split" in given else None, contract), strict=True)
    theirs = {key: value for key, value in args.items() if key not in ours}
    passed = {key: str(value) for key, value in offered if value and accepts(loader, key)}
    fitted = fit_arguments(loader, theirs | passed, name)
    # Not the resolved paths: those differ between machines, and a run must resume on any.
    recorded = given | {key: fitted[key] for key in theirs}

    lane = Lane()  # What the loader opens may be bound to its thread, so it gets one that can be kept.
    env = lane.call(functools.partial(loader, **fitted))
    if not is_environment(env):  # One of our own kind, which only borrows from the SDK.
        if unused := [key for key in given if key not in passed]:
            raise ConfigError(f"{name} gave no Freesolo environment, so {unused[0]} does not apply to it")
        return env, recorded
    tasks = lane.call(_tasks, env, options, dataset, base, name)
    instance = Instance(env, lane, _contract_text(options, contract), tasks, options.turn_ceiling)
    plays = Plays(instance, tasks)
    scoring = Scoring(instance, plays, keep_errors=options.keep_error_scores)
    again = _LoadAgain(loader, name, dict(args), base)
    groups = instance.scores_groups
    return Environment(
        factory=_Hook(plays.start, again, "factory"),
        tasks=tasks,
        scorer=None if groups else _Hook(scoring.freesolo_reward, again, "scorer"),
        group_scorer=_Hook(scoring.freesolo_rewards, again, "group_scorer") if groups else None,
        transcript_scorer=scoring.score_transcript,
        demonstration=instance.demonstration,
    ), recorded


class _LoadAgain:
    """Unpickles as the environment, loaded afresh. The SDK's object holds threads, which do not pickle."""

    def __init__(self, *how: Any) -> None:
        self._how = how

    def __reduce__(self) -> tuple[Any, ...]:
        return _environment_alone, self._how


def _environment_alone(*how: Any) -> Any:
    return load_with_sdk(*how)[0]


class _Hook(functools.partial[Any]):
    """A hook that a worker process takes from its own copy of the environment."""

    _source: tuple[_LoadAgain, str]

    def __new__(cls, method: Callable[..., Any], again: _LoadAgain, part: str) -> Self:
        hook = super().__new__(cls, method)
        hook._source = again, part
        return hook

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._source


def _located(path: Path | None, base: Path) -> Path | None:
    if path is None:
        return None
    path = expanded(path)
    return base / path if (base / path).exists() else path


def _discovered(base: Path, split: str) -> Path | None:
    places = (
        base / at / f"{split}.{kind}" for at in ("dataset", "datasets", "") for kind in ("jsonl", "json")
    )
    return next((path for path in places if path.is_file()), None)


def _tasks(env: Any, options: _Options, dataset: Path | None, base: Path, name: str) -> list[Task]:
    if options.records is not None:
        if isinstance(options.records, str | Mapping) or not isinstance(options.records, Iterable):
            raise ConfigError("records is a list of rows; for a file, use dataset_path")
        return tasks_from(options.records, "records")
    split, train = options.split.strip(), _discovered(base, "train")
    # An environment may filter its own training file, so naming that file does not go round it.
    if dataset and not (train and dataset.resolve() == train.resolve()):
        return tasks_from(dataset, str(dataset))
    if dataset is None and train is not None:
        raise ConfigError(
            f"{name} has no file for the split {split!r}, only {train}; add {split}{train.suffix} beside it, "
            "or pass dataset_path"
        )
    for attribute in ("dataset", "examples"):
        if (rows := getattr(env, attribute, None)) is not None:
            source: Any = _located(Path(rows), base) if isinstance(rows, str | Path) else rows
            return tasks_from(getattr(source, "examples", source), f"the `{attribute}` of {name}")
    if dataset is None:
        raise ConfigError(
            f"{name} has no rows; add dataset/{split}.jsonl beside it, or pass dataset_path or records"
        )
    return tasks_from(dataset, str(dataset))


def _contract_text(options: _Options, path: Path) -> str:
    if options.contract_text:
        return options.contract_text
    if path.is_file():
        return decode(path.read_bytes(), errors="replace")
    if options.contract_path is not None:
        raise ConfigError(f"there is no contract file {options.contract_path}; check contract_path")
    return ""
