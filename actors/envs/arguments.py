"""Fitting `-a KEY=VALUE` arguments to the function that takes them."""

import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from protocol.errors import ConfigError

_WRITTEN_AS_JSON = {"list_type": '["a", "b"]', "tuple_type": "[1, 2]", "dict_type": '{"a": 1}'}


class Typed(str):
    """A value typed on the command line, which may stand for a number, a list or the text itself."""

    __slots__ = ()

    def guess(self) -> Any:
        words = {"true": True, "false": False, "none": None}
        if self.lower() in words:
            return words[self.lower()]
        try:
            return json.loads(self, parse_constant=str)
        except (ValueError, RecursionError):
            return str(self)


def parse_pairs(pairs: list[str], flag: str) -> dict[str, Typed]:
    parsed = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        name = name.strip().replace("-", "_")
        if not equals or not name:
            raise ConfigError(f"{flag} takes KEY=VALUE, not {pair!r}")
        if name in parsed:
            raise ConfigError(f"{flag} gives {name} twice; keep one")
        parsed[name] = Typed(value)
    return parsed


def fit_arguments(
    function: Callable[..., Any], args: Mapping[str, Any], owner: str, *, skip: int = 0
) -> dict[str, Any]:
    """`args` checked against `function`, whose first `skip` parameters are not theirs to fill."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except Exception:  # An annotation that only a type checker can see.
        signature = inspect.signature(function)
    parameters = list(signature.parameters.values())[skip:]
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not takes_any and (unknown := args.keys() - named.keys()):
        known = f"it takes {', '.join(named)}" if named else "it takes none"
        raise ConfigError(f"{owner} has no argument {min(unknown)!r}; {known}")
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in args:
            raise ConfigError(f"{owner} needs the argument {name!r}; pass -a {name}=VALUE")
    return {name: _convert(name, value, named.get(name)) for name, value in args.items()}


def accepts(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _convert(name: str, value: Any, parameter: inspect.Parameter | None) -> Any:
    from pydantic import PydanticUserError, TypeAdapter, ValidationError  # Slow to import.

    guess = value.guess() if isinstance(value, Typed) else value
    if parameter is None or parameter.annotation in (parameter.empty, Any):
        return (
            str(value) if parameter and isinstance(parameter.default, str) and guess is not value else guess
        )
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(parameter.annotation)
        if isinstance(value, Typed):
            with suppress(ValidationError):
                return adapter.validate_python(str(value))
        return adapter.validate_python(guess)
    except PydanticUserError:  # A type that pydantic does not know.
        return guess
    except ValidationError as error:
        fault = error.errors()[0]
        why = fault["msg"][0].lower() + fault["msg"][1:]
        if isinstance(value, Typed) and fault["type"] in _WRITTEN_AS_JSON:
            why += f"""; write it as JSON, such as -a '{name}={_WRITTEN_AS_JSON[fault["type"]]}'"""
        raise ConfigError(f"{name}={value!r:.80} will not do: {why}") from None
