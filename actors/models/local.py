"""A checkpoint that runs in this process."""

import math
import os
import secrets
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from actors.hooks.threads import run_in_thread
from actors.models.batcher import BATCH_SIZE, BATCH_WAIT, Batcher
from actors.models.replies import make_reply
from actors.models.template import Completion, require_text, with_call_ids
from actors.paths import expanded
from protocol.chat import Message, ModelCall, Reply, Usage
from protocol.context import call_model
from protocol.errors import ConfigError, ContextOverflow, FatalModelError, ModelError, explain, missing_extra

if TYPE_CHECKING:
    from actors.models.checkpoint import Checkpoint

PREFIX = "hf:"


class ModelNotLoaded(FatalModelError):
    """A checkpoint could not be loaded, and will not be tried again."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """What the members of a batch must agree on."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    max_tokens: int = 256

    def __post_init__(self) -> None:
        for name, kind, least, most, wanted in (
            ("temperature", int | float, 0, math.inf, "a number from 0 up"),
            ("top_p", int | float, 0, 1, "a number from 0 to 1"),
            ("top_k", int, 0, math.inf, "a whole number from 0 up"),
            ("max_tokens", int, 1, math.inf, "a whole number from 1 up"),
        ):
            value: Any = getattr(self, name)
            if not isinstance(value, kind) or not least <= value <= most:
                raise ConfigError(f"{name} must be {wanted}, not {value!r}")


_SAMPLING = tuple(part.name for part in fields(Sampling))
_PARAMS = (*_SAMPLING, "seed", "stop", "logprobs")
_WITHOUT_EFFECT = (("min_p", 0), ("repetition_penalty", 1))


@dataclass(slots=True)
class Row:
    """One request in a batch. The generating thread fills in what it samples."""

    prompt: list[int]
    sampling: Sampling
    seed: int
    stop: tuple[str, ...] = ()
    stop_ids: Sequence[int] = ()
    wanted: bool = True
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    tokens: list[str] = field(default_factory=list)
    ended_itself: bool = False
    """Whether its last token is one that ends a reply."""
    met_stop: bool = False
    """Whether its text has reached one of `stop`."""

    @property
    def is_finished(self) -> bool:
        return self.ended_itself or self.met_stop

    def completion(self) -> Completion:
        return Completion(self.prompt, self.token_ids, self.ended_itself, not self.is_finished, self.stop)


class LocalModel:
    """A transformers causal language model that runs in this process. It needs the `local` extra.

    It loads on first use, on a thread. Calls that wait together are padded into one `generate` call.

    Args:
        name: A Hugging Face name or a checkpoint's directory, with or without `hf:` in front.
        temperature: Default 1. At 0 the likeliest token is always taken.
        max_tokens: The longest reply. Default 256.
        params: Further sampling settings: `top_p`, `top_k`, `seed` or `stop`.
        batch_size: The most calls in one batch.
        batch_wait: The most seconds to wait for a batch to fill.
        device: A torch device. By default CUDA or MPS where there is one, and otherwise the CPU.

    Raises:
        ConfigError: A setting cannot work. A checkpoint that does not load stops the run at its first call.
    """

    needs_seed = True
    """Asks policies for a seed with each request, so that a run's seed decides what is sampled."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        *,
        temperature: float | None = None,
        max_tokens: int | None = None,
        params: Mapping[str, Any] | None = None,
        batch_size: int = BATCH_SIZE,
        batch_wait: float = BATCH_WAIT,
        device: str | None = None,
    ) -> None:
        self._source = os.fspath(name).removeprefix(PREFIX)
        if not self._source.strip():
            raise ConfigError("the model's name is empty; write hf:NAME or hf:DIRECTORY")
        given = {"temperature": temperature, "max_tokens": max_tokens, **(params or {})}
        self._params = {key: value for key, value in given.items() if value is not None}
        if unknown := self._params.keys() - _PARAMS:
            raise ConfigError(
                f"a local model has no parameter {min(unknown)!r}; it takes {', '.join(_PARAMS)}"
            )
        _sampling(self._params)
        stop_texts(self._params)
        self._device = device
        self._batcher = Batcher[Row, str](self._generate, batch_size, batch_wait)
        self._checkpoint: Checkpoint | None = None
        self._load_error: str | None = None
        self._loading = threading.Lock()
        self.name = PREFIX + self._source
        self.settings = {"model": self.name, **self._params}

    @classmethod
    def from_network(
        cls, network: Any, tokenizer: Any, name: str = "network", **options: Any
    ) -> "LocalModel":
        """Wraps a network that is in memory, such as one under training, and samples from it as it changes.

        Args:
            network: A transformers causal language model. Put it in `eval` mode, or dropout applies.
            tokenizer: Its tokenizer.
            name: What records call it, after `hf:`.
            **options: The constructor's keyword arguments, but for `device`.
        """
        from actors.models.checkpoint import Checkpoint

        return cls.of_checkpoint(Checkpoint(network, tokenizer, None), name, **options)

    @classmethod
    def of_checkpoint(cls, checkpoint: "Checkpoint", name: str, **options: Any) -> "LocalModel":
        """Internal: the same for a checkpoint that has a version."""
        model = cls(name, **options)
        model._checkpoint = checkpoint
        return model

    def __repr__(self) -> str:
        return f"LocalModel({self._source!r})"

    @property
    def status(self) -> dict[str, Any]:
        """A dict of `checkpoint_dir`, `loaded`, `load_error` and `available` (None until a load is tried)."""
        loaded = self._checkpoint is not None
        return {
            "checkpoint_dir": self._source,
            "loaded": loaded,
            "load_error": self._load_error,
            "available": loaded if loaded or self._load_error else None,
        }

    async def complete(self, messages: Sequence[Message], **params: Any) -> Reply:
        """Generates one reply, whose record has its exact token ids and logprobs.

        Args:
            messages: The conversation so far, which may hold only text.
            **params: Sampling settings or `tools`, for this request alone. Given `tools`, the tool calls in
                the reply are parsed.

        Raises:
            ContextOverflow: The messages do not fit the model's context window.
            ModelError: A message holds an image, the checkpoint did not load, or generation failed.
        """
        remedy = "serve a model that reads it, as vLLM or llama.cpp can, and pass --base-url"
        require_text(messages, self.name, remedy)
        await self._loaded()  # A model that never loaded was never called, so it leaves no call on record.
        params = self._params | params
        request = {"model": self.name, "messages": messages, **params}
        return await call_model(self.name, request, partial(self._reply, messages, params))

    async def _reply(self, messages: Sequence[Message], params: dict[str, Any], call: ModelCall) -> Reply:
        template = (await self._loaded()).template
        tools = params.pop("tools", None) if template.knows_tools else None
        prompt = await run_in_thread(template.encode, messages, tools)
        row, text = await self.generate_row(prompt, params, call)
        call.prompt_token_ids, call.token_ids = prompt, row.token_ids
        call.tokens, call.logprobs = row.tokens, row.logprobs
        call.finish_reason = "stop" if row.is_finished else "length"
        call.usage, call.temperature = Usage(len(prompt), len(row.token_ids)), row.sampling.temperature
        if not tools:
            return make_reply(call, text)
        text, reasoning, calls = await run_in_thread(template.parse, row.completion(), tools)
        if calls and row.is_finished:
            call.finish_reason = "tool_calls"
        return make_reply(call, text, with_call_ids(calls, len(messages)), reasoning=reasoning)

    async def generate_row(
        self, prompt: list[int], params: Mapping[str, Any], call: ModelCall
    ) -> tuple[Row, str]:
        """Internal: samples from ids, and returns the filled row and its text."""
        checkpoint, sampling = await self._loaded(), _sampling(params)
        unusable = (name for name in params if name not in (*_PARAMS, "stop_token_ids"))
        call.dropped += tuple(name for name in unusable if (name, params[name]) not in _WITHOUT_EFFECT)
        if (room := checkpoint.window - len(prompt)) < 1:
            raise ContextOverflow(
                f"the prompt has {len(prompt):,} tokens and {self.name} holds {checkpoint.window:,}"
            )
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, room))
        seed = secrets.randbits(31) if params.get("seed") is None else params["seed"]
        row = Row(prompt, sampling, seed, stop_texts(params), params.get("stop_token_ids") or ())
        call.version = checkpoint.version
        try:
            return row, await self._batcher.submit(row, sampling)
        finally:
            row.wanted = False

    async def load_tokenizer(self) -> Any:
        """Internal: the checkpoint's tokenizer."""
        return (await self._loaded()).template.tokenizer

    async def _generate(self, rows: list[Row]) -> list[str]:
        checkpoint = await self._loaded()
        try:
            return await run_in_thread(checkpoint.generate, rows)
        except Exception as error:
            raise ModelError(
                f"{self.name} failed on a batch of {len(rows)} ({explain(error):.300}); "
                "if memory ran out, lower --batch-size",
                retriable=True,
            ) from error

    async def ignores_tools(self) -> bool:
        """Internal: see `MayIgnoreTools`. It is true if the chat template has no place for tools."""
        return not (await self._loaded()).template.knows_tools

    async def _loaded(self) -> "Checkpoint":
        if self._checkpoint is None and self._load_error is None:
            await run_in_thread(self._load)
        if self._checkpoint is None:
            raise ModelNotLoaded(f"cannot load {self.name}: {self._load_error}")
        return self._checkpoint

    def _load(self) -> None:
        with self._loading:
            if self._checkpoint is not None or self._load_error is not None:
                return
            try:
                source = _located(self._source)
                from actors.models.checkpoint import Checkpoint

                self._checkpoint = Checkpoint.load(source, self._device)
            except ModuleNotFoundError as error:
                self._load_error = str(missing_extra("a local model", "local", error))
            except Exception as error:
                cause = " ".join(explain(error).split())
                self._load_error = f"{cause:.400}; name a transformers checkpoint or its directory"


def _sampling(params: Mapping[str, Any]) -> Sampling:
    if not isinstance(seed := params.get("seed") or 0, int) or not -(2**63) <= seed < 2**63:
        raise ConfigError(f"seed must be a whole number of up to 64 bits, not {seed!r}")
    return Sampling(**{name: params[name] for name in _SAMPLING if params.get(name) is not None})


def stop_texts(params: Mapping[str, Any]) -> tuple[str, ...]:
    given = params.get("stop")
    texts = () if given is None else given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(text, str) and text for text in texts):
        raise ConfigError(f"stop must be some text, or a list of texts that are not empty, not {given!r}")
    return tuple(texts)


def _located(source: str) -> str:
    """A mistyped directory must not be sent to the Hub as a name."""
    path = expanded(source)
    if (path / "config.json").is_file():
        return str(path)
    if path.exists():
        raise ConfigError(f"{path} holds no config.json")
    if source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise ConfigError(f"there is no directory {path}")
    return source
