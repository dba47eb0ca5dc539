"""`episodes fork`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from actors.analysis.forking import forking
from actors.analysis.sources import Source
from actors.cli.budget_options import BudgetOptions
from actors.cli.following import Outcome, follow, named_directory, new_directory, see_through
from actors.cli.limit_options import LimitOptions
from actors.cli.options import Switch
from actors.cli.policy_options import ModelOptions, choose_policy
from actors.cli.process import LogLevel, set_up_process
from actors.cli.scorer_options import ScorerOptions
from actors.cli.show import with_settings
from actors.cli.source_options import SourceOptions
from actors.cli.terminal import say
from actors.engine.budgets import Budget
from actors.engine.plan import RunOptions
from actors.engine.runtime import Runtime
from actors.runs.settings import changes, describe
from actors.threads import on_a_thread
from protocol.errors import ConfigError
from protocol.interfaces import Environment
from protocol.plain import plain


def fork(
    run: Path,
    episode: str,
    /,
    *,
    at: int,
    samples: Annotated[int, Parameter(name=["--samples", "-k"])] = 1,
    policy: str | None = None,
    seed: int = 0,
    force: Switch = False,
    out: Path | None = None,
    resume: Switch = False,
    retry_failed: Switch = False,
    retries: int = 0,
    max_turns: int | None = None,
    json: Switch = False,
    log_level: LogLevel | None = None,
    loading: SourceOptions = SourceOptions(),
    scoring: ScorerOptions = ScorerOptions(),
    model: ModelOptions = ModelOptions(),
    limits: LimitOptions = LimitOptions(),
    budgets: BudgetOptions = BudgetOptions(),
) -> int:
    """Branch from the middle of an episode, with the same policy or another, into a new run.

    This loads and runs the environment that the run names. The exit codes are those of `episodes run`.

    Parameters
    ----------
    run
        A run directory. It is not changed.
    episode
        A task's id, with #SAMPLE after it for any sample but the first; or a position in the run, from 0.
    at
        How many steps to keep. The branches begin with the next, and 0 is straight after the reset.
    samples
        How many branches.
    policy
        One of the environment's policies (by default the run's), or your own as file.py:name.
    seed
        Decides the policy's randomness. The environment keeps the episode's seed.
    force
        Go ahead even if the environment says that it has side effects.
    out
        The new run's directory. By default a new one under runs/.
    resume
        Continue the fork in --out.
    retry_failed
        With --resume, do failed branches again.
    retries
        Further tries for a branch that raised or timed out.
    max_turns
        Truncate a branch after so many steps, inherited ones included. By default as in the run.
    json
        Print the summary as JSON.
    log_level
        Log events to stderr.
    """
    set_up_process(log_level)
    source, out = Source(run), named_directory(out, resume=resume)
    found = source.find(episode)
    options = budgets.run_options()
    if options["episode_budget"] == Budget():
        del options["episode_budget"]
    if max_turns is not None:
        options["max_turns"] = max_turns
    options |= RunOptions(
        samples=samples,
        seed=seed,
        out=out or new_directory(f"{source.settings['env']}-fork"),
        resume=resume,
        retry_failed=retry_failed,
        retries=retries,
        workers=limits.placement(),
    )

    async def play(outcome: Outcome) -> None:
        env = await loading.load(source, out if resume else None)
        if scorer := await on_a_thread(scoring.chosen):
            env = replace(env, scorer=scorer, group_scorer=None)
        arguments = forking(found, at, env, source, options, force=force)
        name, player = choose_policy(
            env, policy or (None if model.model else _same_policy(source, env)), model
        )
        _warn_of_other_scorers(source, env)
        async with (
            Runtime(limits.limits(samples)) as runtime,
            runtime.stream(policy=player, **arguments) as episodes,
        ):
            doing = f"Forking {found.task_id}#{found.sample} after step {at} with {name}"
            await follow(episodes, outcome, doing, resume=resume)

    return see_through(play, named_out=out is not None, as_json=json)


def _same_policy(source: Source, env: Environment) -> str:
    """Only a baseline. A model's address is not taken from a file, as a key would be sent to it."""
    played = source.settings["policy"]
    name = played.get("name") if isinstance(played, dict) else played
    if not isinstance(name, str) or name not in env.baselines:
        raise ConfigError(
            f"say who plays the branches, with --policy or --model; the run had {with_settings(played)}"
        )
    return name


def _warn_of_other_scorers(source: Source, env: Environment) -> None:
    now = plain({"scorer": describe(env.scorer), "group_scorer": describe(env.group_scorer)}, "a scorer")
    if changed := list(changes({name: source.settings.get(name) for name in now}, now)):
        say(f"warning: {'; '.join(changed)}; --scorer chooses how branches are scored", to_stderr=True)
