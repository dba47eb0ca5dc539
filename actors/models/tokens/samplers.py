"""What a `TokenModel` samples from: a server, a checkpoint in this process, or a function."""

import inspect
import math
import operator
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from actors.hooks.calling import as_async
from actors.models.failures import is_overflow
from actors.models.local import LocalModel
from actors.models.template import ChatTemplate
from protocol.chat import ModelCall, VersionMark
from protocol.context import Trouble, patient_episode
from protocol.errors import (
    ActorsError,
    ConfigError,
    ContextOverflow,
    ContractError,
    FatalModelError,
    ModelError,
    explain,
)
from protocol.token_ids import TokenIds

ABORTED = "abort"
_MOST_CAUSES = 8
_FINISH_REASONS = (None, "stop", "length", ABORTED)


@dataclass(frozen=True, slots=True)
class Sampled:
    """What a `TokenModel`'s sampling function returns. It may also return the bare list of ids.

    Example:
        ```python
        from actors import Sampled

        sampled = Sampled([9906, 2], logprobs=[-0.7, -0.1], version=12)
        ```
    """

    token_ids: Sequence[int]
    """The new ids alone, with the end token if one was sampled."""
    logprobs: Sequence[float | None] | None = None
    """The log-probability of each."""
    finish_reason: Literal["stop", "length", "abort"] | None = None
    """After `abort` the function is called again, to go on from these ids. By default it is `stop` if the
    reply has an end token or a `stop` text, and otherwise `length`."""
    version: int | str | None = None
    """Which weights sampled them."""


@dataclass(slots=True)
class Piece:
    """What one request sampled. A reply has several if its requests were aborted."""

    token_ids: list[int]
    logprobs: list[float | None] | None
    finish_reason: str | None
    versions: list[VersionMark] | None = None
    cached_tokens: int | None = None


class Sampler(Protocol):
    async def sample(
        self, prompt: TokenIds, params: dict[str, Any], call: ModelCall, template: ChatTemplate
    ) -> Piece:
        """Samples once. It adds its attempts and any dropped parameters to `call`."""


class LocalSampler:
    def __init__(self, model: LocalModel) -> None:
        self._model = model

    async def sample(
        self, prompt: TokenIds, params: dict[str, Any], call: ModelCall, template: ChatTemplate
    ) -> Piece:
        row, _ = await self._model.generate_row(prompt.tolist(), params, call)
        return Piece(row.token_ids, row.logprobs, "stop" if row.is_finished else "length")


class FunctionSampler:
    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            inspect.signature(function).bind([], {})
        except TypeError:
            raise ConfigError(
                "a sampling function takes the prompt's ids and a dict of settings, "
                "as in `async def sample(prompt_ids, params)`"
            ) from None
        except ValueError:  # A built-in function may have no signature.
            pass
        self._function = function

    async def sample(
        self, prompt: TokenIds, params: dict[str, Any], call: ModelCall, template: ChatTemplate
    ) -> Piece:
        try:
            answer = await as_async(self._function)(prompt.tolist(), dict(params))
        except ActorsError:
            raise
        except Exception as error:
            if is_overflow(str(error)):
                raise ContextOverflow(f"{explain(error):.300}") from error
            if not _lost_connection(error):
                raise
            _begin_outage(call, f"the sampling function lost its connection: {explain(error):.300}")
            return Piece([], None, ABORTED)
        return _checked(answer if isinstance(answer, Sampled) else Sampled(answer))


def _lost_connection(error: BaseException | None) -> bool:
    """HTTP clients wrap the system's error in one or two of their own."""
    for _ in range(_MOST_CAUSES):
        if error is None or isinstance(error, ConnectionError):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, ConnectionError)


def _begin_outage(call: ModelCall, cause: str) -> None:
    """Failing each episode in turn would use up the tasks, so the run waits, or else stops."""
    if (context := patient_episode()) is None:
        raise ModelError(cause, retriable=True)
    if not context.begin_wait(call.id, Trouble("outage", call.model, cause)):
        raise FatalModelError(
            f"{cause}; it has not answered in this run, so check that its server is running"
        )


def _checked(sampled: Sampled) -> Piece:
    try:
        ids = array("i", map(operator.index, sampled.token_ids)).tolist()
    except (TypeError, OverflowError):
        raise ContractError(
            f"the sampling function returned {sampled.token_ids!r:.80}; return a list of ids, or Sampled"
        ) from None
    logprobs = None
    if sampled.logprobs is not None:
        try:
            logprobs = [
                None if each is None or not math.isfinite(each) else float(each) for each in sampled.logprobs
            ]
        except TypeError:
            raise ContractError(f"logprobs must be numbers, not {sampled.logprobs!r:.80}") from None
        if len(logprobs) != len(ids):
            raise ContractError(f"the sampling function gave {len(logprobs)} logprobs for {len(ids)} ids")
    if sampled.finish_reason not in _FINISH_REASONS:
        raise ContractError(f"finish_reason is stop, length or abort, not {sampled.finish_reason!r:.80}")
    versions = None if sampled.version is None else [(0, str(sampled.version))]
    return Piece(ids, logprobs, sampled.finish_reason, versions)
