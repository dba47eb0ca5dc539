"""Letting a run's tasks in, a whole group at a time, as fast as there is room."""

from contextlib import aclosing
from time import perf_counter

import anyio.lowlevel
from anyio.abc import TaskGroup

from actors.engine.crew import Crew
from actors.engine.group import Member
from actors.engine.recorder import Recorder
from actors.engine.slots import Slots
from actors.engine.tasks import Drawn, count_tasks, draw_tasks, is_at_hand
from actors.engine.venue import Venue
from actors.runs.pace import Meter
from protocol.interfaces import VettedTasks


class Admission:
    """An episode holds two things from admission on.

    It holds one of the runtime's episode slots until it is scored, and a place in this run's own window
    until the caller has taken it. So a slow caller or disk closes this run's window, and takes nothing
    from the other runs.
    """

    def __init__(self, crew: Crew, recorder: Recorder) -> None:
        self.task_count = count_tasks(crew.plan)
        self._plan = crew.plan
        self._recorder = recorder
        self._slots, self._meter = crew.stages.episodes, crew.meters["episodes"]
        self._window, self._window_meter = Slots(self._slots.limit), Meter(self._slots.limit)
        self._drawing = crew.meters["tasks"]

    async def vet_tasks(self) -> None:
        """Those that can be, before anything is spent. The rest are vetted as they are drawn."""
        if isinstance(self._plan.tasks, VettedTasks):
            self.task_count = await self._plan.tasks.vet(self._plan.max_tasks, self._plan.scorer)
        elif is_at_hand(self._plan):
            async with aclosing(draw_tasks(self._plan)) as tasks:
                async for drawn in tasks:
                    self._recorder.progress.check(drawn.record)

    async def admit_all(self, venue: Venue, groups: TaskGroup) -> None:
        progress, asked = self._recorder.progress, perf_counter()
        async with aclosing(draw_tasks(self._plan)) as tasks:
            async for drawn in tasks:
                self._drawing.calls += 1
                self._drawing.busy += perf_counter() - asked
                progress.check(drawn.record)
                wanted = range(self._plan.samples) if drawn.origins is None else drawn.origins
                samples = [n for n in wanted if not progress.is_done(drawn.record.id, n)]
                if samples:
                    # A group takes its slots all at once: two half-admitted groups could wait forever.
                    await self._claim(len(samples))
                    members = [self._member(drawn, sample) for sample in samples]
                    groups.start_soon(venue.play, drawn, members, name=drawn.record.id)
                asked = perf_counter()

    def settled(self) -> None:
        self._slots.release(self._meter)

    def taken_by_caller(self) -> None:
        self._window.release(self._window_meter)

    async def _claim(self, count: int) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        waited = self._window_meter.waited
        await self._window.acquire(self._window_meter, count)
        self._meter.waited += self._window_meter.waited - waited
        await self._slots.acquire(self._meter, count)

    def _member(self, drawn: Drawn, sample: int) -> Member:
        tape = self._recorder.tape(drawn.record.id, sample)
        origin = drawn.origins[sample] if drawn.origins else None
        if origin and origin.lineage and origin.lineage.kind == "rescore":
            return Member(sample, tape, origin)
        played = self._recorder.progress.played(drawn.record.id, sample)
        if played is not None and tape is not None and tape.played() is None:
            tape.forget()  # The replies of its play, which will not be asked for.
        return Member(sample, tape, played)
