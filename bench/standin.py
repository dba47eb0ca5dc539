"""A stand-in for a model server, in a process of its own and as cheap as it can be made.

python -m bench.standin DELAY    prints its port; a GET gives its counts of calls and bytes, and CPU seconds
"""

import asyncio
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import orjson

from actors.engine.runtime import block_on
from bench.harness import allow_many_sockets
from bench.workload import REPLY

COMPLETION = {
    "id": "chatcmpl-0",
    "object": "chat.completion",
    "created": 0,
    "model": "stand-in",
    "choices": [{"index": 0, "message": {"role": "assistant", "content": REPLY}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 400, "completion_tokens": 50, "total_tokens": 450},
}
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def response(content: object, status: int = 200, headers: bytes = b"") -> bytes:
    body = orjson.dumps(content)
    head = b"HTTP/1.1 %d -\r\nContent-Type: application/json\r\nContent-Length: %d\r\n" % (status, len(body))
    return head + headers + b"\r\n" + body


class Model:
    """Answers every call alike after `delay`. Subclasses misbehave."""

    def __init__(self, delay: float, reply: bytes = response(COMPLETION)) -> None:
        self.calls = self.received_bytes = 0
        self._delay, self._reply = delay, reply

    def answer(self, head: bytes, body: bytes, transport: asyncio.Transport) -> None:
        self.calls += 1
        self.send(transport, self._reply)

    def send(self, transport: asyncio.Transport, reply: bytes) -> None:
        if self._delay:
            asyncio.get_running_loop().call_later(self._delay, _write_if_open, transport, reply)
        else:
            transport.write(reply)

    def statistics(self) -> dict[str, float]:
        return {"calls": self.calls, "bytes": self.received_bytes, "cpu": time.process_time()}


def _write_if_open(transport: asyncio.Transport, reply: bytes) -> None:
    if not transport.is_closing():
        transport.write(reply)


class _Connection(asyncio.Protocol):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._head = b""
        self._body: list[bytes] | None = None
        self._missing = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._body is None:
            self._head, complete, data = (self._head + data).partition(b"\r\n\r\n")
            if not complete:
                return
            self._body, self._missing = [], int(length[1]) if (length := _LENGTH.search(self._head)) else 0
        self._body.append(data)
        self._missing -= len(data)
        if self._missing > 0:
            return
        head, body, self._head, self._body = self._head, b"".join(self._body), b"", None
        self._model.received_bytes += len(body)
        if head.startswith(b"GET"):
            self._transport.write(response(self._model.statistics()))
        else:
            self._model.answer(head, body, self._transport)


def serve(model: Model) -> None:
    """Serves until stdin closes, so that it cannot outlive the benchmark."""

    async def main() -> None:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: _Connection(model), "127.0.0.1", 0, backlog=8192)
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)
        server.close()

    allow_many_sockets()
    block_on(main)


@contextmanager
def stand_in(*args: object, module: str = "bench.standin") -> Iterator[str]:
    """Starts the server and gives its base URL."""
    command = [sys.executable, "-m", module, *map(str, args)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout is not None
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.kill()


def statistics(base_url: str) -> dict[str, float]:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(base_url, timeout=30) as reply:
        return cast(dict[str, float], orjson.loads(reply.read()))


if __name__ == "__main__":
    serve(Model(float(sys.argv[1])))
