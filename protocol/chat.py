"""Chat messages, and the record of one model call.

These are made and written for every call, so they are neither frozen, which makes a dataclass several
times slower to build, nor slotted, which makes orjson twice as slow to write one.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeGuard

Message = dict[str, Any]
"""An OpenAI-style message: `role`, `content`, and `tool_calls` or `tool_call_id` where they apply."""


def is_messages(value: object) -> TypeGuard[list[Message]]:
    if not isinstance(value, list):
        return False
    for item in value:  # noqa: SIM110 - a generator costs four times as much, and this is asked every turn.
        if not isinstance(item, dict) or "role" not in item:
            return False
    return True


@dataclass
class Usage:
    """Token counts as the server reported them. None is unknown, which is not zero."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


@dataclass
class Attempt:
    """One HTTP request of a model call. `status` is None when no reply came."""

    started: float
    seconds: float
    status: int | None
    error: str | None = None
    endpoint: str | None = None
    """Where it went, if the model has several endpoints."""


@dataclass
class ModelCall:
    """The account of one model call. Its messages are in the step, so that each is stored once."""

    model: str
    stage: str | None = None
    attempts: list[Attempt] = field(default_factory=list)
    held: float = 0.0
    """Seconds spent waiting for an endpoint's adapted limit, ceiling or rates."""
    dropped: tuple[str, ...] = ()
    """Parameters that the endpoint refused, and that this call therefore went without."""
    finish_reason: str | None = None
    usage: Usage | None = None
    cost: float | None = None
    journal: Literal["kept", "replayed"] | None = None
    """Whether the reply went into the journal, or came out of it."""
    reasoning: str | None = None
    tokens: list[str] | None = None
    logprobs: list[float | None] | None = None
    top_logprobs: list[Any] | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_prefix: int = 0
    """How many leading prompt ids are left out because the previous call's ids begin the same way."""
    version: str | None = None
    """Which weights answered, as far as the server or the checkpoint says."""

    def without_tokens(self) -> "ModelCall":
        """For a call whose reply is not used: only what it cost is worth keeping."""
        return replace(
            self,
            tokens=None,
            logprobs=None,
            top_logprobs=None,
            token_ids=None,
            prompt_token_ids=None,
            prompt_prefix=0,
        )


class TokenChain:
    """A prompt repeats the conversation so far. Stored whole, its ids would grow a record quadratically."""

    __slots__ = ("_previous",)

    def __init__(self) -> None:
        self._previous: list[int] = []

    def shortened(self, call: ModelCall) -> ModelCall:
        """`call` without the prompt ids that it shares with the call before it."""
        if (prompt := call.prompt_token_ids) is None:
            return call
        previous, shared = self._previous, len(self._previous)
        if prompt[:shared] != previous:
            differences = (i for i, (a, b) in enumerate(zip(previous, prompt, strict=False)) if a != b)
            shared = next(differences, len(prompt))
        self._previous = prompt + (call.token_ids or [])
        return replace(call, prompt_prefix=shared, prompt_token_ids=prompt[shared:])

    def whole_prompt(self, call: ModelCall) -> list[int]:
        """The reverse, for the same calls in the same order."""
        prompt = self._previous[: call.prompt_prefix] + (call.prompt_token_ids or [])
        self._previous = prompt + (call.token_ids or [])
        return prompt


@dataclass
class ToolCall:
    """A structured call in a reply. `arguments` is None when they were not a JSON object."""

    id: str
    name: str
    arguments: dict[str, Any] | None


@dataclass
class Reply:
    """What a model answered, with its reasoning kept apart in `call.reasoning`."""

    message: Message
    """The assistant's message, in a form that is safe to send back as history."""
    text: str
    tool_calls: tuple[ToolCall, ...]
    call: ModelCall
    problem: str | None = None
    """Why this cannot count as an answer, such as a refusal or a tool call that the server rejected."""
