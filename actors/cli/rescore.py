"""`episodes rescore`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from actors.analysis.rescoring import rescoring
from actors.analysis.sources import Source
from actors.cli.budget_options import BudgetOptions
from actors.cli.following import Outcome, follow, named_directory, new_directory, see_through
from actors.cli.limit_options import LimitOptions
from actors.cli.options import Switch
from actors.cli.process import LogLevel, set_up_process
from actors.cli.scorer_options import ImportedScorer, ScorerOptions
from actors.cli.source_options import SourceOptions
from actors.engine.budgets import Budget
from actors.engine.plan import RunOptions
from actors.engine.runtime import Runtime
from actors.scorers.answers import unscored
from actors.threads import on_a_thread
from protocol.errors import ConfigError


def rescore(
    run: Path,
    /,
    *,
    group_scorer: Annotated[str | None, Parameter(group="Scorer")] = None,
    out: Path | None = None,
    resume: Switch = False,
    retry_failed: Switch = False,
    retries: int = 0,
    max_failures: float | None = None,
    json: Switch = False,
    log_level: LogLevel | None = None,
    scoring: ScorerOptions = ScorerOptions(),
    loading: SourceOptions = SourceOptions(),
    limits: LimitOptions = LimitOptions(),
    budgets: BudgetOptions = BudgetOptions(),
) -> int:
    """Score a run's episodes anew, into a new run. No policy is called and nothing is played.

    With no scorer named, this loads the environment that the run names, for its scorers as they are now.
    The exit codes are those of `episodes run`.

    Parameters
    ----------
    run
        A run directory. It is not changed.
    group_scorer
        A file.py:function that scores the samples of one task together, after --scorer.
    out
        The new run's directory. By default a new one under runs/.
    resume
        Continue the rescore in --out.
    retry_failed
        With --resume, score again the episodes whose scorer failed.
    retries
        Further tries for a scorer that raised or timed out.
    max_failures
        Stop past this many failed episodes or, below 1, this share.
    json
        Print the summary as JSON.
    log_level
        Log events to stderr.
    """
    set_up_process(log_level)
    source, out = Source(run), named_directory(out, resume=resume)
    options = budgets.run_options()
    if options.pop("episode_budget") != Budget():
        raise ConfigError(
            "an episode's budget bounds its play, and a rescore plays nothing; use --budget-tokens"
        )
    options |= RunOptions(
        out=out or new_directory(f"{source.settings['env']}-rescored"),
        resume=resume,
        retry_failed=retry_failed,
        retries=retries,
        max_failures=max_failures,
        workers=limits.placement(),
    )

    async def play(outcome: Outcome) -> None:
        options.update(await _scorers(source, scoring, group_scorer, loading))
        async with (
            rescoring(source, options) as arguments,
            Runtime(limits.limits(source.settings["samples"])) as runtime,
            runtime.stream(**arguments) as episodes,
        ):
            await follow(episodes, outcome, f"Rescoring {source.path}", resume=resume)
            outcome.can_retry = "scorer" in episodes.summary.failures

    return see_through(play, named_out=out is not None, as_json=json)


async def _scorers(
    source: Source, flags: ScorerOptions, group: str | None, loading: SourceOptions
) -> RunOptions:
    scorer = await on_a_thread(flags.chosen)
    if scorer is not None or group is not None:
        if loading != SourceOptions():
            raise ConfigError("with a scorer named, no environment is loaded; leave its flags out")
        return RunOptions(
            scorer=scorer, group_scorer=await on_a_thread(ImportedScorer, group) if group else None
        )
    env = await loading.load(source)
    if env.scorer in (None, unscored) and env.group_scorer is None:
        raise ConfigError(f"{env.name} has no scorer of its own; name one with --scorer")
    return RunOptions(scorer=env.scorer, group_scorer=env.group_scorer)
