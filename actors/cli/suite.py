"""`episodes suite`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import anyio

from actors.analysis.suite_table import Format
from actors.analysis.suites import Cell, limits_for, play_cells, table_of
from actors.cli.options import Out, Switch, Tasks
from actors.cli.options.environment import with_isolation
from actors.cli.options.model import ModelOptions, choose_policy
from actors.cli.process import LogLevel, run_until_signal, set_up_process, stdout_to_stderr
from actors.cli.run import play_options
from actors.cli.suite_file import Flags, SuiteFile, read_suite
from actors.cli.terminal import ExitCode, echo
from actors.engine.runtime import block_on
from actors.hooks.threads import run_in_thread
from actors.models.chat_model import ChatModel, share_limits
from actors.models.tokens.model import TokenModel
from actors.runs.summary import plural
from protocol.errors import ActorsError, ConfigError, require_count
from protocol.interfaces import Environment, Model

_PROGRESS_SECONDS = 10


def suite(
    file: Path,
    /,
    *,
    out: Out = None,
    tasks: Tasks = None,
    by: str | None = None,
    format: Format = "text",
    json: Switch = False,
    retry_failed: Switch = False,
    reuse: Path | None = None,
    budget_tokens: int | None = None,
    budget_cost: float | None = None,
    log_level: LogLevel | None = None,
) -> int:
    """Play several models or agents on several environments, and print a table.

    Running it again does only what is missing. Exits with 0 if no episode failed, 1 if some did, 2 for a bad
    file, and 3 if a run was refused or stopped early.

    Parameters
    ----------
    file
        A TOML file with the flags of `episodes run`: at the top for all runs, under [models.NAME] for one
        model, and under [envs.NAME] for one environment.
    out
        The suite's directory. By default runs/ and the file's name.
    tasks
        How many tasks to play, of each environment that does not say.
    by
        A column of the tasks' metadata. The table also gets a row for each of its values.
    format
        How to print the table.
    json
        Print the table as JSON, as --format json does.
    retry_failed
        Play failed episodes again.
    reuse
        An earlier suite's directory, whose unchanged episodes are taken over.
    budget_tokens
        Stop once the whole suite has used this many tokens.
    budget_cost
        Stop once the whole suite has cost this much.
    log_level
        Log events to stderr. By default only a stalled or stopped run, or a blocked loop, is reported.
    """
    if json and format not in ("text", "json"):
        raise ConfigError(f"--json and --format {format} both choose the format; keep one")
    if tasks is not None:
        require_count("--tasks", tasks, least=1)
    set_up_process(log_level)
    paths = {name: path and str(path.absolute()) for name, path in (("out", out), ("reuse", reuse))}
    amounts = {"tasks": tasks, "budget_tokens": budget_tokens, "budget_cost": budget_cost}
    given = read_suite(file, paths | amounts | {"retry_failed": retry_failed or None})
    directory, cells = given.whole["record"].out or Path("runs", file.stem), list[Cell]()

    async def play() -> None:
        cells.extend(await _make_cells(given, directory))
        models, flags = len({cell.policy_name for cell in cells}), given.whole["limits"]
        samples = max(each["samples"] for each in given.cells.values())
        limits = flags.limits(samples)
        if flags.concurrency is None and flags.policy_limit is None:
            limits = limits_for(limits, models, samples)
        echo(f"Playing {plural(len(cells), 'run')}; episodes go to {directory}", to_stderr=True)
        refusal = None
        async with anyio.create_task_group() as progress:
            progress.start_soon(_show_progress, cells)
            try:
                await play_cells(cells, directory, limits, given.whole["budgets"].run_options()["budget"])
            except ConfigError as error:  # If raised here, it would be in an exception group.
                refusal = error
            progress.cancel_scope.cancel()
        if refusal is not None:
            raise refusal

    with stdout_to_stderr():
        signal_number = block_on(lambda: run_until_signal(play))
    if signal_number:
        echo(
            "Interrupted. Finished episodes are kept, and the same command goes on from here.", to_stderr=True
        )
        return 128 + signal_number
    result = block_on(lambda: table_of(cells, directory, by or given.by))
    echo(result.table("json" if json else format))
    if any(cell.problem for cell in cells):
        return ExitCode.STOPPED
    if any(cell.run and (cell.run.summary.failed or not cell.run.summary.episodes) for cell in cells):
        echo("To play the failed episodes again, add --retry-failed.", to_stderr=True)
        return ExitCode.FAILED
    return ExitCode.OK


@dataclass(frozen=True, kw_only=True)
class _Shared:
    models: dict[str, Model | None] = field(default_factory=dict)
    limiters: dict[Any, Any] = field(default_factory=dict)


class _SharingOptions(ModelOptions):
    """Runs with the same flags get one model, loaded once. Models of one endpoint share its limits."""

    shared: _Shared

    def make_model(self) -> Model | None:
        plain = ModelOptions(**{each.name: getattr(self, each.name) for each in fields(self)})
        if (key := repr(plain)) not in self.shared.models:
            model = self.shared.models[key] = plain.make_model()
            if isinstance(source := model.source if isinstance(model, TokenModel) else model, ChatModel):
                share_limits(source, self.shared.limiters)
        return self.shared.models[key]


async def _make_cells(given: SuiteFile, directory: Path) -> list[Cell]:
    cells, shared, loaded = [], _Shared(), dict[str, Environment | ActorsError]()
    for (env_name, model_name), flags in given.cells.items():
        options = play_options(flags) | replace(flags["record"], out=directory).run_options(env_name)
        cell = Cell(env_name, model_name, None, model_name, options)
        key = repr([flags[name] for name in ("env", "seed", "loading", "remote", "isolate", "tasks")])
        if key not in loaded:
            loaded[key] = await _load(flags, cell.directory(directory))
        model = _SharingOptions(
            **{each.name: getattr(flags["model"], each.name) for each in fields(ModelOptions)}
        )
        model.shared = shared
        try:
            if isinstance(env := loaded[key], ActorsError):
                raise env
            cell.policy, cell.env = (await run_in_thread(choose_policy, env, flags["policy"], model))[1], env
        except ActorsError as error:
            cell.problem = str(error)
        cells.append(cell)
    return cells


async def _load(flags: Flags, earlier_run: Path) -> Environment | ActorsError:
    try:
        remote = await flags["remote"].load_keywords(flags["env"], earlier_run)
        return with_isolation(
            await flags["loading"].load(flags["env"], seed=flags["seed"], **remote), flags["isolate"]
        )
    except ActorsError as error:
        return error


async def _show_progress(cells: Sequence[Cell]) -> None:
    while True:
        await anyio.sleep(_PROGRESS_SECONDS)
        summaries = [cell.run.summary for cell in cells if cell.run]
        episodes, going = (
            sum(each.episodes for each in summaries),
            sum(each.status == "running" for each in summaries),
        )
        echo(
            f"{plural(episodes, 'episode')} so far; {going} of {plural(len(cells), 'run')} still going",
            to_stderr=True,
        )
