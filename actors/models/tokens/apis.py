"""The routes on which model servers sample from ids to ids.

Each takes its settings under vLLM's names, and renames those that its server calls something else.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from actors.models.replies import Incomplete, as_floats, count_at, field_of, list_at, token_ids, version_marks
from actors.models.tokens.samplers import ABORTED, Piece
from protocol.errors import FatalModelError

Body = dict[str, Any]


class TokenApi(NamedTuple):
    path: str
    write: Callable[[str, Any, Body], Body]
    """Takes the model's name, the prompt and the settings."""
    read: Callable[[Any], Piece]
    names: Mapping[str, str] = {}
    """The server's own names for settings."""
    needs_max_tokens: bool = False
    """Whether it stops after a few tokens if it is given no `max_tokens`, or a null one."""


def _write_vllm(model: str, prompt: Any, params: Body) -> Body:
    salt = {"cache_salt": params.pop("cache_salt")} if "cache_salt" in params else {}
    return {"model": model, "token_ids": prompt, "sampling_params": params | {"logprobs": 0}, **salt}


def _read_vllm(body: Any) -> Piece:
    choice = _first_choice(body)
    logprobs = [field_of(entry, "logprob") for entry in list_at(choice, "logprobs", "content")]
    return _vllm_piece(body, choice, logprobs)


def _write_completions(model: str, prompt: Any, params: Body) -> Body:
    return {"model": model, "prompt": prompt, **params, "logprobs": 0, "return_token_ids": True}


def _read_completions(body: Any) -> Piece:
    choice = _first_choice(body)
    if choice.get("token_ids") is None and choice.get("finish_reason") != ABORTED:
        raise FatalModelError("the server returns no token ids; exact tokens need vLLM, SGLang or llama.cpp")
    return _vllm_piece(body, choice, list_at(choice, "logprobs", "token_logprobs"))


def _first_choice(body: Any) -> Body:
    choices = list_at(body, "choices")
    if not choices or not isinstance(choices[0], dict):
        raise Incomplete("the reply holds no choice")
    return choices[0]


def _vllm_piece(body: Any, choice: Body, logprobs: list[Any]) -> Piece:
    piece = _piece(choice.get("token_ids"), logprobs, choice.get("finish_reason"))
    piece.versions = version_marks(choice)
    piece.cached_tokens = count_at(body, "usage", "prompt_tokens_details", "cached_tokens")
    return piece


def _write_sglang(model: str, prompt: Any, params: Body) -> Body:
    # This route takes no model's name. An adapter is asked for beside the settings, and `top_k` is never 0.
    beside: Body = {name: params.pop(name) for name in ("lora_path", "cache_salt") if name in params}
    settings = {"max_new_tokens": None, **params, "top_k": params.get("top_k") or -1}
    return {"input_ids": prompt, "sampling_params": settings, "return_logprob": True, **beside}


def _read_sglang(body: Any) -> Piece:
    if not isinstance(meta := field_of(body, "meta_info"), dict):
        raise Incomplete("the reply holds no meta_info")
    entries = [
        entry for entry in list_at(meta, "output_token_logprobs") if isinstance(entry, list) and entry[1:]
    ]
    ids = [entry[1] for entry in entries] or body.get("output_ids")
    piece = _piece(ids, [entry[0] for entry in entries], field_of(meta, "finish_reason", "type"))
    piece.versions, piece.cached_tokens = version_marks(meta), count_at(meta, "cached_tokens")
    return piece


def _write_llama_cpp(model: str, prompt: Any, params: Body) -> Body:
    params.pop("stop_token_ids", None)  # It stops at the end tokens that its model's file lists.
    return {"model": model, "prompt": prompt, **params, "n_probs": 1, "return_tokens": True}


def _read_llama_cpp(body: Any) -> Piece:
    ids = token_ids(field_of(body, "tokens")) or []
    finish = "length" if field_of(body, "stop_type") == "limit" else "stop"
    piece = _piece(ids, _aligned(ids, list_at(body, "completion_probabilities")), finish)
    piece.cached_tokens = count_at(body, "timings", "cache_n")
    return piece


def _aligned(ids: list[int], entries: list[Any]) -> list[Any]:
    """llama.cpp has one entry for a character of several tokens, which is its last token's.

    A token may repeat inside a character, so an entry counts only if it is the same token's from both ends.
    """
    listed = [field_of(entry, "id") for entry in entries]

    def positions(order: range, wanted: list[Any]) -> list[int | None]:
        remaining = iter(order)
        return [next((at for at in remaining if ids[at] == each), None) for each in wanted]

    forwards = positions(range(len(ids)), listed)
    backwards = positions(range(len(ids))[::-1], listed[::-1])[::-1]
    logprobs: list[Any] = [None] * len(ids)
    for entry, at, again in zip(entries, forwards, backwards, strict=True):
        if at is not None and at == again:
            logprobs[at] = field_of(entry, "logprob")
    return logprobs


def _piece(given: Any, logprobs: list[Any], finish: Any) -> Piece:
    ids = token_ids(given) or []
    if finish == "error" or not (ids or finish == ABORTED):
        raise Incomplete("the server gave up on the reply" if ids else "the reply holds no token ids")
    if logprobs and len(logprobs) != len(ids):
        raise Incomplete(f"the reply has {len(logprobs)} logprobs for {len(ids)} tokens")
    return Piece(ids, as_floats(logprobs) or None, finish if isinstance(finish, str) else None)


APIS = (
    TokenApi("/inference/v1/generate", _write_vllm, _read_vllm),
    TokenApi(
        "/generate", _write_sglang, _read_sglang, {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}
    ),
    TokenApi(
        "/completion",
        _write_llama_cpp,
        _read_llama_cpp,
        {"max_tokens": "n_predict", "repetition_penalty": "repeat_penalty"},
    ),
    TokenApi("/v1/completions", _write_completions, _read_completions, needs_max_tokens=True),
)
"""In the order that they are tried. The last is for vLLM without `--enable-scale-out`."""
