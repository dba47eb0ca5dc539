"""The stages that a runtime's runs share. Each has a limit and a deadline; two are served by actors."""

import contextvars
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Generic, TypeVar

import anyio
from anyio.abc import TaskGroup

from actors.engine.hooks import AsyncHook, contain
from actors.engine.limits import Limits
from actors.engine.slots import Slots
from actors.loop import Flag, Loop
from actors.runs.pace import Meter
from actors.threads import Threads
from protocol.interfaces import Turn
from protocol.records import Episode
from protocol.site import Shared, Site, current_site

SubjectT = TypeVar("SubjectT")


class Stage:
    """Lets `limit` calls run at once, and cancels any that outlives `timeout`."""

    def __init__(self, name: str, limit: int, timeout: float, tasks: TaskGroup) -> None:
        self.name = name
        self.slots = Slots(limit)
        self._timeout = timeout
        self._now = Loop().now
        self._deadlines: dict[anyio.CancelScope, tuple[float, Site]] = {}
        tasks.start_soon(self._watch, name=f"{name} watchdog")

    def begin(self, scope: anyio.CancelScope, site: Site) -> float:
        """Starts the clock on a call that holds a slot. `scope` is cancelled if time runs out."""
        self._deadlines[scope] = self._now() + self._timeout, site
        return perf_counter()

    def end(self, scope: anyio.CancelScope, meter: Meter, began: float) -> None:
        self._deadlines.pop(scope, None)
        meter.busy += perf_counter() - began
        self.slots.release(meter)

    def calls(self) -> list[tuple[Site, float]]:
        """The calls under way and their ages, oldest first."""
        now = self._now()
        return [(site, now - deadline + self._timeout) for deadline, site in self._deadlines.values()]

    def timed_out(self) -> TimeoutError:
        return TimeoutError(
            f"the {self.name} call took over {self._timeout:g} s; if it needs longer, "
            f"raise Limits.{self.name}_timeout (--{self.name}-timeout)"
        )

    async def _watch(self) -> None:
        # One timer for the stage costs far less than one for each call. All calls get the same time,
        # so the oldest is the next to expire, and none that starts during a sleep can expire within it.
        while True:
            if not self._deadlines:
                await anyio.sleep(self._timeout)
                continue
            scope, (deadline, _) = next(iter(self._deadlines.items()))
            if deadline > self._now():
                await anyio.sleep_until(deadline)
            else:
                del self._deadlines[scope]
                scope.cancel()


@dataclass(slots=True)
class Request(Generic[SubjectT]):
    """A message that asks an actor to call `hook` on `subject`, and carries the answer back."""

    hook: AsyncHook
    subject: SubjectT
    site: Site
    meter: Meter
    answered: Flag
    scope: anyio.CancelScope | None = None
    """The scope of the actor that is serving it."""
    withdrawn: bool = False
    answer: Any = None
    error: Exception | None = None


class ActorStage(Stage, Generic[SubjectT]):
    """A stage whose calls are made by up to `limit` actors, all serving one bounded channel.

    A sender takes a slot before it sends, and that is where it waits when the stage is full. Waiting on the
    channel itself would serve senders first come, first served, and let a large run crowd out a small one.
    """

    def __init__(self, name: str, limit: int, timeout: float, grace: float, tasks: TaskGroup) -> None:
        super().__init__(name, limit, timeout, tasks)
        self._send, self._inbox = anyio.create_memory_object_stream[Request[SubjectT]](limit)
        self._grace = grace
        self._tasks = tasks
        self._new_flag = Loop().new_flag
        self._idle: list[Flag] = []
        self._context = contextvars.copy_context()

    async def ask(self, hook: AsyncHook, subject: SubjectT, site: Site, meter: Meter) -> Any:
        """Returns or raises what the hook did. Cancelling this cancels the hook's call too."""
        site.stage = self.name
        if not self.slots.try_acquire(meter):
            await self.slots.acquire(meter)
        request = Request(hook, subject, site, meter, self._new_flag())
        self._send.send_nowait(request)
        if self._idle:
            self._idle.pop().set()
        else:
            # An actor outlives the run that first needed it, so it must not inherit that run's context.
            self._context.run(lambda: self._tasks.start_soon(self._serve, name=f"{self.name} actor"))
        try:
            await request.answered.wait()
        except BaseException:
            request.withdrawn = True
            if request.scope is not None:
                request.scope.cancel()
            with anyio.move_on_after(self._grace, shield=True):
                await request.answered.wait()
            raise
        if request.error is not None:
            raise request.error
        return request.answer

    def close(self) -> None:
        self._send.close()
        self._inbox.close()

    async def _serve(self) -> None:
        """An actor. Each time it is woken, one request is in the channel for it."""
        while True:
            with anyio.CancelScope() as scope:
                # Making a scope costs as much as all the rest, so one serves until it is cancelled.
                while await self._answer(self._inbox.receive_nowait(), scope, woken := self._new_flag()):
                    await woken.wait()
            await woken.wait()

    async def _answer(self, request: Request[SubjectT], scope: anyio.CancelScope, woken: Flag) -> bool:
        """Says whether the scope can serve again."""
        request.scope, site = scope, request.site
        current_site.set(site)
        began = self.begin(scope, site)
        try:
            if not request.withdrawn:
                request.answer = await request.hook(request.subject)
        except BaseException as error:
            request.error = contain(error)
        finally:
            # Even if the hook swallowed the cancellation: what it says after its deadline is no answer.
            if spent := scope.cancel_called:
                request.error = self.timed_out()
            request.scope = None
            current_site.set(None)
            self.end(scope, request.meter, began)
            request.answered.set()
            self._idle.append(woken)
        return not spent


class Stages:
    """All that the runs of one runtime have in common."""

    def __init__(self, limits: Limits, tasks: TaskGroup) -> None:
        grace = limits.close_timeout
        self.episodes = Slots(limits.episodes)
        self.env = Stage("env", limits.env, limits.env_timeout, tasks)
        self.policy = ActorStage[Turn]("policy", limits.policy, limits.policy_timeout, grace, tasks)
        self.scorer = ActorStage[Episode | Sequence[Episode]](
            "scorer", limits.scorer, limits.scorer_timeout, grace, tasks
        )
        self.threads = Threads()
        self.shared = Shared()

    async def aclose(self) -> None:
        self.policy.close()
        self.scorer.close()
        self.threads.close()
        await self.shared.aclose()
