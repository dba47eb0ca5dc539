"""The driver's executor: it gives each group to the least loaded worker, and to another if that is lost."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import anyio
import anyio.lowlevel

from actors.cluster.links import Launcher, WorkerLink
from actors.cluster.messages import (
    BatchingLink,
    BeginRequest,
    Cancel,
    Charge,
    EndRequest,
    Finished,
    Journalled,
    Load,
    MaySend,
    Play,
    Ready,
    RunState,
    Stop,
    WorkerInfo,
)
from actors.cluster.worker import SHARED_STAGES, forward_step
from actors.engine.budgets import BudgetTracker
from actors.engine.config import RunConfig
from actors.engine.context import RunContext
from actors.engine.group import OnFinished, SampleSpec, lost_record
from actors.engine.tasks import IndexedTask
from actors.isolation.serializing import serialize
from actors.runs.files import adapter
from actors.runs.journal import EpisodeJournal
from actors.runs.pace import Meter
from protocol.context import WorkerShare
from protocol.errors import ConfigError, explain
from protocol.interfaces import Environment
from protocol.logs import log
from protocol.records import Episode, Failure

MAX_LOSSES = 3
"""A group's last try is alone on a worker. If that dies too, the group must be the cause, and fails."""
START_SECONDS = 300.0


@dataclass(slots=True)
class _Group:
    task: IndexedTask
    unfinished: dict[int, SampleSpec]
    """Each has a journal, even if the run has none, so that another worker can go on from it."""
    done: anyio.Event = field(default_factory=anyio.Event)
    """Set when all are finished, or their worker is lost."""


@dataclass(slots=True, eq=False)
class _Worker:
    link: WorkerLink
    messages: BatchingLink
    groups: dict[str, _Group] = field(default_factory=dict)
    episodes: int = 0
    cancelled: bool = False
    reserved: bool = False
    requests: int = 0
    """Its model requests that the budget counts as in flight."""
    lines_journalled: int = 0
    state: RunState = field(default_factory=RunState)
    """The last that it was sent."""


class WorkerExecutor:
    def __init__(self, run: RunContext, on_finished: OnFinished, count: int, launcher: Launcher) -> None:
        self._run, self._on_finished, self._count, self._launcher = run, on_finished, count, launcher
        self._threads = run.runtime.threads
        self._workers: dict[int, _Worker] = {}
        self._loads: dict[_Worker, Load] = {}
        self._worker_freed = anyio.Event()
        self._playing_alone = anyio.Lock()
        self._not_restarted = 0

    async def prepare(self) -> None:
        config = self._run.config
        if config.limits.policy < self._count:
            raise ConfigError(
                f"{self._count} workers cannot share Limits.policy={config.limits.policy}; "
                "raise it (--policy-limit) or use fewer workers"
            )
        try:
            serialized = serialize(_for_workers(config))
        except Exception as error:
            raise ConfigError(f"the run's hooks cannot be sent to workers: {explain(error)}") from error
        await self._threads.call(self._launcher.prepare, serialized, self._count)
        await self._threads.call(adapter, Episode)
        problems = []

        async def start(number: int) -> None:
            if problem := await self._start(number):
                problems.append(problem)

        async with anyio.create_task_group() as starting:
            for number in range(self._count):
                starting.start_soon(start, number)
        if problems:
            raise ConfigError(f"a worker could not start: {problems[0]}")

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with anyio.create_task_group() as supervisors:
            for number in range(self._count):
                supervisors.start_soon(self._supervise, number)
            yield
            supervisors.cancel_scope.cancel()

    async def aclose(self) -> None:
        await self._threads.call(self._launcher.close)

    async def play(self, task: IndexedTask, samples: list[SampleSpec]) -> None:
        task_id = task.recorded.id
        group = _Group(
            task,
            {s.number: s._replace(journal=s.journal or EpisodeJournal(task_id, s.number)) for s in samples},
        )
        failure = None
        try:
            for _ in range(MAX_LOSSES - 1):
                await self._play_on(await self._least_loaded(), group)
                if not group.unfinished:
                    return
            await self._play_alone(group)
            failure = Failure(
                "worker",
                "WorkerLost",
                f"{MAX_LOSSES} workers died while playing this episode; if an environment or a scorer is "
                "crashing them, --isolate keeps a crash to its own episode",
            )
        finally:
            for sample in group.unfinished.values():
                self._on_finished(lost_record(task, sample, failure))
            group.unfinished = {}

    async def _least_loaded(self) -> _Worker:
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not (free := [worker for worker in self._workers.values() if not worker.reserved]):
            await self._worker_freed.wait()
        return min(free, key=lambda worker: worker.episodes)

    def _announce_free(self) -> None:
        self._worker_freed.set()
        self._worker_freed = anyio.Event()

    async def _play_alone(self, group: _Group) -> None:
        async with self._playing_alone:
            while True:
                worker = await self._least_loaded()
                worker.reserved = True
                try:
                    for other in [other.done for other in worker.groups.values()]:
                        await other.wait()
                    if worker in self._workers.values():
                        return await self._play_on(worker, group)
                finally:
                    worker.reserved = False
                    self._announce_free()

    async def _play_on(self, worker: _Worker, group: _Group) -> None:
        group.done = anyio.Event()
        worker.groups[group.task.recorded.id] = group
        worker.episodes += len(group.unfinished)
        samples = [
            (number, list(journal.lines if journal else ()), played)
            for number, journal, played in group.unfinished.values()
        ]
        self._send_state(worker)
        worker.messages.send(Play(group.task, samples))
        try:
            await group.done.wait()
        except BaseException:
            if not worker.cancelled:  # Groups are only ever cancelled all together.
                worker.cancelled = True
                worker.messages.send(Cancel())
            with anyio.move_on_after(3 * self._run.config.limits.close_timeout, shield=True):
                await group.done.wait()
            raise
        finally:
            del worker.groups[group.task.recorded.id]

    async def _start(self, number: int) -> str | None:
        """Starts worker `number`. Returns what went wrong, if anything did."""
        info = serialize(WorkerInfo(self._run.id, WorkerShare(number, self._count)))
        problem: str | None = f"it was not ready after {START_SECONDS:g} s; on Ray each needs a free CPU"
        try:
            link = await self._threads.call(self._launcher.launch, info)
        except (EOFError, OSError) as error:
            return explain(error)
        messages = BatchingLink(link, self._threads)
        with anyio.move_on_after(START_SECONDS):
            batch = await messages.receive()
            problem = batch[0].problem if batch and isinstance(batch[0], Ready) else "it died"
        if problem is None:
            self._workers[number] = _Worker(link, messages)
            self._announce_free()
        else:
            await self._threads.call(link.kill)
        return problem

    async def _supervise(self, number: int) -> None:
        while True:
            worker = self._workers[number]
            async with anyio.create_task_group() as sending:
                sending.start_soon(worker.messages.deliver)
                while batch := await self._next_from(worker):
                    for message in batch:
                        self._handle(worker, message)
                    self._send_state(worker)
                sending.cancel_scope.cancel()

            del self._workers[number]
            log(
                logging.WARNING,
                "worker_lost",
                run=self._run.id,
                worker=number,
                groups=len(worker.groups),
            )
            await self._threads.call(worker.link.kill)
            for meter in self._loads[worker].meters.values() if worker in self._loads else ():
                meter.limit = meter.active = meter.queued = 0
            while worker.requests and self._run.budget is not None:
                self._keep_budget(worker, self._run.budget, EndRequest())
            for group in worker.groups.values():
                group.done.set()
            if problem := await self._start(number):
                self._not_restarted += 1
                if self._not_restarted == self._count:
                    self._run.stop(f"every worker is lost, and a new one could not start: {problem}")
                return

    async def _next_from(self, worker: _Worker) -> list[Any]:
        """A worker reports several times a second. One that is silent past every deadline is lost."""
        limits = self._run.config.limits
        longest = max(limits.env_timeout, limits.policy_timeout, limits.scorer_timeout)
        with anyio.move_on_after(longest + limits.close_timeout):
            return await worker.messages.receive()
        return []

    def _handle(self, worker: _Worker, message: Any) -> None:
        if isinstance(message, Journalled):
            worker.lines_journalled += 1
            group = worker.groups.get(message.task_id)
            if (sample := group and group.unfinished.get(message.sample)) and sample.journal is not None:
                sample.journal.copy_line(message.line)
        elif isinstance(message, Finished):
            episode = adapter(Episode).validate_json(message.record)
            group = worker.groups.get(episode.task_id)
            if group is not None and episode.sample in group.unfinished:
                del group.unfinished[episode.sample]
                worker.episodes -= 1
                self._on_finished(episode)
                if not group.unfinished:
                    group.done.set()
        elif isinstance(message, Load):
            self._take_load(worker, message)
        elif isinstance(message, Stop):
            self._run.stop(message.reason)
        elif isinstance(message, BeginRequest | Charge | EndRequest) and self._run.budget is not None:
            self._keep_budget(worker, self._run.budget, message)
        else:
            self._run.report_step(message)

    def _send_state(self, worker: _Worker) -> None:
        state = RunState(
            frozenset(self._run.outages.working_models), self._run.disk_shortage, worker.lines_journalled
        )
        if state != worker.state:
            worker.state = state
            worker.messages.send(state)

    def _take_load(self, worker: _Worker, load: Load) -> None:
        run = self._run
        self._loads[worker] = load
        run.busiest_workers_cpu = max(run.busiest_workers_cpu, load.cpu_seconds)
        for name in self._run.meters.keys() & SHARED_STAGES:
            parts = [each.meters[name] for each in self._loads.values()]
            run.meters[name] = total = Meter(max(1, sum(part.limit for part in parts)))
            for part in parts:
                total.add(part)
        run.outages.working_models |= load.working_models
        waits = (self._loads[each].waits for each in self._workers.values() if each in self._loads)
        run.outages.set_waits_of_workers(next(filter(None, waits), []))

    def _keep_budget(
        self, worker: _Worker, budget: BudgetTracker, message: BeginRequest | Charge | EndRequest
    ) -> None:
        if isinstance(message, BeginRequest):
            is_allowed = budget.try_begin_request()
            worker.requests += is_allowed
            worker.messages.send(MaySend(message.number, is_allowed))
        elif isinstance(message, Charge):
            budget.add(*message)
        else:
            worker.requests -= 1
            budget.end_request()


def _for_workers(config: RunConfig) -> RunConfig:
    """Without the tasks and all else that only the driver uses, which need not be picklable."""
    on_step = forward_step if config.on_step else None
    return replace(config, tasks=(), env=_for_play(config.env), workers=None, on_step=on_step)


def _for_play(env: Environment) -> Environment:
    parts = {name: _for_play(part) for name, part in env.parts.items()}
    return Environment(
        factory=env.factory, prompt=env.prompt, replayable=env.replayable, sandbox=env.sandbox, parts=parts
    )
