"""Digests of the user's own source files, by which a resume or a reuse can tell that code was edited."""

import functools
import hashlib
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from actors.hooks.wrapper import with_inner_hooks

MAX_FILES = 200

_OURS = Path(__file__).parents[2]
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), f"{_OURS / 'actors'}/", f"{_OURS / 'protocol'}/", "<")


def source_digests(hooks: Iterable[object], reference: str | None) -> dict[str, str]:
    """By file name: the files that define `hooks`, and those of the user's that they import. It blocks.

    A hook of ours lists what it holds of the user's, as functions, classes or paths, in `user_code`.
    """
    pending = [inner for hook in hooks for inner in with_inner_hooks(hook)]
    if reference and ".py" in reference:
        pending.append(Path(reference.rpartition(".py")[0] + ".py"))
    paths: set[Path] = set()
    while pending and len(paths) < MAX_FILES:
        if isinstance(item := pending.pop(), Path):
            paths.add(item)
        elif isinstance(item, functools.partial):
            pending.append(item.func)
        elif (module := _users_module(item)) is None:
            pending += getattr(item, "user_code", ()) if _is_ours(item) else ()
        elif (path := Path(str(module.__file__))) not in paths:
            paths.add(path)
            pending += [value for value in list(vars(module).values()) if _users_module(value)]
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
