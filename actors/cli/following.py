"""Seeing a run through for a command: its directory, progress, signals, summary and exit code."""

import os.path
import re
import secrets
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import anyio

from actors.cli.process import stdout_kept_clean, until_signalled
from actors.cli.progress import show_progress
from actors.cli.show import print_summary
from actors.cli.terminal import Exit, command, complain, say
from actors.engine.run import EpisodeStream
from actors.engine.runtime import block_on
from actors.runs.summary import plural
from protocol.errors import ConfigError, RunStopped


@dataclass
class Outcome:
    run: EpisodeStream | None = None
    stopped: RunStopped | None = None
    first_failed: str | None = None
    can_retry: bool = True


def named_directory(out: Path | None, *, resume: bool) -> Path | None:
    if resume and out is None:
        raise ConfigError("--resume needs the run's directory; add --out DIR")
    return out and Path(os.path.expanduser(out))  # noqa: PTH111 - shells leave the ~ of --out=~/x alone.


def see_through(play: Callable[[Outcome], Awaitable[None]], *, named_out: bool, as_json: bool) -> int:
    """`play` starts a run and calls `follow`. However that ends, this reports it and gives the exit code."""
    outcome = Outcome()
    with stdout_kept_clean() if as_json else nullcontext():
        signal_number = block_on(lambda: until_signalled(lambda: play(outcome)))
    return _report(outcome, signal_number, named_out=named_out, as_json=as_json)


async def follow(run: EpisodeStream, outcome: Outcome, doing: str, *, resume: bool) -> None:
    outcome.run = run
    say(f"{doing}; episodes go to {run.path}", to_stderr=True)
    if resume:
        say(_resuming(run.summary.episodes), to_stderr=True)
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


def _resuming(kept: int) -> str:
    if kept:
        return f"Resuming after {plural(kept, 'episode')}"
    return "It holds no episode to keep, so the run starts from the beginning"


def _report(outcome: Outcome, signal_number: int | None, *, named_out: bool, as_json: bool) -> int:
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
        if outcome.can_retry:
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
