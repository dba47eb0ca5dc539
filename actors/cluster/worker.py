"""A worker: it plays the groups that it is sent, on a runtime of its own, and keeps no files."""

import functools
import pickle
import time
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup

from actors.cluster.messages import Cancel, Journalled, Link, Load, Place, Play, Post, Ready, Settled, Stop
from actors.engine.budgets import Spent
from actors.engine.crew import Crew
from actors.engine.group import Member
from actors.engine.plan import Plan
from actors.engine.runtime import Runtime, block_on, relax_the_collector
from actors.engine.venue import Here
from actors.engine.watch import report_stalls
from actors.models import pacing
from actors.runs.journal import Tape
from protocol.errors import explain
from protocol.live import LiveStep
from protocol.plain import dumps
from protocol.records import Episode

SHARED_STAGES = ("env", "policy", "scorer")
_REPORT_SECONDS = 0.25


def work(plan: Plan, link: Link) -> None:
    """Returns when the driver is gone."""
    place: Place = pickle.loads(link.recv_bytes())
    relax_the_collector()
    pacing.SHARE.index, pacing.SHARE.count = place.number, place.of
    # Dealt out so that the shares add up to the run's limit.
    share = len(range(place.number, plan.limits.policy, place.of))
    block_on(functools.partial(_serve, replace(plan, limits=replace(plan.limits, policy=share)), place, link))


def watched(step: LiveStep) -> None:
    """Stands in a shipped plan for the driver's `on_step`."""


async def _serve(plan: Plan, place: Place, link: Link) -> None:
    async with Runtime(plan.limits) as runtime, anyio.create_task_group() as tasks:
        stages, _ = runtime._opened()
        post = Post(link, stages.threads)
        plan = replace(plan, on_step=post.send) if plan.on_step is not None else plan
        crew = Crew(plan, stages, lambda reason: post.send(Stop(reason)))
        crew.run_id = place.run_id
        tasks.start_soon(post.deliver)
        await _Worker(crew, post).serve(tasks)
        tasks.cancel_scope.cancel()


class _Worker:
    def __init__(self, crew: Crew, post: Post) -> None:
        self._crew, self._post = crew, post
        self._here = Here(crew, self._settle)
        self._cpu_before = 0.0

    async def serve(self, tasks: TaskGroup) -> None:
        try:
            await self._here.prepare()
        except Exception as error:
            self._post.send(Ready(explain(error)))
        else:
            self._post.send(Ready(None))
        self._cpu_before = time.process_time()
        tasks.start_soon(self._keep_reporting)
        tasks.start_soon(report_stalls, self._crew, False)
        async with anyio.create_task_group() as groups:
            with anyio.CancelScope(shield=True):  # Cancelling the groups must not stop us listening.
                while batch := await self._post.receive():
                    for message in batch:
                        if isinstance(message, Cancel):
                            groups.cancel_scope.cancel()
                        elif isinstance(message, Stop) and self._crew.purse is not None:
                            self._crew.purse.refuse(message.reason)
                        else:
                            groups.start_soon(self._here.play, message.drawn, self._members(message))
            groups.cancel_scope.cancel()

    def _members(self, play: Play) -> list[Member]:
        members = []
        for sample, lines, played in play.members:
            task_id = play.drawn.record.id
            tape = Tape(task_id, sample, functools.partial(self._journal, task_id, sample))
            for line in lines:
                tape.restore(line)
            tape.rewind()
            members.append(Member(sample, tape, played))
        return members

    def _journal(self, task_id: str, sample: int, line: bytes, growth: int) -> None:
        self._post.send(Journalled(task_id, sample, line))

    def _settle(self, episode: Episode) -> None:
        self._post.send(Settled(dumps(episode)))
        if not any(meter.active or meter.queued for meter in self._crew.meters.values()):
            self._report()  # This may be the run's last episode, and its summary needs the final figures.

    async def _keep_reporting(self) -> None:
        while True:
            await anyio.sleep(_REPORT_SECONDS)
            self._report()

    def _report(self) -> None:
        meters = {name: replace(self._crew.meters[name]) for name in SHARED_STAGES}
        spent = Spent() if self._crew.purse is None else replace(self._crew.purse.spent)
        self._post.send(Load(meters, spent, time.process_time() - self._cpu_before))
