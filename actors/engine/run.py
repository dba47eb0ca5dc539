"""One run on a runtime: its life from opening to its summary, and the reasons for which it stops."""

import logging
import math
from pathlib import Path
from typing import Any

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from actors.engine.admission import Admission
from actors.engine.clock import LegClock
from actors.engine.crew import Crew
from actors.engine.hooks import contain
from actors.engine.plan import Plan
from actors.engine.recorder import Recorder
from actors.engine.stages import Stages
from actors.engine.venue import Here, Venue
from actors.engine.watch import report_stalls
from actors.runs.summary import Status, Summary, plural
from protocol.errors import RunStopped, explain
from protocol.logs import log
from protocol.records import Episode

_ENOUGH_FOR_A_SHARE = 20  # One failure in the first two episodes is no evidence of a 50% failure rate.


class Run:
    def __init__(self, plan: Plan, stages: Stages) -> None:
        self.plan = plan
        self.done = anyio.Event()
        self._crew = crew = Crew(plan, stages, self.stop)
        self.meters = crew.meters
        self._recorder = Recorder(crew, self._cannot_record)
        self.admission = Admission(crew, self._recorder)
        self._venue: Venue = (
            plan.workers._venue(crew, self._settle) if plan.workers else Here(crew, self._settle)
        )
        self._clock = LegClock(crew, self._recorder.tally)
        self._playing = anyio.CancelScope()
        self._status: Status = "running"
        self._stopped: RunStopped | None = None
        self._settled = self._failed = 0
        self._final: Summary | None = None

    @property
    def id(self) -> str:
        return self._crew.run_id

    async def open(self) -> None:
        """Raises ConfigError for all that can be known to be wrong before any work starts."""
        try:
            # A new run's directory is made last, so that a refusal leaves nothing behind.
            if self.plan.resume:
                self._crew.run_id = await self._recorder.claim(self.id)
            await self.admission.vet_tasks()
            await self._venue.prepare()
            if not self.plan.resume:
                await self._recorder.claim(self.id)
            await self._recorder.begin()
        except BaseException:
            await self._release()
            self._recorder.caller_left()
            raise
        self._count_earlier_spend()
        self._clock = LegClock(self._crew, self._recorder.tally)

    async def drive(self) -> None:
        """The run's own task. It ends when every admitted episode is recorded, and it raises nothing."""
        log(logging.INFO, "run_started", run=self.id, out=self.plan.out and str(self.plan.out))
        try:
            async with anyio.create_task_group() as watchers:
                watchers.start_soon(report_stalls, self._crew)
                watchers.start_soon(self._recorder.sample_load, self.meters)
                if self.plan.budget.seconds is not None:
                    watchers.start_soon(self._stop_after, self.plan.budget.seconds)
                async with anyio.create_task_group() as recording:
                    recording.start_soon(self._record, name=f"recorder of run {self.id}")
                    await self._play()
                    self._recorder.no_more_episodes()
                watchers.cancel_scope.cancel()
            if self._status == "running":
                self._status = "complete"
            self._final = self.summary()
            await self._recorder.finish(self._final, str(self._stopped) if self._stopped else None)
        except OSError as error:
            self._cannot_record(error)
            self._final = self.summary()
        finally:
            log(logging.INFO, "run_finished", run=self.id, status=self._status, episodes=self._settled)
            await self._release()

    def interrupt(self) -> None:
        """Cancels whatever is still in play. Those episodes are recorded as cancelled."""
        self._playing.cancel()

    def stop(self, reason: str, cause: BaseException | None = None) -> None:
        """Interrupts the run, and makes its caller's loop end in RunStopped."""
        self._note_stop(reason, cause)
        self.interrupt()

    async def next_episode(self) -> Episode:
        episode = await self._recorder.next_recorded()
        if episode is None:
            raise self._stopped or StopAsyncIteration
        self.admission.taken_by_caller()
        return episode

    async def leave(self) -> None:
        self.interrupt()
        try:
            with anyio.CancelScope(shield=True):
                await self.done.wait()
        finally:
            self._recorder.caller_left()

    def summary(self) -> Summary:
        if self._final is not None and self._final.status == self._status:
            return self._final
        summary = self._recorder.tally.summary(self._status, self._clock.pace())
        strangers = summary.episodes - self.meters["tasks"].calls * self.plan.samples
        if self._status == "complete" and strangers > 0:
            summary.warnings.append(
                f"These figures include {plural(strangers, 'episode')} of an earlier leg "
                "whose tasks were not among this one's."
            )
        return summary

    async def _release(self) -> None:
        with anyio.move_on_after(self.plan.limits.close_timeout, shield=True):
            await self._venue.aclose()
        await self._recorder.release()
        self.done.set()

    def _count_earlier_spend(self) -> None:
        if (purse := self._crew.purse) is not None:
            spend = self._recorder.tally.whole_spend()
            purse.spent.tokens = (spend.input_tokens or 0) + (spend.output_tokens or 0)
            purse.spent.cost = spend.cost or 0

    async def _stop_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self.stop(f"the run's time budget of {seconds:g} s is spent; resume to go on")

    async def _play(self) -> None:
        self._end_if_enough()
        try:
            async with self._venue.serving():
                with self._playing:
                    async with anyio.create_task_group() as groups:
                        await self._admit(groups)
        except Exception as error:  # A fault of the engine's own must not take the other runs with it.
            self._note_stop(f"the engine failed: {explain(contain(error))}", error)
        if self._playing.cancelled_caught and self._status == "running":
            self._status = "enough" if self._has_enough() else "interrupted"

    async def _admit(self, groups: TaskGroup) -> None:
        try:
            await self.admission.admit_all(self._venue, groups)
        except BaseException as error:  # What is in play is sound, so it may finish.
            cause = contain(error)
            self._note_stop(f"drawing the next task failed: {explain(cause)}", cause)

    def _has_enough(self) -> bool:
        return self._recorder.tally.complete_groups >= (self.plan.enough_groups or math.inf)

    def _end_if_enough(self) -> None:
        if self._has_enough():
            self.interrupt()

    def _settle(self, episode: Episode) -> None:
        self.admission.settled()
        self._recorder.submit(episode)
        self._settled += 1
        where: dict[str, Any] = {"run": self._crew.run_id, "episode": f"{episode.task_id}#{episode.sample}"}
        if (error := episode.error) is None:
            log(
                logging.DEBUG,
                "episode_finished",
                **where,
                stage="recorder",
                stop=episode.stop,
                reward=episode.reward,
            )
            return

        self._failed += 1
        cause = f"{error.type}: {error.message}"
        log(logging.WARNING, "episode_failed", **where, stage=error.stage, error=cause)
        if error.fatal:
            self.stop(error.message)
        elif self._too_many_failed():
            self.stop(
                f"{plural(self._failed, 'episode')} of {self._settled:,} failed, which is past max_failures="
                f"{self.plan.max_failures:g}; the last, in the {error.stage} stage, with {cause}"
            )

    def _too_many_failed(self) -> bool:
        allowed = self.plan.max_failures
        if allowed is not None and 0 < allowed < 1:
            allowed *= max(self._settled, _ENOUGH_FOR_A_SHARE)
        return allowed is not None and self._failed > allowed

    async def _record(self) -> None:
        try:
            await self._recorder.serve(self._end_if_enough)
        except Exception as error:
            self._cannot_record(error)

    def _cannot_record(self, error: Exception) -> None:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else explain(error)
        self.stop(
            f"cannot write to {self.plan.out}: {cause}; what it holds is safe, so mend that and resume", error
        )

    def _note_stop(self, reason: str, cause: BaseException | None) -> None:
        if self._stopped is None:
            self._status, self._stopped = "stopped", RunStopped(reason)
            self._stopped.__cause__ = cause
            log(logging.ERROR, "run_stopped", run=self.id, reason=reason)


class EpisodeStream:
    """A run's episodes as they are recorded. If the run stops early, the loop ends in `RunStopped`."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def __aiter__(self) -> "EpisodeStream":
        return self

    async def __anext__(self) -> Episode:
        return await self._run.next_episode()

    @property
    def id(self) -> str:
        return self._run.id

    @property
    def path(self) -> Path | None:
        return self._run.plan.out

    @property
    def expected(self) -> int | None:
        """How many episodes the whole run will have at most, if that can be known."""
        tasks = self._run.admission.task_count
        return tasks and tasks * self._run.plan.samples

    @property
    def summary(self) -> Summary:
        """The run so far, earlier legs included. It can be read at any time, even after the block."""
        return self._run.summary()
