"""One run on a runtime: opening it, its own task, and the reasons for which it stops.

A *leg* is one start of a run: the first, or a resume. A `Run` object lasts for one leg.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from actors.engine.admission import Admission
from actors.engine.budgets import SharedBudget
from actors.engine.config import RunConfig
from actors.engine.context import RunContext, RuntimeContext
from actors.engine.diagnostics import report_stalls
from actors.engine.group import Executor, ExecutorSpec, LocalExecutor
from actors.engine.recorder import RecorderActor
from actors.hooks.calling import as_exception, is_cancellation
from actors.hooks.loop import despite_task_cancel, wait_uninterrupted
from actors.runs.feeds import VersionStats
from actors.runs.summary import Status, Summary, plural
from protocol.errors import ConfigError, RunStopped, explain
from protocol.logs import log
from protocol.messages import Record
from protocol.records import Episode, episode_name

_MIN_EPISODES_FOR_SHARE = 20  # One failure in the first two episodes is no evidence of a 50% failure rate.


class Run:
    """Joins admission, the executor and the recorder. The runtime starts `main` as the run's own task.

    The caller's task only ever waits for that one, so however the caller is cancelled, nothing is left
    half done.
    """

    def __init__(self, config: RunConfig, runtime: RuntimeContext) -> None:
        if config.workers is not None and not isinstance(config.workers, ExecutorSpec):
            raise ConfigError(f"workers is written as Workers(4), not {config.workers!r:.80}")
        self.config = config
        self.done = anyio.Event()
        self.context = run = RunContext(config, runtime, self.stop)
        self._recorder = RecorderActor(run, self._cannot_record)
        self._admission = Admission(run, self._recorder)
        make_executor = config.workers.make_executor if config.workers else LocalExecutor
        self._executor: Executor = make_executor(run, self._send_to_recorder)
        self._opening, self._playing = anyio.CancelScope(), anyio.CancelScope()
        self._opened = anyio.Event()
        self._refusal: Exception | None = None
        self._status: Status = "running"
        self._stopped: RunStopped | None = None
        self._finished = self._failed = self._cancelled = 0
        self._final_summary: Summary | None = None

    async def main(self) -> None:
        """The run's own task. It ends when every admitted episode is recorded, and it raises nothing."""
        with anyio.CancelScope(shield=True):
            try:
                await self._open()
            except BaseException as error:
                self._refusal = _closed() if is_cancellation(error) else as_exception(error)
            else:
                self._opened.set()
                await self._play_and_record()
            finally:
                await self._release()

    async def wait_until_open(self) -> None:
        """Raises ConfigError for everything that can be known to be wrong before any episode starts."""
        await self._opened.wait()
        if self._refusal is not None:
            raise self._refusal

    def interrupt(self) -> None:
        """Cancels the episodes in play, which are recorded as cancelled."""
        self._recorder.stop_waiting()
        self._opening.cancel()
        self._playing.cancel()

    def abandon(self) -> None:
        """For a run whose task was cancelled before it could start."""
        self._refusal = _closed()
        self._opened.set()
        self.done.set()

    def stop(self, reason: str, cause: BaseException | None = None) -> None:
        """Interrupts the run, and makes its caller's loop end in RunStopped."""
        if self._final_summary is None:  # Otherwise it has played to its end, and its status is written.
            self._mark_stopped(reason, cause)
        self.interrupt()

    async def next_episode(self) -> Episode:
        episode = await self._recorder.next_for_caller()
        if episode is None:
            raise self._stopped or StopAsyncIteration
        return episode

    async def leave(self) -> None:
        """Called when the caller leaves the run's block. Returns once every episode is recorded."""
        self.interrupt()
        try:
            await wait_uninterrupted(self.done)
        finally:
            self._recorder.caller_left()

    def note_version(self, stats: VersionStats) -> None:
        self._recorder.note_version(stats)

    @property
    def expected_episodes(self) -> int | None:
        tasks = self._admission.task_count
        return tasks and tasks * self.config.samples

    def summary(self) -> Summary:
        if self._final_summary is not None and self._final_summary.status == self._status:
            return self._final_summary
        summary = self._recorder.totals.summary(self._status, self._recorder.pace())
        summary.warnings[:0] = self.context.outages.describe() if self._status == "running" else ()
        summary.warnings.extend(self._recorder.warnings())
        of_other_tasks = summary.episodes - self.context.meters["tasks"].calls * self.config.samples
        if self._status == "complete" and of_other_tasks > 0:
            summary.warnings.append(
                f"These figures include {plural(of_other_tasks, 'episode')} of an earlier leg "
                "whose tasks were not among this one's."
            )
        return summary

    async def _open(self) -> None:
        run, recorder = self.context, self._recorder
        with self._opening:
            # A new run's directory is made last, so that a refusal leaves nothing behind.
            if self.config.resume:
                run.id = await recorder.claim_directory(run.id)
            await recorder.look_at_earlier_work()
            await self._admission.validate_tasks()
            await self._executor.prepare()
            if not self.config.resume:
                run.id = await recorder.claim_directory(run.id)
        if self._opening.cancelled_caught:
            raise _closed()
        await recorder.begin_leg(self.expected_episodes)
        if run.budget is not None and not isinstance(self.config.budget, SharedBudget):
            run.budget.spent.add_spend(recorder.totals.total_spend())

    async def _play_and_record(self) -> None:
        run, recorder, monitors = self.context, self._recorder, anyio.CancelScope()
        log(logging.INFO, "run_started", run=run.id, out=self.config.out and str(self.config.out))
        run.runtime.task_group.start_soon(self._monitor, monitors, name=f"monitors of run {run.id}")
        is_complete = False
        with suppress(asyncio.CancelledError):  # The event loop is ending, and has cancelled every task once.
            async with anyio.create_task_group() as recording:
                recording.start_soon(self._run_recorder, name=f"recorder of run {run.id}")
                try:
                    is_complete = await self._play()
                finally:
                    recorder.channel.end()
        if not is_complete:
            recorder.stop_waiting()
        await despite_task_cancel(self._run_recorder)  # Whatever a cancellation left in the channel.
        monitors.cancel()
        if self._status == "running":
            self._status = (
                "complete" if is_complete else "enough" if self._has_enough_groups() else "interrupted"
            )
        self._final_summary = self.summary()
        try:
            await recorder.end_leg(self._final_summary, str(self._stopped) if self._stopped else None)
        except OSError as error:
            self._cannot_record(error)
            self._final_summary = self.summary()
        log(logging.INFO, "run_finished", run=run.id, status=self._status, episodes=self._finished)

    async def _play(self) -> bool:
        """Returns whether it played every task to its end."""
        self._end_if_enough_groups()
        try:
            async with self._executor.serving():
                with self._playing:
                    async with anyio.create_task_group() as groups:
                        await self._admit(groups)
                    return not groups.cancel_scope.cancel_called and not self._cancelled
        except Exception as error:  # A bug in the engine must not take the runtime's other runs with it.
            self._mark_stopped(f"the engine failed: {explain(as_exception(error))}", error)
        return False

    async def _monitor(self, scope: anyio.CancelScope) -> None:
        with scope:
            async with anyio.create_task_group() as monitors:
                monitors.start_soon(report_stalls, self.context)
                monitors.start_soon(self._recorder.sample_load)
                if self.config.budget.seconds is not None:
                    monitors.start_soon(self._stop_after, self.config.budget.seconds)

    async def _admit(self, groups: TaskGroup) -> None:
        try:
            await self._admission.admit_all(self._executor, groups)
        except BaseException as error:  # The episodes in play are not affected, so they may finish.
            cause = as_exception(error)
            self._mark_stopped(f"drawing the next task failed: {explain(cause)}", cause)

    def _send_to_recorder(self, episode: Episode) -> None:
        """Every admitted episode passes through here exactly once."""
        self._admission.release_slot()
        self._recorder.send(Record(episode, time.perf_counter()))
        self._finished += 1
        self._cancelled += episode.stop == "cancelled" and not self.config.only_scores
        self.context.outages.progress += 1
        run, name = self.context.id, episode_name(episode.task_id, episode.sample)
        if (error := episode.error) is None:
            stop, reward = episode.stop, episode.reward
            log(
                logging.DEBUG,
                "episode_finished",
                run=run,
                episode=name,
                stage="recorder",
                stop=stop,
                reward=reward,
            )
            return

        self._failed += 1
        cause = f"{error.type}: {error.message}"
        log(logging.WARNING, "episode_failed", run=run, episode=name, stage=error.stage, error=cause)
        if error.fatal:
            self.stop(error.message)
        elif self._too_many_failed():
            self.stop(
                f"{plural(self._failed, 'episode')} of {self._finished:,} failed, which is past max_failures="
                f"{self.config.max_failures:g}; the last, in the {error.stage} stage, with {cause}"
            )

    async def _run_recorder(self) -> None:
        await self._recorder.serve(self._end_if_enough_groups)

    async def _release(self) -> None:
        self.context.close()
        try:
            for close in (self._admission.aclose, self._executor.aclose):
                with anyio.move_on_after(self.config.limits.close_timeout):
                    await despite_task_cancel(close)
        except Exception as error:  # The directory must still be released, and the caller woken.
            log(logging.WARNING, "close_failed", run=self.context.id, error=explain(error))
        await self._recorder.release_directory()
        self._opened.set()
        self.done.set()

    async def _stop_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self.stop(f"the run's time budget of {seconds:g} s is spent; resume to go on")

    def _has_enough_groups(self) -> bool:
        return self._recorder.totals.complete_groups >= (self.config.enough_groups or math.inf)

    def _end_if_enough_groups(self) -> None:
        if self._has_enough_groups():
            self.interrupt()

    def _too_many_failed(self) -> bool:
        allowed = self.config.max_failures
        if allowed is not None and 0 < allowed < 1:
            allowed *= max(self._finished, _MIN_EPISODES_FOR_SHARE)
        return allowed is not None and self._failed > allowed

    def _cannot_record(self, error: Exception) -> None:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else explain(error)
        advice = "what it holds is safe, so fix that and resume"
        self._mark_stopped(f"cannot write to {self.config.out}: {cause}; {advice}", error)
        self.interrupt()

    def _mark_stopped(self, reason: str, cause: BaseException | None) -> None:
        if self._stopped is None:
            self._status, self._stopped = "stopped", RunStopped(reason)
            self._stopped.__cause__ = cause
            log(logging.ERROR, "run_stopped", run=self.context.id, reason=reason)


def _closed() -> RunStopped:
    return RunStopped("the runtime was closed before the run could start")


def stop_stream(stream: "EpisodeStream", reason: str) -> None:
    """Stops a run resumably, as a spent budget does. It is for the service, which has limits of its own."""
    stream._run.stop(reason)


class EpisodeStream:
    """What `Runtime.stream` gives: an async iterator over a run's episodes, in the order they are recorded.

    The run admits new episodes only as fast as you take finished ones. If it stops early, the loop raises
    `RunStopped` after the last recorded episode.
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    def __aiter__(self) -> "EpisodeStream":
        return self

    async def __anext__(self) -> Episode:
        return await self._run.next_episode()

    @property
    def id(self) -> str:
        """The run's id, as in its log events and `run.json`."""
        return self._run.context.id

    @property
    def path(self) -> Path | None:
        """The run directory, if the run has one."""
        return self._run.config.out

    @property
    def expected(self) -> int | None:
        """How many episodes the whole run will have at most, if that can be known."""
        return self._run.expected_episodes

    @property
    def summary(self) -> Summary:
        """The run so far, earlier legs included. It can be read at any time, even after the block."""
        return self._run.summary()
