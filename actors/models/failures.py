"""Classifying a failed request. The body is read first, because the status alone misleads."""

import math
import re
import time
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from actors.models.replies import field_of, parse_body
from protocol.json_data import as_text

_MAX_MESSAGE = 1_000
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size_error|reduce the length|maximum (context|model) length"
    r"|max_tokens must be at least 1\D+-\d|longer than the (model's )?context length"
    r"|context size has been exceeded|prompt is too long|exceed context limit|exceeds the context window"
    r"|maximum number of tokens allowed|exceeded max context length|exceeded model token limit"
    r"|tokens \+ `max_new_tokens`|longer than the maximum allowed length|leaves no room to generate",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(
    r"unsupported|not supported|does not support|extra_forbidden|extra inputs are not permitted"
    r"|unknown[ _](parameter|name|field)|unrecognized request argument|is deprecated|not allowed",
    re.IGNORECASE,
)
_NO_MONEY = re.compile(
    r"insufficient_quota|enforced_spend_limit_reached|credit balance is too low|api usage limits"
    r"|credit_balance_exhausted|(spend|usage)_limit_exceeded|billing_hard_limit_reached",
    re.IGNORECASE,
)
_BAD_GENERATION = re.compile(
    r"error parsing tool call|failed to parse input at pos|model produced output that does not match",
    re.IGNORECASE,
)
_REPLY_LIMIT = re.compile(r"max_tokens: \d+ > (\d{1,9})\b")
_NAME = re.compile(r"""[`'"]([\w.\[\]]+)[`'"]|^([\w.]+):|: (\w+)$""")
_NAMED_UNQUOTED = re.compile(r"\b(tool_choice|response_format|logprobs)\b")
_IN_MESSAGES = re.compile(r"\b(messages|input)[.\['\"]")
_SETTING = re.compile(
    r"""[`'"](?!model\b|tools\b)(\w+)[`'".]|\b([a-z]+_[a-z_]+|temperature|thinking|effort)\b"""
)
_ABOUT_ONE_PROMPT = re.compile(r"(?i)\b(prompt|input|context|message|content|block|image)s?\b")
_OVERLOADED = (429, 498, 503, 504, 529)
_ESSENTIAL = frozenset(
    {"model", "messages", "input", "tools", "role", "content", "tool_calls", "tool_call_id", "type"}
)
_STATUS_IN_STREAM = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "invalid_image": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "rate_limit": 429,
    "over_capacity": 503,
    "overloaded": 529,
}
"""An error that comes inside a 200 has no status, but its code or type begins with one of these."""

_CHECK_KEY = "check the key (--api-key-env names the variable that holds it)"
_CHECK_ADDRESS = "check --base-url, which usually ends in /v1"
_CHECK_MODEL = "check the model's name (--model)"
_CHECK_TOOLS = "start the server with tool support, or for a game without an agent pass --action-mode schema"
_ANY_STATUS = range(1_000)
_RUN_WIDE_FAULTS: tuple[tuple[str, Container[int], str], ...] = (
    (r"--jinja|--enable-auto-tool-choice|--tool-call-parser", _ANY_STATUS, _CHECK_TOOLS),
    (
        r"image input is not supported|is not a multimodal model",
        _ANY_STATUS,
        "serve a model that takes images",
    ),
    (r"v1/responses", (400, 404), "pass --api responses"),
    (r"(?i)model_decommissioned|model_not_found|model not exist|not a valid model", (400,), _CHECK_MODEL),
    (r"cannot both be specified", (400, 404), "keep one of the two"),
    (r"API_KEY_INVALID|API key not valid|pass a valid API key", (400, 404), _CHECK_KEY),
)
"""The words of each, the statuses that it comes with, and its remedy."""
_SET_UP_REMEDIES = {
    401: _CHECK_KEY,
    402: "add credit to the account",
    403: _CHECK_KEY,
    404: f"{_CHECK_MODEL}, and {_CHECK_ADDRESS}",
    405: _CHECK_ADDRESS,
    407: "check the proxy's credentials",
    501: "check how the server was started",
}


@dataclass(frozen=True, slots=True)
class RequestFailure:
    """What to do about an exchange that gave no ordinary reply.

    `retry`: send it again. `overflow`: the context is full.
    `drop`: the server refuses the parameter `detail`. `drop_field`: it refuses that field of a message.
    `reply_limit`: the model writes at most `detail` tokens, and more were asked for.
    `no_descriptor`: send it again when a connection is free.
    `generation`: the server rejected what the model wrote, which is `detail` if it was sent.
    `fail`: this call cannot succeed. `fatal`: no call can, and `detail` is the remedy.
    """

    kind: Literal[
        "retry",
        "no_descriptor",
        "drop",
        "drop_field",
        "reply_limit",
        "overflow",
        "generation",
        "fail",
        "fatal",
    ]
    message: str
    detail: str = ""
    wait: float = 0.0
    """The seconds that the server asked us to wait, if it did."""
    overloaded: bool = False
    """Whether sending less at once might have avoided it."""
    broken: bool = False
    """Whether it speaks against the endpoint's health, so that another had better be tried."""
    rate_limited: bool = False
    """Whether it speaks of the account's rate, and not of this one request."""
    timed_out: bool = False
    endpoint: str = ""
    """The base URL that the request went to."""
    setting: str = ""
    """The parameter that a `fatal` failure blames, if it blames one."""


@dataclass(frozen=True, slots=True)
class Sent:
    """The names in a request, which a server's refusal may quote."""

    parameters: Mapping[str, str]
    """From each name that the server may use to the one in chat completions."""
    message_fields: Collection[str] = ()


def is_overflow(message: str) -> bool:
    return bool(_OVERFLOW.search(message))


def error_in(status: int, body: Any) -> dict[str, Any] | None:
    """The error that a body holds, in whichever of its shapes. None if it claims success."""
    if isinstance(body, list) and body and field_of(body[0], "error"):  # Gemini.
        body = body[0]
    if not isinstance(body, dict):
        return None if status == 200 else {"message": body}
    choices = body.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    if error := body.get("error") or choice.get("error"):
        return _with_cause(error) if isinstance(error, dict) else {"message": error}
    return body if status != 200 or body.get("object") == "error" else None


def _with_cause(error: dict[str, Any]) -> dict[str, Any]:
    """OpenRouter says only "Provider returned error", and gives the provider's own body beside that."""
    if not (raw := field_of(error, "metadata", "raw")):
        return error
    cause = error_in(400, parse_body(as_text(raw).encode())) or {}
    message = f"{error.get('message')}: {as_text(cause.get('message') or raw)}"
    return cause | {"message": message, "status": error.get("code")}


def diagnose(status: int, headers: Mapping[str, str], error: dict[str, Any], sent: Sent) -> RequestFailure:
    said = " ".join(as_text(error.get("message") or error.get("detail") or "").split())[:_MAX_MESSAGE]
    code, param = error.get("code"), error.get("param")
    labels = f"{code} {error.get('type')} {error.get('details')}"
    words = f"{labels} {said}"
    message = f"HTTP {status}: {said}" if said else f"HTTP {status}"
    if status == 200:
        status = _status_of(error)

    # First, because this message may quote the model, whose words must not pass for the server's.
    if code in ("tool_use_failed", "json_validate_failed") or _BAD_GENERATION.search(said):
        generation = error.get("failed_generation")
        return RequestFailure("generation", message, "" if generation is None else as_text(generation))
    if status == 403 and (field_of(error, "metadata", "reasons") or "flagged" in said):
        return RequestFailure("fail", message)  # Moderation, which speaks of this one prompt.
    if _NO_MONEY.search(words):
        return RequestFailure("fatal", message, "add credit to the account, or raise its spending limit")
    if status == 413 and "rate_limit_exceeded" in labels:
        return RequestFailure(
            "fail", f"{message} (one request is over the account's allowance; send less history)"
        )
    # Before refused parameters, because overflow messages name max_tokens. A rate limit may use like words.
    if status != 429 and is_overflow(words):
        return RequestFailure("overflow", message)
    for pattern, statuses, remedy in _RUN_WIDE_FAULTS:
        if status in statuses and re.search(pattern, words):
            return RequestFailure("fatal", message, remedy)
    if status in (400, 403, 422) and (refusal := _refusal(message, said, words, param, sent)):
        return refusal

    should_retry = headers.get("x-should-retry", "").lower()
    if should_retry == "true":
        return _transient(status, message)
    if status in _SET_UP_REMEDIES:
        return RequestFailure("fatal", message, _SET_UP_REMEDIES[status])
    if 300 <= status < 400:
        return RequestFailure(
            "fatal", message, "redirects are not followed, so give the final address as --base-url"
        )
    if status in (408, 409, 429, 498) or status >= 500:
        return RequestFailure("fail", message) if should_retry == "false" else _transient(status, message)
    if name := _faulty_setting(said, param, sent):
        return RequestFailure("fatal", message, f"change `{name}`", setting=name)
    return RequestFailure("fail", message)


def _faulty_setting(said: str, param: Any, sent: Sent) -> str | None:
    """The parameter that an error blames, unless the fault may lie in this one prompt."""
    names = [param.partition(".")[0]] if isinstance(param, str) else []
    if not _ABOUT_ONE_PROMPT.search(said):
        names += ("".join(groups) for groups in _SETTING.findall(said))
    return next(
        (
            sent.parameters[name]
            for name in names
            if name in sent.parameters and name not in ("messages", "input")
        ),
        None,
    )


def _status_of(error: dict[str, Any]) -> int:
    for label in map(str, (error.get("status"), error.get("code"), error.get("type"), error.get("message"))):
        if re.fullmatch(r"[45]\d\d", label):
            return int(label)
        if status := next((each for name, each in _STATUS_IN_STREAM.items() if label.startswith(name)), None):
            return status
    return 500


def _refusal(message: str, said: str, words: str, param: Any, sent: Sent) -> RequestFailure | None:
    """The failure, if the server named something in the request that it does not take."""
    if limit := _REPLY_LIMIT.search(said):
        return RequestFailure("reply_limit", message, limit[1])
    is_unsupported, is_in_messages = _UNSUPPORTED.search(words), _IN_MESSAGES.search(f"{param} {said}")
    if is_unsupported:
        paths = [param] if isinstance(param, str) else []
        paths += ("".join(groups) for groups in _NAME.findall(said))
        for path in paths:
            first, *rest = re.findall(r"[^\W\d]\w*", path) or [""]
            last = rest[-1] if rest else first
            if (
                last in sent.message_fields
                and last not in _ESSENTIAL
                and (is_in_messages or first not in sent.parameters)
            ):
                return RequestFailure("drop_field", message, last)
            for name in (last, first):
                if (
                    name in sent.parameters
                    and name not in _ESSENTIAL
                    and (name == first or not is_in_messages)
                ):
                    return RequestFailure("drop", message, sent.parameters[name])
    # Providers refuse these in many wordings.
    for name in _NAMED_UNQUOTED.findall(said):
        if name in sent.parameters and (is_unsupported or name != "logprobs"):
            return RequestFailure("drop", message, name)
    if (
        is_unsupported
        and not is_in_messages
        and "tools" in sent.parameters
        and re.search(r"(?i)\btool", f"{param} {said}")
    ):
        return RequestFailure("fatal", message, _CHECK_TOOLS)
    return None


def _transient(status: int, message: str) -> RequestFailure:
    return RequestFailure(
        "retry",
        message,
        rate_limited=status == 429 and "too large" not in message.lower(),
        overloaded=status in _OVERLOADED,
        broken=status >= 500,
    )


def requested_wait(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asked us to wait, if it gave a usable figure."""
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        value = headers.get(header, "")
        try:
            seconds = float(value) * unit
        except ValueError:
            try:
                date = parsedate_to_datetime(value)
                seconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
            except (ValueError, OverflowError):
                continue
        if 0 <= seconds < math.inf:
            return seconds
    return None
