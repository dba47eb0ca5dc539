"""One run on a runtime: admitting its groups, deciding when it stops, and handing its episodes over."""

import logging
import secrets
import time
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from actors.engine.account import Account
from actors.engine.budgets import Purse
from actors.engine.crew import Crew
from actors.engine.group import Group, Member
from actors.engine.hooks import contain
from actors.engine.plan import Plan
from actors.engine.recorder import Recorder
from actors.engine.slots import Slots
from actors.engine.stages import Stages
from actors.engine.tasks import Drawn, count_tasks, draw_tasks, is_at_hand
from actors.engine.watch import report_stalls
from actors.runs.pace import Meter, Pace, find_bottleneck
from actors.runs.summary import Status, Summary, plural
from protocol.errors import RunStopped, explain
from protocol.logs import log
from protocol.records import Episode
from protocol.site import Site

_ENOUGH_FOR_A_SHARE = 20  # One failure in the first two episodes is no evidence of a 50% failure rate.


class Run:
    """An episode holds two things from admission on.

    It holds one of the runtime's episode slots until it is scored, and a place in this run's own window
    until the caller has taken it. So a slow caller or disk closes this run's window, and takes nothing
    from the other runs.
    """

    def __init__(self, plan: Plan, stages: Stages) -> None:
        self.id = secrets.token_hex(6)
        self.plan = plan
        self.done = anyio.Event()
        self._crew = Crew(plan, stages)
        self.meters = self._crew.meters
        self._recorder = Recorder(self._crew, self._cannot_record)
        self._purse = self._new_purse()
        self._window = Slots(plan.limits.episodes)
        self._window_meter = Meter(plan.limits.episodes)
        self._playing = anyio.CancelScope()
        self._status: Status = "running"
        self._stopped: RunStopped | None = None
        self._settled = self._failed = 0
        self._final: Summary | None = None
        self._start_clock()

    async def open(self) -> None:
        """Raises ConfigError for all that can be known to be wrong before any work starts."""
        try:
            if is_at_hand(self.plan) and not self.plan.resume:
                await self._vet_tasks()
            for hook in (self.plan.env.factory, self.plan.scorer, self.plan.group_scorer):
                if prepare := getattr(hook, "prepare_run", None):
                    await prepare(self._crew.stages.shared)
            self.id = await self._recorder.claim(self.id)
            if is_at_hand(self.plan) and self.plan.resume:
                await self._vet_tasks()
            await self._recorder.begin()
            self._count_earlier_spend()
        except BaseException:
            await self._recorder.release()
            self._recorder.caller_left()
            self.done.set()
            raise

    async def drive(self) -> None:
        """The run's own task. It ends when every admitted episode is recorded, and it raises nothing."""
        self._start_clock()
        log(logging.INFO, "run_started", run=self.id, out=self.plan.out and str(self.plan.out))
        try:
            async with anyio.create_task_group() as watchers:
                watchers.start_soon(report_stalls, self._crew, self.id)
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
            await self._recorder.release()
            log(logging.INFO, "run_finished", run=self.id, status=self._status, episodes=self._settled)
            self.done.set()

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
        self._window.release(self._window_meter)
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
        tally, earlier = self._recorder.tally, self._earlier_spend
        seconds, cpu_seconds = perf_counter() - self._began, time.process_time() - self._cpu_before
        stages = {name: replace(meter) for name, meter in self._crew.meters.items()}
        episodes = tally.finished - self._earlier_episodes
        calls = tally.spend.calls - earlier.calls - (tally.spend.replayed_calls - earlier.replayed_calls)
        refused = tally.spend.refused_requests - earlier.refused_requests
        refused_share = refused / max(1, tally.spend.requests - earlier.requests)
        bottleneck = find_bottleneck(stages, seconds, cpu_seconds, refused_share)
        pace = Pace(
            seconds, cpu_seconds, episodes, calls, episodes / seconds, calls / seconds, stages, bottleneck
        )
        return tally.summary(self._status, pace)

    def _start_clock(self) -> None:
        self._began, self._cpu_before = perf_counter(), time.process_time()
        self._earlier_episodes = self._recorder.tally.finished
        self._earlier_spend = replace(self._recorder.tally.spend)

    def _new_purse(self) -> Purse | None:
        plan = self.plan
        if plan.prices or plan.budget.tokens or plan.episode_budget.tokens:
            return Purse(plan.budget, plan.episode_budget, plan.prices, self.stop)
        return None

    def _count_earlier_spend(self) -> None:
        spend, journal = self._recorder.tally.spend, self._recorder.journal
        if self._purse is not None and journal is not None:
            self._purse.spent.tokens = (spend.input_tokens or 0) + (spend.output_tokens or 0)
            self._purse.spent.cost = spend.cost or 0
            self._purse.spent.add(journal.calls())

    async def _stop_after(self, seconds: float) -> None:
        await anyio.sleep(seconds)
        self.stop(f"the run's time budget of {seconds:g} s is spent; resume to go on")

    async def _vet_tasks(self) -> None:
        async with aclosing(draw_tasks(self.plan)) as tasks:
            async for drawn in tasks:
                self._recorder.progress.check(drawn.record)

    async def _play(self) -> None:
        try:
            with self._playing:
                async with anyio.create_task_group() as groups:
                    try:
                        await self._admit(groups)
                    except BaseException as error:  # What is in play is sound, so it may finish.
                        cause = contain(error)
                        self._note_stop(f"drawing the next task failed: {explain(cause)}", cause)
        except Exception as error:  # A fault of the engine's own must not take the other runs with it.
            self._note_stop(f"the engine failed: {explain(contain(error))}", error)
        if self._playing.cancelled_caught and self._status == "running":
            self._status = "interrupted"

    async def _admit(self, groups: TaskGroup) -> None:
        crew, progress = self._crew, self._recorder.progress
        drawing, asked = crew.meters["tasks"], perf_counter()
        async with aclosing(draw_tasks(self.plan)) as tasks:
            async for drawn in tasks:
                drawing.calls += 1
                drawing.busy += perf_counter() - asked
                progress.check(drawn.record)
                samples = [n for n in range(self.plan.samples) if not progress.is_done(drawn.record.id, n)]
                if samples:
                    # A group takes its slots all at once: two half-admitted groups could wait forever.
                    await self._claim(len(samples))
                    members = [self._member(drawn, sample) for sample in samples]
                    groups.start_soon(Group(crew, drawn, self._settle).play, members, name=drawn.record.id)
                asked = perf_counter()

    def _member(self, drawn: Drawn, sample: int) -> Member:
        task_id = drawn.record.id
        tape, played = self._recorder.tape(task_id, sample), self._recorder.progress.played(task_id, sample)
        if tape is not None and tape.lines and (on_tape := tape.played()):
            played = played or (on_tape if on_tape.task == drawn.record else None)
        elif tape is not None and played is not None:
            tape.forget()
        shared = self._crew.stages.shared
        return Member(
            sample, Account(self.id, f"{task_id}#{sample}", shared, tape=tape, purse=self._purse), played
        )

    async def _claim(self, count: int) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        meter, waited = self._crew.meters["episodes"], self._window_meter.waited
        await self._window.acquire(self._window_meter, count)
        meter.waited += self._window_meter.waited - waited
        await self._crew.stages.episodes.acquire(meter, count)

    def _settle(self, episode: Episode, site: Site) -> None:
        self._crew.stages.episodes.release(self._crew.meters["episodes"])
        self._recorder.submit(episode)
        self._settled += 1
        if (error := episode.error) is None:
            log(logging.DEBUG, "episode_finished", site, stop=episode.stop, reward=episode.reward)
            return

        self._failed += 1
        cause = f"{error.type}: {error.message}"
        log(logging.WARNING, "episode_failed", site, stage=error.stage, error=cause)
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
            await self._recorder.serve()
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
        tasks = count_tasks(self._run.plan)
        return tasks and tasks * self._run.plan.samples

    @property
    def summary(self) -> Summary:
        """The run so far, earlier legs included. It can be read at any time, even after the block."""
        return self._run.summary()
