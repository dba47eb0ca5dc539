"""One episode's agent on the model path: its requests, their retries, and the errors that end it."""

import contextvars
import hashlib
import re
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, AnyStr, NamedTuple, TypeVar

import anyio
from anyio.abc import TaskGroup

from actors.agents.apis import APIS
from actors.agents.apis.requests import Refusal, Request
from actors.agents.bodies import BodyParser
from actors.agents.history import Digests, Replies, with_dropped_fields
from actors.agents.stored import StoredReplies
from actors.models.caching import history_grows
from actors.models.chat_model import ChatModel, relay, relay_untranslated, secrets_of, served_name, speaks
from actors.models.dialects import Api
from actors.models.replies import parse_body
from actors.models.tokens.model import TokenModel
from actors.policies.chat import TOOLS_UNSEEN, MayIgnoreTools
from protocol.chat import POLICY, Message, Reply, has_images, without_provider_fields
from protocol.context import Caller, EpisodeContext, Exchanged, current_caller, current_episode
from protocol.errors import (
    ActorsError,
    ContextOverflow,
    ContractError,
    EpisodeBudgetSpent,
    FatalError,
    ModelError,
    explain,
)
from protocol.interfaces import Model
from protocol.json_data import copy_json, dumps
from protocol.records import REFUSED_REQUEST

T = TypeVar("T")
GRACE_SECONDS = 5.0
"""How long an agent has to end by itself once its budget is spent."""

_SECRET = rb"episode-[0-9a-f]{48}"
_ADDRESS = rb"127\.0\.0\.1:%d\b"
_JOINABLE = 64
_MAX_FRUITLESS_SUMMARIES = 3


class TurnOver(ActorsError):
    def __str__(self) -> str:
        return "the agent's turn is over, so its model calls are refused"


class FilledContext(Exception):
    """The agent gave up when its history outgrew the model's context."""


@dataclass(slots=True, eq=False)
class Call:
    """A model call that was made for a request. It goes on if its client hangs up, as a retry may follow."""

    digest: int
    done: anyio.Event = field(default_factory=anyio.Event)
    outcome: Reply | Exception = field(default_factory=TurnOver)
    body: dict[str, Any] = field(default_factory=dict)
    """The reply in the request's API."""
    has_client: bool = True
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)

    def reply(self) -> Reply:
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class Session:
    """It lasts for the episode, and takes requests only while `play` is running.

    `models` are by role. `volatile` matches text that differs each time that the agent starts.
    """

    def __init__(
        self, context: EpisodeContext, models: Mapping[str, Model], seed: int, port: int, volatile: bytes
    ) -> None:
        self.context = context
        self.secret = f"episode-{secrets.token_hex(24)}"
        self.models = models
        self.bodies, self.stored = BodyParser(), StoredReplies()
        self.has_shown_image = False
        self.last_text = ""
        """Of the policy's latest reply."""
        self._seed, self._asked = seed, Counter[int]()
        self._digests = Digests([re.compile(each) for each in (_SECRET, _ADDRESS % port, volatile) if each])
        self._keys = provider_keys(models)
        self._replies = {role: Replies() for role in models}
        self._turn: _Turn | None = None
        self._answered: set[_Kind] = set()

    async def play(self, agent: Callable[[], Awaitable[T]]) -> T:
        """Runs one turn of the agent. Its calls that are still in flight when it ends are cancelled."""
        error: Exception | None = None
        self.context.release_policy_slot()
        async with anyio.create_task_group() as calls:
            turn = self._turn = _Turn(calls, contextvars.copy_context())
            try:
                with turn.agents_scope:
                    try:
                        answer = await agent()
                    except Exception as raised:
                        error = raised
            finally:
                self._turn = None
            # Past the budget, calls in flight are left to end, as they are to be paid for anyway.
            is_calling = not all(call.done.is_set() for call in turn.calls)
            if is_calling and (turn.over_budget is None or turn.failure is not None):
                calls.cancel_scope.cancel()
        if turn.failure is not None:
            raise turn.failure
        has_given_up = error is not None or turn.agents_scope.cancelled_caught
        if turn.overflow and (has_given_up or turn.over_budget or not turn.has_reply):
            if error is not None:
                self.context.add_note(self.scrub(f"the agent then ended with {explain(error):.300}"))
            if turn.overflow_kind not in self._answered:  # So the model has not had its chance.
                raise ModelError(f"the agent's prompt never fitted the model's context: {turn.overflow}")
            if turn.over_budget is None:
                raise FilledContext
        if turn.refusal and not (turn.has_reply or turn.over_budget):  # An agent may hide that in an answer.
            raise ModelError(self.scrub(f"none of the agent's requests was answered: {turn.refusal}"))
        if has_given_up:
            raise turn.over_budget or error or TurnOver()
        return answer

    def refuse(self, refusal: Refusal) -> Refusal:
        """Notes a refusal, which may lower the score by no fault of the model."""
        self.context.add_note(self.scrub(f"{REFUSED_REQUEST}: {refusal}"))
        if self._turn is not None:
            self._turn.refusal = refusal
        return refusal

    def scrub(self, text: AnyStr) -> AnyStr:
        """`text` without the providers' keys, which an agent may come across in a file."""
        for key in self._keys:
            text = (
                text.replace(key, "[key]") if isinstance(text, str) else text.replace(key.encode(), b"[key]")
            )
        return text

    def read(self, api: Api, body: dict[str, Any]) -> Request:
        """A request that came over HTTP. Raises Refusal."""
        token = current_episode.set(self.context)  # The episode remembers what it has translated.
        try:
            return APIS[api].read_request(self.stored.expand(api, body))
        finally:
            current_episode.reset(token)

    def submit(self, request: Request, *, is_retry: bool = False) -> Call:
        """Starts the call for `request`, or finds the one that an earlier try of it started."""
        if (turn := self._turn) is None:
            raise TurnOver
        name = request.body.get("model")
        role = name if isinstance(name, str) and name in self.models else POLICY
        digest = self._digests.of(request, role)
        # Identical requests whose clients are all waiting are samples, and each gets a call of its own.
        same = [call for call in reversed(turn.calls) if call.digest == digest]
        if call := next(
            (each for each in same if not each.has_client), same[0] if same and is_retry else None
        ):
            call.has_client = True
            return call
        turn.calls.append(call := Call(digest))
        turn.forget_old_calls()
        turn.variables.run(turn.tasks.start_soon, self._make, call, request, role, turn)
        return call

    async def complete(self, messages: Sequence[Message], params: Mapping[str, Any]) -> Reply:
        """A request that comes without HTTP, from `context.model`."""
        body = {"messages": messages, **params}
        if self._keys and (scrubbed := self.scrub(encoded := dumps(body))) != encoded:
            messages = (body := parse_body(scrubbed))["messages"]
        own = {name: value for name, value in body.items() if name not in ("model", "messages")}
        try:
            APIS["chat"].read_request(body)
        except Refusal as refusal:
            raise ContractError(str(refusal)) from None
        call = self.submit(Request("chat", body, list(messages), own, is_direct=True))
        try:
            await call.done.wait()
        finally:
            call.scope.cancel()
        return call.reply()

    async def _make(self, call: Call, request: Request, role: str, turn: "_Turn") -> None:
        model, (told, sampled) = self.models[role], self._replies[role].restore(request.messages)
        asked = Exchanged(name_of(model), role, told, request.params.get("tools"))
        self.has_shown_image = self.has_shown_image or has_images(told)
        current_caller.set(Caller(digest=call.digest, role=None if role == POLICY else role))
        history_grows.set(None)
        kind = _Kind(role, bool(asked.tools))
        try:
            with call.scope:
                async with self.context.model_slot():
                    reply = await self._ask(model, request, sampled, call.digest)
                api = APIS[request.api]
                call.body = reply.body or api.write_reply(reply, request)
                message = (
                    without_provider_fields(reply.message) if request.is_direct else api.read_back(call.body)
                )
                self._replies[role].add(copy_json(message), copy_json(reply.message))
                asked, call.outcome = asked._replace(call=reply.call.id, reply=message), reply
                self._answered.add(kind)
                turn.take_reply(kind)
                if role == POLICY:
                    self.last_text = reply.text
        except Exception as error:
            call.outcome = error
            turn.calls.remove(call)
            self._take_error(error, kind, turn)
        finally:
            if not isinstance(call.outcome, EpisodeBudgetSpent):
                self.context.add_exchange(asked)
            call.done.set()

    async def _ask(self, model: Model, request: Request, messages: list[Message], digest: int) -> Reply:
        settings = getattr(model, "settings", {})
        self._note_replaced(request, settings)
        if request.params.get("tools") and isinstance(model, MayIgnoreTools) and await model.ignores_tools():
            self.context.add_note(TOOLS_UNSEEN)
        if isinstance(model, ChatModel) and not request.is_direct and speaks(model, request.api):
            body = with_dropped_fields(request.body, messages) if request.api == "chat" else request.body
            return await relay_untranslated(model, request.api, body, request.headers)
        if request.untranslatable:
            raise ModelError(
                f"{request.untranslatable[0]} cannot be translated from the {request.api} API; "
                f"leave it out, or pass --api {request.api} if the model's server has that"
            )
        for name in request.left_out:
            self.context.add_note(
                f"{name} of the agent's {request.api} request has no translation, so it was left out"
            )
        if isinstance(model, ChatModel):
            return await relay(model, messages, request.params)
        replaced = {name for name, value in settings.items() if value is not None}
        replaced |= {"max_completion_tokens"} if "max_tokens" in replaced else set()
        params = {name: value for name, value in request.params.items() if name not in replaced}
        if getattr(model, "needs_seed", False) and "seed" not in settings:
            self._asked[digest] += 1  # Not drawn in turn, as parallel calls come in any order.
            drawn = hashlib.blake2b(b"%d %d %d" % (self._seed, digest, self._asked[digest]), digest_size=3)
            params["seed"] = int.from_bytes(drawn.digest())
        return await model.complete(copy_json([*map(without_provider_fields, messages)]), **copy_json(params))

    def _note_replaced(self, request: Request, settings: Mapping[str, Any]) -> None:
        for name, theirs in request.params.items():
            if settings.get(name) not in (None, theirs):
                self.context.add_note(f"the run's `{name}` replaced the agent's own")

    def _take_error(self, error: Exception, kind: "_Kind", turn: "_Turn") -> None:
        if isinstance(error, EpisodeBudgetSpent):
            turn.over_budget = error
            turn.agents_scope.deadline = min(turn.agents_scope.deadline, anyio.current_time() + GRACE_SECONDS)
        elif isinstance(error, ContextOverflow):
            turn.take_overflow(error, kind)
            self.context.add_note("a request of the agent's did not fit the model's context")
        elif isinstance(error, ModelError) and not (error.retriable or isinstance(error, FatalError)):
            self.refuse(Refusal(str(error)))
        else:  # An agent that carried on after an outage would be scored on it.
            turn.failure = turn.failure or error
            turn.agents_scope.cancel()


class _Kind(NamedTuple):
    """Tells an agent's work from its side calls, such as a summary of its history, which offer no tools."""

    role: str
    has_tools: bool


@dataclass(slots=True)
class _Turn:
    tasks: TaskGroup
    variables: contextvars.Context
    """The policy's, in which calls are made. The gateway's own belong to whichever run started it."""
    agents_scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    calls: list[Call] = field(default_factory=list)
    """Those that a retry may join."""
    failure: Exception | None = None
    over_budget: EpisodeBudgetSpent | None = None
    refusal: Refusal | None = None
    has_reply: bool = False
    overflow: ContextOverflow | None = None
    """Set from when a request was too long for the model until one of its kind is answered."""
    overflow_kind: _Kind | None = None
    has_summarised: bool = False
    """Whether a call of another kind has been answered since the latest overflow."""
    fruitless_summaries: int = 0

    def take_reply(self, kind: _Kind) -> None:
        if kind == self.overflow_kind:
            self.overflow, self.fruitless_summaries = None, 0
        self.has_reply, self.has_summarised = True, self.overflow is not None

    def take_overflow(self, error: ContextOverflow, kind: _Kind) -> None:
        """An agent whose prompt can never fit may pay for one summary after another, so it is stopped."""
        self.fruitless_summaries += self.has_summarised
        if self.overflow is None or kind.has_tools:
            self.overflow, self.overflow_kind = error, kind
        self.has_summarised = False
        if self.fruitless_summaries >= _MAX_FRUITLESS_SUMMARIES:
            self.agents_scope.cancel()

    def forget_old_calls(self) -> None:
        if len(self.calls) > 2 * _JOINABLE:
            old = self.calls[:-_JOINABLE]
            self.calls[:-_JOINABLE] = (call for call in old if not (call.done.is_set() and call.has_client))


def as_refusal(error: Exception) -> Refusal:
    """What an agent is told of a call that failed. The engine has made every retry that could help."""
    if isinstance(error, EpisodeBudgetSpent):
        return Refusal(str(error), code="budget_spent")
    if isinstance(error, ContextOverflow):
        return Refusal(str(error), code="context_length_exceeded")
    return Refusal(explain(error), 401 if isinstance(error, TurnOver) else 400)


def name_of(model: Model) -> str:
    """The model's name as its server knows it."""
    return (
        served_name(model)
        if isinstance(model, ChatModel)
        else str(getattr(model, "settings", {}).get("model", "model"))
    )


def provider_keys(models: Mapping[str, Model]) -> set[str]:
    sources = (model.source if isinstance(model, TokenModel) else model for model in models.values())
    return {key for model in sources if isinstance(model, ChatModel) for key in secrets_of(model)}
