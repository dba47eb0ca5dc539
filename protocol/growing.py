"""Work on a conversation that is done once for each message, although every request repeats the history."""

import operator
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

from protocol.json_data import dumps
from protocol.token_ids import TokenIds

T = TypeVar("T")
Parts = tuple[bytes, ...]
"""JSON in pieces, which are joined only to be sent."""

_KEPT = 4
HISTORY_FIELDS = ("messages", "input", "prompt", "token_ids", "input_ids")
LONG_BYTES = 16_384
"""Below this, working through a request afresh is quicker than finding what is new in it."""


class Sealed(list[T]):
    """A history whose items nothing will ever change, however deep, so that `is` tells one from another."""

    __slots__ = ()


class Growing(Generic[T]):
    """Remembers what was worked out from a few lists, so that a longer one costs only its new items.

    Unless a list is `Sealed`, it is compared with a copy, and worked through afresh if anything has changed.
    Threads may share one, as long as `extend` returns a new value and leaves the old one as it was.
    """

    __slots__ = ("_empty", "_kept", "_misses")

    def __init__(self, empty: T) -> None:
        self._empty, self._misses = empty, 0
        self._kept: list[tuple[_Originals | _Copies, T]] = []
        """What each list is recognised by, and its result, latest first."""

    def of(self, items: Sequence[Any], extend: Callable[[T, Sequence[Any]], T]) -> T:
        """The result for `items`: dicts, unless sealed. `extend` takes that of their start, and the rest."""
        items, kept = items if isinstance(items, list) else list(items), self._kept
        kind = _Originals if type(items) is Sealed else _Copies
        found = next((each for each in kept if type(each[0]) is kind and each[0].is_start_of(items)), None)
        start, result = found or (kind([]), self._empty)
        if new := items[len(start.items) :]:
            result = extend(result, new)
            self._misses = 0 if found else self._misses + 1
            # A history that is rewritten on every turn would only fill the memory with dead ones.
            others = [each for each in kept if each is not found][: _KEPT - 1 if self._misses < _KEPT else 1]
            self._kept = [(start.followed_by(new), result), *others]
        return result


class _Originals(NamedTuple):
    """The items of a sealed list."""

    items: list[Any]

    def is_start_of(self, items: list[Any]) -> bool:
        return len(self.items) <= len(items) and all(map(operator.is_, self.items, items))

    def followed_by(self, new: list[Any]) -> "_Originals":
        return _Originals(self.items + new)


class _Copies(NamedTuple):
    """A list of dicts, in a form that is compared with no Python call for each."""

    items: list[Any]
    keys: Sequence[Any] = ()
    """Of all the dicts in turn. Their own `==` ignores the order, which the model and the journal see."""

    def is_start_of(self, items: list[Any]) -> bool:
        start = items[: len(self.items)]
        return self.items == start and self.keys == [*chain.from_iterable(start)]

    def followed_by(self, new: list[Any]) -> "_Copies":
        copies = [{key: _copy(value) for key, value in item.items()} for item in new]
        return _Copies(self.items + copies, [*self.keys, *chain.from_iterable(new)])


def _copy(value: Any) -> Any:
    """Something that equals only what has the JSON that `value` has now. It shares the strings."""
    if value is None or type(value) is str:
        return value
    if type(value) is dict:
        return _SameDict(value)
    if type(value) is list and (not value or type(value[0]) in (dict, str)):
        return [_copy(item) for item in value]
    return _SameJson(value)


class _SameDict:
    """A dict inside a message, with the order of its keys."""

    __slots__ = ("_keys", "_values")

    def __init__(self, value: dict[Any, Any]) -> None:
        self._keys, self._values = tuple(value), tuple(map(_copy, value.values()))

    def __eq__(self, other: object) -> bool:
        return type(other) is dict and self._values == tuple(other.values()) and self._keys == tuple(other)


class _SameJson:
    """For all else that `==` cannot be trusted with: 1 equals True, and an object may change in place."""

    __slots__ = ("_encoded",)

    def __init__(self, value: Any) -> None:
        self._encoded = bytearray(dumps(value))  # A copy, as orjson's own result takes 4 KB at least.

    def __eq__(self, other: object) -> bool:
        return self._encoded == dumps(other)


def _with_encoded(parts: Parts, items: Sequence[Any]) -> Parts:
    return *parts, b"," * bool(parts) + dumps(items)[1:-1]


def _with_encoded_ids(parts: Parts, runs: Sequence[Sequence[int]]) -> Parts:
    return _with_encoded(parts, [*chain.from_iterable(runs)])


class RequestEncoder:
    """Encodes one episode's requests as `dumps` would. Once they are long, it encodes only what is new."""

    __slots__ = ("_checksum", "_histories")

    def __init__(self) -> None:
        self._histories: Growing[Parts] | None = None
        self._checksum: tuple[Parts, int] = (), 0
        """The parts of the last request up to the end of its history, and their CRC."""

    def encode(self, request: Mapping[str, Any]) -> bytes:
        return b"".join(self._parts(request))

    def digest(self, request: Mapping[str, Any]) -> int:
        """The length and the CRC of the encoded request."""
        parts, (known, crc) = self._parts(request), self._checksum
        start, tail = parts[:-1], parts[-1]
        if start[: len(known)] != known:
            known, crc = (), 0
        for part in start[len(known) :]:
            crc = zlib.crc32(part, crc)
        self._checksum = start, crc
        return sum(map(len, parts)) << 32 | zlib.crc32(tail, crc)

    def _parts(self, request: Mapping[str, Any]) -> Parts:
        if self._histories is None:
            if len(encoded := dumps(request)) >= LONG_BYTES:
                self._histories = Growing[Parts](())
            return (encoded,)
        fields = list(request.items())
        for at, (name, value) in enumerate(fields):
            if name in HISTORY_FIELDS and (history := _encoded(value, self._histories)):
                head = dumps(dict(fields[:at]) | {name: []}).removesuffix(b"]}")
                tail = b"," + dumps(dict(fields[at + 1 :]))[1:] if fields[at + 1 :] else b"}"
                return head, *history, b"]" + tail
        return (dumps(request),)


def _encoded(history: Any, earlier: Growing[Parts]) -> Parts | None:
    """None for anything but messages and `TokenIds`. A list of ids is quicker to encode than to compare."""
    if type(history) is Sealed or (isinstance(history, list) and set(map(type, history)) == {dict}):
        return earlier.of(history, _with_encoded)
    return earlier.of(Sealed(history.runs), _with_encoded_ids) if isinstance(history, TokenIds) else None
