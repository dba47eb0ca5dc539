"""A model's chat template and tokenizer: messages to token ids, and sampled ids back to a message.

It takes a transformers tokenizer, and imports neither that library nor torch. Its methods block.
"""

import inspect
import operator
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from actors.models.replies import field_of, split_reasoning
from actors.models.tool_calls import (
    MARKERS,
    REASONING_MARKERS,
    RawCall,
    for_chat_template,
    one_call_each,
    parse_reply,
    parse_tool_calls,
)
from protocol.chat import Message, images_in, is_text_part, text_of
from protocol.errors import ModelError, explain
from protocol.json_data import safe_text

_PLACEHOLDER = "Zq7e41c09b2f5d"
"""Stands for what the model wrote, so that the text after it can be found in a rendered chat."""
_QUESTION: Message = {"role": "user", "content": "Go."}
_PROMPT_TAIL = 64
"""How many of a prompt's last tokens are read to see how the template began the reply."""


@dataclass(frozen=True, slots=True)
class Completion:
    """Sampled ids, with what is needed to read them."""

    prompt: Sequence[int]
    token_ids: list[int]
    has_end_token: bool
    is_cut_off: bool
    stop: Sequence[str] = ()

    @property
    def spoken(self) -> list[int]:
        return self.token_ids[:-1] if self.has_end_token else self.token_ids


class ChatTemplate:
    """`options` are the template's own variables, such as `enable_thinking`."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.knows_tools = "tools" in str(tokenizer.chat_template)
        self._options = dict(options or {})

    @cached_property
    def _added(self) -> Mapping[int, Any]:
        return dict(self.tokenizer.added_tokens_decoder)

    @cached_property
    def _hidden(self) -> set[int]:
        """The special tokens that a reply is parsed without."""
        kept = MARKERS | REASONING_MARKERS
        return {
            number for number, token in self._added.items() if token.special and token.content not in kept
        }

    @cached_property
    def end_tokens(self) -> list[int]:
        """Those that end a reply. A base model's own is often not the one that its template writes."""
        ends = {self.tokenizer.eos_token_id} - {None}
        with suppress(Exception):  # There is no template, or it refuses this chat.
            reply = {"role": "assistant", "content": _PLACEHOLDER}
            after = self._after_placeholder([_QUESTION, reply, _QUESTION], None)
            # Some templates end the reasoning with the same token, where sampling must go on.
            thought = reply | dict.fromkeys(("thinking", "reasoning_content"), _PLACEHOLDER)
            inside = "".join(self._apply([_QUESTION, thought], None, False).split(_PLACEHOLDER)[1:-1])
            first = next(token for token in self.tokenize(after) if token in self._added)
            ends |= {first} - {*self.tokenize(inside)}
        return sorted(ends)

    def is_special(self, token: int) -> bool:
        return token in self._hidden

    def tokenize(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(safe_text(text), add_special_tokens=False)
        return ids

    def encode(self, messages: Sequence[Message], tools: Any) -> list[int]:
        """The whole prompt for the next reply. Raises ModelError."""
        messages = [*map(as_plain, messages)]
        if not self.tokenizer.chat_template:
            ids: list[int] = self.tokenizer.encode(safe_text(_untemplated(messages)))
            return ids
        try:
            try:
                return self.tokenize(self._apply(messages, tools))
            except Exception:
                # Llama 3 makes several calls in a reply, although its template refuses to show more than one.
                if (apart := one_call_each(messages)) == messages:
                    raise
                return self.tokenize(self._apply(apart, tools))
        except Exception as error:
            raise ModelError(f"the chat template refused the messages: {explain(error):.300}") from error

    def encode_after(
        self, reply: Message, end_token: int | None, new: Sequence[Message], tools: Any
    ) -> list[int] | None:
        """The ids that lead from a sampled `reply` through `new` messages to the next reply.

        `end_token` is the one that the model ended with. If it has none, these ids begin with the template's.
        It returns None if the template does not show where a reply ends.
        """
        new = [*map(as_plain, new)]
        if not self.tokenizer.chat_template:
            return self.tokenize(f"\n\n{_untemplated(new)}")
        calls = reply.get("tool_calls") or []
        for shown in (calls, calls[:1]) if calls[1:] else (calls,):
            before = [_QUESTION, _placeholder_reply(shown)]
            try:
                alone = self._after_placeholder(before, tools, False)
                followed = self._after_placeholder([*before, *new], tools)
            except Exception:  # `encode` reports what a template refuses.
                continue
            # An end token any later than the reply's own closing text would be a later message's.
            closing = sum(1 for _ in takewhile(bool, map(operator.eq, alone, followed)))
            for candidates in ([] if end_token is None else [end_token], self.end_tokens):
                if (start := self._first_of(candidates, followed, closing)) is not None:
                    return self.tokenize(followed[start:])[end_token is not None :]
        return None

    def _first_of(self, tokens: Collection[int], text: str, latest: int) -> int | None:
        starts = (text.find(self._added[token].content) for token in tokens if token in self._added)
        return min((start for start in starts if 0 <= start <= latest), default=None)

    def _after_placeholder(self, messages: list[Message], tools: Any, opens_reply: bool = True) -> str:
        text = self._apply(messages, tools, opens_reply)
        return text[text.rindex(_PLACEHOLDER) + len(_PLACEHOLDER) :]

    def _apply(self, messages: list[Message], tools: Any, opens_reply: bool = True) -> str:
        text: str = self.tokenizer.apply_chat_template(
            messages,
            tools=tools if self.knows_tools else None,
            add_generation_prompt=opens_reply,
            tokenize=False,
            **self._options,
        )
        return text

    def parse(self, completion: Completion, tools: Any) -> tuple[str, str, list[RawCall]]:
        """A reply's answer, reasoning and tool calls. Without `tools`, a call stays text."""
        opening = self.tokenizer.decode(list(completion.prompt[-_PROMPT_TAIL:]))
        if parsed := self._parsed_by_tokenizer(completion, opening, tools):
            return parsed
        text = self.decode(
            [token for token in completion.spoken if token not in self._hidden], completion.stop
        )
        if opening.rstrip().endswith("<think>"):
            text = f"<think>{text}"  # A call in a thought that was cut off is not one to run.
        return parse_reply(text, tools) if tools else (*split_reasoning(text), [])

    def _parsed_by_tokenizer(
        self, completion: Completion, opening: str, tools: Any
    ) -> tuple[str, str, list[RawCall]] | None:
        """None unless the checkpoint says how its replies are parsed, and this reply fits that."""
        tokenizer = self.tokenizer
        if not any(getattr(tokenizer, name, None) for name in ("response_template", "response_schema")):
            return None
        try:
            takes = inspect.signature(tokenizer.parse_response).parameters  # They vary by release.
            context = {"prefix": opening, "tools": tools}
            message = tokenizer.parse_response(
                self.decode(completion.token_ids, completion.stop),
                **{name: context[name] for name in context if name in takes},
            )
            functions = [(call.get("id"), call["function"]) for call in message.get("tool_calls") or ()]
            calls = [(call_id, each["name"], field_of(each, "arguments")) for call_id, each in functions]
        except Exception:  # The model may have written anything, and the parser's errors are of many types.
            return None
        if calls and not tools:
            return None
        end = tokenizer.decode(completion.token_ids[-1:]) if completion.has_end_token else ""
        text = text_of(message.get("content")).removesuffix(end)
        if (
            tools and not calls
        ):  # The checkpoint's rules may know only one of the forms that the model writes.
            text, calls = parse_tool_calls(text, tools)
        elif (
            calls and completion.is_cut_off
        ):  # The tokenizer would pass half of the arguments as all of them.
            calls[-1] = (*calls[-1][:2], "cut off at the token limit")
        reasoning = message.get("reasoning_content") or message.get("thinking") or message.get("reasoning")
        return text, text_of(reasoning), calls

    def decode(
        self, tokens: list[int], stop: Sequence[str] = (), *, skip_special_tokens: bool = False
    ) -> str:
        """`tokens` as text, up to the first of the `stop` texts."""
        text: str = self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)
        return text[: min((text.index(each) for each in stop if each in text), default=None)]


def as_plain(message: Message) -> Message:
    """`message` as a text model's template takes it."""
    return {**for_chat_template(message), "content": text_of(message.get("content"))}


def require_text(messages: Sequence[Message], model: str, remedy: str) -> None:
    for message in messages:
        content = message.get("content")
        if isinstance(content, list) and not all(map(is_text_part, content)):
            raise ModelError(
                f"{model} reads only text, and a {message.get('role')} message holds "
                f"{'an image' if images_in(content) else 'something else'}; {remedy}"
            )


def with_call_ids(calls: list[RawCall], position: int) -> list[RawCall]:
    """Mistral's templates refuse an id unless it is nine letters and digits."""
    return [
        (own if isinstance(own, str) and len(own) == 9 else f"c{position:05}{index:03}", name, arguments)
        for index, (own, name, arguments) in enumerate(calls)
    ]


def _placeholder_reply(calls: list[Any]) -> Message:
    """Templates name a result after its call, so the calls keep their ids and names."""
    if not calls:
        return {"role": "assistant", "content": _PLACEHOLDER}
    arguments = {"arguments": {"value": _PLACEHOLDER}}
    calls = [call | {"function": call["function"] | arguments} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _untemplated(messages: Sequence[Message]) -> str:
    return "".join(f"{message['role']}: {message['content']}\n\n" for message in messages) + "assistant:"
