"""Turning users' values into strict JSON, and into the plain data that JSON reads back as."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from pathlib import PurePath
from typing import Any

import orjson

from protocol.errors import ContractError
from protocol.images import DATA_URL, check_image_size

MAX_VALUE_BYTES = 16 * 2**20
MAX_BYTES_WITH_IMAGES = 128 * 2**20
MAX_DEPTH = 64
MAX_MAGNITUDE = 1e100  # Its square, which a variance needs, is still a float.

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
_LONGEST_ESCAPE = len(r"\u0000")
_CONTAINERS = frozenset({dict, list})
_SCALARS = frozenset({str, int, float, bool, type(None)})


def dumps(value: Any) -> bytes:
    """Strict JSON that any reader accepts. NaN and infinity become null. Raises TypeError."""
    try:
        return orjson.dumps(value, _fallback_value, orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:
        with suppress(TypeError):  # Allowing keys that are not text slows every dict, so it comes second.
            return orjson.dumps(value, _fallback_value, _OPTIONS)
        return orjson.dumps(_made_encodable(value, 0), _fallback_value, _OPTIONS)


def to_json_data(value: Any, what: str, on_change: Callable[[str], object] | None = None) -> Any:
    """A copy of `value` as it will read back from a record, which later changes to `value` cannot reach.

    Raises ContractError, which calls the value `what`, if a record cannot hold it. Where JSON can only hold
    something else in its place, `on_change` is told.
    """
    if value is None or type(value) is bool or (type(value) is int and -(2**63) <= value < 2**63):
        return value
    if _is_plain_text(value):
        return copy_json(value)
    try:
        try:
            encoded, is_ordinary = orjson.dumps(value, _fallback_value, orjson.OPT_SERIALIZE_NUMPY), True
        except TypeError:
            encoded, is_ordinary = dumps(value), False
        if len(encoded) > MAX_VALUE_BYTES:
            _check_size(encoded, what)
        data = orjson.loads(encoded)
        may_be_deep = len(encoded) > 2 * MAX_DEPTH and encoded.count(b"[") + encoded.count(b"{") > MAX_DEPTH
        if may_be_deep and nests_deeper_than(data, MAX_DEPTH):
            raise TypeError(f"it nests more than {MAX_DEPTH} deep")
        if not is_ordinary or (on_change is not None and b"null" in encoded and not _equal(data, value)):
            for change in dict.fromkeys(_changes(value)):
                if on_change is not None:
                    on_change(f"in {what}, {change}")
    except TypeError as error:
        raise ContractError(
            f"{what} cannot be recorded: {error}; use JSON data, dataclasses, pydantic models or arrays"
        ) from None
    return data


def _is_plain_text(value: Any) -> bool:
    """Whether it is ASCII text or messages of that, as most large values are. They need no round trip."""
    items = value if type(value) is list else [value]
    size = len(items)
    for item in items:
        for text in (*item, *item.values()) if type(item) is dict else (item,):
            if type(text) is not str or not text.isascii():
                return False
            size += len(text) + 1
    return size * _LONGEST_ESCAPE < MAX_VALUE_BYTES


def copy_json(data: Any) -> Any:
    """A deep copy of JSON data. It shares the strings, so a copy of a long chat costs little."""
    if type(data) is dict:
        return {key: item if type(item) is str else copy_json(item) for key, item in data.items()}
    if type(data) is list:
        return data.copy() if _SCALARS.issuperset(map(type, data)) else [copy_json(item) for item in data]
    if type(data) in _SCALARS:
        return data
    if isinstance(data, tuple):  # A hook's messages may hold these three, although no record does.
        return tuple(map(copy_json, data))
    if isinstance(data, Mapping | list):
        return copy_json(list(data) if isinstance(data, list) else dict(data))
    return data


def finite(value: Any, what: str) -> float:
    """`value` as a float that can be averaged."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not -MAX_MAGNITUDE <= number <= MAX_MAGNITUDE:
        raise ContractError(f"{what} must be a finite number, not {value!r:.80}")
    return number


def safe_text(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot hold and most JSON readers refuse even when escaped."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value).decode()


def json_object(value: Any) -> dict[str, Any] | None:
    """`value` if it is an object, or the object that it decodes to in one or two passes."""
    for _ in range(2):
        if isinstance(value, str):
            try:
                value = orjson.loads(value)
            except ValueError:
                return None
    return value if isinstance(value, dict) else None


def _fallback_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):  # Sorted, so that a record does not depend on the process's hash seed.
        return sorted(value, key=dumps)
    if isinstance(value, tuple | range):
        return list(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, PurePath | Decimal | Fraction):
        return str(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError


def _made_encodable(value: Any, depth: int) -> Any:
    """The slow path, for what orjson refuses but a record can hold: surrogates, huge integers, odd keys."""
    if depth > 2 * MAX_DEPTH:
        raise TypeError(f"it contains itself or nests more than {MAX_DEPTH} deep")
    if isinstance(value, str):
        return safe_text(value)
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**64 else str(Decimal(value))
    if isinstance(value := _as_container(value), Mapping):
        return {_key_text(key): _made_encodable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_made_encodable(item, depth + 1) for item in value]
    return value


def _as_container(value: Any) -> Any:
    """What orjson sees in `value`. As it does, this leaves out a dataclass's fields that start with `_`."""
    if type(value) in _SCALARS or isinstance(value, Mapping | list):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = getattr(value, "__dict__", None) or [part.name for part in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if not name.startswith("_")}
    try:
        return _fallback_value(value)
    except TypeError:
        return value


def _key_text(key: Any) -> str:
    if isinstance(key, str):
        return safe_text(key)
    text = orjson.loads(encoded := dumps(key))
    return text if isinstance(text, str) else encoded.decode()


def _changes(value: Any) -> Iterator[str]:
    """Says what in `value` is recorded as something else. Raises TypeError if an entry would be lost."""
    if isinstance(value := _as_container(value), Mapping):
        keys: dict[str, Any] = {}
        for key, item in value.items():
            if (other := keys.setdefault(_key_text(key), key)) is not key:
                raise TypeError(f"its keys {other!r:.40} and {key!r:.40} are the same as text")
            yield from _changes(item)
    elif isinstance(value, list):
        for item in value:
            yield from _changes(item)
    elif isinstance(value, float) and not math.isfinite(value):
        yield "NaN or infinity was recorded as null"
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        yield "an integer of over 64 bits was recorded as text"
    elif isinstance(value, str) and safe_text(value) != value:
        yield "a lone surrogate was recorded as its escape"


def _equal(data: Any, value: Any) -> bool:
    try:
        return bool(data == value)
    except ValueError:  # An array has no single answer.
        return False


def _check_size(encoded: bytes, what: str) -> None:
    """Images are stored apart from the record, so they have limits of their own."""
    images = [match.end(2) - match.start(2) for match in DATA_URL.finditer(encoded)]
    check_image_size(max(images, default=0) // 4 * 3 - 2)  # The last two bytes may be padding.
    for size, limit in ((len(encoded) - sum(images), MAX_VALUE_BYTES), (len(encoded), MAX_BYTES_WITH_IMAGES)):
        if size > limit:
            raise ContractError(
                f"{what} is {size / 2**20:.0f} MiB as JSON and the limit is {limit >> 20} MiB; "
                "keep it in a file and record the path"
            )


def nests_deeper_than(data: Any, depth: int) -> bool:
    """For data that was read from JSON. It goes a level at a time, and never looks into a text."""
    level = [data] if type(data) in _CONTAINERS else []
    for _ in range(depth):
        items = chain.from_iterable([each.values() if type(each) is dict else each for each in level])
        if not (level := [item for item in items if type(item) in _CONTAINERS]):
            return False
    return bool(level)
