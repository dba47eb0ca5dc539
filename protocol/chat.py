"""Chat messages, and the record of one model call."""

from dataclasses import dataclass, field
from typing import Any, TypeGuard

Message = dict[str, Any]
"""An OpenAI-style message: `role`, `content`, and `tool_calls` or `tool_call_id` where they apply."""


def is_messages(value: object) -> TypeGuard[list[Message]]:
    return isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value)


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts as the server reported them. None is unknown, which is not zero."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Attempt:
    """One HTTP request of a model call. `status` is None when no reply came."""

    started: float
    seconds: float
    status: int | None
    error: str | None = None


@dataclass(slots=True)
class ModelCall:
    """The account of one model call. Its messages are in the step, so that each is stored once."""

    model: str
    stage: str | None = None
    attempts: list[Attempt] = field(default_factory=list)
    dropped: tuple[str, ...] = ()
    """Parameters that the endpoint refused, and that this call therefore went without."""
    finish_reason: str | None = None
    usage: Usage | None = None
    reasoning: str | None = None
    tokens: list[str] | None = None
    logprobs: list[float | None] | None = None
    top_logprobs: list[Any] | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_prefix: int = 0
    """How many leading prompt ids are left out because the previous call's ids begin the same way."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A structured call in a reply. `arguments` is None when they were not a JSON object."""

    id: str
    name: str
    arguments: dict[str, Any] | None


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model answered, with its reasoning kept apart in `call.reasoning`."""

    message: Message
    """The assistant's message, in a form that is safe to send back as history."""
    text: str
    tool_calls: tuple[ToolCall, ...]
    call: ModelCall
    problem: str | None = None
    """Why this cannot count as an answer, such as a refusal or a tool call that the server rejected."""
