"""`episodes run`."""

import os.path
import re
import secrets
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import anyio
from cyclopts import Parameter

from actors.cli.budget_options import BudgetOptions
from actors.cli.env_options import EnvOptions
from actors.cli.limit_options import LimitOptions
from actors.cli.options import Switch
from actors.cli.policy_options import ModelOptions, choose_policy
from actors.cli.process import LogLevel, set_up_process, stdout_kept_clean, until_signalled
from actors.cli.progress import show_progress
from actors.cli.remote_options import RemoteOptions
from actors.cli.show import print_summary
from actors.cli.terminal import Exit, command, complain, say
from actors.engine.plan import RunOptions
from actors.engine.run import EpisodeStream
from actors.engine.runtime import Runtime, block_on
from actors.isolation import isolated_env, isolated_scorer
from actors.runs.summary import plural
from protocol.errors import ConfigError, RunStopped
from protocol.interfaces import Environment


@dataclass
class _Outcome:
    run: EpisodeStream | None = None
    stopped: RunStopped | None = None
    first_failed: str | None = None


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
    if resume and out is None:
        raise ConfigError("--resume needs the run's directory; add --out DIR")
    out = out and Path(os.path.expanduser(out))  # noqa: PTH111 - shells leave the ~ of --out=~/x alone.
    outcome = _Outcome()

    async def play() -> None:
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
            runtime.stream(env=loaded, policy=player, **options) as outcome.run,
        ):
            say(f"Playing {loaded.name} with {name}; episodes go to {directory}", to_stderr=True)
            if resume:
                say(_resuming(outcome.run.summary.episodes), to_stderr=True)
            await _follow(outcome.run, outcome)

    with stdout_kept_clean() if json else nullcontext():
        signal_number = block_on(lambda: until_signalled(play))
    return _report(outcome, signal_number, named_out=out is not None, as_json=json)


def _isolated(env: Environment, what: str | None) -> Environment:
    if what in ("scorer", "all"):
        scorer, group_scorer = (hook and isolated_scorer(hook) for hook in (env.scorer, env.group_scorer))
        env = replace(env, scorer=scorer, group_scorer=group_scorer)
    return isolated_env(env) if what in ("env", "all") else env


def _resuming(kept: int) -> str:
    if kept:
        return f"Resuming after {plural(kept, 'episode')}"
    return "It holds no episode to keep, so the run starts from the beginning"


async def _follow(run: EpisodeStream, outcome: _Outcome) -> None:
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(show_progress, run)
        try:
            async for episode in run:
                if episode.error and not outcome.first_failed:
                    outcome.first_failed = f"{episode.task_id}#{episode.sample}"
        except RunStopped as error:
            outcome.stopped = error
        tasks.cancel_scope.cancel()


def new_directory(env_name: str) -> Path:
    name = re.sub(r"\W+", "-", env_name.replace(".py", "")).strip("-")
    # The random part keeps apart the runs of a sweep, which start in the same second.
    return Path("runs", f"{name:.80}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def _report(outcome: _Outcome, signal_number: int | None, *, named_out: bool, as_json: bool) -> int:
    if outcome.run is None or outcome.run.path is None:
        return 128 + (signal_number or 0)
    summary = outcome.run.summary
    print_summary(summary, outcome.run.path, as_json=as_json)

    path = str(outcome.run.path)
    again = ["--resume"] if named_out else ["--out", path, "--resume"]
    if outcome.stopped is not None:
        complain(f"the run stopped: {outcome.stopped}")
        _suggest(
            "To go on once that is mended", _this_command(*again, *["--retry-failed"] * bool(summary.failed))
        )
        return Exit.STOPPED
    if summary.status == "interrupted":
        _suggest("Interrupted. What finished is kept. To go on", _this_command(*again))
        return 128 + (signal_number or 0)
    if summary.failed:
        if outcome.first_failed:
            dashes = ["--"] if outcome.first_failed.startswith("-") else []
            _suggest("To read a failed episode", command("show", path, *dashes, outcome.first_failed))
        _suggest("To do the failed episodes again", _this_command(*again, "--retry-failed"))
        return Exit.FAILED
    if not summary.episodes:
        complain("the environment gave no tasks, so nothing was played")
        return Exit.FAILED
    return Exit.OK


def _suggest(purpose: str, line: str) -> None:
    say(f"{purpose}:\n  {line}", to_stderr=True)


def _this_command(*flags: str) -> str:
    words = [word for word in sys.argv[1:] if word.partition("=")[0] not in ("--resume", "--retry-failed")]
    end = words.index("--") if "--" in words else len(words)
    return command(*words[:end], *flags, *words[end:])
