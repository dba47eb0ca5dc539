"""Letting the programs in a sandbox reach one port of the host's loopback, and nothing else."""

import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from anyio.abc import SocketStream, TaskGroup

from actors.hooks.calling import as_exception
from actors.sandboxes import relay
from actors.sandboxes.base import Sandbox
from actors.sandboxes.streams import receive, send_all, socket_pair
from protocol.errors import SandboxError

MAX_CONNECTIONS = 256

_ANY_PYTHON = (
    'for p in python3 "$0"; do command -v "$p" >/dev/null && exec "$p" -I -S -c "$@" 2>/dev/null; done'
)
_GONE = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


@asynccontextmanager
async def forwarding(sandbox: Sandbox, port: int) -> AsyncIterator[None]:
    """During the block, that port of the sandbox's 127.0.0.1 leads to the same port of the host's."""
    if sandbox.shares_loopback:
        yield
        return
    ours, theirs = socket_pair()
    with ours:
        with theirs:
            source = await anyio.Path(relay.__file__).read_text(encoding="utf-8")
            await sandbox.attach(["sh", "-c", _ANY_PYTHON, sys.executable, source, str(port)], theirs)
        forwarder = _Forwarder(ours, port)
        if await forwarder.next_frame() != (0, b""):
            raise SandboxError(
                "a program needs Python in its sandbox to reach the gateway; add python3 to the image"
            )
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(forwarder.serve, tasks)
                yield
                tasks.cancel_scope.cancel()
        except BaseExceptionGroup as errors:
            raise as_exception(errors) from None


class _Forwarder:
    """The host's end of `relay`. Anything in the sandbox may have written the frames."""

    def __init__(self, stream: socket.socket, port: int) -> None:
        self._stream, self._port = stream, port
        self._pending = bytearray()
        self._connections: dict[int, SocketStream] = {}
        self._sending = anyio.Lock(fast_acquire=True)

    async def next_frame(self) -> tuple[int, bytes] | None:
        pending, start = self._pending, relay.HEADER.size
        while True:
            number, size = relay.HEADER.unpack_from(pending) if len(pending) >= start else (0, 0)
            if size > relay.MAX_FRAME:
                return None
            if len(pending) >= start + size:
                content = bytes(pending[start : start + size])
                del pending[: start + size]
                return number, content
            if not (chunk := await receive(self._stream)):
                return None
            pending += chunk

    async def serve(self, tasks: TaskGroup) -> None:
        while frame := await self.next_frame():
            number, content = frame
            with suppress(*_GONE):
                if number in self._connections and not content:
                    await self._connections[number].aclose()
                elif number in self._connections:
                    await self._connections[number].send(content)
                elif content and len(self._connections) < MAX_CONNECTIONS:
                    self._connections[number] = connection = await anyio.connect_tcp("127.0.0.1", self._port)
                    tasks.start_soon(self._carry_back, number, connection)
                    await connection.send(content)
                elif content:
                    await self._send(number, b"")

    async def _carry_back(self, number: int, connection: SocketStream) -> None:
        try:
            with suppress(*_GONE, anyio.EndOfStream):
                while True:
                    await self._send(number, await connection.receive(relay.MAX_FRAME))
            with suppress(OSError):
                await self._send(number, b"")
        finally:
            del self._connections[number]
            await anyio.aclose_forcefully(connection)

    async def _send(self, number: int, content: bytes) -> None:
        async with self._sending:
            await send_all(self._stream, relay.HEADER.pack(number, len(content)) + content)
