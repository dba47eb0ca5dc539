"""Warnings for a run that makes no progress, and for a hook that blocks the event loop."""

import logging
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType

import anyio

from actors.engine.context import RunContext
from actors.hooks.loop import Loop
from protocol.context import EpisodeContext
from protocol.logs import WATCH_LOG, log

_ENGINE = tuple(str(Path(__file__).parents[1] / package) for package in ("engine", "hooks"))
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_NAMED_CALLS = 3


async def report_stalls(run: RunContext, even_if_idle: bool = True) -> None:
    """Logs what is waiting where, each time a whole period passes with no call begun or ended."""

    def progress() -> list[tuple[int, int, int]]:
        return [(meter.calls, meter.active, meter.queued) for meter in run.meters.values()]

    period = run.config.limits.stall_warning
    while True:
        before, quiet = progress(), 0.0
        while True:
            await anyio.sleep(max(period, quiet / 2))
            if progress() != before:
                break
            quiet += max(period, quiet / 2)
            # An outage has warnings of its own.
            if not run.outages.describe() and ((waiting := "; ".join(_waits(run))) or even_if_idle):
                fields = {"run": run.id, "seconds": quiet, "waiting": waiting or "for the next task"}
                log(logging.WARNING, "run_stalled", None, logger=WATCH_LOG, **fields)


def _waits(run: RunContext) -> Iterator[str]:
    runtime = run.runtime
    for stage in (runtime.sandbox_stage, runtime.env_stage, runtime.policy_stage, runtime.scorer_stage):
        meter = run.meters[stage.name]
        ours = [
            f"{context.episode} for {age:.0f} s" for context, age in stage.calls() if context.run == run.id
        ]
        if ours or meter.active or meter.queued:  # An agent is in a call, and may hold no slot.
            oldest = f" (longest: {', '.join(ours[:_NAMED_CALLS])})" if ours else ""
            yield f"{stage.name}: {max(meter.active, len(ours))} in calls{oldest}, {meter.queued} queued"
    if (recorder := run.meters["recorder"]).active:
        yield f"recorder: a write has not returned, {recorder.queued} queued"
    if unread := run.meters["caller"].queued:
        yield f"caller: {unread} recorded and not yet read"
    elif run.meters["episodes"].queued:
        yield "admission: waiting for an episode slot"


class BlockedLoopDetector:
    """Names an `async def` hook that blocks the loop. It watches from a thread, as the loop cannot run."""

    def __init__(self, patience: float) -> None:
        self._call_on_loop = Loop().call_from_thread
        self._patience = min(patience, threading.TIMEOUT_MAX)
        self._loop_thread = threading.get_ident()
        self._closed = threading.Event()
        self._named: set[str] = set()
        with suppress(RuntimeError):  # A shortage of threads is no reason to refuse every run.
            threading.Thread(target=self._watch, name="episode-actors watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(self._patience / 2):
            answered, suspect = threading.Event(), None
            try:
                self._call_on_loop(answered.set)
            except RuntimeError:  # The loop is gone.
                return
            while not answered.wait(self._patience / 2) and not self._closed.is_set():
                # A loop that is merely busy is late too, but it is not in the same call twice running.
                stack = _stack(sys._current_frames().get(self._loop_thread))
                entry = _hook_entry(stack)
                if entry is not None and stack[entry] is suspect:
                    self._report(stack, entry)
                suspect = None if entry is None else stack[entry]

    def _report(self, stack: list[FrameType], entry: int) -> None:
        hook = stack[entry].f_code.co_qualname
        if hook in self._named:
            return
        self._named.add(hook)
        theirs = (
            frame for frame in reversed(stack[entry:]) if not frame.f_code.co_filename.startswith(_LIBRARIES)
        )
        innermost = next(theirs, stack[entry])
        where = f"{innermost.f_code.co_filename}, line {innermost.f_lineno}"
        problem = (
            f"{hook} blocked the event loop for over {self._patience:g} s ({where}), which stalls every "
            "episode; await what it waits for, or make it a plain def so that it runs on a thread"
        )
        values = (value for frame in reversed(stack[:entry]) for value in frame.f_locals.values())
        context = next((value for value in values if isinstance(value, EpisodeContext)), None)
        if context is not None:
            context.notes.append(problem)
        log(logging.WARNING, "loop_blocked", context, logger=WATCH_LOG, hook=hook, problem=problem)


def _stack(frame: FrameType | None) -> list[FrameType]:
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack[::-1]


def _hook_entry(stack: list[FrameType]) -> int | None:
    """Where the engine first called out to code that is not its own. None if the engine made no call."""
    for index in range(1, len(stack)):
        caller, callee = stack[index - 1].f_code, stack[index].f_code
        module = stack[index].f_globals.get("__name__", "")
        if caller.co_filename.startswith(_ENGINE) and not callee.co_filename.startswith(_ENGINE):
            if caller.co_name in ("block_on", "<lambda>") or module.startswith(
                ("anyio", "structlog", "actors.runs", "protocol")
            ):
                continue
            return index
    return None
