"""A suite's file: flags of `episodes run`, for all its runs, for each model and for each environment."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from cyclopts import App, ArgumentCollection, CycloptsError

from actors.cli.options import normalize_tokens
from actors.cli.options.run import BudgetOptions, LimitOptions
from actors.cli.run import run
from actors.cli.run_file import fill_flags, normalize_key, read_settings
from protocol.errors import ConfigError

_BUDGETS = [each.name for each in fields(BudgetOptions) if each.name != "price"]
_FOR_THE_WHOLE = {"out", "o", "reuse", *_BUDGETS, *(each.name for each in fields(LimitOptions))}
_NOT_IN_A_SUITE = {"resume", "dry_run", "json", "log_level", "enough_groups"}
_MERGED = ("arg", "param", "price")

Flags = dict[str, Any]
"""The arguments of `actors.cli.run.run`."""


@dataclass(frozen=True, slots=True)
class SuiteFile:
    whole: Flags
    cells: dict[tuple[str, str], Flags]
    """By the names of the environment and the model."""
    by: str | None


def read_suite(path: Path, overrides: Mapping[str, Any]) -> SuiteFile:
    """`overrides` replace the file's settings for the whole suite. Raises ConfigError."""
    shared = _normalized(read_settings(path), str(path))
    models, envs = (_tables(shared.pop(kind, None), kind, path) for kind in ("models", "envs"))
    if not isinstance(by := shared.pop("by", None), str | None):
        raise ConfigError(f'{path}: by names one column, as in by = "topic"')
    shared |= {name: value for name, value in overrides.items() if value is not None}
    cells = {}
    for env_name, env in envs.items():
        if "env" not in env:
            raise ConfigError(f'{path}, [envs.{env_name}]: it names no environment; add env = "FILE"')
        for model_name, model in models.items():
            if "env" in model:
                raise ConfigError(f"{path}, [models.{model_name}]: env belongs under [envs.NAME]; move it")
            where = f"{path}, {model_name} on {env_name}"
            settings = _merged(shared, env, model)
            # Or else the environment's own solver would play under the model's name.
            if not any(map(settings.get, ("model", "policy", "agent", "agent_command"))):
                raise ConfigError(f'{where}: it names nothing to play; add model = "NAME", or a policy')
            cells[env_name, model_name] = _parse(settings, path, where)
    return SuiteFile(_parse(shared | {"env": "sokoban"}, path, str(path)), cells, by)


def _tables(given: Any, kind: str, path: Path) -> dict[str, dict[str, Any]]:
    if not (isinstance(given, dict) and given and all(isinstance(each, dict) for each in given.values())):
        raise ConfigError(f"{path} needs a table for each of its {kind}, headed [{kind}.NAME]")
    tables = {name: _normalized(table, f"{path}, [{kind}.{name}]") for name, table in given.items()}
    for name, table in tables.items():
        if misplaced := table.keys() & _FOR_THE_WHOLE:
            raise ConfigError(
                f"{path}, [{kind}.{name}]: {min(misplaced)} is for the whole suite; move it to the top"
            )
        # TOML reads [models.gpt-4.1] as the table `1` inside `gpt-4`.
        if inner := next(
            (key for key, each in table.items() if isinstance(each, dict) and key[:1].isdigit()), None
        ):
            raise ConfigError(f'{path}: a name with a dot needs quotes, as in [{kind}."{name}.{inner}"]')
    return tables


def _normalized(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    short = {"n": "tasks", "k": "samples", "a": "arg"}
    settings = {short.get(name := normalize_key(key), name): value for key, value in table.items()}
    if len(settings) < len(table):
        raise ConfigError(f"{where}: a setting is given in two spellings; keep one")
    if unused := settings.keys() & _NOT_IN_A_SUITE:
        raise ConfigError(f"{where}: {min(unused)} does not apply to a suite; remove it")
    return settings


def _merged(*tables: Mapping[str, Any]) -> dict[str, Any]:
    """A later table's setting replaces an earlier one's, except that pairs such as `param` add up."""
    merged: dict[str, Any] = {}
    for table in tables:
        for name, value in table.items():
            adds = name in _MERGED and isinstance(value, dict) and isinstance(merged.get(name), dict)
            merged[name] = merged[name] | value if adds else value
    return merged


def _parse(settings: Mapping[str, Any], path: Path, where: str) -> Flags:
    def fill(_app: object, _commands: object, arguments: ArgumentCollection) -> None:
        fill_flags(arguments, settings, path)

    (app := App(config=[fill, normalize_tokens])).default(run)
    try:
        _, bound, _ = app.parse_args([], exit_on_error=False, print_error=False)
    except (ConfigError, CycloptsError) as error:
        raise ConfigError(f"{where}: {str(error).strip().removeprefix(f'{path}: ')}") from None
    bound.apply_defaults()
    return dict(bound.arguments)
