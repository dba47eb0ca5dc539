"""The recorder actor: it receives `Record`, writes the episode, and then hands it to the run's caller."""

import copy
import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from actors.engine.channels import Mailbox, OneWayChannel
from actors.engine.config import RunConfig
from actors.engine.context import RunContext
from actors.hooks.loop import despite_task_cancel
from actors.hooks.shortages import as_shortage, shortage_backoff
from actors.hooks.source_files import code_of
from actors.hooks.threads import Thread, run_in_thread
from actors.hooks.wrapper import played_part_of
from actors.runs.feeds import FeedWriter, VersionStats
from actors.runs.journal import EpisodeJournal, Journal
from actors.runs.load import pause_after
from actors.runs.pace import Pace, find_bottleneck
from actors.runs.resuming import ResumeState
from actors.runs.reusing import OTHER_CODE, ReusedRun
from actors.runs.summary import Summary
from actors.runs.summary_builder import SummaryBuilder
from actors.runs.writing import RunWriter
from protocol.context import Trouble
from protocol.errors import ConfigError, Shortage
from protocol.json_data import dumps
from protocol.logs import WATCH_LOG, log
from protocol.messages import Record
from protocol.records import Episode

_BATCH_BYTES = 2**20  # Encoding happens on the event loop, so a batch must not take long.


class RecorderActor:
    """Owns a run's files and its totals. A run without a directory has one too, which writes nothing.

    An episode keeps its room in `channel` until the caller has taken it, so the queue for the caller can
    never overflow, and the recorder never waits on the caller. `on_error` is told when it cannot write.
    """

    def __init__(self, run: RunContext, on_error: Callable[[Exception], None]) -> None:
        config = run.config
        self.channel = OneWayChannel[Record](config.limits.episodes)
        self.totals = SummaryBuilder(config.samples, config.prices)
        self.earlier = ResumeState()
        """What earlier legs of the run finished."""
        self.reused: ReusedRun | None = None
        self._doubts: list[str] = []
        self._leg: dict[str, Any] = {}
        self._run, self._config, self._on_error = run, config, on_error
        self._has_failed = self._is_ending = False
        self._meter, self._caller_meter = run.meters["recorder"], run.meters["caller"]
        self._writer = _writer_for(config)
        self._journal = Journal(config.out, self._journal_failed) if config.out is not None else None
        self._thread: Thread | None = None
        self._for_caller = Mailbox[tuple[Episode, float]]()
        self._start_clock()

    async def claim_directory(self, run_id: str) -> str:
        """Locks the run directory and reads what it holds. Returns the run's id, which a resume keeps."""
        config, writer = self._config, self._writer
        if writer is None:
            return run_id
        settings = config.settings()

        def claim() -> str:
            header = writer.claim(run_id, settings, resume=config.resume)
            if config.resume and self._journal is not None:
                group_size = config.samples if config.group_scorer is not None else None
                self.earlier.read(
                    writer.directory,
                    self._journal,
                    self.totals,
                    retry_failed=config.retry_failed,
                    group_size=group_size,
                )
            return header.id

        return str(await self._before_start(claim))

    async def look_at_earlier_work(self) -> None:
        """Opens the run that is reused, and finds what differs from it and from the last leg."""
        config, header = self._config, self._writer.header if self._writer and self._config.resume else None
        if self._writer is None and config.reuse is None:
            return
        hooks = config.policy, (config.scorer, config.group_scorer), config.env.factory
        self._leg = config.leg_options() | await run_in_thread(code_of, *hooks, config.env.reference)
        if header is not None and (edited := header.edited_sources(self._leg["sources"])):
            self._doubts.append(f"{edited} changed between legs, so some episodes came from {OTHER_CODE}.")
        if (path := config.reuse or (header.reused_run() if header else None)) is None:
            return
        self.totals.counts_reuse = True
        if config.reuse is None and not await anyio.Path(path).is_dir():
            self._doubts.append(
                f"{path} is gone, so no more is taken over from it; --reuse names its new place."
            )
            return
        # An oracle reads the target, and a sandbox may be made from any of the task.
        reads_more = config.policy_is_oracle or any(callable(env.sandbox) for env in config.envs)
        part = None if reads_more else played_part_of(config.env.factory)
        try:
            self.reused = reused = await run_in_thread(ReusedRun, path, config.settings(), self._leg, part)
        except OSError as error:
            raise ConfigError(f"cannot read {path} to reuse it: {error.strerror}") from None
        self._doubts += reused.doubts
        self._leg["reuse"] = str(Path.cwd() / reused.directory)

    async def begin_leg(self, expected_episodes: int | None) -> None:
        """Makes the first changes to the directory: all or none. Nothing may refuse the run after this."""

        def begin(writer: RunWriter, journal: Journal, options: dict[str, Any]) -> None:
            with journal.rewriting(), writer.beginning(options):
                if self._config.resume:
                    self.earlier.supersede()
            if not self._config.journal:
                journal.close()
                journal.delete_if_empty()

        for problem in self._doubts:
            log(logging.WARNING, "run_differs", logger=WATCH_LOG, run=self._run.id, problem=problem)
        if self._writer is not None and self._journal is not None:
            options = self._leg | {"warnings": self._doubts, "expected_episodes": expected_episodes}
            await self._before_start(begin, self._writer, self._journal, options, to_completion=True)
        self._start_clock()

    def warnings(self) -> list[str]:
        return self._writer.header.warnings() if self._writer is not None else self._doubts

    def stop_waiting(self) -> None:
        """The run is ending, so a full disk is not waited for any longer."""
        self._is_ending = True

    def episode_journal(self, task_id: str, sample: int) -> EpisodeJournal | None:
        """None if nothing could ever be replayed: on a resume, in a retry or after a shortage."""
        config = self._config
        if self._journal is not None and (config.journal or config.resume):
            return self._journal.of_episode(task_id, sample)
        return (
            EpisodeJournal(task_id, sample)
            if config.retries or (config.journal and config.patience)
            else None
        )

    def send(self, message: Record) -> None:
        self._meter.queued += 1
        self.channel.send(message)

    async def serve(self, after_each_batch: Callable[[], None]) -> None:
        """The receive loop. It ends with the channel, or once the files cannot be written.

        It may be cancelled and called again: a batch that it has taken is always seen through.
        """
        while not self._has_failed and (first := await self.channel.receive()) is not None:
            try:
                with anyio.CancelScope(shield=True):
                    await self._record_batch(first)
            except Exception as error:
                self._has_failed = True
                self._on_error(error)
            else:
                after_each_batch()

    async def _record_batch(self, first: Record) -> None:
        meter, began = self._meter, time.perf_counter()
        batch, lines = self._gather(first)
        meter.queued -= len(batch)
        meter.active = meter.peak = 1
        if (writer := self._writer) is not None:
            await self._despite_full_disk(lambda: self._write(writer.append, lines))
        written = time.perf_counter()
        meter.active = 0
        meter.calls += len(batch)
        meter.busy += written - began
        self._caller_meter.queued += len(batch)
        for message in batch:
            meter.waited += max(0.0, began - message.sent)
            self.totals.add(message.episode)
            if self._journal is not None:
                self._journal.recorded(message.episode)
            self._for_caller.send((message.episode, written))

    async def next_for_caller(self) -> Episode | None:
        """The next episode that has been written. None once the run is over."""
        if (queued := await self._for_caller.receive()) is None:
            return None
        episode, written = queued
        self._caller_meter.queued -= 1
        self._caller_meter.waited += time.perf_counter() - written
        self.channel.release()
        return episode

    async def sample_load(self) -> None:
        """Writes each stage's load now and then, until it is cancelled."""
        began, seconds, due, was_waiting = anyio.current_time(), 0.0, 0.0, False
        while self._writer is not None and (thread := self._thread) is not None:
            await anyio.sleep(min(pause_after(seconds), 1.0))
            seconds, waiting = anyio.current_time() - began, self._run.outages.describe()
            # A long run's samples are minutes apart, and the viewer must hear of an outage at once.
            if seconds < due and bool(waiting) == was_waiting:
                continue
            due, was_waiting = seconds + pause_after(seconds), bool(waiting)
            active = {name: meter.active for name, meter in self._run.meters.items()}
            queued = {name: meter.queued for name, meter in self._run.meters.items()}
            thread.post(partial(self._writer.note_load, seconds, active, queued, waiting))

    def note_version(self, stats: VersionStats) -> None:
        if isinstance(self._writer, FeedWriter) and self._thread is not None:
            self._thread.post(partial(self._writer.note_version, copy.deepcopy(stats)))

    def pace(self) -> Pace:
        """The speed of this leg so far. What the totals hold from earlier legs is left out."""
        spend, earlier = self.totals.spend, self._spend_before
        seconds = time.perf_counter() - self._began
        cpu = max(time.process_time() - self._cpu_before, self._run.busiest_workers_cpu)
        episodes = self.totals.finished - self._episodes_before
        calls = spend.calls - earlier.calls - (spend.replayed_calls - earlier.replayed_calls)
        refused = (spend.refused_requests - earlier.refused_requests) / max(
            1, spend.requests - earlier.requests
        )
        stages = {name: replace(meter) for name, meter in self._run.meters.items()}
        held = spend.held_seconds - earlier.held_seconds
        # A wait fills every queue, and would be taken for a limit that is too low.
        bottleneck = (
            None if self._run.outages.has_waited else find_bottleneck(stages, seconds, cpu, refused, held)
        )
        return Pace(seconds, cpu, episodes, calls, episodes / seconds, calls / seconds, stages, bottleneck)

    async def end_leg(self, summary: Summary, stopped_because: str | None) -> None:
        if self._writer is None or self._journal is None:
            return
        if self._config.feed is not None:
            self.note_version(self._config.feed.history[-1])
        if self._journal.has_failed:
            with suppress(OSError):
                await self._write(self._journal.rewrite)
        await self._despite_full_disk(partial(self._write, self._writer.finish, summary, stopped_because))
        await self._write(self._journal.delete_if_empty)

    async def release_directory(self) -> None:
        """Closes the files and unlocks the directory. The caller may still take what was recorded."""
        self._is_ending = True
        if self.reused is not None:
            self.reused.close()
        if self._writer is None or self._thread is None:
            self.earlier.close()
        else:
            with anyio.move_on_after(self._config.limits.close_timeout, shield=True), suppress(OSError):
                await self._thread.call(self._close_files, self._writer, to_completion=True)
            self._run.runtime.threads.give_back(self._thread)
            self._thread = None
        self._for_caller.end()

    def caller_left(self) -> None:
        while self._for_caller.receive_nowait() is not None:
            pass

    def _journal_failed(self, error: OSError) -> None:
        if (shortage := self._shortage_to_wait_for(error)) is None:
            self._on_error(error)
        else:
            self._run.disk_shortage = shortage
            self._run.runtime.task_group.start_soon(self._repair_journal, name="journal repair")

    async def _repair_journal(self) -> None:
        async def rewrite() -> None:
            if self._journal is not None and not self._is_ending:
                self._journal.rewrite()

        try:
            await self._despite_full_disk(rewrite)
        except OSError as error:
            self._on_error(error)
        self._run.disk_shortage = None

    async def _despite_full_disk(self, write: Callable[[], Awaitable[None]]) -> None:
        """Tries `write` until there is room for it, or the run ends."""
        outages = self._run.outages
        for tries in itertools.count():
            try:
                await write()
                return
            except OSError as error:
                if (shortage := self._shortage_to_wait_for(error)) is None:
                    raise
            outages.begin(write, Trouble("shortage", shortage.resource, str(shortage)), holds_up_play=True)
            try:
                await despite_task_cancel(partial(anyio.sleep, shortage_backoff(tries)))
            finally:
                outages.end(write, shortage.resource)

    def _shortage_to_wait_for(self, error: OSError) -> Shortage | None:
        return as_shortage(error) if self._config.patience and not self._is_ending else None

    def _start_clock(self) -> None:
        self._began, self._cpu_before = time.perf_counter(), time.process_time()
        self._episodes_before, self._spend_before = self.totals.finished, self.totals.spend

    def _gather(self, first: Record) -> tuple[list[Record], bytes]:
        """Takes all the waiting messages for one write, so that they share the cost of a thread switch."""
        batch, lines, size = list[Record](), list[bytes](), 0
        message: Record | None = first
        while message is not None:
            batch.append(message)
            if self._writer is not None:
                lines.append(dumps(message.episode))
                size += len(lines[-1])
            message = self.channel.receive_nowait() if size < _BATCH_BYTES else None
        return batch, b"\n".join([*lines, b""])

    def _close_files(self, writer: RunWriter) -> None:
        self.earlier.close()
        if self._journal is not None:
            self._journal.close()
        writer.close()

    async def _before_start(self, call: Callable[..., Any], *args: Any, to_completion: bool = False) -> Any:
        """File work before the first episode. It has no deadline, as reading a large run takes long."""
        # Always the same thread, so that closing the files cannot overtake a call that was given up on.
        self._thread = self._thread or self._run.runtime.threads.borrow()
        try:
            return await self._thread.call(call, *args, to_completion=to_completion)
        except OSError as error:
            shortage = as_shortage(error)
            remedy = shortage or f"{error.strerror or error}; name another directory (--out)"
            raise ConfigError(f"cannot write to {self._config.out}: {remedy}") from error

    async def _write(self, call: Callable[..., None], *args: Any) -> None:
        assert self._thread is not None
        seconds = self._config.limits.recorder_timeout
        with anyio.move_on_after(seconds):
            await self._thread.call(call, *args, to_completion=True)
            return
        raise TimeoutError(f"a write took over {seconds:g} s (Limits.recorder_timeout)")


def _writer_for(config: RunConfig) -> RunWriter | None:
    if config.out is None:
        return None
    if (feed := config.feed) is None:
        return RunWriter(config.out)
    return FeedWriter(config.out, feed.max_bytes, feed.start.is_to_play if feed.start else None)
