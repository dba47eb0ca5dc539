"""`episodes run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from actors.cli.dry_run import Preview, preview, print_preview
from actors.cli.options import Samples, Switch, Tasks, groups
from actors.cli.options.environment import EnvOptions, Isolate, RemoteOptions, with_isolation
from actors.cli.options.model import ModelOptions, choose_policy
from actors.cli.options.run import (
    BudgetOptions,
    EpisodeBudgetOptions,
    LimitOptions,
    RecordOptions,
    WorkerOptions,
)
from actors.cli.options.sandbox import SandboxFlags
from actors.cli.process import LogLevel, set_up_process, stdout_to_stderr
from actors.cli.run_file import fill_from_run_file
from actors.cli.runner import RunOutcome, consume_with_progress, run_and_report
from actors.cli.terminal import ExitCode
from actors.engine.config import RunOptions
from actors.engine.runtime import Runtime, block_on
from protocol.interfaces import Environment

CONFIG = (fill_from_run_file,)
"""Where cyclopts finds the settings that the command line leaves out."""
EPILOGUE = """\
ENV may also be a glob, a folder, a module:factory, github:OWNER/REPO, harbor:FOLDER, or an id after hf:,
gym:, textarena:, reasoning-gym:, mcp: or openenv:. The keys of a run.toml are `env` and these flags.

Exits with 0 if no episode failed, 1 if some did, 2 for bad input, 3 if the run stopped early, 130 on Ctrl-C
and 143 on SIGTERM.
"""
"""The end of `--help`, for what would push the main flags off the first screen."""


def run(
    env: str,
    /,
    *,
    policy: str | None = None,
    tasks: Tasks = None,
    samples: Samples = 1,
    seed: Annotated[int, groups.IN_EPISODES] = 0,
    reuse: Annotated[Path | None, groups.IN_RECORDING] = None,
    enough_groups: Annotated[int | None, groups.IN_EPISODES] = None,
    max_turns: Annotated[int, groups.IN_EPISODES] = 10_000,
    max_invalid: Annotated[int, groups.IN_EPISODES] = 3,
    dry_run: Switch = False,
    isolate: Annotated[Isolate | None, groups.IN_EPISODES] = None,
    json: Annotated[Switch, groups.IN_RECORDING] = False,
    log_level: Annotated[LogLevel | None, groups.IN_RECORDING] = None,
    record: RecordOptions = RecordOptions(),
    loading: EnvOptions = EnvOptions(),
    remote: RemoteOptions = RemoteOptions(),
    model: ModelOptions = ModelOptions(),
    sandboxes: SandboxFlags = SandboxFlags(),
    limits: LimitOptions = LimitOptions(),
    workers: WorkerOptions = WorkerOptions(),
    budgets: BudgetOptions = BudgetOptions(),
    episode_budgets: EpisodeBudgetOptions = EpisodeBudgetOptions(),
) -> int:
    """Play an environment's tasks, record the episodes, and print a summary.

    Parameters
    ----------
    env
        A data file, a name from `episodes list`, a file.py or a run.toml. More forms are at the end.
    policy
        One of the environment's policies (by default its first), or your own as file.py:name.
    tasks
        How many tasks to play.
    samples
        Episodes for each task.
    seed
        Seeds the environments' and the policy's randomness, and the shuffling of rows and options.
    reuse
        An earlier run. Its episodes are taken over where the task and the settings are unchanged, and scored
        again where only the target or the scorer has changed.
    enough_groups
        End once this many tasks have all their samples, and cancel the remaining episodes.
    max_turns
        Truncate an episode after this many steps.
    max_invalid
        End an episode after this many unusable replies in a row.
    dry_run
        Show the first requests and a rough cost, and call no model.
    isolate
        Put environments or scorers in worker processes, where a hang can be killed and a crash is contained.
    json
        Print the summary as JSON.
    log_level
        Log events to stderr. By default only a stalled run or a blocked loop is reported.
    """
    flags = dict(locals())
    set_up_process(log_level)

    async def load() -> Environment:
        return await loading.load(
            env, seed=seed, **await remote.load_keywords(env, record.resume_directory())
        )

    async def look_ahead() -> Preview:
        return await preview(await load(), policy, model, play_options(flags))

    if dry_run:
        with stdout_to_stderr():
            seen = block_on(look_ahead)
        print_preview(seen, as_json=json)
        return ExitCode.OK

    async def play(outcome: RunOutcome) -> None:
        loaded = with_isolation(await load(), isolate)
        name, chosen_policy = choose_policy(loaded, policy, model)
        options = play_options(flags) | record.run_options(loaded.name)
        async with (
            Runtime(limits.limits(samples)) as runtime,
            runtime.stream(env=loaded, policy=chosen_policy, **options) as episodes,
        ):
            await consume_with_progress(
                episodes, outcome, f"Playing {loaded.name} with {name}", resume=record.resume
            )

    return run_and_report(play, record, as_json=json)


def play_options(flags: Mapping[str, Any]) -> RunOptions:
    """Those of a run's options that are not about its directory. `flags` are the arguments of `run`."""
    options = RunOptions(
        samples=flags["samples"],
        seed=flags["seed"],
        reuse=flags["reuse"],
        max_tasks=flags["tasks"],
        max_turns=flags["max_turns"],
        max_invalid=flags["max_invalid"],
        enough_groups=flags["enough_groups"],
        episode_budget=flags["episode_budgets"].budget(),
        workers=flags["workers"].to_workers(),
        sandbox=flags["sandboxes"].to_options(),
    )
    options.update(flags["budgets"].run_options())
    return options
