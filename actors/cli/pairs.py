"""Flags that repeat as KEY=VALUE."""

import re
from typing import Any

from actors.envs.arguments import Typed, parse_pairs


def guessed_pairs(pairs: list[str] | None, flag: str) -> dict[str, Any]:
    """For values that no annotation gives a type."""
    return {name: value.guess() for name, value in parse_pairs(pairs or [], flag).items()}


def pairs_by_owner(pairs: list[str] | None, flag: str, first: str) -> dict[str, dict[str, Typed]]:
    """OWNER.KEY=VALUE, where a bare KEY belongs to `first`."""
    grouped: dict[str, list[str]] = {}
    for pair in pairs or ():
        owner = re.match(r"([^=.]+)\.", pair)
        grouped.setdefault(owner[1] if owner else first, []).append(pair[owner.end() :] if owner else pair)
    return {owner: parse_pairs(own, flag) for owner, own in grouped.items()}
