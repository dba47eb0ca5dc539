"""`episodes replay`."""

from contextlib import nullcontext
from pathlib import Path

from actors.analysis.replaying import Replay, replay_run
from actors.analysis.sources import Source
from actors.cli.limit_options import LimitOptions
from actors.cli.options import Switch
from actors.cli.process import LogLevel, set_up_process, stdout_kept_clean, until_signalled
from actors.cli.source_options import SourceOptions
from actors.cli.terminal import Exit, complain, print_json, print_rows
from actors.engine.runtime import block_on


def replay(
    run: Path,
    /,
    *,
    force: Switch = False,
    json: Switch = False,
    log_level: LogLevel | None = None,
    loading: SourceOptions = SourceOptions(),
    limits: LimitOptions = LimitOptions(),
) -> int:
    """Step a run's recorded actions again, and name the first step of each episode that differs.

    This loads and runs the environment that the run names. Exits with 0 if all is the same and 1 if not.

    Parameters
    ----------
    run
        A run directory.
    force
        Go ahead even if the environment says that it has side effects.
    json
        Print the result as JSON.
    log_level
        Log events to stderr. By default only a stalled run or a blocked loop is reported.
    """
    set_up_process(log_level)
    source = Source(run)
    results: list[Replay] = []

    async def play() -> None:
        env, within = await loading.load(source), limits.limits(source.settings["samples"])
        results.append(await replay_run(source.path, env=env, force=force, limits=within))

    with stdout_kept_clean() if json else nullcontext():
        signal_number = block_on(lambda: until_signalled(play))
    if not results:
        return 128 + (signal_number or 0)
    [result] = results
    print_json(result) if json else print_rows(result.rows())
    if not result.identical and not result.different:
        complain("no episode got past its reset, so nothing was checked")
    return Exit.OK if result.identical and not result.different else Exit.FAILED
