"""Digests of the user's own source files, by which a resume or a reuse can tell that code was edited."""

import functools
import hashlib
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from actors.hooks.wrapper import with_inner_hooks

MAX_FILES = 200

_IMPORT = re.compile(r"(?m)^[ \t]*(?:from +([\w.]+) +)?import +(\([^)]*\)|.+)")
_OURS = Path(__file__).parents[2]
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), f"{_OURS / 'actors'}/", f"{_OURS / 'protocol'}/", "<")


def code_of(
    policy: object, scorers: Iterable[object], factory: object, reference: str | None
) -> dict[str, Any]:
    """What a leg records of the user's code. It blocks."""
    loader = [Path(reference.rpartition(".py")[0] + ".py")] if reference and ".py" in reference else []
    of_policy, of_scorers = _users_parts([policy]), _users_parts(scorers)
    return {
        "sources": _digests([*of_policy, *of_scorers, *_users_parts([factory]), *loader]),
        "policy_code": sorted(map(_place_of, of_policy)),
        "scorer_code": [sorted(map(_place_of, of_scorers)), _digests(of_scorers)],
    }


def _users_parts(hooks: Iterable[object]) -> list[object]:
    """A hook of ours lists what it holds of the user's, as functions, classes or paths, in `user_code`."""
    pending, parts = [inner for hook in hooks for inner in with_inner_hooks(hook)], list[object]()
    while pending:
        if isinstance(item := pending.pop(), functools.partial):
            pending.append(item.func)
        elif isinstance(item, Path) or _users_module(item):
            parts.append(item)
        elif _is_ours(item):
            pending += getattr(item, "user_code", ())
    return parts


def _file_of(part: object) -> Path:
    return part if isinstance(part, Path) else Path(str(getattr(_users_module(part), "__file__", "")))


def _place_of(part: object) -> str:
    """Many files have a function called `solve`, and one file may have many lambdas."""
    name = "" if isinstance(part, Path) else getattr(part, "__qualname__", type(part).__qualname__)
    line = f":{part.__code__.co_firstlineno}" if isinstance(part, FunctionType) and "<lambda>" in name else ""
    return f"{_file_of(part).name}:{name}{line}"


def _imported_beside(path: Path) -> Iterator[Path]:
    with suppress(OSError):
        for dotted, names in (
            _IMPORT.findall(path.read_text(errors="replace")) if path.suffix == ".py" else ()
        ):
            base = path.parent.joinpath(*dotted.split("."))
            for module in (base, *(base.joinpath(*name.split(".")) for name in re.findall(r"[\w.]+", names))):
                yield from filter(Path.is_file, (Path(f"{module}.py"), module / "__init__.py"))


def _digests(parts: Iterable[object]) -> dict[str, str]:
    """By file name: the files that define `parts`, and those beside them that they import."""
    pending, paths = sorted(set(map(_file_of, parts))), set[Path]()
    while pending and len(paths) < MAX_FILES:
        if (path := pending.pop()) not in paths:
            paths.add(path)
            pending += _imported_beside(path)
    by_name = defaultdict[str, set[bytes]](set)
    for path in paths:
        with suppress(OSError), path.open("rb") as file:
            by_name[path.name].add(hashlib.file_digest(file, "sha256").digest())
    return {
        name: hashlib.sha256(b"".join(sorted(by_name[name]))).hexdigest()[:12] for name in sorted(by_name)
    }


def _is_ours(item: object) -> bool:
    return type(item).__module__.startswith("actors.")


def _users_module(item: object) -> ModuleType | None:
    # Only types that are known are asked for an attribute, as a lazy object would do its work.
    kind = type(item)
    if not issubclass(kind, ModuleType):
        is_named = issubclass(kind, type) or kind.__name__ in ("function", "method")
        item = sys.modules.get(item.__module__ if is_named else kind.__module__)
    file = vars(item).get("__file__") if issubclass(type(item), ModuleType) else None
    is_users = isinstance(file, str) and not file.startswith(_NOT_THE_USERS) and "-packages/" not in file
    return item if is_users and isinstance(item, ModuleType) else None
