"""A hook's optional methods, and hooks that wrap other hooks.

A wrapper forwards none of the optional methods. It lists its `inner_hooks`, and the functions here visit
them, so that no wrapper can forget a method.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, Protocol, runtime_checkable

from actors.hooks.calling import as_async
from actors.hooks.validation import as_decision
from protocol.context import EpisodeContext, RuntimeResources
from protocol.errors import ConfigError
from protocol.interfaces import Decision, EnvFactory, Turn, without_target
from protocol.records import Task
from protocol.sandboxes import SandboxOptions, SandboxSpec

_SCALARS = (str, int, float, bool, type(None))


@runtime_checkable
class PreparesRun(Protocol):
    """A hook that sets something up for each run, such as worker processes."""

    async def prepare_run(self, resources: RuntimeResources) -> None:
        """Called before the first episode, outside any deadline. Raises ConfigError to refuse the run."""

    async def finish_run(self, resources: RuntimeResources) -> None:
        """Called once for each call of `prepare_run`, even one that raised."""


@runtime_checkable
class ChecksTasks(Protocol):
    """A scorer that can tell from a task alone that it could never score it."""

    def check_task(self, task: Task) -> object:
        """Raises ValueError for such a task."""


@runtime_checkable
class HasLimitedCapacity(Protocol):
    """An environment factory that can have only so many environments open, as a server can."""

    def acquire_capacity(self, context: EpisodeContext) -> AbstractAsyncContextManager[EnvFactory]:
        """Waits for capacity, holds it for the block, and gives the factory that uses it.

        The episode waits with no deadline and no slot of the env stage. Holding a slot would keep the
        episodes that do have capacity from stepping, and so from ever releasing it.
        """


class Wrapper:
    """The base of a hook that calls other hooks in this process."""

    def __init__(self, *inner_hooks: object) -> None:
        self.inner_hooks = inner_hooks
        self.oracle = any(map(is_oracle, inner_hooks))


class InnerPolicy:
    """Calls a wrapped policy as the engine would: on a thread if it is plain, and without the target."""

    def __init__(self, policy: Callable[..., Any]) -> None:
        if not callable(policy):
            hint = f"; for a built-in one, pass env.baselines[{policy!r}]" if isinstance(policy, str) else ""
            raise ConfigError(f"a policy must be callable, not {policy!r:.80}{hint}")
        self.call = as_async(policy)
        self._is_oracle = is_oracle(policy)

    async def decide(self, turn: Turn) -> Decision:
        if turn.target is not None and not self._is_oracle:  # The wrapper got it for another of its policies.
            turn = without_target(turn)
        return as_decision(await self.call(turn))


def is_oracle(policy: object) -> bool:
    """Whether the policy may see the task's target."""
    return getattr(policy, "oracle", False) is True


def runs_program(policy: object) -> bool:
    """Whether the policy, or one inside it, is an agent that starts a program."""
    return any(getattr(hook, "runs_program", False) is True for hook in _walk(policy))


@runtime_checkable
class UsesSandboxes(Protocol):
    """A scorer or an environment's factory that knows before a run which sandboxes it will ask for."""

    def sandbox_specs(self) -> Sequence[SandboxSpec]: ...


@runtime_checkable
class PlaysInSandbox(Protocol):
    """A policy that has a say in its episode's sandbox."""

    def adapt_sandbox(self, spec: SandboxSpec | None, options: SandboxOptions | None) -> SandboxSpec | None:
        """Takes what the environment asks for and the run's option, if they are given. It is quick."""

    def prepare_for(self, specs: Sequence[SandboxSpec], options: SandboxOptions) -> None:
        """Raises ConfigError if it cannot play in those sandboxes, or with none on the host. It blocks."""


def sandbox_specs(hooks: Sequence[object]) -> list[SandboxSpec]:
    inner = (hook for outer in hooks for hook in with_inner_hooks(outer))
    return [spec for hook in inner if isinstance(hook, UsesSandboxes) for spec in hook.sandbox_specs()]


def with_inner_hooks(hook: object) -> Iterator[object]:
    return _walk(hook, into_other_processes=True)


def played_part_of(factory: object) -> Callable[[Task], Any] | None:
    """For a factory of ours that is known to read only a part of each task: the function that gives it."""
    factory = inspect.unwrap(factory) if callable(factory) else factory
    return getattr(factory.func if isinstance(factory, functools.partial) else factory, "played_part", None)


def plays_rows(factory: object) -> bool:
    """Whether it is a data file's, which does nothing that its description and the task do not say."""
    inner = (hook.func if isinstance(hook, functools.partial) else hook for hook in with_inner_hooks(factory))
    return any(getattr(hook, "plays_rows", False) is True for hook in inner)


def user_settings(factory: object) -> Any:
    """Those of an environment's simulated user, if it has one."""
    return next(
        filter(None, (getattr(hook, "user_settings", None) for hook in with_inner_hooks(factory))), None
    )


def sandbox_players(policy: object) -> list[PlaysInSandbox]:
    return [hook for hook in _walk(policy) if isinstance(hook, PlaysInSandbox)]


async def prepare_hooks(hooks: Sequence[object], resources: RuntimeResources, exits: AsyncExitStack) -> None:
    """Prepares each hook, and the hooks inside it, for a run. Closing `exits` finishes them."""
    for hook in (inner for outer in hooks for inner in _walk(outer)):
        if isinstance(hook, PreparesRun):
            exits.push_async_callback(hook.finish_run, resources)
            await hook.prepare_run(resources)


def task_check(scorer: object) -> Callable[[Task], None]:
    """A function that raises ValueError for a task that `scorer`, or one inside it, could never score."""
    checkers = [hook for hook in with_inner_hooks(scorer) if isinstance(hook, ChecksTasks)]

    def check(task: Task) -> None:
        for checker in checkers:
            checker.check_task(task)

    return check


def describe(hook: Any) -> Any:
    """How `run.json` records a hook: its name, with its `settings` attribute if it has one.

    A resume compares these, so renaming a hook's class or function stops released runs from resuming.
    """
    if hook is None:
        return None
    hook = inspect.unwrap(hook, stop=inspect.isroutine)
    if isinstance(hook, functools.partial):
        given = {**hook.keywords, **{f"argument {n}": value for n, value in enumerate(hook.args, 1)}}
        given = {name: value for name, value in given.items() if isinstance(value, _SCALARS)}
        return {"name": describe(hook.func), **given} if given else describe(hook.func)
    name = getattr(hook, "__name__", type(hook).__name__)
    settings = getattr(hook, "settings", None)
    return {"name": name, **settings} if isinstance(settings, Mapping) else name


def _walk(hook: object, *, into_other_processes: bool = False) -> Iterator[object]:
    """An isolated hook names the hook that its worker process runs as `__wrapped__`."""
    yield hook
    if isinstance(hook, Wrapper):
        for inner in hook.inner_hooks:
            yield from _walk(inner, into_other_processes=into_other_processes)
    elif into_other_processes and (wrapped := getattr(hook, "__wrapped__", None)) is not None:
        yield from _walk(wrapped, into_other_processes=True)
