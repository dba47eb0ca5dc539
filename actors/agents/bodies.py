"""Parsing an agent's requests, of which each usually repeats the one before."""

from typing import Any

import orjson

from actors.agents.apis.requests import Refusal
from actors.models.replies import parse_body
from protocol.growing import HISTORY_FIELDS, LONG_BYTES, Sealed
from protocol.json_data import nests_deeper_than

MAX_DEPTH = 100

Body = dict[str, Any]


class BodyParser:
    """Where a request only adds to the history of the last long one, it parses only what was added.

    So its bodies share their parts, and nothing may change one.
    """

    def __init__(self) -> None:
        self._content = b""
        self._body: Body = {}

    def parse(self, content: bytes) -> Body:
        """Raises Refusal."""
        body = self._continued(content) or _whole(content)
        if len(content) >= LONG_BYTES:
            self._content, self._body = content, body
        return body

    def _continued(self, content: bytes) -> Body | None:
        """None unless `content` is the last request with items put before its history's closing bracket."""
        end = _shared_length(self._content, content)
        tail = self._content[end:]
        if not (content.startswith(b",", end) and tail.startswith(b"]") and content.endswith(tail)):
            return None
        try:
            # What follows the bracket is an object's end only if the bracket closes a field of the body.
            later_fields = orjson.loads(b"{" + tail[1:].lstrip().removeprefix(b","))
            added = orjson.loads(b"[%b]" % content[end + 1 : -len(tail)])
        except ValueError:
            return None
        name = next((name for name in reversed(self._body) if name not in later_fields), "")
        history = self._body.get(name)
        if not (added and name in HISTORY_FIELDS and history and isinstance(history, list)):
            return None
        _check_depth({name: added})
        return self._body | {name: Sealed(history + added)}


def _whole(content: bytes) -> Body:
    if not isinstance(body := parse_body(content), dict):
        raise Refusal("the request's body must be a JSON object")
    _check_depth(body)
    return body


def _check_depth(body: Body) -> None:
    if nests_deeper_than(body, MAX_DEPTH):
        raise Refusal(f"a request may nest {MAX_DEPTH} deep at most")


def _shared_length(one: bytes, other: bytes) -> int:
    """Bisects, so that the bytes are neither copied nor looped over."""
    view, low, high = memoryview(one), 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if other.startswith(view[low:middle], low) else (low, middle - 1)
    return low
