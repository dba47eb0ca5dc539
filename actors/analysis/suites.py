"""Suites: several policies on several environments, each pair an ordinary run, all on one runtime."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Unpack

import anyio

from actors.analysis.suite_table import Outcome, SuiteResult, make_table
from actors.engine.budgets import Budget, BudgetUsage, SharedBudget
from actors.engine.config import RunConfig, RunOptions
from actors.engine.limits import Limits
from actors.engine.run import EpisodeStream
from actors.engine.runtime import Runtime
from actors.hooks.threads import run_in_thread
from actors.racing import with_reusable_tasks
from actors.runs.files import HEADER
from actors.runs.reading import open_run
from protocol.errors import ConfigError, RunStopped
from protocol.interfaces import Environment, Policy
from protocol.logs import WATCH_LOG, log

MAX_CELLS = 200
"""Each holds a thread and a few files open."""


@dataclass(slots=True)
class Cell:
    """One policy on one environment."""

    env_name: str
    policy_name: str
    env: Environment | None
    """None if it could not be loaded."""
    policy: Policy | str
    options: RunOptions
    problem: str | None = None
    """Why it was refused, or stopped early."""
    run: EpisodeStream | None = None

    def directory(self, suite: str | os.PathLike[str]) -> Path:
        return Path(suite, _folder_name(self.env_name), _folder_name(self.policy_name))


async def run_suite(
    envs: Mapping[str, Environment],
    policies: Mapping[str, Policy | str],
    *,
    by: str | None = None,
    limits: Limits | None = None,
    **options: Unpack[RunOptions],
) -> SuiteResult:
    """Plays each policy on each environment, all at once, and returns the table of results.

    Each pair is an ordinary run in `out/ENV/POLICY`. Calling it again does only what is missing. A run that
    is refused or stops early has the reason in its row, and leaves the others going.

    Args:
        envs: The environments, by name.
        policies: The policies, by name. A model's limits are shared by all the runs that use that object.
        by: A field of the tasks' metadata. The table also gets a row for each of its values.
        limits: For all the runs together. By default `Limits()`, with episodes and calls for each policy.
        **options: The fields of `RunOptions`, for every run. `out` is needed. `budget` is for all the runs
            together, and `reuse` names an earlier suite's directory.

    Raises:
        ConfigError: `out` is missing, two names would share a folder, or there are over 200 pairs.

    Example:
        ```python
        from actors import load_environment, run_suite

        levels = ("easy", "medium")
        envs = {level: await load_environment("sokoban", {"difficulty": level}) for level in levels}
        print(await run_suite(envs, {"random": "random", "solver": "solver"}, max_tasks=10, out="runs/suite"))
        ```
    """
    if not (isinstance(envs, Mapping) and isinstance(policies, Mapping)):
        raise ConfigError('a suite takes its environments and policies by name, as in {"math": env}')
    if (out := options.get("out")) is None:
        raise ConfigError("a suite needs a directory for its runs; pass out=")
    cells = [
        Cell(env_name, policy_name, Environment.of(env), policy, options)
        for env_name, env in envs.items()
        for policy_name, policy in policies.items()
    ]
    limits = limits or limits_for(Limits(), len(policies), options.get("samples") or 1)
    await play_cells(cells, Path(out), limits, options.get("budget"))
    return await table_of(cells, Path(out), by)


def limits_for(each: Limits, policies: int, samples: int) -> Limits:
    count = max(policies, 1)
    return replace(each, episodes=max(each.episodes, samples) * count, policy=each.policy * count)


async def play_cells(cells: Sequence[Cell], out: Path, limits: Limits, budget: Budget | None) -> None:
    """Fills in each cell's `run` and `problem`. Raises ConfigError only before any has started."""
    _check_names(cells)
    if await anyio.Path(out, HEADER).exists():
        raise ConfigError(f"{out} holds one run, and a suite needs a directory of its own (--out)")
    for cell in cells:
        cell.options = cell.options | RunOptions(out=cell.directory(out), resume=True, reuse=_reused(cell))
        with suppress(ConfigError):  # That is the cell's own. An unknown option is everybody's.
            if cell.env is not None:
                RunConfig.build(None, cell.env, cell.policy, limits, cell.options)
    shared = None
    if budget is not None and (budget.tokens or budget.cost):
        shared = SharedBudget(**asdict(budget), spent=await run_in_thread(_spent_in, out))
    await _share_tasks(cells)
    opening = defaultdict[str, anyio.Lock](anyio.Lock)
    async with Runtime(limits) as runtime, anyio.create_task_group() as tasks:
        for cell in cells:
            cell.options["budget"] = shared or budget
            tasks.start_soon(_play, runtime, cell, opening[cell.env_name])


async def _play(runtime: Runtime, cell: Cell, opening: anyio.Lock) -> None:
    try:
        if cell.env is not None:
            async with AsyncExitStack() as leaving:
                async with opening:  # An environment's tasks are validated by one run at a time.
                    stream = runtime.stream(env=cell.env, policy=cell.policy, **cell.options)
                    cell.run = await leaving.enter_async_context(stream)
                async for _ in cell.run:
                    pass
    except (ConfigError, RunStopped) as error:
        cell.problem = str(error)
    if cell.problem:
        names = {"env": cell.env_name, "policy": cell.policy_name}
        log(logging.WARNING, "cell_stopped", None, logger=WATCH_LOG, **names, problem=cell.problem)


async def table_of(cells: Sequence[Cell], out: Path, by: str | None) -> SuiteResult:
    outcomes = [
        Outcome(
            cell.env_name,
            cell.policy_name,
            cell.directory(out),
            cell.run.summary if cell.run else None,
            cell.problem,
        )
        for cell in cells
    ]
    table: SuiteResult = await run_in_thread(make_table, outcomes, out, by)
    return table


async def _share_tasks(cells: Sequence[Cell]) -> None:
    """Runs that shared a generator would each get different tasks."""
    read: dict[int, Environment] = {}
    originals = [cell.env for cell in cells]  # Kept, so that no id is used twice.
    for cell, env in zip(cells, originals, strict=True):
        if env is not None:
            if id(env) not in read:
                read[id(env)] = await with_reusable_tasks(
                    env, cell.options.get("max_tasks") or env.default_tasks
                )
            cell.env = read[id(env)]


def _reused(cell: Cell) -> Path | None:
    if (suite := cell.options.get("reuse")) is None:
        return None
    if not any(_runs_in(Path(suite))):
        raise ConfigError(f"{suite} holds no suite to reuse; name an earlier suite's directory")
    return directory if (directory := cell.directory(suite)).joinpath(HEADER).is_file() else None


def _runs_in(suite: Path) -> Iterable[Path]:
    return (header.parent for header in suite.glob(f"*/*/{HEADER}"))


def _spent_in(suite: Path) -> BudgetUsage:
    """By all its runs, even those that are no longer among its cells."""
    spent = BudgetUsage()
    for directory in _runs_in(suite):
        with suppress(ConfigError):  # Its cell will say so.
            spent.add_spend(open_run(directory).summary.spend)
    return spent


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:60]


def _check_names(cells: Sequence[Cell]) -> None:
    if not 0 < len(cells) <= MAX_CELLS:
        raise ConfigError(
            f"a suite has 1 to {MAX_CELLS} pairs of a model and an environment, not {len(cells):,}"
        )
    kinds: tuple[Callable[[Cell], str], ...] = (lambda cell: cell.env_name, lambda cell: cell.policy_name)
    for name_of in kinds:
        folders: dict[str, str] = {}
        for name in map(name_of, cells):
            if not (isinstance(name, str) and _folder_name(name)):
                raise ConfigError(f"{name!r:.80} cannot name a folder; use letters or digits")
            if (other := folders.setdefault(_folder_name(name).casefold(), name)) != name:
                raise ConfigError(f"{other!r:.80} and {name!r:.80} would share a folder; rename one")
