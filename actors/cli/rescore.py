"""`episodes rescore`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from actors.analysis.rescore import rescore_arguments
from actors.analysis.source_run import SourceRun
from actors.cli.options import Switch, groups
from actors.cli.options.environment import SourceEnvOptions
from actors.cli.options.run import BudgetOptions, LimitOptions, RecordOptions, WorkerOptions
from actors.cli.options.sandbox import SandboxFlags
from actors.cli.options.scorer import ImportedScorer, ScorerOptions
from actors.cli.process import LogLevel, set_up_process
from actors.cli.runner import RunOutcome, consume_with_progress, run_and_report
from actors.engine.config import RunOptions
from actors.engine.runtime import Runtime
from actors.hooks.threads import run_in_thread
from actors.scorers.answers import unscored
from protocol.errors import ConfigError


def rescore(
    run: Path,
    /,
    *,
    group_scorer: Annotated[str | None, Parameter(group=groups.SCORER)] = None,
    json: Annotated[Switch, groups.IN_RECORDING] = False,
    log_level: Annotated[LogLevel | None, groups.IN_RECORDING] = None,
    record: RecordOptions = RecordOptions(),
    scoring: ScorerOptions = ScorerOptions(),
    loading: SourceEnvOptions = SourceEnvOptions(),
    sandboxes: SandboxFlags = SandboxFlags(),
    limits: LimitOptions = LimitOptions(),
    workers: WorkerOptions = WorkerOptions(),
    budgets: BudgetOptions = BudgetOptions(),
) -> int:
    """Score a run's episodes again, into a new run. No policy is called and nothing is played.

    With no scorer named, this loads the environment that the run names, and uses its current scorers.
    The exit codes are those of `episodes run`.

    Parameters
    ----------
    run
        A run directory. It is not changed.
    group_scorer
        A file.py:function that scores the samples of one task together, after --scorer.
    json
        Print the summary as JSON.
    log_level
        Log events to stderr. By default only a stalled run or a blocked loop is reported.
    """
    set_up_process(log_level)
    source = SourceRun(run)
    options = record.run_options(f"{source.settings['env']}-rescored") | budgets.run_options()
    options |= RunOptions(workers=workers.to_workers(), sandbox=sandboxes.to_options())

    async def play(outcome: RunOutcome) -> None:
        options.update(await _scorers(source, scoring, group_scorer, loading))
        async with (
            rescore_arguments(source, options) as arguments,
            Runtime(limits.limits(source.settings["samples"])) as runtime,
            runtime.stream(**arguments) as episodes,
        ):
            await consume_with_progress(episodes, outcome, f"Rescoring {source.path}", resume=record.resume)
            outcome.can_retry = "scorer" in episodes.summary.failures

    return run_and_report(play, record, as_json=json)


async def _scorers(
    source: SourceRun, flags: ScorerOptions, group: str | None, loading: SourceEnvOptions
) -> RunOptions:
    scorer = await run_in_thread(flags.make_scorer)
    if scorer is not None or group is not None:
        if loading != SourceEnvOptions():
            raise ConfigError("with a scorer named, no environment is loaded; leave its flags out")
        return RunOptions(
            scorer=scorer, group_scorer=await run_in_thread(ImportedScorer, group) if group else None
        )
    env = await loading.load(source)
    if env.scorer in (None, unscored) and env.group_scorer is None:
        raise ConfigError(f"{env.name} has no scorer of its own; name one with --scorer")
    return RunOptions(scorer=env.scorer, group_scorer=env.group_scorer)
