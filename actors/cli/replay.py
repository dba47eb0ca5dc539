"""`episodes replay`."""

from contextlib import nullcontext
from pathlib import Path

from actors.analysis.replay import Replay, replay_run
from actors.analysis.source_run import SourceRun
from actors.cli.options import Switch
from actors.cli.options.environment import SourceEnvOptions
from actors.cli.options.run import LimitOptions
from actors.cli.options.sandbox import SandboxFlags
from actors.cli.process import LogLevel, run_until_signal, set_up_process, stdout_to_stderr
from actors.cli.terminal import ExitCode, print_error, print_json, print_rows
from actors.engine.runtime import block_on


def replay(
    run: Path,
    /,
    *,
    force: Switch = False,
    json: Switch = False,
    log_level: LogLevel | None = None,
    loading: SourceEnvOptions = SourceEnvOptions(),
    sandboxes: SandboxFlags = SandboxFlags(),
    limits: LimitOptions = LimitOptions(),
) -> int:
    """Replay a run's recorded actions, and report the first step of each episode that differs.

    This loads and runs the environment that the run names. Exits with 0 if nothing differs, and else 1.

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
    source = SourceRun(run)
    results: list[Replay] = []

    async def play() -> None:
        env, run_limits = await loading.load(source), limits.limits(source.settings["samples"])
        results.append(
            await replay_run(
                source.path, env=env, force=force, limits=run_limits, sandbox=sandboxes.to_options()
            )
        )

    with stdout_to_stderr() if json else nullcontext():
        signal_number = block_on(lambda: run_until_signal(play))
    if not results:
        return 128 + (signal_number or 0)
    [result] = results
    print_json(result) if json else print_rows(result.rows())
    if not result.identical and not result.different:
        print_error("no episode got past its reset, so nothing was checked")
    return ExitCode.OK if result.identical and not result.different else ExitCode.FAILED
