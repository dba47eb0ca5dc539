"""Plugins that installed packages register by entry point. Finding one reads metadata and imports nothing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from protocol.errors import ConfigError

Kind = Literal["environment", "policy", "scorer", "sandbox"]
GROUPS: dict[str, Kind] = {
    "episode_actors.environments": "environment",
    "episode_actors.policies": "policy",
    "episode_actors.scorers": "scorer",
    "episode_actors.sandboxes": "sandbox",
}
_NAME = re.compile(r"\w[\w-]*")  # Any other name could be taken for a path or a module.


@dataclass(frozen=True, slots=True)
class Plugin:
    kind: Kind
    name: str
    reference: str
    """What to import, as `module:name`."""
    package: str
    description: str

    @property
    def has_usable_name(self) -> bool:
        return bool(_NAME.fullmatch(self.name))


def installed_plugins() -> list[Plugin]:
    return sorted(_scan(), key=lambda plugin: (plugin.kind, plugin.name, plugin.package))


def plugin_reference(kind: Kind, name: str) -> str | None:
    """Returns the `module:name` of the plugin called `name`, in any letter case, or None."""
    if not _NAME.fullmatch(name):
        return None
    found = [each for each in installed_plugins() if (each.kind, each.name) == (kind, name.casefold())]
    if len({plugin.reference for plugin in found}) > 1:
        choices = " or ".join(f"{plugin.reference} ({plugin.package})" for plugin in found)
        raise ConfigError(f"several packages register the {kind} {name!r}; write {choices}")
    return found[0].reference if found else None


def _scan() -> Iterator[Plugin]:
    from importlib.metadata import distributions  # Slow to import.

    seen = set()
    # `entry_points()` is not used: one package's damaged metadata would make it raise for all of them.
    for distribution in distributions():
        try:
            points = [point for point in distribution.entry_points if point.group in GROUPS]
            about = distribution.metadata.json if points else {}
        except (OSError, TypeError, ValueError):
            continue
        if (package := about.get("name")) in seen:  # Only the first copy on the path is ever imported.
            continue
        seen.add(package)
        for point in points:
            yield Plugin(
                GROUPS[point.group],
                point.name.casefold(),
                "".join(point.value.partition("[")[0].split()),
                f"{package} {about.get('version')}",
                str(about.get("summary", "")),
            )
