"""Admission: starting a run's groups, each one whole, as fast as there is room for them."""

from collections import deque
from collections.abc import AsyncIterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from time import perf_counter

import anyio.lowlevel
from anyio.abc import TaskGroup

from actors.engine.context import RunContext
from actors.engine.feed.epochs import Epochs
from actors.engine.group import Executor, SampleSpec
from actors.engine.recorder import RecorderActor
from actors.engine.tasks import IndexedTask, draw_tasks
from actors.runs.journal import calls_not_in, step_calls
from actors.runs.superseding import split_calls
from protocol.interfaces import ValidatedTasks
from protocol.records import Episode

_MOST_DRAWN_EARLY = 10_000


class Admission:
    """Admits an episode once it can reserve two things for it.

    - Room in the recorder's channel, which it holds until the run's caller has taken its record.
    - One of the runtime's episode slots, which it holds until it is sent to the recorder.

    So a slow caller or disk pauses this run's admission, and holds no slot that another run could use.
    Admission also pauses while the run waits out an outage.
    """

    def __init__(self, run: RunContext, recorder: RecorderActor) -> None:
        config = self._config = run.config
        self.task_count = None if config.feed else config.max_tasks
        """How many tasks the run will draw at most, if that is known."""
        if isinstance(config.tasks, Sequence) and not config.feed:
            self.task_count = min(len(config.tasks), config.max_tasks or len(config.tasks))
        self._recorder = recorder
        self._slots, self._slot_meter = run.runtime.episode_slots, run.meters["episodes"]
        self._task_meter, self._outages = run.meters["tasks"], run.outages
        self._tasks = (
            config.feed.draw() if config.feed else draw_tasks(config.tasks, config.max_tasks, config.seed)
        )
        self._drawn_early: deque[IndexedTask] = deque()

    async def validate_tasks(self) -> None:
        """Validates the tasks before the run starts, where possible. Others are validated when drawn."""
        config, earlier = self._config, self._recorder.earlier
        if config.feed is not None:
            await config.feed.load(Epochs(config))
            return
        if isinstance(config.tasks, list | tuple):
            async with aclosing(draw_tasks(config.tasks, config.max_tasks, config.seed)) as tasks:
                async for task in tasks:
                    earlier.check_task(task.recorded)
            return
        if isinstance(config.tasks, ValidatedTasks):
            self.task_count = await config.tasks.validate_tasks(config.max_tasks, config.scorer)
        elif isinstance(config.tasks, AsyncIterable):  # It may be fed only once the run has started.
            return
        # A resume draws the tasks that have records now, so that a changed one is refused before any write.
        while self._task_meter.calls < earlier.task_count and len(self._drawn_early) < _MOST_DRAWN_EARLY:
            if (drawn := await self._draw()) is None:
                return
            if self._samples_left(drawn):
                self._drawn_early.append(drawn)

    async def admit_all(self, executor: Executor, groups: TaskGroup) -> None:
        """Starts a task in `groups` for each task that has samples left to play."""
        while task := self._drawn_early.popleft() if self._drawn_early else await self._draw():
            if numbers := self._samples_left(task):
                # A group reserves all its room at once: two half-admitted groups could wait forever.
                await self._reserve(len(numbers))
                try:
                    reused = self._reused_episodes(task)
                    samples = [self._sample_spec(task, number, reused.get(number)) for number in numbers]
                except BaseException:  # The slots belong to the runtime, and outlive this run.
                    self._slots.release(self._slot_meter, len(numbers))
                    raise
                play = partial(executor.play, task, samples)
                if self._config.feed is not None:
                    play = partial(self._config.feed.play, task.index, play)
                groups.start_soon(play, name=task.recorded.id)

    async def aclose(self) -> None:
        await self._tasks.aclose()

    def release_slot(self) -> None:
        """Called when an episode is sent to the recorder."""
        self._slots.release(self._slot_meter)

    async def _draw(self) -> IndexedTask | None:
        asked = perf_counter()
        if (task := await anext(self._tasks, None)) is not None:
            self._task_meter.calls += 1
            self._task_meter.busy += perf_counter() - asked
            self._recorder.earlier.check_task(task.recorded)
            if self._recorder.reused is not None:
                task = replace(task, reused=self._recorder.reused.match(task.recorded))
        return task

    def _samples_left(self, task: IndexedTask) -> list[int]:
        first = task.first_sample
        wanted = range(first, first + self._config.samples) if task.origins is None else task.origins
        return [number for number in wanted if not self._recorder.earlier.is_done(task.recorded.id, number)]

    async def _reserve(self, count: int) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        channel = self._recorder.channel
        waited_before = channel.meter.waited
        await channel.reserve(count)
        # The summary has one figure for the time that episodes waited to start, whatever they waited for.
        self._slot_meter.waited += channel.meter.waited - waited_before
        await self._outages.wait_until_over()
        await self._slots.acquire(self._slot_meter, count)

    def _reused_episodes(self, task: IndexedTask) -> Mapping[int, Episode]:
        if self._recorder.reused is None or task.reused is None:
            return {}
        return self._recorder.reused.episodes(task.reused, task.index, task.recorded)

    def _sample_spec(self, task: IndexedTask, number: int, reused: Episode | None) -> SampleSpec:
        """The sample, with all that it takes over from earlier legs or another run."""
        journal = self._recorder.episode_journal(task.recorded.id, number)
        played = task.origins[number] if task.origins and self._config.only_scores else reused
        if journal is None or not self._config.resume or (reused and reused.is_taken_over):
            return SampleSpec(number, journal, played)

        if (journalled := journal.played()) is not None and journalled.task != task.recorded:
            paid, journalled = journal.calls(), None  # The task changed before any record could show that.
            journal.clear()
            journal.append_spent(paid)
        replaced = self._recorder.earlier.replaced(task.recorded.id, number)
        if replaced is not None and replaced.ending is not None:
            played = replace(replaced, calls=())
            if journalled is None and not self._config.only_scores:
                journal.append_played(played)
        if replaced is not None:  # The journal may have been off, or may have lost lines.
            journal.append_spent(calls_not_in(split_calls(replaced)[0], journal.calls()))
        played = played or journalled
        for call in step_calls(played) if played else ():
            call.journal = "replayed"
        return SampleSpec(number, journal, played)
