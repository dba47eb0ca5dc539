"""`load_environment`: resolving a name, a path, a module or a remote reference to an `Environment`."""

import functools
import inspect
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from actors.envs import adapters, datasets, freesolo, openenv
from actors.envs.arguments import bind_arguments
from actors.envs.built_in import BUILT_IN, built_in_loader
from actors.envs.datasets.sources import absolute_reference
from actors.envs.lfs import pointer_warning
from actors.envs.remote.github import GitHub, fetch, known_commit
from actors.envs.remote.references import ENTRY_FILE, Reference, parse_reference
from actors.hooks.threads import run_in_thread
from actors.paths import expanded
from actors.usercode.importing import describe_error, import_reference, names_code, names_module
from actors.usercode.plugins import plugin_reference
from protocol.errors import ActorsError, ConfigError
from protocol.interfaces import Environment
from protocol.logs import LOADING_LOG, log
from protocol.records import Task

DEFAULT_NUMBERED_TASKS = 10

Loaded = tuple[Any, dict[str, Any]]
"""A loader's result, and the arguments to record in `run.json`."""


class NumberedTasks:
    """Endless tasks for an environment that has none of its own. They differ only in number and seed."""

    def __iter__(self) -> Iterator[Task]:
        return (Task(id=str(number), input=number) for number in itertools.count())


async def load_environment(
    reference: str | os.PathLike[str] | Iterable[Any],
    args: Mapping[str, Any] | None = None,
    *,
    trust: bool = False,
    pin: str | None = None,
    resume: str | os.PathLike[str] | None = None,
    github: GitHub | None = None,
) -> Environment:
    """Loads an environment from a name, data, Python code, another library or GitHub.

    Loading runs the environment's code, with your rights and no sandbox.

    Args:
        reference: What to load: a built-in or plugin name such as `sokoban`, a data file, a folder, a
            glob, `hf:DATASET`, `file.py[:name]`, `module[:name]`, an adapter such as `gym:ID`,
            `harbor:FOLDER` or `openenv:URL`, or `github:OWNER/REPO[@REF][:PATH]`. `name` is an `Environment`,
            an environment class, or a function that takes `args` and returns one. By default it is
            `load_environment`, or else the file's only environment. Or the rows themselves, as a list of
            dicts, a pandas `DataFrame` or a Hugging Face `Dataset`.
        args: Keyword arguments for the loader, as `-a KEY=VALUE` gives them. They are converted to the
            loader's annotated types.
        trust: Allows remote code to be fetched and run.
        pin: The full hash of the commit to load a remote reference from. By default, the commit that its
            branch or tag points to now.
        resume: A run directory. If it holds a run, a remote reference is loaded from that run's commit.
        github: The API address, hub, cache and timeout for remote references.

    Returns:
        The environment, ready for `run_episodes`. If it has no tasks of its own, it is given numbered ones.

    Raises:
        ConfigError: The reference or an argument is invalid, the code failed to load, or it is remote and
            `trust` is not set.
        GitHubUnavailable: A fetch failed in a way that may be temporary.

    Example:
        ```python
        from actors import load_environment, run_episodes

        env = await load_environment("sokoban", {"difficulty": "ultra_easy"})
        result = await run_episodes(env=env, policy="solver", max_tasks=2)
        assert result.summary.success.mean == 1
        ```
    """
    if not isinstance(reference, str | os.PathLike):
        if pin is not None:
            raise ConfigError("rows have no commit to pin; leave the pin out")
        return await _load_local(functools.partial(_from_data, reference, args or {}), "the rows")
    name = os.fspath(reference).strip()
    name = name.lower() if name.lower() in BUILT_IN else name
    github = github or GitHub()
    remote = None if isinstance(reference, os.PathLike) else remote_reference(name, github)
    if remote is None:
        if pin is not None:
            raise ConfigError(f"{name} is local, so it has no commit to pin; leave the pin out")
        env = await _load_local(functools.partial(_load, name, args or {}), name)
        return replace(env, name=env.name or _recorded_name(name), reference=_absolute_reference(name))

    commit = known_commit(remote, pin, resume)
    if trust is not True:
        raise ConfigError(f"{warning_about(remote)} If you trust it, pass --trust (trust=True)")
    entry_file, commit, lease = await fetch(github, remote, commit)
    if warning := await run_in_thread(pointer_warning, lease.tree):
        log(logging.WARNING, "lfs_pointers", logger=LOADING_LOG, reference=str(remote), problem=warning)
    env = await _load_local(functools.partial(_load, str(entry_file), args or {}), str(remote))
    factory = functools.partial(env.factory)
    vars(factory)["lease"] = lease  # The lease keeps the files in the cache while the factory lives.
    return replace(env, factory=factory, name=str(remote), commit=commit, reference=str(remote))


def remote_reference(name: str, github: GitHub) -> Reference | None:
    """Parses `name` as a remote reference, or returns None. A local match goes before a hub slug."""
    is_adapted = adapters.has_prefix(name) or openenv.names_server(name)  # These may hold any URL.
    remote = None if is_adapted else parse_reference(name, github.hub)
    return None if remote and remote.slug and _find_loader(name) else remote


def names_data(name: str) -> bool:
    """Whether `load_environment` would read `name` as rows, and run no code."""
    if (load := _find_loader(name)) is not _from_folder:
        return load is _from_data
    is_package = (expanded(name) / "__init__.py").is_file() and name.isidentifier()
    return not is_package and not (expanded(name) / ENTRY_FILE).is_file()


def warning_about(remote: Reference) -> str:
    """The warning that a user sees before trusting remote code."""
    taken_as = f"There is no local path {remote.slug}, so it is taken as a hub slug. " if remote.slug else ""
    return f"{taken_as}{remote} is remote code, which would run with your rights and no sandbox."


async def _load_local(load: Callable[[], Loaded], shown: str) -> Environment:
    """Calls `load` on a thread. `shown` names what it loads in error messages."""
    try:
        loaded, bound = await run_in_thread(load)
        if inspect.isawaitable(loaded):
            loaded = await loaded
    except ActorsError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot load {shown}: {describe_error(error)}") from error
    if not isinstance(loaded, Environment) and not callable(loaded):
        raise ConfigError(f"{shown} gave {loaded!r:.80}; it must give an Environment or an environment class")
    env = Environment.of(loaded)
    if env.tasks is None:
        env = replace(env, tasks=NumberedTasks(), default_tasks=env.default_tasks or DEFAULT_NUMBERED_TASKS)
    return replace(env, args=bound)


def _load(name: str, args: Mapping[str, Any]) -> Loaded:
    if load := _find_loader(name):
        return load(name, args)
    if Path(f"{name}.py").is_file():
        raise ConfigError(f"there is no environment called {name!r}; for the file, write {name}.py")
    if names_module(name):
        return _from_code(name, args)
    raise ConfigError(
        f"there is no environment called {name!r}; name one of {', '.join(BUILT_IN)}, "
        "a plugin (see `episodes list`), a data file, hf:DATASET, a file.py, a folder, a module:factory, "
        f"another library's ({' '.join(adapters.ADAPTERS)} openenv:) or github:OWNER/REPO"
    )


def _find_loader(name: str) -> Callable[[str, Mapping[str, Any]], Loaded] | None:
    """Returns the function that loads this kind of local reference. The first match wins."""
    kinds: list[tuple[Callable[[str], bool], Callable[[str, Mapping[str, Any]], Loaded]]] = [
        (BUILT_IN.__contains__, lambda name, args: _call(built_in_loader(name), name, args)),
        (adapters.has_prefix, adapters.load),
        (openenv.names_server, _from_openenv),
        (lambda name: bool(plugin_reference("environment", name)), _from_plugin),
        (lambda name: os.path.isdir(expanded(name)), _from_folder),  # noqa: PTH112 - it never raises.
        (datasets.is_data_file, _from_data),
        (names_code, _from_code),
    ]
    return next((load for matches, load in kinds if matches(name)), None)


def _from_openenv(name: str, args: Mapping[str, Any]) -> Loaded:
    return _call(functools.partial(openenv.load_environment, name), "an OpenEnv server", args)


def _from_plugin(name: str, args: Mapping[str, Any]) -> Loaded:
    return _from_code(str(plugin_reference("environment", name)), args)


def _from_folder(name: str, args: Mapping[str, Any]) -> Loaded:
    if (expanded(name) / ENTRY_FILE).is_file():
        return _from_code(str(Path(name, ENTRY_FILE)), args)
    if (expanded(name) / "__init__.py").is_file() and name.isidentifier():
        return _from_code(name, args)
    return _from_data(name, args)


def _from_data(source: Any, args: Mapping[str, Any]) -> Loaded:
    shown = source if isinstance(source, str) else "an environment of rows"
    return _call(functools.partial(datasets.load_environment, source), shown, args)


def _from_code(name: str, args: Mapping[str, Any]) -> Loaded:
    module, found = import_reference(name)
    found = _default_entry_point(module, name) if found is None else found
    is_file = ".py:" in name or name.endswith(".py")
    base = Path(module.__file__ or "").parent if is_file else Path.cwd()
    if not (_is_loader(found) and freesolo.is_used_by(found)):
        loaded, bound = _call(found, name, args)
        if not freesolo.is_environment(loaded):
            return loaded, bound
    return freesolo.load(found, name, args, base)


def _call(found: Any, name: str, args: Mapping[str, Any]) -> Loaded:
    """Calls a loader with `args`, or binds `args` to a factory."""
    if isinstance(found, Environment):
        return found, bind_arguments(lambda: None, args, name)
    if not callable(found):
        raise ConfigError(f"{name} is {found!r:.80}; name a function, an environment class or an Environment")
    if not _takes_a_task(found):
        if _is_environment_class(found):
            raise ConfigError(
                f"{found.__name__} is made once for each episode and is handed its task; "
                "begin its constructor with `def __init__(self, task)`"
            )
        bound = bind_arguments(found, args, name)
        return found(**bound), bound
    bound = bind_arguments(found, args, name, skip=1)
    factory = functools.partial(found, **bound) if bound else found
    return replace(Environment.of(found), factory=factory), bound


def _default_entry_point(module: ModuleType, name: str) -> Any:
    """Finds what to load from a module when the reference has no `:name`."""
    # Importing our own `load_environment` does not count as defining one.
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


def _is_loader(value: Any) -> bool:
    return callable(value) and not _is_environment_class(value) and not _takes_a_task(value)


def _takes_a_task(function: Callable[..., Any]) -> bool:
    """Whether `function` is a factory, which takes a task, and not a loader, which takes arguments."""
    first = next(iter(inspect.signature(function).parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return False
    named, required = first.name == "task", first.default is first.empty
    # A loader's `task="addition"` is an argument, and so is a constructor's `size=3`.
    return (named or required) if _is_environment_class(function) else (named and required)


def _absolute_reference(name: str) -> str:
    """Makes a path absolute, so that the reference can be loaded again from any working directory."""
    if names_data(name):
        return absolute_reference(name)
    if name.lower().startswith(adapters.HARBOR):
        return f"{adapters.HARBOR}{expanded(name[len(adapters.HARBOR) :].strip()).absolute()}"
    location = name.rpartition(".py:")[0] + ".py" if ".py:" in name else name
    is_path = name not in BUILT_IN and os.path.exists(expanded(location))  # noqa: PTH110 - it never raises.
    is_package = name.isidentifier() and not (expanded(name) / ENTRY_FILE).is_file()
    return (
        f"{expanded(location).absolute()}{name.removeprefix(location)}"
        if is_path and not is_package
        else name
    )


def _recorded_name(name: str) -> str:
    """The name that a run records. It has no parent folders, so the run can resume from another directory."""
    path = expanded(name)
    if name not in BUILT_IN and (path.name == ENTRY_FILE or path.is_dir()):
        return (path if path.is_dir() else path.parent).resolve().name or name
    return path.name if ".py" in name else name
