"""The driver's side: it hands each group to the least loaded worker, and to another if that one is lost."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import anyio
import anyio.lowlevel

from actors.cluster.links import Launcher, WorkerLink
from actors.cluster.messages import Cancel, Journalled, Load, Place, Play, Post, Ready, Settled, Stop
from actors.cluster.worker import SHARED_STAGES, watched
from actors.engine.crew import Crew
from actors.engine.environment import blank_record
from actors.engine.group import Member
from actors.engine.plan import Plan
from actors.engine.tasks import Drawn
from actors.engine.venue import Settle
from actors.isolation.shipping import ship
from actors.runs.files import adapter
from actors.runs.journal import Tape
from actors.runs.pace import Meter
from protocol.errors import ConfigError, explain
from protocol.interfaces import Environment
from protocol.logs import log
from protocol.records import Episode, Failure

MAX_LOSSES = 3
"""A group's last try is on a worker of its own. If that dies too, the group is what kills them, and fails."""
START_SECONDS = 300.0


@dataclass(slots=True)
class _Group:
    drawn: Drawn
    unsettled: dict[int, tuple[Tape, Episode | None]]
    over: anyio.Event = field(default_factory=anyio.Event)
    """Set when all are settled, or their worker is lost."""


@dataclass(slots=True, eq=False)
class _Worker:
    link: WorkerLink
    post: Post
    groups: dict[str, _Group] = field(default_factory=dict)
    episodes: int = 0
    cancelled: bool = False
    reserved: bool = False
    has_stopped: bool = False


class Driver:
    def __init__(self, crew: Crew, settle: Settle, count: int, launcher: Launcher) -> None:
        self._crew, self._settle, self._count, self._launcher = crew, settle, count, launcher
        self._threads = crew.stages.threads
        self._workers: dict[int, _Worker] = {}
        self._loads: dict[_Worker, Load] = {}
        self._one_is_free = anyio.Event()
        self._one_suspect_at_a_time = anyio.Lock()
        self._given_up = 0
        self._stopping: Stop | None = None

    async def prepare(self) -> None:
        plan = self._crew.plan
        if plan.limits.policy < self._count:
            raise ConfigError(
                f"{self._count} workers cannot share Limits.policy={plan.limits.policy}; "
                "raise it (--policy-limit) or use fewer workers"
            )
        try:
            shipped = ship(_for_workers(plan))
        except Exception as error:
            raise ConfigError(f"the run's hooks cannot be sent to workers: {explain(error)}") from error
        await self._threads.call(self._launcher.prepare, shipped, self._count)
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
            self._stop_if_spent()
            yield
            supervisors.cancel_scope.cancel()

    async def aclose(self) -> None:
        await self._threads.call(self._launcher.close)

    async def play(self, drawn: Drawn, members: list[Member]) -> None:
        task_id = drawn.record.id
        group = _Group(drawn, {m.sample: (m.tape or Tape(task_id, m.sample), m.played) for m in members})
        failure = None
        try:
            for _ in range(MAX_LOSSES - 1):
                await self._play_on(await self._least_loaded(), group)
                if not group.unsettled:
                    return
            await self._play_alone(group)
            failure = Failure(
                "worker",
                "WorkerLost",
                f"{MAX_LOSSES} workers died while playing this episode; if an environment or a scorer is "
                "crashing them, --isolate keeps a crash to its own episode",
            )
        finally:
            for sample, (tape, _) in group.unsettled.items():
                self._settle(replace(blank_record(drawn, sample, failure), calls=tape.calls()))
            group.unsettled = {}

    async def _least_loaded(self) -> _Worker:
        await anyio.lowlevel.checkpoint_if_cancelled()
        while not (free := [worker for worker in self._workers.values() if not worker.reserved]):
            await self._one_is_free.wait()
        return min(free, key=lambda worker: worker.episodes)

    def _announce_free(self) -> None:
        self._one_is_free.set()
        self._one_is_free = anyio.Event()

    async def _play_alone(self, group: _Group) -> None:
        async with self._one_suspect_at_a_time:
            while True:
                worker = await self._least_loaded()
                worker.reserved = True
                try:
                    for other in [other.over for other in worker.groups.values()]:
                        await other.wait()
                    if worker in self._workers.values():
                        return await self._play_on(worker, group)
                finally:
                    worker.reserved = False
                    self._announce_free()

    async def _play_on(self, worker: _Worker, group: _Group) -> None:
        group.over = anyio.Event()
        worker.groups[group.drawn.record.id] = group
        worker.episodes += len(group.unsettled)
        members = [(sample, list(tape.lines), played) for sample, (tape, played) in group.unsettled.items()]
        worker.post.send(Play(group.drawn, members))
        try:
            await group.over.wait()
        except BaseException:
            if not worker.cancelled:  # Groups are only ever cancelled all together.
                worker.cancelled = True
                worker.post.send(Cancel())
            with anyio.move_on_after(3 * self._crew.plan.limits.close_timeout, shield=True):
                await group.over.wait()
            raise
        finally:
            del worker.groups[group.drawn.record.id]

    async def _start(self, number: int) -> str | None:
        """Says what went wrong, if anything did."""
        place = ship(Place(self._crew.run_id, number, self._count))
        problem: str | None = f"it was not ready after {START_SECONDS:g} s; on Ray each needs a free CPU"
        try:
            link = await self._threads.call(self._launcher.launch, place)
        except (EOFError, OSError) as error:
            return explain(error)
        post = Post(link, self._threads)
        with anyio.move_on_after(START_SECONDS):
            batch = await post.receive()
            problem = batch[0].problem if batch and isinstance(batch[0], Ready) else "it died"
        if problem is None:
            self._workers[number] = _Worker(link, post)
            if self._stopping is not None:
                post.send(self._stopping)
            self._announce_free()
        else:
            await self._threads.call(link.kill)
        return problem

    async def _supervise(self, number: int) -> None:
        while True:
            worker = self._workers[number]
            async with anyio.create_task_group() as sending:
                sending.start_soon(worker.post.deliver)
                while batch := await self._next_from(worker):
                    for message in batch:
                        self._hear(worker, message)
                sending.cancel_scope.cancel()

            del self._workers[number]
            log(
                logging.WARNING,
                "worker_lost",
                run=self._crew.run_id,
                worker=number,
                groups=len(worker.groups),
            )
            await self._threads.call(worker.link.kill)
            for meter in self._loads[worker].meters.values() if worker in self._loads else ():
                meter.limit = meter.active = meter.queued = 0
            for group in worker.groups.values():
                group.over.set()
            if problem := await self._start(number):
                self._given_up += 1
                if self._given_up == self._count:
                    self._crew.stop(f"every worker is lost, and a new one could not start: {problem}")
                return

    async def _next_from(self, worker: _Worker) -> list[Any]:
        """A worker reports several times a second. One that is silent past every deadline is lost."""
        limits = self._crew.plan.limits
        longest = max(limits.env_timeout, limits.policy_timeout, limits.scorer_timeout)
        with anyio.move_on_after(longest + limits.close_timeout):
            return await worker.post.receive()
        return []

    def _stop_calls(self, stop: Stop) -> None:
        """The run stops only when every worker's calls in flight, which are paid for, have come back."""
        if self._stopping is None:
            self._stopping = stop
            for worker in self._workers.values():
                worker.post.send(stop)
        if all(worker.has_stopped for worker in self._workers.values()):
            self._crew.stop(self._stopping.reason)

    def _stop_if_spent(self) -> None:
        if self._crew.purse is not None and (refusal := self._crew.purse.refusal()):
            self._stop_calls(Stop(refusal))

    def _hear(self, worker: _Worker, message: Any) -> None:
        if isinstance(message, Journalled):
            group = worker.groups.get(message.task_id)
            if group is not None and message.sample in group.unsettled:
                group.unsettled[message.sample][0].copy_line(message.line)
        elif isinstance(message, Settled):
            episode = adapter(Episode).validate_json(message.record)
            group = worker.groups.get(episode.task_id)
            if group is not None and episode.sample in group.unsettled:
                del group.unsettled[episode.sample]
                worker.episodes -= 1
                self._settle(episode)
                if not group.unsettled:
                    group.over.set()
        elif isinstance(message, Load):
            self._take_load(worker, message)
        elif isinstance(message, Stop):
            worker.has_stopped = True
            self._stop_calls(message)
        else:
            self._crew.announce(message)

    def _take_load(self, worker: _Worker, load: Load) -> None:
        crew, earlier = self._crew, self._loads.get(worker)
        self._loads[worker] = load
        crew.busiest_workers_cpu = max(crew.busiest_workers_cpu, load.cpu_seconds)
        for name in SHARED_STAGES:
            parts = [each.meters[name] for each in self._loads.values()]
            crew.meters[name] = total = Meter(max(1, sum(part.limit for part in parts)))
            for part in parts:
                total.add(part)
        if crew.purse is not None:
            crew.purse.spent.tokens += load.spent.tokens - (earlier.spent.tokens if earlier else 0)
            crew.purse.spent.cost += load.spent.cost - (earlier.spent.cost if earlier else 0)
            if any(each.episodes for each in self._workers.values()):
                self._stop_if_spent()


def _for_workers(plan: Plan) -> Plan:
    """Without the tasks and all else that only the driver uses, which need not be picklable."""
    env = Environment(factory=plan.env.factory, prompt=plan.env.prompt, replayable=plan.env.replayable)
    return replace(plan, tasks=(), env=env, workers=None, on_step=watched if plan.on_step else None)
