"""The settings in `run.json`: what is hidden in them, and what a resume may change."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from protocol.errors import ConfigError
from protocol.interfaces import Prompt, action_json_schema
from protocol.json_data import as_text, dumps
from protocol.mixes import MIX
from protocol.redaction import REDACTED, redacted

_ABSENT = object()

FREE_TO_CHANGE = frozenset({"base_url", "source_path"})
"""A restarted server often has a new address, which each leg records. A rescore's source may be moved."""


def describe_prompt(prompt: Prompt | None) -> str | None:
    """A digest of what a model is told, as far as that is data."""
    if prompt is None:
        return None
    told = dumps([prompt.system, prompt.tool, prompt.description, action_json_schema(prompt), prompt.tools])
    return hashlib.blake2b(told, digest_size=6).hexdigest()


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Only an environment's `args` hide whole lists and mappings. Elsewhere those are schemas and rubrics."""
    return {name: redacted(value, containers=name == "args") for name, value in settings.items()}


def recorded_arguments(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's arguments that `given` does not replace, for loading its environment again."""
    are_parts = all(isinstance(each, dict) and "weight" in each for each in settings["args"].values())
    if settings["env"] == MIX and are_parts:  # They were given to no loader. Any environment may be so named.
        return {}
    recorded = {name: value for name, value in settings["args"].items() if name not in given}
    for name, value in recorded.items():
        if f'"{REDACTED}"' in as_text([value]):
            raise ConfigError(f"the run did not record the secret in {name}; pass -a {name}=VALUE")
    return recorded


def changes(before: Any, after: Any, path: str = "") -> Iterator[str]:
    """Describes each setting that differs, apart from those that are free to change."""
    if isinstance(before, dict) and isinstance(after, dict):
        for name in {**before, **after}:
            if name not in FREE_TO_CHANGE:
                inner = f"{path}.{name}" if path else name
                yield from changes(before.get(name, _ABSENT), after.get(name, _ABSENT), inner)
    elif not (is_same_env(before, after) if path == "env" else before == after):
        yield f"{path} was {_shown(before)} and is now {_shown(after)}"


def is_same_env(one: Any, other: Any) -> bool:
    """Whether two recorded names are those of one environment. A remote one's commit is compared apart.

    A reference that names no branch is recorded with `@HEAD`, and the first release recorded it with `@main`.
    """
    if all(isinstance(name, str) and name.startswith("github:") for name in (one, other)):
        one, other = (name.replace("@main:", "@HEAD:") for name in (one, other))
    return bool(one == other)


def _shown(value: Any) -> str:
    return "not set" if value is _ABSENT or value is None else f"{as_text(value):.200}"
