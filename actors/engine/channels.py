"""Typed channels between actors, and the limits and deadlines that make a sender wait.

- A `Stage` is a limit and a deadline that all of a runtime's runs share.
- A `Channel` carries one run's requests to its actor, through a stage, and carries the answers back.
- A `OneWayChannel` carries messages that need no answer, into room that was reserved for them.

In all of these, a sender waits in a `FairSemaphore`.
"""

import contextvars
import operator
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Generic, NamedTuple, TypeVar

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from actors.engine.semaphore import FairSemaphore
from actors.hooks.calling import as_exception
from actors.hooks.loop import Event, Loop, is_task_cancel
from actors.runs.pace import Meter
from protocol.context import EpisodeContext, current_episode
from protocol.messages import Request

RequestT = TypeVar("RequestT", bound=Request)
AnswerT = TypeVar("AnswerT")
MessageT = TypeVar("MessageT")

_STALLED_SECONDS = 1.0
_SHORTEST_SLEEP = 0.05


class _Call(NamedTuple):
    context: EpisodeContext
    deadline: float
    paused_before: float
    """The episode's `paused_seconds` when the call began."""

    def extension(self) -> float:
        return self.context.paused_seconds() - self.paused_before


class Stage:
    """Lets `limit` calls of hooks run at once, and cancels any that takes over `timeout` seconds.

    Time for which an episode is held up by an outage or a shortage does not count.
    """

    def __init__(self, name: str, limit: int, timeout: float, tasks: TaskGroup) -> None:
        self.name = name
        self.slots = FairSemaphore(limit, reserve_after=_STALLED_SECONDS)
        self._timeout, self._tasks = timeout, tasks
        self._now = Loop().now
        self._calls: dict[anyio.CancelScope, _Call] = {}
        self._extended_calls: dict[anyio.CancelScope, _Call] = {}
        self._is_lent: dict[int, bool] = {}
        """For the context of each episode that holds a slot, by its id."""
        tasks.start_soon(self._enforce_deadlines, name=f"{name} deadlines")

    async def call(
        self,
        context: EpisodeContext,
        meter: Meter,
        scope: anyio.CancelScope,
        hook: Callable[..., Awaitable[Any]],
        *args: Any,
    ) -> Any:
        """Waits for a slot, then calls `hook` in the caller's own task. The deadline cancels `scope`."""
        context.stage = self.name
        if not self.slots.try_acquire(meter):
            await self.slots.acquire(meter)
        began = self.begin_call(scope, context)
        try:
            result = await hook(*args)
        finally:
            self.end_call(scope, context, meter, began)
        if scope.cancel_called:  # The hook swallowed its cancellation, and a late result does not count.
            await anyio.lowlevel.checkpoint()
        return result

    def begin_call(self, scope: anyio.CancelScope, context: EpisodeContext) -> float:
        """Starts the deadline of a call that holds a slot. Returns the time, for `end_call`."""
        self._calls[scope] = _Call(context, self._now() + self._timeout, context.paused_seconds())
        self._is_lent[id(context)] = False
        return perf_counter()

    def end_call(self, scope: anyio.CancelScope, context: EpisodeContext, meter: Meter, began: float) -> None:
        """Ends the call's deadline and releases its slot."""
        if self._calls.pop(scope, None) is None:
            self._extended_calls.pop(scope, None)
        meter.busy += perf_counter() - began
        self.release_slot(context, meter)

    def release_slot(self, context: EpisodeContext, meter: Meter) -> None:
        """Releases the episode's slot if it still holds one. Its call may go on, under the same deadline."""
        if (is_lent := self._is_lent.pop(id(context), None)) is not None:
            if is_lent:
                self.slots.take_back()
            self.slots.release(meter)

    def lend_slot(self, context: EpisodeContext) -> None:
        if self._is_lent.get(id(context)) is False:
            self._is_lent[id(context)] = True
            self.slots.lend()

    def take_back_slot(self, context: EpisodeContext) -> None:
        if self._is_lent.get(id(context)):
            self._is_lent[id(context)] = False
            self.slots.take_back()

    def calls(self) -> list[tuple[EpisodeContext, float]]:
        """The calls under way and their ages in seconds, oldest first."""
        now, calls = self._now(), (*self._extended_calls.values(), *self._calls.values())
        return [(call.context, now - call.deadline + self._timeout) for call in calls]

    def timed_out(self) -> TimeoutError:
        return TimeoutError(
            f"the {self.name} call took over {self._timeout:g} s; if it needs longer, "
            f"raise Limits.{self.name}_timeout (--{self.name}-timeout)"
        )

    async def _enforce_deadlines(self) -> None:
        # One timer for the stage costs far less than one for each call. All calls get the same time,
        # so the oldest is the next to expire, and none that starts during a sleep can expire within it.
        while True:
            if not self._calls:
                await anyio.sleep(self._timeout)
                continue
            scope = next(iter(self._calls))
            if (deadline := self._calls[scope].deadline) > self._now():
                await anyio.sleep_until(deadline)
            elif (call := self._calls.pop(scope)).extension() > 0:
                self._extended_calls[scope] = call
                self._tasks.start_soon(self._enforce_extended_deadline, scope, call)
            else:
                scope.cancel()

    async def _enforce_extended_deadline(self, scope: anyio.CancelScope, call: _Call) -> None:
        while self._extended_calls.get(scope) is call:
            if (left := call.deadline + call.extension() - self._now()) <= 0:
                del self._extended_calls[scope]
                scope.cancel()
            else:
                await anyio.sleep(max(left, _SHORTEST_SLEEP))


@dataclass(slots=True, eq=False)
class _Envelope(Generic[RequestT, AnswerT]):
    """A request on its way to an actor, with the place for its answer."""

    request: RequestT
    answered: Event
    answer: AnswerT | None = None
    error: Exception | None = None
    scope: anyio.CancelScope | None = None
    """While the actor handles the request, the scope that cancels it."""


class Channel(Generic[RequestT, AnswerT]):
    """Carries one run's requests to an actor's `handle`, and each answer back to its sender.

    The channel holds as many requests as its stage has free slots. Past that, `ask` waits, and takes its turn
    with the other runs' channels. Each request in the channel is handled at once, by a receiver task. The
    receivers are started on demand, in the context variables of whoever made the channel.

    `grace` is the seconds for which a cancelled sender waits for the actor to stop.
    """

    def __init__(
        self,
        handle: Callable[[RequestT], Awaitable[AnswerT]],
        stage: Stage,
        meter: Meter,
        tasks: TaskGroup,
        grace: float,
    ) -> None:
        self._handle, self._stage, self._meter, self._tasks, self._grace = handle, stage, meter, tasks, grace
        self._queue: deque[_Envelope[RequestT, AnswerT]] = deque()
        self._idle_receivers: list[Event] = []
        self._is_closed = False
        self._new_event = Loop().new_event
        self._variables = contextvars.copy_context()

    async def ask(self, request: RequestT) -> AnswerT:
        """Sends `request`, and returns or raises what the actor did. Cancelling it cancels the actor too."""
        stage = self._stage
        request.context.stage = stage.name
        if not stage.slots.try_acquire(self._meter):
            await stage.slots.acquire(self._meter)
        envelope: _Envelope[RequestT, AnswerT] = _Envelope(request, self._new_event())
        self._queue.append(envelope)
        if self._idle_receivers:
            self._idle_receivers.pop().set()
        else:
            self._variables.run(lambda: self._tasks.start_soon(self._receive, name=f"{stage.name} actor"))
        try:
            await envelope.answered.wait()
        except BaseException:
            await self._withdraw(envelope)
            raise
        if envelope.error is not None:
            await anyio.lowlevel.checkpoint_if_cancelled()  # The error may only be that the run is ending.
            raise envelope.error
        return envelope.answer  # type: ignore[return-value]

    def close(self) -> None:
        """Ends the receivers. Call it once no sender is left."""
        self._is_closed = True
        while self._idle_receivers:
            self._idle_receivers.pop().set()

    async def _withdraw(self, envelope: _Envelope[RequestT, AnswerT]) -> None:
        if envelope.scope is not None:
            envelope.scope.cancel()
        elif (
            not envelope.answered.is_set()
        ):  # No receiver has taken it, so the one woken for it will find nothing.
            self._queue.remove(envelope)
            self._stage.slots.release(self._meter)
            return
        with anyio.move_on_after(self._grace, shield=True):
            await envelope.answered.wait()

    async def _receive(self) -> None:
        """One receiver. It is started or woken once for each request, and once more when the channel closes.

        A task and a cancel scope for each request would add a fifth to a call's CPU. So a receiver serves
        until it cannot be used again: its scope was cancelled, or a hook set a context variable.
        """
        current_episode.set(None)
        variables, woken = contextvars.copy_context(), None
        try:
            with anyio.CancelScope() as scope:
                while self._queue:  # It is empty only if the channel closed, or the request was withdrawn.
                    await self._deliver(self._queue.popleft(), scope)
                    if self._is_closed or scope.cancel_called or _have_changed(variables):
                        return
                    self._idle_receivers.append(woken := self._new_event())
                    await woken.wait()
        except BaseException as error:
            if woken in self._idle_receivers:
                self._idle_receivers.remove(woken)
            if not is_task_cancel(error):  # Raised from here, that would cancel every run of the runtime.
                raise

    async def _deliver(self, envelope: _Envelope[RequestT, AnswerT], scope: anyio.CancelScope) -> None:
        envelope.scope, context = scope, envelope.request.context
        current_episode.set(context)
        began = self._stage.begin_call(scope, context)
        try:
            envelope.answer = await self._handle(envelope.request)
        except BaseException as error:
            envelope.error = RuntimeError(f"the {self._stage.name} call was cancelled")
            envelope.error = as_exception(error)  # It raises a cancellation again, which ends the receiver.
        finally:
            if scope.cancel_called:  # Even if the hook swallowed that, a late answer does not count.
                envelope.error = self._stage.timed_out()
            envelope.scope = None
            current_episode.set(None)
            self._stage.end_call(scope, context, self._meter, began)
            envelope.answered.set()


def _have_changed(variables: contextvars.Context) -> bool:
    """Whether any of this task's context variables now holds another object than in `variables`."""
    current = contextvars.copy_context()
    return len(current) != len(variables) or not all(map(operator.is_, current.values(), variables.values()))


class Mailbox(Generic[MessageT]):
    """An unbounded queue that loses no message when a receiver is cancelled, even by `Task.cancel`."""

    def __init__(self) -> None:
        self._messages: deque[MessageT] = deque()
        self._is_ended = False
        self._changed: anyio.Event | None = None

    def send(self, message: MessageT) -> None:
        self._messages.append(message)
        self._wake_receivers()

    def end(self) -> None:
        """Makes `receive` return None, once it has given the messages that were sent."""
        self._is_ended = True
        self._wake_receivers()

    async def receive(self) -> MessageT | None:
        if self._messages or self._is_ended:
            await anyio.lowlevel.checkpoint()
        while not self._messages and not self._is_ended:
            self._changed = self._changed or anyio.Event()
            await self._changed.wait()
        return self.receive_nowait()

    def receive_nowait(self) -> MessageT | None:
        return self._messages.popleft() if self._messages else None

    def _wake_receivers(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None


class OneWayChannel(Mailbox[MessageT]):
    """Carries messages that need no answer. A sender waits in `reserve`, so that `send` never has to.

    That lets a cancelled episode, which may not wait for anything, still send its record.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.meter = Meter(capacity)
        self._room = FairSemaphore(capacity)

    async def reserve(self, count: int) -> None:
        """Waits until there is room for `count` more messages."""
        await self._room.acquire(self.meter, count)

    def release(self) -> None:
        """Frees the room of one message, once the receiver has finished with it."""
        self._room.release(self.meter)
