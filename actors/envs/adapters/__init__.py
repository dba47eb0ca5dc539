"""Adapters for other libraries' environments, named `PREFIX:NAME`. Each library is imported on first use."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from actors.envs.arguments import bind_arguments
from actors.hooks.wrapper import describe
from actors.usercode.importing import import_reference, names_code
from protocol.errors import ConfigError, ContractError, missing_extra
from protocol.json_data import to_json_data
from protocol.records import Task

HARBOR = "harbor:"
ADAPTERS = {
    HARBOR: "actors.envs.harbor",
    "gym:": "actors.envs.adapters.gym",
    "textarena:": "actors.envs.adapters.textarena",
    "reasoning-gym:": "actors.envs.adapters.reasoning_gym",
    "mcp:": "actors.envs.adapters.mcp",
}
"""Each prefix's module, with its `load_environment(name, /, **args)`. The prefix also names the extra."""


def has_prefix(reference: str) -> bool:
    prefix, colon, _ = reference.partition(":")
    return prefix.lower() + colon in ADAPTERS


def load(reference: str, args: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Calls the adapter's loader. Returns its result and the arguments to record in `run.json`. Blocks."""
    prefix, _, name = reference.partition(":")
    prefix, name = prefix.lower(), name.strip()
    if not name:
        raise ConfigError(f"{reference} names no environment; add its name after the colon")
    try:
        module = importlib.import_module(ADAPTERS[f"{prefix}:"])
    except ImportError as error:
        raise missing_extra(f"{prefix}:", prefix, error) from None
    loader = functools.partial(module.load_environment, name)
    bound = bind_arguments(loader, args, f"{prefix}:")
    return loader(**bound), {key: _recorded_value(value) for key, value in bound.items()}


def resolve_function(argument: str, value: Any) -> Callable[..., Any] | None:
    """Resolves a loader argument that is either a function or a `FILE.py:FUNCTION` reference to one."""
    if value is None:
        return None
    found = import_reference(value)[1] if isinstance(value, str) and names_code(value) else value
    if not callable(found):
        raise ConfigError(f"{argument}={value!r:.80} is not a function; write it as FILE.py:FUNCTION")
    function: Callable[..., Any] = found
    return function


def _recorded_value(value: Any) -> Any:
    """Returns the form of a loader argument that is written to `run.json`."""
    if isinstance(value, list | tuple) and any(isinstance(item, Task) for item in value):
        return "given from Python"  # Each episode records its own task.
    try:
        return describe(value) if callable(value) else to_json_data(value, "an argument")
    except ContractError:
        return describe(value)
