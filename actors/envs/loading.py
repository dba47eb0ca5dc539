"""From a name, a file or a module to an `Environment`."""

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from actors.envs.arguments import fit_arguments
from actors.envs.built_in import BUILT_IN, built_in_loader
from actors.envs.importing import describe_error, import_reference, names_code
from actors.threads import on_a_thread
from protocol.errors import ActorsError, ConfigError
from protocol.interfaces import Environment
from protocol.records import Task

DEFAULT_NUMBERED_TASKS = 10


class NumberedTasks:
    """The tasks of an environment that brings none: they differ in their number and their seed."""

    def __iter__(self) -> Iterator[Task]:
        return (Task(id=str(number), input=number) for number in itertools.count())


async def load_environment(
    reference: str | os.PathLike[str], args: Mapping[str, Any] | None = None
) -> Environment:
    """Loads a built-in environment by name, or a user's from `file.py`, `file.py:name` or `module:name`.

    The name is a function that takes `args` and returns an `Environment` or an environment class, or is one
    of those itself. Left out, it is `load_environment`, or else the file's only environment class.
    """
    name = os.fspath(reference).strip()
    name = name.lower() if name.lower() in BUILT_IN else name
    try:
        loaded, fitted = await on_a_thread(_load, name, args or {})
        if inspect.isawaitable(loaded):
            loaded = await loaded
    except ActorsError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot load {name}: {describe_error(error)}") from error
    if not isinstance(loaded, Environment) and not callable(loaded):
        raise ConfigError(f"{name} gave {loaded!r:.80}; it must give an Environment or an environment class")
    env = Environment.of(loaded)
    if env.tasks is None:
        env = replace(env, tasks=NumberedTasks(), default_tasks=env.default_tasks or DEFAULT_NUMBERED_TASKS)
    return replace(env, name=env.name or _short(name), args=fitted)


def _load(name: str, args: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    if name in BUILT_IN:
        found: Any = built_in_loader(name)
    elif names_code(name):
        module, found = import_reference(name)
        found = _only_environment(module, name) if found is None else found
    elif Path(f"{name}.py").is_file():
        raise ConfigError(f"there is no environment called {name!r}; for the file, write {name}.py")
    else:
        raise ConfigError(
            f"there is no environment called {name!r}; name one of {', '.join(BUILT_IN)}, "
            "a file.py or a module:factory"
        )

    if isinstance(found, Environment):
        return found, fit_arguments(lambda: None, args, name)
    if not callable(found):
        raise ConfigError(f"{name} is {found!r:.80}; name a function, an environment class or an Environment")
    if not _takes_a_task(found):
        if _is_environment_class(found):
            raise ConfigError(
                f"{found.__name__} is made once for each episode and is handed its task; "
                "begin its constructor with `def __init__(self, task)`"
            )
        fitted = fit_arguments(found, args, name)
        return found(**fitted), fitted
    fitted = fit_arguments(found, args, name, skip=1)
    factory = functools.partial(found, **fitted) if fitted else found
    return replace(Environment.of(found), factory=factory), fitted


def _only_environment(module: ModuleType, name: str) -> Any:
    # A file that imports our own load_environment has not thereby defined one.
    if getattr(module, "load_environment", load_environment) is not load_environment:
        return module.load_environment
    values = vars(module).items()
    found = {key: value for key, value in values if isinstance(value, Environment)} or {
        key: value
        for key, value in values
        if _is_environment_class(value) and value.__module__ == module.__name__
    }
    if len(found) == 1:
        return found.popitem()[1]
    if found:
        raise ConfigError(
            f"{name} has several environments; choose one of {', '.join(f'{name}:{k}' for k in found)}"
        )
    raise ConfigError(
        f"{name} has no load_environment() function and no class with reset() and step(); add one"
    )


def _is_environment_class(value: Any) -> bool:
    return isinstance(value, type) and hasattr(value, "reset") and hasattr(value, "step")


def _takes_a_task(function: Callable[..., Any]) -> bool:
    first = next(iter(inspect.signature(function).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return False
    named, required = first.name == "task", first.default is first.empty
    # A loader's `task="addition"` is an argument, and so is a constructor's `size=3`.
    return (named or required) if _is_environment_class(function) else (named and required)


def _short(name: str) -> str:
    """A file goes by its own name, so that a run can be resumed from another working directory."""
    return Path(name).name if ".py" in name else name
