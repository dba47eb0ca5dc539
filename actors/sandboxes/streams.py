"""Descriptors that lead into a sandbox. They belong to no event loop, so a hook on a thread may use them."""

import os
import socket
import tempfile
from collections.abc import Callable
from typing import IO

import anyio

_CHUNK = 2**18


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Our end, which does not block, and the end for another process."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    return ours, theirs


async def receive(stream: socket.socket) -> bytes:
    """The next bytes. Empty at the end."""
    while True:
        await anyio.wait_readable(stream)
        try:
            return stream.recv(_CHUNK)
        except BlockingIOError:
            continue
        except ConnectionError:
            return b""


async def receive_all(stream: socket.socket, take: Callable[[bytes], object] = len) -> None:
    while chunk := await receive(stream):
        take(chunk)


async def send_all(stream: socket.socket, content: bytes) -> None:
    rest = memoryview(content)
    while rest:
        try:
            rest = rest[stream.send(rest) :]
        except BlockingIOError:
            await anyio.wait_writable(stream)


def unnamed_file(content: bytes = b"") -> IO[bytes]:
    """A file that holds `content`, and is gone once it is closed."""
    if hasattr(os, "memfd_create"):
        file: IO[bytes] = os.fdopen(os.memfd_create("episode-actors"), "w+b")
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it.
    file.write(content)
    file.seek(0)
    return file
