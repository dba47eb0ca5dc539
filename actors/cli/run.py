"""`episodes run`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from actors.cli.budget_options import BudgetOptions
from actors.cli.env_options import EnvOptions
from actors.cli.following import Outcome, follow, named_directory, new_directory, see_through
from actors.cli.limit_options import LimitOptions
from actors.cli.options import Switch
from actors.cli.policy_options import ModelOptions, choose_policy
from actors.cli.process import LogLevel, set_up_process
from actors.cli.remote_options import RemoteOptions
from actors.cli.run_file import fill_from_run_file
from actors.engine.plan import RunOptions
from actors.engine.runtime import Runtime
from actors.isolation import isolated_env, isolated_scorer
from protocol.interfaces import Environment

CONFIG = fill_from_run_file
"""Where cyclopts finds the settings that the command line leaves out."""


def run(
    env: str,
    /,
    *,
    policy: str | None = None,
    tasks: Annotated[int | None, Parameter(name=["--tasks", "-n"])] = None,
    samples: Annotated[int, Parameter(name=["--samples", "-k"])] = 1,
    seed: int = 0,
    out: Path | None = None,
    resume: Switch = False,
    retry_failed: Switch = False,
    retries: int = 0,
    max_failures: float | None = None,
    enough_groups: int | None = None,
    max_turns: int = 10_000,
    max_invalid: int = 3,
    isolate: Literal["env", "scorer", "all"] | None = None,
    journal: Annotated[bool, Parameter(show_default=False)] = True,
    json: Switch = False,
    log_level: LogLevel | None = None,
    loading: EnvOptions = EnvOptions(),
    remote: RemoteOptions = RemoteOptions(),
    model: ModelOptions = ModelOptions(),
    limits: LimitOptions = LimitOptions(),
    budgets: BudgetOptions = BudgetOptions(),
) -> int:
    """Play an environment's tasks, record them, and sum them up.

    Exits with 0 if no episode failed, 1 if some did, 2 for bad input, 3 if the run stopped early, 130 on
    Ctrl-C and 143 on SIGTERM.

    Parameters
    ----------
    env
        A name from `episodes list`, a data file, a file.py, a folder, a module:factory, openenv:URL or
        github:OWNER/REPO. Or a run.toml, whose keys are `env` and these flags.
    policy
        One of the environment's policies (by default its first), or your own as file.py:name.
    tasks
        How many tasks to play.
    samples
        Episodes for each task.
    seed
        Decides the environments' and the policy's randomness.
    out
        The run directory. By default a new one under runs/.
    resume
        Continue the run in --out.
    retry_failed
        With --resume, do failed episodes again.
    retries
        Further tries for an episode that raised or timed out.
    max_failures
        Stop past this many failed episodes or, below 1, this share.
    enough_groups
        End once so many tasks have all their samples, and cancel the stragglers.
    max_turns
        Truncate an episode after so many steps.
    max_invalid
        End an episode after so many unusable replies in a row.
    isolate
        Put environments or scorers in worker processes, where a hang can be killed and a crash is contained.
    journal
        Keep unfinished episodes' model replies, so that a resume need not pay for them again. On by default.
    json
        Print the summary as JSON.
    log_level
        Log events to stderr. By default only a stalled run or a blocked loop is reported.
    """
    set_up_process(log_level)
    out = named_directory(out, resume=resume)

    async def play(outcome: Outcome) -> None:
        loaded = await loading.load(env, **await remote.keywords(env, out if resume else None))
        loaded = _isolated(loaded, isolate)
        name, player = choose_policy(loaded, policy, model)
        directory = out or new_directory(loaded.name)
        options = RunOptions(
            samples=samples,
            seed=seed,
            max_tasks=tasks,
            max_turns=max_turns,
            max_invalid=max_invalid,
            retries=retries,
            max_failures=max_failures,
            out=directory,
            resume=resume,
            retry_failed=retry_failed,
            journal=journal,
            enough_groups=enough_groups,
            workers=limits.placement(),
        )
        options |= budgets.run_options()
        async with (
            Runtime(limits.limits(samples)) as runtime,
            runtime.stream(env=loaded, policy=player, **options) as episodes,
        ):
            await follow(episodes, outcome, f"Playing {loaded.name} with {name}", resume=resume)

    return see_through(play, named_out=out is not None, as_json=json)


def _isolated(env: Environment, what: str | None) -> Environment:
    if what in ("scorer", "all"):
        scorer, group_scorer = (hook and isolated_scorer(hook) for hook in (env.scorer, env.group_scorer))
        env = replace(env, scorer=scorer, group_scorer=group_scorer)
    return isolated_env(env) if what in ("env", "all") else env
