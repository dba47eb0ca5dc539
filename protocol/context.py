"""The episode that a hook is running for, and the entry to the one path that every model call takes.

The engine sets `current_episode` around each hook. A model client finds its episode there, so users need
not pass one along.
"""

import os
import re
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from random import Random
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import anyio

from protocol.chat import POLICY, Message, ModelCall, Reply, is_messages
from protocol.errors import ConfigError
from protocol.growing import RequestEncoder
from protocol.sandboxes import SandboxOptions

SendRequest = Callable[[ModelCall], Awaitable[Reply]]
"""Makes one model call, and fills in the given record (attempts, usage, tokens) as it goes."""


class Resource(Protocol):
    async def aclose(self) -> None: ...


ResourceT = TypeVar("ResourceT", bound=Resource)


class WorkerShare(NamedTuple):
    """This process is worker `number`, from 0, of the `total` that share one run's limits."""

    number: int = 0
    total: int = 1

    def of(self, amount: int) -> int:
        """This worker's part of `amount`. The workers' parts add up to it."""
        return len(range(self.number, amount, self.total))


class RuntimeResources:
    """What the runs of one runtime share, such as a connection pool. Each is made on first use."""

    def __init__(self, *, has_event_loop: bool = True) -> None:
        self.share = WorkerShare()
        self._resources: dict[type, Any] = {}
        self._thread = threading.get_ident() if has_event_loop else None

    @property
    def on_runtime_thread(self) -> bool:
        """Whether the resources may be used here. A plain `def` hook or an isolated one runs elsewhere."""
        return threading.get_ident() == self._thread

    def get(self, kind: type[ResourceT]) -> ResourceT:
        resource: ResourceT | None = self._resources.get(kind)
        if resource is None:
            resource = self._resources[kind] = kind()
        return resource

    async def aclose(self) -> None:
        """Closes the resources, newest first."""
        while self._resources:
            try:
                await self._resources.popitem()[1].aclose()
            except Exception:  # The others must be closed all the same.
                await self.aclose()
                raise


class Caller(NamedTuple):
    """What the code that calls a model tells the model path, past whichever model class lies between."""

    on_record: Sequence[Message] | None = None
    """The request's messages, if the steps hold them. The trace then need not."""
    digest: int | None = None
    """For an agent's request, what the journal knows it by. The agent's session adds it to the trace."""
    role: str | None = None


class Exchanged(NamedTuple):
    """A request and its reply, for the episode's trace."""

    model: str
    role: str
    messages: Sequence[Message]
    tools: Any
    call: int | None = None
    reply: Message | None = None


@dataclass(slots=True)
class EpisodeContext:
    """One episode in play. It travels with each message about that episode.

    A model call reports each step of its life here. This base class only records the calls. In a run,
    `RunEpisodeContext` also journals them, keeps to the budget and waits out outages. On a hook's thread or
    in its process, `RemoteContext` forwards the same steps to that.
    """

    run: str
    episode: str
    """The episode's name, as `task#sample`."""
    resources: RuntimeResources
    patience: float = 0.0
    """The seconds for which the run waits out an outage or a shortage."""
    stage: str = "env"
    """The stage that is working on the episode now."""
    calls: list[ModelCall] = field(default_factory=list)
    """Model calls that have not been put into a step or an episode's record yet."""
    notes: list[str] = field(default_factory=list)
    """Remarks for the episode's record."""
    state: object = None
    """Anything that the environment needs to keep alive until the episode has been scored."""
    model_state: dict[object, Any] = field(default_factory=dict)
    """What models keep for this episode, such as its token ids, or the endpoint that has its cache."""
    shares_calls: bool = False
    """Whether the policy's calls here may be for other episodes too, as those of a batch are."""
    after_play: list[Callable[[], Awaitable[object]]] = field(default_factory=list)
    """What the policy needs done once play has ended, however it ends."""
    sandbox: object = None
    """The episode's `Sandbox`, while it is in play."""

    @property
    def encoder(self) -> RequestEncoder:
        encoder: RequestEncoder | None = self.model_state.get(RequestEncoder)
        return encoder or self.model_state.setdefault(RequestEncoder, RequestEncoder())

    async def call_model(
        self, call: ModelCall, request: Mapping[str, Any] | None, send: SendRequest
    ) -> Reply:
        """The life of one model call."""
        caller = current_caller.get()
        digest = None if request is None else caller.digest or self.digest(request)
        call.role = role = caller.role or _current_role.get()
        reply = self.open_call(call, digest)
        try:
            if reply is None:
                try:
                    await self.until_may_send(call.id)
                    reply = await send(call)
                finally:
                    self.close_call(call, reply)
        finally:
            if request is not None and caller.digest is None:
                self._trace_call(call.model, role or POLICY, request, reply, caller.on_record)
        return reply

    def _trace_call(
        self, model: str, role: str, request: Mapping[str, Any], reply: Reply | None, on_record: Any
    ) -> None:
        messages = request.get("messages")
        messages = list(messages) if isinstance(messages, tuple) else messages
        if messages is not on_record and messages != on_record and is_messages(messages):
            tools = request.get("tools")
            asked = Exchanged(model, role, messages, tools if isinstance(tools, list | tuple) else None)
            self.add_exchange(asked._replace(call=reply.call.id, reply=reply.message) if reply else asked)

    async def until_may_send(self, call_id: int) -> None:
        if not await self.may_send(call_id):
            await anyio.sleep_forever()  # The run is stopping, and will cancel the episode.

    def digest(self, request: Mapping[str, Any]) -> int:
        """What the journal knows a request by. Released runs hold these, so it must never change."""
        return self.encoder.digest(request)

    def open_call(self, call: ModelCall, digest: int | None) -> Reply | None:
        """A call begins. Returns its reply if the journal has one, and the call is then over."""
        return None

    async def may_send(self, call_id: int) -> bool:
        """Asked before the first request, and again after each wait. False once the budget is spent."""
        return True

    def call_waits(self, call_id: int, was_sent: bool) -> None:
        """The call is waiting for its endpoint, and has no request in flight. It may have sent none yet."""

    def close_call(self, call: ModelCall, reply: Reply | None) -> None:
        """The call has ended: with `reply`, or else by an error or a cancellation."""
        call.stage = self.stage
        self.calls.append(call)

    def weights_version(self) -> int | None:
        """In a feed, the trainer's version now."""
        return None

    def begin_wait(self, waiter: int, trouble: "Trouble") -> bool:
        """`waiter` is held up by something that is not the policy's doing, so the episode's clocks stop.

        Returns False if waiting is pointless, because the model has never answered in this run.
        """
        return False

    def end_wait(self, waiter: int) -> None:
        """`waiter` is trying again, or has given up."""

    def add_exchange(self, exchanged: Exchanged) -> None:
        """Adds a policy's call to the episode's trace."""

    def add_program_run(self, exit_status: int | None, stdout: str, stderr: str) -> None:
        """Adds the end of an agent's program to the episode's trace."""

    def release_policy_slot(self) -> None:
        """For an agent, which then takes a `model_slot` for each of its calls. Its deadline still runs."""

    def model_slot(self) -> AbstractAsyncContextManager[object]:
        """Holds a slot of the policy stage for the block."""
        return nullcontext()

    def sandbox_options(self) -> SandboxOptions:
        return SandboxOptions()

    async def start_sandbox(self, start: Callable[[], Awaitable[None]]) -> None:
        """Calls `start` under the sandbox stage's limit and deadline."""
        await start()

    def outside_deadline(self) -> AbstractContextManager[object]:
        """For work that has a deadline of its own. The hook's deadline stands still during the block."""
        return nullcontext()

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def paused_seconds(self) -> float:
        """How long the episode has been held up so far. Deadlines are extended by this."""
        return 0.0

    def from_thread(self) -> "EpisodeContext":
        """What a hook that is not on the runtime's thread must use in place of this."""
        return self

    def take_calls(self) -> list[ModelCall]:
        calls, self.calls = self.calls, []
        return calls

    def take_notes(self) -> list[str]:
        notes, self.notes = self.notes, []
        return notes


class Trouble(NamedTuple):
    """Something that holds an episode up."""

    kind: Literal["retry", "outage", "shortage"]
    """`retry` is a failed request to an endpoint that is not yet known to be down."""
    subject: str
    """The model's name, or what this machine is short of."""
    cause: str


current_episode: ContextVar[EpisodeContext | None] = ContextVar("current_episode", default=None)
_NO_CALLER = Caller()
current_caller: ContextVar[Caller] = ContextVar("current_caller", default=_NO_CALLER)
_current_role: ContextVar[str | None] = ContextVar("current_role", default=None)
has_fallback: ContextVar[bool] = ContextVar("has_fallback", default=False)
"""True while a policy is asked whose failure another policy will cover. Its calls wait for no outage."""

_call_ids = Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_call_ids.seed)


@contextmanager
def model_role(name: str) -> Iterator[None]:
    """Gives the model calls inside a `with` block a role, by which their tokens, cost and time are reported.

    A call with a role other than `policy` is never trained on, and uses none of the episode's token or cost
    budget. Without one, a scorer's calls are the `judge`'s, and an environment's the `environment`'s.

    Args:
        name: A word of up to 40 letters, digits, `_` or `-`, such as `critic`.

    Raises:
        ConfigError: `name` is not such a word.

    Example:
        ```python
        from actors import model_role


        async def hint(critic, messages):
            with model_role("critic"):
                return (await critic.complete(messages)).text
        ```
    """
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]{1,40}", name)):
        raise ConfigError(f"a role is one word, such as critic, not {name!r:.80}")
    token = _current_role.set(name)
    try:
        yield
    finally:
        _current_role.reset(token)


def reachable_episode() -> EpisodeContext | None:
    """The current episode's context, in a form that is safe to use from the calling thread."""
    context = current_episode.get()
    return context if context is None or context.resources.on_runtime_thread else context.from_thread()


def patient_episode() -> EpisodeContext | None:
    """The current episode, if its calls are to wait out an outage."""
    context = reachable_episode()
    return context if context is not None and context.patience and not has_fallback.get() else None


def call_model(
    model: str, request: Mapping[str, Any] | None, send: SendRequest, provider: str | None = None
) -> Awaitable[Reply]:
    """Every model client makes its calls through this.

    `request` holds all that decides the reply. It is None for a health probe, which is counted but is never
    replayed and belongs to no step.
    """
    context, call = reachable_episode(), ModelCall(model, id=_call_ids.getrandbits(52) + 1, provider=provider)
    return send(call) if context is None else context.call_model(call, request, send)
