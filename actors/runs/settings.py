"""The settings that make a run what it is: how hooks are described, and what a resume may change."""

import functools
import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from protocol.errors import ConfigError
from protocol.interfaces import Prompt
from protocol.plain import as_text, dumps

_SECRET = re.compile(
    r"(?i)^key$|(^|[_-])((api|access|secret|private)[_-]?key|token|secret|password|authorization)$"
)
_PLAIN = (str, int, float, bool, type(None))
_ABSENT = object()

FREE_TO_CHANGE = frozenset({"base_url", "source_path"})
"""A restarted server often has a new address, which each leg records. A rescore's source may be moved."""


def describe(hook: Any) -> Any:
    """A hook's name, with its `settings` attribute if it has one."""
    if hook is None:
        return None
    hook = inspect.unwrap(hook, stop=inspect.isroutine)
    if isinstance(hook, functools.partial):
        given = {name: value for name, value in hook.keywords.items() if isinstance(value, _PLAIN)}
        given |= {f"argument {n}": value for n, value in enumerate(hook.args, 1) if isinstance(value, _PLAIN)}
        return {"name": describe(hook.func), **given} if given else describe(hook.func)
    name = getattr(hook, "__name__", type(hook).__name__)
    settings = getattr(hook, "settings", None)
    return {"name": name, **settings} if isinstance(settings, Mapping) else name


def describe_prompt(prompt: Prompt | None) -> str | None:
    """A digest of what a model is told, as far as that is data."""
    if prompt is None:
        return None
    schema = (
        prompt.schema.model_json_schema() if hasattr(prompt.schema, "model_json_schema") else prompt.schema
    )
    told = dumps([prompt.system, prompt.tool, prompt.description, schema, prompt.tools])
    return hashlib.blake2b(told, digest_size=6).hexdigest()


def redacted(value: Any) -> Any:
    """Settings without the values whose names say that they are credentials."""
    if isinstance(value, list):
        return [redacted(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: "[redacted]" if isinstance(item, str) and _SECRET.search(name) else redacted(item)
        for name, item in value.items()
    }


def recorded_arguments(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's arguments that `given` does not replace, for loading its environment again."""
    recorded = {name: value for name, value in settings["args"].items() if name not in given}
    for name, value in recorded.items():
        if '"[redacted]"' in as_text([value]):
            raise ConfigError(f"the run did not record the secret in {name}; pass -a {name}=VALUE")
    return recorded


def changes(before: Any, after: Any, path: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in {**before, **after}:
            if name not in FREE_TO_CHANGE:
                inner = f"{path}.{name}" if path else name
                yield from changes(before.get(name, _ABSENT), after.get(name, _ABSENT), inner)
    elif before != after:
        yield f"{path} was {_shown(before)} and is now {_shown(after)}"


def _shown(value: Any) -> str:
    return "not set" if value is _ABSENT or value is None else f"{as_text(value):.200}"
