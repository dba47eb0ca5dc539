"""A worker: it plays the groups that it is sent, on a runtime of its own, and keeps no files."""

import functools
import itertools
import pickle
import time
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup

from actors.cluster.messages import (
    BatchingLink,
    BeginRequest,
    Cancel,
    Charge,
    EndRequest,
    Finished,
    Journalled,
    Link,
    Load,
    MaySend,
    Play,
    Ready,
    RunState,
    Stop,
    WorkerInfo,
)
from actors.engine.budgets import BudgetTracker, BudgetUsage
from actors.engine.channels import Mailbox
from actors.engine.config import RunConfig
from actors.engine.context import RunContext
from actors.engine.diagnostics import report_stalls
from actors.engine.group import LocalExecutor, SampleSpec
from actors.engine.runtime import Runtime, block_on, context_of, tune_gc
from actors.runs.journal import EpisodeJournal
from actors.runs.pace import PLAY_LIMITS
from protocol.errors import explain
from protocol.json_data import dumps
from protocol.records import Episode, LiveStep

SHARED_STAGES = ("sandbox", "env", "policy", "scorer", *PLAY_LIMITS)
_REPORT_SECONDS = 0.25


def work(config: RunConfig, link: Link) -> None:
    """Returns when the driver is gone."""
    info: WorkerInfo = pickle.loads(link.recv_bytes())
    tune_gc()
    limits = replace(config.limits, policy=info.share.of(config.limits.policy))
    block_on(functools.partial(_serve, replace(config, limits=limits), info, link))


def forward_step(step: LiveStep) -> None:
    """A placeholder for the driver's `on_step`, which tells a worker to send its steps to the driver."""


async def _serve(config: RunConfig, info: WorkerInfo, link: Link) -> None:
    async with Runtime(config.limits) as runtime, anyio.create_task_group() as tasks:
        context = context_of(runtime)
        context.resources.share = info.share
        messages = BatchingLink(link, context.threads)
        config = replace(config, on_step=messages.send) if config.on_step is not None else config
        run = RunContext(config, context, lambda reason: messages.send(Stop(reason)))
        run.id = info.run_id
        if run.budget is not None:
            run.budget = _DriversBudget(config, messages)
        tasks.start_soon(messages.deliver)
        await _Worker(run, messages).serve(tasks)
        tasks.cancel_scope.cancel()


class _DriversBudget(BudgetTracker):
    """A worker's view of the run's budget. It leaves every decision to the driver."""

    def __init__(self, config: RunConfig, messages: BatchingLink) -> None:
        super().__init__(config.budget, config.episode_budget, config.prices, lambda reason: None)
        self._messages = messages
        self._numbers = itertools.count()
        self._asking: dict[int, Mailbox[bool]] = {}

    async def begin_request(self) -> bool:
        answer = self._asking[number := next(self._numbers)] = Mailbox[bool]()
        self._messages.send(BeginRequest(number))
        try:
            return bool(await answer.receive())
        finally:
            del self._asking[number]
            if answer.receive_nowait():  # Allowed, but cancelled before it could be sent.
                self.end_request()

    def answer(self, message: MaySend) -> None:
        if message.number in self._asking:
            self._asking[message.number].send(message.is_allowed)
        elif message.is_allowed:
            self.end_request()

    def end_request(self) -> None:
        self._messages.send(EndRequest())

    def add(self, usage: BudgetUsage, refusal: str | None) -> None:
        self._messages.send(Charge(usage, refusal))


class _Worker:
    def __init__(self, run: RunContext, messages: BatchingLink) -> None:
        self._run, self._messages = run, messages
        self._executor = LocalExecutor(run, self._finish)
        self._cpu_before = 0.0
        self._lines_sent = self._lines_journalled = 0
        self._state_changed = anyio.Event()
        if run.config.journal and run.config.out is not None:
            run.until_journalled = self._until_journalled

    async def serve(self, tasks: TaskGroup) -> None:
        try:
            await self._executor.prepare()
        except Exception as error:
            self._messages.send(Ready(explain(error)))
        else:
            self._messages.send(Ready(None))
        self._cpu_before = time.process_time()
        tasks.start_soon(self._keep_reporting)
        tasks.start_soon(report_stalls, self._run, False)
        async with anyio.create_task_group() as groups:
            with anyio.CancelScope(shield=True):  # Cancelling the groups must not stop us listening.
                while batch := await self._messages.receive():
                    for message in batch:
                        if isinstance(message, Cancel):
                            groups.cancel_scope.cancel()
                        elif isinstance(message, MaySend) and isinstance(self._run.budget, _DriversBudget):
                            self._run.budget.answer(message)
                        elif isinstance(message, RunState):
                            self._take_state(message)
                        else:
                            groups.start_soon(self._executor.play, message.task, self._sample_specs(message))
            groups.cancel_scope.cancel()

    def _take_state(self, state: RunState) -> None:
        self._run.outages.working_models |= state.working_models
        self._run.disk_shortage, self._lines_journalled = state.disk_shortage, state.lines_journalled
        self._state_changed.set()
        self._state_changed = anyio.Event()

    async def _until_journalled(self) -> None:
        """Otherwise a worker could run many turns ahead of a busy driver, and a kill would lose them."""
        sent = self._lines_sent
        while self._lines_journalled < sent:
            await self._state_changed.wait()

    def _sample_specs(self, play: Play) -> list[SampleSpec]:
        samples = []
        for sample, lines, played in play.samples:
            task_id = play.task.recorded.id
            journal = EpisodeJournal(task_id, sample, functools.partial(self._journal, task_id, sample))
            for line in lines:
                journal.restore(line)
            journal.rewind()
            samples.append(SampleSpec(sample, journal, played))
        return samples

    def _journal(self, task_id: str, sample: int, line: bytes, growth: int) -> None:
        self._lines_sent += 1
        self._messages.send(Journalled(task_id, sample, line))

    def _finish(self, episode: Episode) -> None:
        self._messages.send(Finished(dumps(episode)))
        if not any(meter.active or meter.queued for meter in self._run.meters.values()):
            self._report()  # This may be the run's last episode, and its summary needs the final figures.

    async def _keep_reporting(self) -> None:
        while True:
            await anyio.sleep(_REPORT_SECONDS)
            self._report()

    def _report(self) -> None:
        meters = {name: replace(meter) for name, meter in self._run.meters.items() if name in SHARED_STAGES}
        cpu_seconds, outages = time.process_time() - self._cpu_before, self._run.outages
        self._messages.send(Load(meters, cpu_seconds, set(outages.working_models), outages.describe()))
