"""`episodes fork`."""

from pathlib import Path
from typing import Annotated

from actors.analysis.fork import fork_arguments
from actors.analysis.source_run import SourceRun
from actors.cli.options import Samples, Switch, groups
from actors.cli.options.environment import SourceEnvOptions
from actors.cli.options.model import ModelOptions, choose_policy
from actors.cli.options.run import (
    BudgetOptions,
    EpisodeBudgetOptions,
    LimitOptions,
    RecordOptions,
    WorkerOptions,
)
from actors.cli.options.sandbox import SandboxFlags
from actors.cli.options.scorer import ScorerOptions, with_scorer
from actors.cli.process import LogLevel, set_up_process
from actors.cli.runner import RunOutcome, consume_with_progress, run_and_report
from actors.cli.show import format_description
from actors.cli.terminal import echo
from actors.engine.config import RunOptions
from actors.engine.runtime import Runtime
from actors.hooks.threads import run_in_thread
from actors.hooks.wrapper import describe
from actors.runs.settings import changes
from protocol.errors import ConfigError
from protocol.interfaces import Environment
from protocol.json_data import to_json_data
from protocol.records import episode_name


def fork(
    run: Path,
    episode: str,
    /,
    *,
    at: int,
    samples: Samples = 1,
    policy: str | None = None,
    seed: Annotated[int, groups.IN_EPISODES] = 0,
    force: Switch = False,
    max_turns: Annotated[int | None, groups.IN_EPISODES] = None,
    max_invalid: Annotated[int | None, groups.IN_EPISODES] = None,
    json: Annotated[Switch, groups.IN_RECORDING] = False,
    log_level: Annotated[LogLevel | None, groups.IN_RECORDING] = None,
    record: RecordOptions = RecordOptions(),
    loading: SourceEnvOptions = SourceEnvOptions(),
    scoring: ScorerOptions = ScorerOptions(),
    model: ModelOptions = ModelOptions(),
    sandboxes: SandboxFlags = SandboxFlags(),
    limits: LimitOptions = LimitOptions(),
    workers: WorkerOptions = WorkerOptions(),
    budgets: BudgetOptions = BudgetOptions(),
    episode_budgets: EpisodeBudgetOptions = EpisodeBudgetOptions(),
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
        How many steps to keep. The branches play on from there; 0 forks straight after the reset.
    samples
        How many branches to play.
    policy
        One of the environment's policies (by default the run's), or your own as file.py:name.
    seed
        Seeds the policy's randomness. The environment keeps the episode's seed.
    force
        Go ahead even if the environment says that it has side effects.
    max_turns
        Truncate a branch after this many steps, inherited ones included. By default as in the run.
    max_invalid
        End a branch after this many unusable replies in a row. By default as in the run.
    json
        Print the summary as JSON.
    log_level
        Log events to stderr. By default only a stalled run or a blocked loop is reported.
    """
    set_up_process(log_level)
    source = SourceRun(run)
    found = source.reader.find(episode)
    options = RunOptions(
        samples=samples, seed=seed, episode_budget=episode_budgets.budget(), workers=workers.to_workers()
    )
    options |= record.run_options(f"{source.settings['env']}-fork") | budgets.run_options()
    options["sandbox"] = sandboxes.to_options()
    if max_turns is not None:
        options["max_turns"] = max_turns
    if max_invalid is not None:
        options["max_invalid"] = max_invalid

    async def play(outcome: RunOutcome) -> None:
        env = await loading.load(source, record.resume_directory())
        env = with_scorer(await run_in_thread(scoring.make_scorer), env)
        arguments = fork_arguments(found, at, env, source, options, force=force)
        name, chosen_policy = choose_policy(
            env,
            policy or (None if model.model or model.has_agent else _source_policy_name(source, env)),
            model,
        )
        _warn_if_scorers_changed(source, env)
        async with (
            Runtime(limits.limits(samples)) as runtime,
            runtime.stream(policy=chosen_policy, **arguments) as episodes,
        ):
            description = f"Forking {episode_name(found.task_id, found.sample)} after step {at} with {name}"
            await consume_with_progress(episodes, outcome, description, resume=record.resume)

    return run_and_report(play, record, as_json=json)


def _source_policy_name(source: SourceRun, env: Environment) -> str:
    """The name of the source run's policy, which must be a baseline.

    A model is never reused: its address would come from a file, and the API key would be sent there.
    """
    played = source.settings["policy"]
    name = played.get("name") if isinstance(played, dict) else played
    if not isinstance(name, str) or name not in env.baselines:
        raise ConfigError(
            f"choose the branches' policy with --policy or --model; the run had {format_description(played)}"
        )
    return name


def _warn_if_scorers_changed(source: SourceRun, env: Environment) -> None:
    now = to_json_data(
        {"scorer": describe(env.scorer), "group_scorer": describe(env.group_scorer)}, "a scorer"
    )
    if changed := list(changes({name: source.settings.get(name) for name in now}, now)):
        echo(f"warning: {'; '.join(changed)}; --scorer chooses how branches are scored", to_stderr=True)
