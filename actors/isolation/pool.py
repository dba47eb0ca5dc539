"""The near side: starting, asking, killing and replacing worker processes."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

import anyio

from actors.isolation.shipping import ship
from actors.threads import Threads
from protocol.errors import ActorsError, ConfigError
from protocol.site import current_site

GRACE_SECONDS = 1.0
"""Between SIGTERM, which lets an environment close, and SIGKILL."""

_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from actors.isolation.worker import serve_as_template; serve_as_template(int(sys.argv[1]))"
)


class WorkerCrashed(ActorsError):
    retriable = True


class _Template:
    """Every method blocks."""

    def __init__(self) -> None:
        self._control, theirs = Pipe()
        with theirs:
            # In a session of its own, Ctrl-C reaches it only through us.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def load(self, shipped: bytes) -> None:
        try:
            self._control.send_bytes(shipped)
            problem = self._control.recv()
        except (EOFError, OSError):
            problem = "the process died"
        if problem is not None:
            self.close()
            raise ConfigError(f"a worker process could not load the hook: {problem}")

    def fork(self) -> tuple[int, Connection]:
        ours, theirs = Pipe()
        with theirs:
            self._control.send(None)
            send_handle(self._control, theirs.fileno(), self._process.pid)
            return self._control.recv(), ours

    def kill(self, pid: int) -> int | None:
        """The worker's exit code, unless the template is gone too."""
        try:
            self._control.send(pid)
            return int(self._control.recv())
        except (EOFError, OSError):
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            return None

    def let_go(self) -> None:
        """Closing its stdin is the same signal that our death would be: it kills its workers and itself."""
        assert self._process.stdin is not None
        self._process.stdin.close()

    def close(self) -> None:
        self.let_go()
        self._process.wait()
        self._control.close()


class Worker:
    def __init__(self, pool: "Pool", template: _Template, pid: int, connection: Connection) -> None:
        self.alive = True
        self._pool, self._template, self._pid, self._connection = pool, template, pid, connection
        self._thread = pool.threads.borrow()

    async def ask(self, method: str, *args: Any) -> Any:
        """Cancelling this, as a deadline does, kills the worker."""
        try:
            answer = await self._thread.call(self._exchange, (method, *args))
        except (EOFError, OSError):
            code = await self.kill()
            how = f"was killed by signal {-code}" if code and code < 0 else f"exited with code {code}"
            raise WorkerCrashed(f"the worker process {how}") from None
        except anyio.get_cancelled_exc_class():
            await self.kill()
            raise
        result, error, calls = answer
        if calls and (site := current_site.get()) is not None:
            site.adopt(calls)
        if error is not None:
            raise error
        return result

    def has_died(self) -> bool:
        return self._connection.poll()  # An idle worker says nothing, so this can only be its end.

    async def kill(self) -> int | None:
        self.alive = False
        with anyio.CancelScope(shield=True):
            if self._thread.abandoned and self._template.alive:
                os.kill(self._pid, signal.SIGTERM)
                with anyio.move_on_after(GRACE_SECONDS):
                    await self._thread.call(self._await_exit)
            code = await self._pool.control.call(self._template.kill, self._pid)
        self.release()
        return code

    def release(self) -> None:
        self._thread.post(self._connection.close)  # After any read that is still waiting on it.
        self._pool.threads.give_back(self._thread)

    def _exchange(self, request: tuple[Any, ...]) -> Any:
        self._connection.send_bytes(ship(request))
        return pickle.loads(self._connection.recv_bytes())

    def _await_exit(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._connection.recv_bytes()


class Pool:
    """The workers of one hook. It has no size of its own: the runtime's limits bound how many are in use."""

    def __init__(self, shipped: bytes, threads: Threads) -> None:
        self.threads = threads
        self.control = threads.borrow()  # All talk with the template takes its turn on this thread.
        self._shipped = shipped
        self._template: _Template | None = None
        self._idle: list[Worker] = []

    async def start(self) -> _Template:
        return await self.control.call(self._live_template)

    async def borrow(self) -> Worker:
        while self._idle:
            worker = self._idle.pop()
            if not worker.has_died():
                return worker
            await worker.kill()
        template = await self.start()
        with anyio.CancelScope(shield=True):
            pid, connection = await self.control.call(template.fork)
        return Worker(self, template, pid, connection)

    def give_back(self, worker: Worker) -> None:
        if worker.alive:
            self._idle.append(worker)

    async def aclose(self) -> None:
        while self._idle:
            self._idle.pop().release()
        try:
            if self._template is not None:
                self._template.let_go()
                await self.control.call(self._template.close)
        finally:
            self.control.retire()

    def _live_template(self) -> _Template:
        if self._template is None or not self._template.alive:
            if self._template is not None:
                self._template.close()
            self._template = _Template()
            self._template.load(self._shipped)
        return self._template


class Pools:
    """A runtime's pools. Runs with the same hook share one."""

    def __init__(self) -> None:
        self._threads = Threads()
        self._pools: dict[bytes, Pool] = {}

    def of(self, shipped: bytes) -> Pool:
        if shipped not in self._pools:
            self._pools[shipped] = Pool(shipped, self._threads)
        return self._pools[shipped]

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()
        self._threads.close()
