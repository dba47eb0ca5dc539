"""`TokenModel`, which joins a chat template to a sampler."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import anyio

from actors.hooks.copies import read_only
from actors.hooks.threads import run_in_thread
from actors.models.chat_model import ChatModel, check_params, served_name
from actors.models.local import LocalModel, stop_texts
from actors.models.replies import make_reply
from actors.models.template import ChatTemplate, Completion, require_text, with_call_ids
from actors.models.tokens.samplers import ABORTED, FunctionSampler, LocalSampler, Piece, Sampler
from actors.models.tokens.server import ServerSampler
from actors.models.tokens.transcripts import Transcript, Transcripts
from actors.paths import expanded
from protocol.chat import Message, ModelCall, Reply, Usage, VersionMark
from protocol.context import call_model, current_episode, reachable_episode
from protocol.errors import (
    ConfigError,
    ContextOverflow,
    FatalModelError,
    explain,
    missing_extra,
    require_count,
)
from protocol.growing import Sealed
from protocol.token_ids import TokenIds, interned_ids

REWRITTEN = "a request's history was not what the model had sampled, so it began a new row of tokens"

_UNBENT: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
"""A trainer takes tokens to come from the network's own distribution, and servers' defaults bend that."""
_PER_REQUEST = (*_UNBENT, "max_tokens", "seed", "stop", "frequency_penalty", "presence_penalty")
_ALWAYS_GIVEN = ("logprobs", "return_token_ids")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class TokenModel:
    """A chat model that samples from token ids to token ids, so that an episode is one sequence to train on.

    It renders a chat once, and from then on appends to the ids that were sampled. So the model keeps seeing
    its earlier reasoning, even where its template would drop that. Tool calls and reasoning are parsed from
    the reply. It takes text only, and needs the `tokens` extra to load a tokenizer.

    Args:
        source: What samples. A `ChatModel` gives a vLLM, SGLang or llama.cpp server, with its address, limits
            and settings. A `LocalModel` gives a checkpoint. A function, async or plain, takes the prompt's
            ids and a dict of sampling settings, and returns the new ids or a `Sampled`.
        tokenizer: A transformers tokenizer, or its Hugging Face name or directory. By default a local model's
            own, or the served model's name if that is such a name.
        temperature: By default the source's, or else 1.
        max_tokens: The longest reply. By default the source's.
        params: Further sampling settings, under vLLM's names. Unless they say so, nothing bends the
            distribution: `top_p` is 1, and there is no `top_k`, `min_p` or penalty.
        template_options: Variables for the chat template, such as `{"enable_thinking": False}`.
        max_context: The most ids in a sequence. A reply is cut off there, and the episode then ends.

    Raises:
        ConfigError: `source` cannot sample ids, no tokenizer is named, or a setting cannot work.

    Example:
        ```python
        from actors import ChatModel, ChatPolicy, TokenModel

        server = ChatModel("Qwen/Qwen3-8B", base_url="http://127.0.0.1:8000/v1")
        policy = ChatPolicy(TokenModel(server, max_tokens=1024))
        ```
    """

    def __init__(
        self,
        source: ChatModel | LocalModel | Callable[[list[int], dict[str, Any]], Any],
        *,
        tokenizer: Any = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        params: Mapping[str, Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
        max_context: int | None = None,
    ) -> None:
        self._sampler, self.name = _sampler_of(source)
        settings = (
            dict(source.settings) if isinstance(source, ChatModel | LocalModel) else {"model": self.name}
        )
        given = {"temperature": temperature, "max_tokens": max_tokens, **(params or {})}
        given = {name: value for name, value in given.items() if value is not None}
        inherited = {
            name: value for name, value in settings.items() if name not in ("model", "base_url", "api")
        }
        self._params = _UNBENT | _normalised(inherited) | _normalised(given)
        check_params(self._params)
        stop_texts(self._params)
        options = {**self._params.pop("chat_template_kwargs", {}), **(template_options or {})}
        if max_context is not None:
            require_count("max_context", max_context, least=2)
        self._max_context = max_context
        self._template = _LazyTemplate(_tokenizer_source(tokenizer, source), options)
        self._outside_episodes = Transcripts()
        self.source = source
        self.needs_seed = isinstance(source, LocalModel)
        self.settings = settings | self._params | {"exact_tokens": True}
        named = os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else None
        extras = {"tokenizer": named, "chat_template_kwargs": options, "max_context": max_context}
        self.settings |= {name: value for name, value in extras.items() if value}

    def __repr__(self) -> str:
        return f"TokenModel({self.source!r})"

    @read_only
    async def complete(self, messages: Sequence[Message], **params: Any) -> Reply:
        """Samples one reply, whose record has the exact ids that were read and sampled.

        Args:
            messages: The conversation so far, which may hold only text.
            **params: Sampling settings or `tools`, for this request alone. Nothing forces a tool call or a
                schema, so `tool_choice` and `response_format` are left out, and the record says so.

        Raises:
            ContextOverflow: The messages do not fit the model's context, or `max_context`.
            ModelError: A message holds an image, the tokenizer did not load, or sampling failed.
        """
        template = await self._template.get()
        messages = messages if type(messages) is Sealed else list(messages)
        tools = list(params["tools"]) if params.get("tools") and template.knows_tools else None
        context = current_episode.get()
        known = (
            self._outside_episodes if context is None else context.model_state.setdefault(self, Transcripts())
        )
        base = known.extended_by(messages, tools)
        require_text(messages[len(base.messages) if base else 0 :], self.name, "play without exact tokens")

        # Before the call begins, so that no update of the weights starts between its gate and its request.
        prompt, is_appended = await run_in_thread(_prompt_ids, template, base, messages, tools)
        is_rewritten = known and not is_appended and any(each["role"] == "assistant" for each in messages)

        request = {"model": self.name, "messages": messages, **self._params, **params}
        send = partial(self._reply, template, prompt, len(messages), tools, params)
        reply = await call_model(self.name, request, send)
        if is_rewritten and reply.call.is_policys and (context := reachable_episode()) is not None:
            context.add_note(REWRITTEN)
        # From the reply alone, so that one which the journal replayed counts too.
        ids = TokenIds.of(reply.call.prompt_token_ids or ()) + (reply.call.token_ids or ())
        chat, end = [*messages, reply.message], _end_token(template, reply.call)
        known.add(Transcript.after(base if is_appended else None, chat, tools, ids, end), replacing=base)
        return reply

    async def ignores_tools(self) -> bool:
        """Internal: see `MayIgnoreTools`. It is true if the chat template has no place for tools."""
        return not (await self._template.get()).knows_tools

    async def _reply(
        self,
        template: ChatTemplate,
        prompt: TokenIds,
        position: int,
        tools: Any,
        params: dict[str, Any],
        call: ModelCall,
    ) -> Reply:
        asked = _normalised({name: value for name, value in params.items() if value is not None})
        used = (*_PER_REQUEST, "tools") if tools or not params.get("tools") else _PER_REQUEST
        call.dropped = tuple(name for name in asked if name not in used and asked[name] != "auto")
        settings = self._params | {name: asked[name] for name in _PER_REQUEST if name in asked}
        settings["stop_token_ids"] = [*template.end_tokens, *settings.get("stop_token_ids", ())]

        await self._sample(template, prompt, settings, call)
        sampled, stop = call.token_ids or [], stop_texts(settings)
        if call.finish_reason is None:
            is_over = bool(sampled) and (
                sampled[-1] in settings["stop_token_ids"] or template.is_special(sampled[-1])
            )
            has_stopped = is_over or (stop and template.decode(sampled, stop) != template.decode(sampled))
            call.finish_reason = "stop" if has_stopped else "length"
        is_cut_off = call.finish_reason == "length"
        completion = Completion(prompt, sampled, _end_token(template, call) is not None, is_cut_off, stop)
        text, reasoning, calls = template.parse(completion, tools)
        if calls and not is_cut_off:
            call.finish_reason = "tool_calls"
        return make_reply(call, text, with_call_ids(calls, position), reasoning=reasoning)

    async def _sample(
        self, template: ChatTemplate, prompt: TokenIds, settings: dict[str, Any], call: ModelCall
    ) -> None:
        """Fills in `call`. An aborted request goes on from the tokens that it had sampled."""
        longest = settings.get("max_tokens")
        if self._max_context is not None:
            if (room := self._max_context - len(prompt)) < 1:
                raise ContextOverflow(
                    f"the prompt has {len(prompt):,} tokens and max_context is {self._max_context:,}"
                )
            longest = min(longest or room, room)
        ids, logprobs, versions = list[int](), list[float | None](), list[VersionMark]()
        context, pause, version, cached = reachable_episode(), _FIRST_PAUSE, None, None
        while True:
            params = settings if longest is None else settings | {"max_tokens": longest - len(ids)}
            if ids and "seed" in params:  # The same seed would draw the same numbers again.
                params = params | {"seed": params["seed"] + len(ids)}
            try:
                piece = await self._sampler.sample(prompt + ids, params, call, template)
            except ContextOverflow:
                if not ids:
                    raise
                piece = Piece([], None, "length")
            marks = piece.versions or ([] if version is None else [(0, str(version))])
            versions += ((len(ids) + start, name) for start, name in marks if start < len(piece.token_ids))
            ids += piece.token_ids
            logprobs += piece.logprobs or [None] * len(piece.token_ids)
            cached = piece.cached_tokens if cached is None else cached
            if ids:  # Now, so that they are counted if a later request fails.
                call.usage, call.token_ids = Usage(len(prompt), len(ids), cached), ids
            is_full = longest is not None and len(ids) >= longest
            has_ended = bool(ids) and ids[-1] in settings["stop_token_ids"]
            if piece.finish_reason != ABORTED or is_full or has_ended:
                break
            if context is not None:
                context.call_waits(call.id, True)
            pause = _FIRST_PAUSE if piece.token_ids else min(2 * pause, _LONGEST_PAUSE)
            await anyio.sleep(0 if piece.token_ids else pause)  # A paused server aborts requests at once.
            if context is not None:
                await context.until_may_send(call.id)
                version = context.weights_version()
        call.usage = Usage(len(prompt), len(ids), cached)
        call.prompt_token_ids, call.token_ids = prompt, interned_ids(ids)
        call.logprobs = logprobs if logprobs.count(None) < len(ids) else None
        call.versions, call.temperature = versions or None, settings["temperature"]
        call.finish_reason = piece.finish_reason
        if piece.finish_reason == ABORTED or (piece.finish_reason is None and is_full):
            call.finish_reason = "stop" if has_ended else "length"


def _prompt_ids(
    template: ChatTemplate, base: Transcript | None, messages: list[Message], tools: Any
) -> tuple[TokenIds, bool]:
    """The ids, and whether they were appended to those of `base`."""
    if base is not None:
        new = messages[len(base.messages) :]
        if (added := template.encode_after(base.messages[-1], base.end_token, new, tools)) is not None:
            return base.ids + added, True
    return TokenIds.of(template.encode(messages, tools)), False


def _end_token(template: ChatTemplate, call: ModelCall) -> int | None:
    """A server also stops at end tokens that only the model's generation settings name."""
    if not call.token_ids:
        return None
    last = call.token_ids[-1]
    is_end = last in template.end_tokens or (call.finish_reason != "length" and template.is_special(last))
    return last if is_end else None


def _normalised(params: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {"max_completion_tokens": "max_tokens"}
    return {renamed.get(name, name): value for name, value in params.items() if name not in _ALWAYS_GIVEN}


def _sampler_of(source: Any) -> tuple[Sampler, str]:
    if isinstance(source, ChatModel):
        return ServerSampler(source), served_name(source)
    if isinstance(source, LocalModel):
        return LocalSampler(source), source.name
    if not callable(source):
        raise ConfigError(
            "TokenModel samples from a ChatModel, a LocalModel or a function, "
            f"as in TokenModel(ChatModel(NAME, base_url=...)), and not from {source!r:.80}"
        )
    return FunctionSampler(source), getattr(source, "__name__", type(source).__name__)


def _tokenizer_source(tokenizer: Any, source: Any) -> Any:
    if tokenizer is None and isinstance(source, LocalModel):
        return source
    # Any other name is the server's own business, and is not sent to the Hub.
    if tokenizer is None and isinstance(source, ChatModel) and "/" in source.name:
        return source.name
    if isinstance(tokenizer, str | os.PathLike):
        return os.fspath(tokenizer)
    if not hasattr(tokenizer, "apply_chat_template"):
        raise ConfigError(
            "exact tokens need the model's tokenizer; name it on Hugging Face, "
            "or give its directory, with tokenizer= (--tokenizer)"
        )
    return tokenizer


class _LazyTemplate:
    """Loads the tokenizer on first use, on a thread, as importing transformers takes seconds."""

    def __init__(self, source: Any, options: Mapping[str, Any]) -> None:
        self._source, self._options = source, options
        self._made: ChatTemplate | None = None
        self._error: str | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _LazyTemplate, (self._source, self._options)

    async def get(self) -> ChatTemplate:
        if self._made is None:
            source = self._source
            await run_in_thread(
                self._make, await source.load_tokenizer() if isinstance(source, LocalModel) else source
            )
        if self._made is None:
            raise FatalModelError(f"cannot load the tokenizer {self._source}: {self._error}")
        return self._made

    def _make(self, source: Any) -> None:
        with self._lock:
            if self._made is not None or self._error is not None:
                return
            try:
                template = ChatTemplate(_load(source) if isinstance(source, str) else source, self._options)
                template.end_tokens  # noqa: B018 - this renders the template, which compiles it.
                self._made = template
            except ModuleNotFoundError as error:
                self._error = str(missing_extra("it", "tokens", error))
            except Exception as error:
                cause = " ".join(explain(error).split())
                self._error = f"{cause:.400}; name the model on Hugging Face, or its directory (--tokenizer)"


def _load(name: str) -> Any:
    path = expanded(name)
    if not path.is_dir() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise ConfigError(f"there is no directory {path}")
    import transformers

    return transformers.AutoTokenizer.from_pretrained(
        str(path) if path.is_dir() else name, trust_remote_code=False
    )
