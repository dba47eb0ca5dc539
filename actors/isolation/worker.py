"""The far side: a template process that loads a hook once, and the workers that it forks.

A fork takes milliseconds and shares the template's memory, so every episode in play can have a worker.
"""

import asyncio
import contextvars
import inspect
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

from actors.isolation.shipping import ship
from protocol.errors import ContractError, explain
from protocol.site import Shared, Site, current_site


class _Stop(BaseException):
    """SIGTERM, raised so that the environment can still be closed."""


def serve_as_template(descriptor: int) -> None:
    control, workers = Connection(descriptor), set[int]()
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    watcher = threading.Thread(target=_die_with_parent, args=(lifeline, workers))
    watcher.start()
    with suppress(EOFError, OSError):
        shipped = control.recv_bytes()
        try:
            hook = pickle.loads(shipped)
        except BaseException as error:
            control.send(explain(error))
        else:
            control.send(None)
            _fork_on_request(control, hook, workers)
    watcher.join()


def _fork_on_request(control: Connection, hook: Any, workers: set[int]) -> NoReturn:
    while True:
        if (pid := control.recv()) is not None:
            _kill_group(pid)  # Not yet reaped, so the id cannot have gone to another process.
            workers.discard(pid)
            control.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            continue
        descriptor = recv_handle(control)
        os.set_inheritable(descriptor, False)
        # The watcher thread holds no lock, as it only waits on a pipe.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            control.close()
            _Worker(hook).serve(Connection(descriptor))
        workers.add(pid)
        os.setpgid(pid, pid)  # A group of its own, so that killing it takes its children too.
        os.close(descriptor)
        control.send(pid)


def _die_with_parent(lifeline: int, workers: set[int]) -> None:
    os.read(lifeline, 1)  # The parent never writes: this returns when it lets go or dies.
    for pid in [*workers, os.getpid()]:
        _kill_group(pid)


def _kill_group(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _raise_stop(*_: object) -> None:
    raise _Stop


class _Worker:
    def __init__(self, hook: Any) -> None:
        self._hook = hook
        self._env: Any = None
        self._runner = asyncio.Runner()

    def serve(self, connection: Connection) -> NoReturn:
        try:
            signal.signal(signal.SIGTERM, _raise_stop)
            with suppress(_Stop, EOFError, OSError):
                while True:
                    connection.send_bytes(self._answer(connection.recv_bytes()))
            self._call("close")
        finally:
            _flush()
            os._exit(0)

    def _answer(self, request: bytes) -> bytes:
        """The result, the exception, and the model calls that were made on the way."""
        site = Site("", "", Shared(lends=False))
        current_site.set(site)
        try:
            method, *args = pickle.loads(request)
            result = self._call(method, *args)
            try:
                return ship((result, None, site.calls))
            except Exception as error:
                raise ContractError(f"a result cannot leave its worker process: {error}") from None
        except _Stop:
            raise
        except BaseException as error:
            return ship((None, _portable(error), site.calls))
        finally:
            _flush()

    def _call(self, method: str, *args: Any) -> Any:
        if method == "call":
            return self._finish(self._hook(*args))
        if method == "make":
            self._env = self._finish(self._hook(*args))
            return None
        env = self._env
        if method == "close":
            self._env = None
            return self._finish(env.close()) if hasattr(env, "close") else None
        return self._finish(getattr(env, method)(*args))

    def _finish(self, result: Any) -> Any:
        async def wait() -> Any:
            return await result

        return (
            self._runner.run(wait(), context=contextvars.copy_context())
            if inspect.isawaitable(result)
            else result
        )


def _portable(error: BaseException) -> BaseException:
    """`error` with its traceback as text, or a stand-in if it would not survive the trip."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: BaseException = pickle.loads(ship(error))
    except Exception:
        copy = RuntimeError(explain(error))
    if not isinstance(copy, Exception):
        copy = RuntimeError(f"a hook raised {error!r}")
    copy.add_note(f"In the worker process:\n{trace}")
    return copy


def _flush() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
