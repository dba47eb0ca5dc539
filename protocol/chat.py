"""Chat messages, and the record of one model call.

These dataclasses are built and written for every call. So they are not frozen, which is several times slower
to build, and have no slots, which orjson is twice as slow to write.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, TypeGuard

from protocol.images import image_url_of
from protocol.json_data import as_text
from protocol.token_ids import TokenIds, interned_ids

Message = dict[str, Any]
"""An OpenAI-style chat message: a dict with `role`, `content`, and maybe `tool_calls` or `tool_call_id`."""


Content = str | list[dict[str, Any]]
"""A message's `content`: text, or parts of text and images."""

PROVIDER_FIELDS = "provider_fields"
"""The key, in an assistant's message, of what else its provider sent. It goes back to that provider alone."""
PRIVATE_FIELDS = (PROVIDER_FIELDS, "thinking_blocks")
"""The second is where the first release kept Claude's thinking."""

VersionMark = tuple[int, str]
"""The position of a sampled token, and the version of the weights from there on."""

POLICY = "policy"
"""The role of the model that is being evaluated or trained."""
USER = "user"
_ROLE_OF_STAGE = {"scorer": "judge", "env": "environment"}

_REMEMBERED_CONVERSATIONS = 16  # Readers of a record must remember the same calls, so this is in its format.
_IMAGE_IN_JSON = re.compile(r'(?<=[:,\[])"(data:image/\w+;base64,[A-Za-z0-9+/=]*+)"')


def is_messages(value: object) -> TypeGuard[list[Message]]:
    if not isinstance(value, list):
        return False
    for item in value:  # noqa: SIM110 - a generator costs four times as much, and this runs every turn.
        if not isinstance(item, dict) or "role" not in item:
            return False
    return True


def text_of(content: Any) -> str:
    """The text of a message's `content`, which may be null, or a list of parts of which some are text."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "".join(text_of(part) for part in content if isinstance(part, str) or is_text_part(part))
    if is_text_part(content):
        return text_of(content["text"])
    return "" if content is None else as_text(content)


def is_text_part(part: object) -> bool:
    text_types = ("text", "input_text", "output_text")
    return isinstance(part, dict) and "text" in part and part.get("type", "text") in text_types


def images_in(content: Any) -> list[dict[str, Any]]:
    """The image parts of a message's `content`."""
    return [part for part in content if image_url_of(part)] if isinstance(content, list) else []


def has_images(messages: Iterable[Message]) -> bool:
    return any(images_in(content) for each in messages if isinstance(content := each.get("content"), list))


def as_content(value: Any) -> Content:
    """An observation or a tool's result as a message's `content`. An image in it is sent as an image."""
    if isinstance(value, str) and not value.startswith("data:image/"):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    if any(map(image_url_of, items)):
        return [part for item in items for part in _as_parts(item)]
    urls: list[str] = []

    def number(match: re.Match[str]) -> str:
        urls.append(match[1])
        return f'"[image {len(urls)}]"'

    text = _IMAGE_IN_JSON.sub(number, as_text([value]))[1:-1]
    if not urls:
        return value if isinstance(value, str) else text
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return images if isinstance(value, str) else [{"type": "text", "text": text}, *images]


def _as_parts(item: Any) -> list[dict[str, Any]]:
    content = [item] if image_url_of(item) or is_text_part(item) else as_content(item)
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def with_images_after_results(messages: Iterable[Message]) -> Iterator[Message]:
    """In chat completions a tool's result is only text, so its images follow the results as a user's."""
    for are_results, group in groupby(messages, lambda message: message.get("role") == "tool"):
        moved = []
        for message in group:
            if are_results and (images := images_in(message.get("content"))):
                moved += images
                yield {**message, "content": text_of(message["content"]) or "See the image below."}
            else:
                yield message
        if moved:
            yield {"role": "user", "content": moved}


def without_provider_fields(message: Message) -> Message:
    """`message` as anyone may be shown it: an export, or a model of another provider."""
    if message.keys().isdisjoint(PRIVATE_FIELDS):
        return message
    return {name: value for name, value in message.items() if name not in PRIVATE_FIELDS}


@dataclass
class Usage:
    """One call's token counts, as the server reported them. None is unknown, which is not zero."""

    input_tokens: int | None = None
    """The whole prompt, cached tokens included."""
    output_tokens: int | None = None
    """The whole reply, reasoning included."""
    cached_tokens: int | None = None
    """The input tokens that were read from the server's cache."""
    reasoning_tokens: int | None = None
    """The output tokens that were reasoning."""
    cache_write_tokens: int | None = None
    """The input tokens that were written to the server's cache, which costs extra."""
    hour_cache_write_tokens: int | None = None
    """Those of `cache_write_tokens` that are kept for an hour, which costs more still."""


@dataclass
class Attempt:
    """One HTTP request of a model call."""

    started: float
    """In Unix seconds."""
    seconds: float
    """How long it took."""
    status: int | None
    """The HTTP status. None if no response came."""
    error: str | None = None
    """What went wrong, if anything did."""
    endpoint: str | None = None
    """Where it went, if the model has several endpoints."""


@dataclass
class ModelCall:
    """The record of one model call. Its messages are in the step's record, so that each is stored once."""

    model: str
    """The model's name, without a provider's prefix."""
    stage: str | None = None
    """The stage that made the call (`policy`, `env` or `scorer`), or `probe` for a check of an endpoint."""
    attempts: list[Attempt] = field(default_factory=list)
    """Each HTTP request, retries included."""
    held: float = 0.0
    """Seconds spent waiting for the endpoint's concurrency or rate limits."""
    dropped: tuple[str, ...] = ()
    """Parameters that the endpoint refused, and that this call therefore went without."""
    finish_reason: str | None = None
    """Why the reply ended, in chat-completions terms: `stop`, `length`, `tool_calls` and so on."""
    usage: Usage | None = None
    """The token counts. Budgets and costs depend on them."""
    cost: float | None = None
    """At the run's `prices`, or else an estimate. None if the model has no price."""
    journal: Literal["kept", "replayed"] | None = None
    """Whether the reply was written to the journal (`kept`) or read from it (`replayed`)."""
    reasoning: str | None = None
    """The model's reasoning, kept apart from its answer."""
    tokens: list[str] | None = None
    """The sampled tokens as text, if logprobs were asked for."""
    logprobs: list[float | None] | None = None
    """The log-probability of each sampled token."""
    top_logprobs: list[Any] | None = None
    """For each sampled token, the likeliest alternatives as `[token, logprob]` pairs."""
    token_ids: list[int] | None = None
    """The ids of the sampled tokens, if the server gave them."""
    prompt_token_ids: Sequence[int] | None = None
    """The prompt's ids, less `prompt_prefix`. `Episode.token_sequences` gives them whole. They are a list,
    except in a `TokenModel`'s reply, where they are a read-only sequence with a `tolist` method."""
    prompt_prefix: int = 0
    """How many leading prompt ids are left out because an earlier call's ids begin the same way."""
    version: str | None = None
    """Which weights answered, as far as the server or the checkpoint says."""
    id: int = 0
    """A random number that stays the same when the call is replayed, so that it is counted only once."""
    provider: str | None = None
    """The preset that it went through, such as `openai`."""
    cost_is_estimate: bool = False
    """Whether `cost` is in US dollars at the model's list price, as the run was given no price for it."""
    time_to_first_token: float | None = None
    """Seconds from sending the request that was answered to its first output. None unless it was streamed."""
    prompt_skips: int = 0
    """How many calls with ids lie between this one and the one that `prompt_prefix` refers to."""
    role: str | None = None
    """Whose call it is: `policy`, `user`, `judge`, `environment`, or a word of your own from `model_role`."""
    versions: list[VersionMark] | None = None
    """Where the sampler named its weights: each version, after the position in `token_ids` where it began."""
    feed_version: int | None = None
    """In a feed, the trainer's version when the first request was sent."""
    temperature: float | None = None
    """The one that a `TokenModel` or a `LocalModel` sampled at."""

    @property
    def known_role(self) -> str:
        """Internal: `role`, or else that of its stage, as in a record of the first release."""
        return self.role or _ROLE_OF_STAGE.get(self.stage or "", self.stage or POLICY)

    @property
    def is_policys(self) -> bool:
        """Internal: whether the model that is being evaluated or trained made it."""
        return self.stage == "policy" and self.role in (None, POLICY)

    def without_tokens(self) -> "ModelCall":
        """A copy without tokens or logprobs, for a call whose reply is not used and only counts as a cost."""
        return replace(
            self,
            tokens=None,
            logprobs=None,
            top_logprobs=None,
            token_ids=None,
            prompt_token_ids=None,
            prompt_prefix=0,
            prompt_skips=0,
            versions=None,
        )


class TokenChain:
    """Stores each prompt's token ids as a difference from an earlier call's, so records grow linearly.

    It remembers the last call of each of a few conversations, because an agent's calls may alternate.
    """

    __slots__ = ("_calls", "_sequences")

    def __init__(self) -> None:
        self._calls = 0
        self._sequences: dict[int, TokenIds] = {}
        """A call's prompt and sampled ids, by its number."""

    def shortened(self, call: ModelCall, *, is_kept: bool = True) -> ModelCall:
        """`call` without the prompt ids that it shares with an earlier call. `is_kept` saves memory."""
        if call.prompt_token_ids is None:
            return call
        prompt = TokenIds.of(call.prompt_token_ids)
        shared, base = max(
            ((ids.shared_length(prompt), number) for number, ids in self._sequences.items()), default=(0, 0)
        )
        rest = (interned_ids if is_kept and prompt.are_int32 else list)(prompt[shared:])
        call = replace(call, prompt_prefix=shared, prompt_skips=self._calls - base, prompt_token_ids=rest)
        self._remember(call, prompt)
        return call

    def whole_prompt(self, call: ModelCall) -> TokenIds:
        """The reverse of `shortened`, for the same calls in the same order."""
        earlier = self._sequences.get(self._calls - call.prompt_skips, TokenIds())
        prompt = earlier[: call.prompt_prefix] + (call.prompt_token_ids or ())
        self._remember(call, prompt)
        return prompt

    def _remember(self, call: ModelCall, prompt: TokenIds) -> None:
        sequences, base = self._sequences, self._calls - call.prompt_skips
        if base in sequences and 2 * call.prompt_prefix >= len(sequences[base]):  # It continues that one.
            del sequences[base]
        elif len(sequences) == _REMEMBERED_CONVERSATIONS:
            del sequences[min(sequences, key=lambda number: len(sequences[number]))]
        self._calls += 1
        sequences[self._calls] = prompt + (call.token_ids or ())


@dataclass
class ToolCall:
    """A tool call in a model's reply."""

    id: str
    """The id that the tool's result must quote."""
    name: str
    """The tool's name."""
    arguments: dict[str, Any] | None
    """None if they were not a JSON object."""


@dataclass
class Reply:
    """What a model's `complete` returns. A model class of your own gets one from `record_call`."""

    message: Message
    """The assistant's message, in a form that is safe to send back as history."""
    text: str
    """The answer's text, without the reasoning, which is in `call.reasoning`."""
    tool_calls: tuple[ToolCall, ...]
    """The tool calls, parsed."""
    call: ModelCall
    """The call's record: its usage, cost and tokens."""
    problem: str | None = None
    """Why this cannot count as an answer, such as a refusal or a tool call that the server rejected."""
    body: dict[str, Any] | None = None
    """Internal: the server's whole reply, for an agent's request that was passed on untranslated."""
