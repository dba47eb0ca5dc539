"""The recorder actor: it owns a run's files and totals, and passes each episode on once it is written."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import anyio

from actors.engine.crew import Crew
from actors.runs.journal import Journal, Tape
from actors.runs.load import pause_after
from actors.runs.pace import Meter
from actors.runs.resuming import Progress
from actors.runs.summary import Summary
from actors.runs.tally import Tally
from actors.runs.writing import RunWriter
from actors.threads import Thread
from protocol.errors import ConfigError
from protocol.plain import dumps
from protocol.records import Episode

_BATCH_BYTES = 2**20  # Encoding happens on the loop, so a batch must not take long.

Queued = tuple[Episode, float]
"""An episode, and when it joined the queue."""


class Recorder:
    """Both its channels hold as many episodes as the run may have in flight, so no send ever waits."""

    def __init__(self, crew: Crew, on_error: Callable[[OSError], None]) -> None:
        plan = crew.plan
        self.tally = Tally(plan.samples)
        self.progress = Progress()
        self._plan = plan
        self._threads = crew.stages.threads
        self._meter = crew.meters["recorder"]
        self._caller = crew.meters["caller"]
        self._writer = RunWriter(plan.out) if plan.out is not None else None
        self.journal = Journal(plan.out, on_error) if plan.out is not None else None
        self._thread: Thread | None = None
        self._submit, self._inbox = anyio.create_memory_object_stream[Queued](plan.limits.episodes)
        self._deliver, self._outbox = anyio.create_memory_object_stream[Queued](plan.limits.episodes)

    async def claim(self, run_id: str) -> str:
        """Takes the run directory and reads what it holds. Returns the run's id, which a resume keeps."""
        plan, writer = self._plan, self._writer
        if writer is None:
            return run_id
        settings = plan.settings()

        def claim() -> str:
            header = writer.claim(run_id, settings, resume=plan.resume)
            if plan.resume:
                group_size = plan.samples if plan.group_scorer is not None else None
                self.progress.read(
                    writer.directory, self.tally, retry_failed=plan.retry_failed, group_size=group_size
                )
                if self.journal is not None:
                    self.journal.load(self.progress.is_done)
            return header.id

        # No deadline: reading an old run takes time in proportion to its size.
        return str(await self._before_work(claim))

    async def begin(self) -> None:
        if self._writer is not None and self.journal is not None and self._plan.resume:
            await self._before_work(self._take_up_unfinished, self.journal)
        if self._writer is not None:
            await self._before_work(self._writer.begin, self._plan.leg_options())
        if self.journal is not None and self._plan.journal:
            await self._before_work(self.journal.open)

    def tape(self, task_id: str, sample: int) -> Tape | None:
        """None if nothing could ever be replayed from it."""
        if self.journal is not None and (self._plan.journal or self._plan.resume):
            return self.journal.tape(task_id, sample)
        return Tape(task_id, sample) if self._plan.retries else None

    def submit(self, episode: Episode) -> None:
        self._meter.queued += 1
        self._submit.send_nowait((episode, perf_counter()))

    def no_more_episodes(self) -> None:
        self._submit.close()

    async def serve(self, after_each_batch: Callable[[], None]) -> None:
        """Records until `no_more_episodes`. Raises OSError if the files cannot be written."""
        meter = self._meter
        async for first in self._inbox:
            began = perf_counter()
            batch, lines = self._gather(first)
            meter.queued -= len(batch)
            meter.active = meter.peak = 1
            if self._writer is not None:
                await self._write(self._writer.append, lines)
            written = perf_counter()
            meter.active = 0
            meter.calls += len(batch)
            meter.busy += written - began
            self._caller.queued += len(batch)
            for episode, queued in batch:
                meter.waited += max(0.0, began - queued)
                self.tally.add(episode)
                if self.journal is not None:
                    self.journal.recorded(episode)
                self._deliver.send_nowait((episode, written))
            after_each_batch()

    async def sample_load(self, meters: Mapping[str, Meter]) -> None:
        """Notes each stage's load now and then, until it is cancelled."""
        began, seconds = anyio.current_time(), 0.0
        while self._writer is not None and self._thread is not None:
            await anyio.sleep(pause_after(seconds))
            seconds = anyio.current_time() - began
            active = {name: meter.active for name, meter in meters.items()}
            queued = {name: meter.queued for name, meter in meters.items()}
            self._thread.post(partial(self._writer.note_load, seconds, active, queued))

    async def next_recorded(self) -> Episode | None:
        """For the run's caller. None once the run is over."""
        try:
            episode, queued = await self._outbox.receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            return None
        self._caller.queued -= 1
        self._caller.waited += perf_counter() - queued
        return episode

    async def finish(self, summary: Summary, stopped_because: str | None) -> None:
        if self._writer is not None:
            await self._write(self._writer.finish, summary, stopped_because)
        if self.journal is not None:
            await self._write(self.journal.delete_if_spent)

    async def release(self) -> None:
        """Gives up the directory. The caller may still read what was recorded."""
        if self._writer is None:
            self.progress.close()
        else:
            with anyio.move_on_after(self._plan.limits.close_timeout, shield=True), suppress(OSError):
                await self._on_thread(self._close_files, self._writer)
        if self._thread is not None:
            self._threads.give_back(self._thread)
        for end in (self._submit, self._inbox, self._deliver):
            end.close()

    def caller_left(self) -> None:
        self._outbox.close()

    def _take_up_unfinished(self, journal: Journal) -> None:
        self.progress.clear_the_way(self.tally)
        for task_id, sample, calls in journal.unfinished():
            self.tally.expect(task_id, sample, calls)

    def _gather(self, first: Queued) -> tuple[list[Queued], bytes]:
        """All that is waiting goes into one write, so the hop to a thread is paid once."""
        batch, lines = [first], bytearray()
        while True:
            if self._writer is not None:
                lines += dumps(batch[-1][0]) + b"\n"
            if len(lines) >= _BATCH_BYTES or len(batch) == self._meter.queued:
                return batch, bytes(lines)
            batch.append(self._inbox.receive_nowait())

    def _close_files(self, writer: RunWriter) -> None:
        self.progress.close()
        if self.journal is not None:
            self.journal.close()
        writer.close()

    async def _before_work(self, call: Callable[..., Any], *args: Any) -> Any:
        try:
            return await self._on_thread(call, *args)
        except OSError as error:
            raise ConfigError(
                f"cannot write to {self._plan.out}: {error.strerror or error}; name another directory (--out)"
            ) from error

    async def _write(self, call: Callable[..., None], *args: Any) -> None:
        seconds = self._plan.limits.recorder_timeout
        with anyio.move_on_after(seconds):
            await self._on_thread(call, *args)
            return
        raise TimeoutError(f"a write took over {seconds:g} s (Limits.recorder_timeout)")

    async def _on_thread(self, call: Callable[..., Any], *args: Any) -> Any:
        # Always the same thread, so that closing the files cannot overtake a write that timed out.
        self._thread = self._thread or self._threads.borrow()
        return await self._thread.call(call, *args)
