"""Choosing a back end, applying what the user allows, and a sandbox's life from start to close."""

import os
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

from actors.hooks.loop import despite_task_cancel
from actors.hooks.shortages import despite_shortages
from actors.hooks.threads import run_in_thread
from actors.sandboxes.base import Sandbox
from actors.sandboxes.containers import ContainerSandbox
from actors.sandboxes.images import Engine
from actors.sandboxes.local import BubblewrapSandbox, NoSandbox
from actors.usercode.importing import import_reference, names_code
from actors.usercode.plugins import plugin_reference
from protocol.context import current_episode, reachable_episode
from protocol.errors import ConfigError, FatalError, SandboxError
from protocol.sandboxes import HOST_VARIABLE, NO_NETWORK, SandboxOptions, SandboxSpec, as_sandbox_options

BACKENDS = ("auto", "bubblewrap", "docker", "podman", "none")

_ENGINES = ("docker", "podman")
_CLOSE_SECONDS = 60.0
_INSTALL_BUBBLEWRAP = "install bubblewrap 0.8 or newer (apt install bubblewrap, or from conda-forge)"
_INSTALL_ENGINE = "install Docker or Podman"

MakeSandbox = Callable[[SandboxSpec], Sandbox]


class Backends:
    """A runtime's resource: the back ends that have been found to work."""

    def __init__(self) -> None:
        self._engines: dict[str, Engine] = {}
        self._others: dict[str, MakeSandbox] = {}
        self._chosen: dict[tuple[str, bool], str] = {}
        self._lock = anyio.Lock(fast_acquire=True)

    async def aclose(self) -> None:
        """It holds nothing open."""

    async def prepare_run(self, options: SandboxOptions, specs: Sequence[SandboxSpec]) -> None:
        """Raises ConfigError unless a sandbox can be made for each of `specs`."""
        if options.backend not in BACKENDS:
            await self._prepare(options.backend)
        for engine in self._engines.values():
            engine.forget_images()
        sandboxes = [await self.make(spec, options) for spec in specs]
        # Among several tasks, one that lacks its image fails alone, and before any model call.
        if (
            sandboxes
            and isinstance(last := sandboxes[-1], ContainerSandbox)
            and specs.count(specs[-1]) == len(specs)
        ):
            await last.require_image()

    async def make(self, spec: SandboxSpec, options: SandboxOptions) -> Sandbox:
        """A sandbox that has not been started. Raises ConfigError if there can be none."""
        if options.backend == "none" and spec.workdir is not None:
            raise ConfigError(f"with --sandbox none, {spec.workdir} would be the host's own; use a sandbox")
        changes: dict[str, Any] = options.sizes() | ({} if spec.has_image else {"image": options.image})
        variables = with_host_variables(spec.env, options.variables)
        spec = replace(spec, network=spec.network and options.network, env=variables, **changes)
        if (key := (options.backend, spec.has_image)) not in self._chosen:
            async with self._lock:
                self._chosen[key] = self._chosen.get(key) or await self._choose(options.backend, spec)
        if (name := self._chosen[key]) in self._engines:
            return ContainerSandbox(spec, self._engines[name], may_fetch=options.network)
        return self._others[name](spec)

    async def _choose(self, backend: str, spec: SandboxSpec) -> str:
        image = spec.image or spec.dockerfile
        if image and backend in ("bubblewrap", "none"):
            raise ConfigError(f"--sandbox {backend} cannot run the image {image}; use docker or podman")
        local = ("bubblewrap",) if sys.platform == "linux" and not image else ()
        problems = []
        for name in (*local, *_ENGINES) if backend == "auto" else (backend,):
            try:
                await self._prepare(name)
            except SandboxError as error:
                problems.append(str(error))
            else:
                return name
        if backend != "auto":
            raise ConfigError(problems[0])
        remedy = f"{_INSTALL_BUBBLEWRAP}, or {_INSTALL_ENGINE}" if local else _INSTALL_ENGINE
        remedy += (
            f", which the image {image} needs" if image else ". --sandbox none runs the code with your rights"
        )
        raise ConfigError(
            f"there is no sandbox here ({'; '.join(each.partition('; ')[0] for each in problems)}); {remedy}"
        )

    async def _prepare(self, name: str) -> None:
        if name in self._engines or name in self._others:
            return
        if name in _ENGINES:
            if not shutil.which(name):
                raise SandboxError(f"{name} is not on PATH; {_INSTALL_ENGINE}")
            await (engine := Engine(name)).prepare()
            self._engines[name] = engine
        elif name == "bubblewrap":
            await _try_bubblewrap()
            self._others[name] = BubblewrapSandbox
        else:
            self._others[name] = NoSandbox if name == "none" else await run_in_thread(_import_backend, name)


async def _try_bubblewrap() -> None:
    if not shutil.which("bwrap"):
        raise SandboxError(f"bwrap is not on PATH; {_INSTALL_BUBBLEWRAP}")
    sandbox = BubblewrapSandbox(SandboxSpec())
    try:
        await sandbox.start()
    except SandboxError as error:
        remedy = "it needs version 0.8, and unprivileged user namespaces, which AppArmor or Docker may forbid"
        raise SandboxError(f"bubblewrap does not work, as {error}; {remedy}") from None
    finally:
        await sandbox.close()


def _import_backend(name: str) -> MakeSandbox:
    if not (reference := name if names_code(name) else plugin_reference("sandbox", name)):
        raise ConfigError(
            f"there is no sandbox called {name!r}; use {', '.join(BACKENDS)} or a plugin's name"
        )
    kind = import_reference(reference)[1]
    if not (isinstance(kind, type) and issubclass(kind, Sandbox)):
        raise ConfigError(f"{reference} must name a subclass of Sandbox")
    return kind


def with_host_variables(variables: Mapping[str, str], allowed: Sequence[str]) -> dict[str, str]:
    """Fills in each value that asks for one of the host's variables. Raises ConfigError if it cannot be."""

    def filled(value: str) -> str:
        if not (asked := HOST_VARIABLE.fullmatch(value)):
            return value
        name, default = asked.groups()
        if (found := os.environ.get(name, default) if name in allowed else default) is None:
            remedy = "set it" if name in allowed else f"if you trust the task, pass --sandbox-env {name}"
            raise ConfigError(f"a task asks for the host's variable {name}; {remedy}")
        return found

    return {name: filled(value) for name, value in variables.items()}


@asynccontextmanager
async def open_sandbox(
    spec: SandboxSpec | None = None, options: SandboxOptions | str | None = None
) -> AsyncIterator[Sandbox]:
    """Starts a new sandbox for an `async with` block, as a scorer may. Leaving the block removes it.

    Args:
        spec: The sandbox that is wanted. By default `SandboxSpec()`.
        options: The back end, and what is allowed. In a run it is the run's `sandbox`, and otherwise `auto`.

    Raises:
        ConfigError: There is no back end for it. In a run, that stops the run.
        SandboxError: It did not start, or it broke during the block.

    Example:
        ```py
        async with open_sandbox() as sandbox:
            await sandbox.write("hello.py", "print('Hello')")
            print((await sandbox.run("python3 hello.py")).stdout)
        ```
    """
    spec, context = spec or SandboxSpec(), reachable_episode()
    options = as_sandbox_options(options) or (context.sandbox_options() if context else SandboxOptions())
    is_shared = context is not None and context.resources.on_runtime_thread
    backends = context.resources.get(Backends) if context and is_shared else Backends()
    sandbox: Sandbox | None = None

    async def start() -> None:
        nonlocal sandbox
        if sandbox is not None:  # Its start met a shortage.
            await sandbox.close()
        try:
            sandbox = await backends.make(spec, options)
        except ConfigError as error:
            raise (FatalError(str(error)) if context else error) from None
        await sandbox.start()

    try:
        await (context.start_sandbox(partial(despite_shortages, start)) if context else start())
        assert sandbox is not None
        if context and spec.network and not options.network:
            context.add_note(f"{NO_NETWORK}; if it needs that, pass --sandbox-network")
        yield sandbox
        sandbox.require_unbroken()
    finally:
        if sandbox is not None:
            sandbox.mark_closed()
            with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
                await despite_task_cancel(sandbox.close)


def current_sandbox() -> Sandbox:
    """Returns the sandbox of the episode that a tool, an environment or a policy is running for.

    Raises:
        SandboxError: The episode has none, because its `Environment` names no `sandbox`.

    Example:
        ```python
        from actors import current_sandbox


        async def count_lines(path: str) -> str:
            '''Counts the lines of a file.'''
            return (await current_sandbox().run(["wc", "-l", path])).stdout
        ```
    """
    context = current_episode.get()
    if context is None or not isinstance(context.sandbox, Sandbox):
        raise SandboxError("this episode has no sandbox; give its Environment sandbox=SandboxSpec()")
    return context.sandbox
