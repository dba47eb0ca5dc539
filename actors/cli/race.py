"""`episodes race`."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Annotated

import anyio

from actors.cli.options import Repeated, Samples, Switch, Tasks, groups
from actors.cli.options.environment import EnvOptions, Isolate, RemoteOptions, with_isolation
from actors.cli.options.model import ModelOptions, choose_policies
from actors.cli.options.run import BudgetOptions, EpisodeBudgetOptions, LimitOptions, RecordOptions
from actors.cli.options.sandbox import SandboxFlags
from actors.cli.process import LogLevel, run_until_signal, set_up_process, stdout_to_stderr
from actors.cli.runner import HINT_AFTER_FAILURES, HINT_AFTER_SIGNAL, HINT_AFTER_STOP, suggest_resume
from actors.cli.terminal import ExitCode, echo, escape_controls, print_error, print_json, print_rows
from actors.engine.config import RunOptions
from actors.engine.runtime import Runtime, block_on
from actors.racing import Lane, Race, start_race
from actors.runs.estimates import Estimate
from actors.runs.summary import Summary, percent
from protocol.errors import ConfigError

_PROGRESS_SECONDS = 10


def race(
    env: str,
    /,
    *,
    policy: Repeated = None,
    tasks: Tasks = None,
    samples: Samples = 1,
    seed: Annotated[int, groups.IN_EPISODES] = 0,
    max_turns: Annotated[int, groups.IN_EPISODES] = 10_000,
    max_invalid: Annotated[int, groups.IN_EPISODES] = 3,
    isolate: Annotated[Isolate | None, groups.IN_EPISODES] = None,
    json: Annotated[Switch, groups.IN_RECORDING] = False,
    log_level: Annotated[LogLevel | None, groups.IN_RECORDING] = None,
    record: RecordOptions = RecordOptions(),
    loading: EnvOptions = EnvOptions(),
    remote: RemoteOptions = RemoteOptions(),
    model: ModelOptions = ModelOptions(),
    sandboxes: SandboxFlags = SandboxFlags(),
    limits: LimitOptions = LimitOptions(),
    budgets: BudgetOptions = BudgetOptions(),
    episode_budgets: EpisodeBudgetOptions = EpisodeBudgetOptions(),
) -> int:
    """Play several policies on the same tasks and seeds, and show them side by side.

    Each policy's run is a lane, with its own run directory under --out. The exit codes are those of
    `episodes run`.

    Parameters
    ----------
    env
        A name from `episodes list`, a data file, a glob, a file.py, a folder, a module:factory,
        github:OWNER/REPO, harbor:FOLDER, or an id after hf:, gym:, textarena:, reasoning-gym:, mcp: or
        openenv:.
    policy
        Repeat it for each lane: one of the environment's policies, file.py:name, or `model` for --model.
    tasks
        How many tasks each lane plays.
    samples
        Episodes for each task.
    seed
        Seeds the environments' and the policies' randomness, and the shuffling of rows and options.
    max_turns
        Truncate an episode after this many steps.
    max_invalid
        End an episode after this many unusable replies in a row.
    isolate
        Put environments or scorers in worker processes, where a hang can be killed and a crash is contained.
    json
        Print the lanes' summaries as JSON.
    log_level
        Log events to stderr. By default only a stalled run or a blocked loop is reported.
    """
    set_up_process(log_level)
    resume_directory = record.resume_directory()
    started: Race | None = None
    directory = ""

    async def play() -> None:
        nonlocal started, directory
        first_lane = next(resume_directory.glob("1-*"), None) if resume_directory else None
        loaded = with_isolation(
            await loading.load(env, seed=seed, **await remote.load_keywords(env, first_lane)), isolate
        )
        policies = choose_policies(loaded, policy or [], model)
        if len(policies) < 2:
            offered = f"; {loaded.name} has {', '.join(loaded.baselines)}" if loaded.baselines else ""
            raise ConfigError(f"a race needs two policies or more, as --policy A --policy B{offered}")
        options = RunOptions(
            samples=samples,
            seed=seed,
            max_tasks=tasks,
            max_turns=max_turns,
            max_invalid=max_invalid,
            episode_budget=episode_budgets.budget(),
            sandbox=sandboxes.to_options(),
        )
        options |= record.run_options(f"race-{loaded.name}") | budgets.run_options()
        directory = str(options["out"])
        async with (
            Runtime(limits.limits(samples)) as runtime,
            start_race(runtime, loaded, policies, **options) as started,
            anyio.create_task_group() as task_group,
        ):
            echo(f"Racing {', '.join(policies)} on {loaded.name}; episodes go to {directory}", to_stderr=True)
            task_group.start_soon(_show_progress, started)
            await started.finish()
            task_group.cancel_scope.cancel()

    with stdout_to_stderr() if json else nullcontext():
        signal_number = block_on(lambda: run_until_signal(play))
    if started is None:
        return 128 + (signal_number or 0)
    code = _report(started.standings(), as_json=json)
    if signal_number:
        suggest_resume(HINT_AFTER_SIGNAL, record, directory, retry_failed=False)
        return 128 + signal_number
    failed = any(lane.run.summary.failed for lane in started.lanes)
    if code == ExitCode.STOPPED or failed:
        purpose = HINT_AFTER_STOP if code == ExitCode.STOPPED else HINT_AFTER_FAILURES
        suggest_resume(purpose, record, directory, retry_failed=failed)
    return code


async def _show_progress(started: Race) -> None:
    while True:
        await anyio.sleep(_PROGRESS_SECONDS)
        counts = ", ".join(f"{lane.name} {lane.run.summary.episodes:,}" for lane in started.lanes)
        echo(f"Episodes so far: {counts}", to_stderr=True)


def _report(lanes: Sequence[Lane], *, as_json: bool) -> ExitCode:
    if as_json:
        print_json(
            [{"policy": lane.name, "path": lane.run.path, **asdict(lane.run.summary)} for lane in lanes]
        )
    else:
        print_rows([*_warnings(lanes), *_table(lanes), *_notes(lanes)])
    for lane in lanes:
        if lane.stopped is not None:
            print_error(f"{lane.name} stopped: {lane.stopped}")
    if any(lane.stopped for lane in lanes):
        return ExitCode.STOPPED
    summaries = [lane.run.summary for lane in lanes]
    return (
        ExitCode.FAILED
        if any(summary.failed or not summary.episodes for summary in summaries)
        else ExitCode.OK
    )


def _warnings(lanes: Sequence[Lane]) -> Iterator[tuple[str, str]]:
    return (("warning", f"{lane.name}: {text}") for lane in lanes for text in lane.run.summary.warnings)


def _table(lanes: Sequence[Lane]) -> Iterator[tuple[str, str]]:
    """A column for each lane, and a row for each figure that any lane has."""
    scores = sorted({name for lane in lanes for name in lane.run.summary.scores})
    columns = [{"policy": escape_controls(lane.name), **_figures(lane.run.summary, scores)} for lane in lanes]
    widths = [max(len(cell or "-") for cell in column.values()) for column in columns]
    for label in columns[0]:
        if any(cells := [column[label] for column in columns]):
            yield (
                label,
                "  ".join((cell or "-").rjust(width) for cell, width in zip(cells, widths, strict=True)),
            )


def _figures(summary: Summary, scores: Sequence[str]) -> dict[str, str | None]:
    reward, shares = summary.reward, summary.step_shares
    varies = reward and reward.low is not None and reward.low != reward.high
    return {
        "scored": f"{summary.scored:,} of {summary.episodes:,}",
        "reward": _mean(reward, ".4g"),
        "95% interval": f"{reward.low:.3g} to {reward.high:.3g}" if reward and varies else None,
        "success": _mean(summary.success, ".1%"),
        **{f"score {name}": _mean(summary.scores.get(name), ".4g") for name in scores},
        "steps": f"{summary.steps:,}",
        **{
            kind: percent(shares[kind]) if shares else None
            for kind in ("native", "fallback", "guardrail", "invalid")
        },
    }


def _mean(estimate: Estimate | None, form: str) -> str | None:
    return None if estimate is None else f"{estimate.mean:{form}}"


def _notes(lanes: Sequence[Lane]) -> Iterator[tuple[str, str]]:
    for lane in lanes:
        for label, text in lane.run.summary.rows():
            if label == "note" or label.startswith("failed in"):
                yield label, f"{lane.name}: {text}"
    yield "directories", "\n".join(str(lane.run.path) for lane in lanes)
