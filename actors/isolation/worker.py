"""An isolated hook's side: answering calls, one at a time, in a worker process."""

import asyncio
import contextvars
import inspect
import pickle
import signal
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from actors.hooks.remote import RemoteContext
from actors.hooks.validation import NO_GRADE
from actors.isolation.fork_server import flush_output
from actors.isolation.serializing import serialize
from protocol.context import RuntimeResources, current_episode
from protocol.errors import ContractError, explain


class HookCall(NamedTuple):
    """To a worker: call the hook, or a method of the environment that it made."""

    method: str
    args: tuple[Any, ...]
    run: str
    episode: str
    patience: float


class ContextCall(NamedTuple):
    """From a worker, in the middle of a `HookCall`: call this method of the episode's context."""

    method: str
    args: tuple[Any, ...]


class Outcome(NamedTuple):
    """The answer to either."""

    result: Any
    error: BaseException | None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.result


class _Stop(BaseException):
    """SIGTERM, raised so that the environment can still be closed."""


def serve_hook(hook: Any, connection: Connection) -> None:
    _Worker(hook, connection).serve()


def _raise_stop(*_: object) -> None:
    raise _Stop


class _Worker:
    def __init__(self, hook: Any, connection: Connection) -> None:
        self._hook, self._connection = hook, connection
        self._env: Any = None
        self._runner = asyncio.Runner()
        self._is_in_call = False
        self._lock = threading.Lock()  # The hook may call models from several threads.

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, _raise_stop)
        with suppress(_Stop, EOFError, OSError):
            while True:
                answer = self._answer(self._connection.recv_bytes())
                self._connection.send_bytes(answer)
        self._call("close")

    def _answer(self, message: bytes) -> bytes:
        self._is_in_call = True
        try:
            call: HookCall = pickle.loads(message)
            resources = RuntimeResources(has_event_loop=False)
            current_episode.set(
                RemoteContext(call.run, call.episode, resources, call.patience, invoke=self._invoke)
            )
            result = self._call(call.method, *call.args)
            try:
                return serialize(Outcome(result, None))
            except Exception as error:
                raise ContractError(f"a result cannot leave its worker process: {error}") from None
        except _Stop:
            raise
        except BaseException as error:
            return serialize(Outcome(None, _portable(error)))
        finally:
            with self._lock:
                self._is_in_call = False
            flush_output()

    def _invoke(self, method: str, *args: Any) -> Any:
        with self._lock:
            if not self._is_in_call:
                raise ContractError("an isolated hook may call a model only while the engine is calling it")
            self._connection.send_bytes(serialize(ContextCall(method, args)))
            outcome: Outcome = pickle.loads(self._connection.recv_bytes())
        return outcome.unwrap()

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
        if method == "grade_final_state" and not hasattr(env, method):
            return NO_GRADE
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
    """`error` with its traceback as text, or a RuntimeError if it cannot be pickled."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: BaseException = pickle.loads(serialize(error))
    except Exception:
        copy = RuntimeError(explain(error))
    if not isinstance(copy, Exception):
        copy = RuntimeError(f"a hook raised {error!r}")
    copy.add_note(f"In the worker process:\n{trace}")
    return copy
