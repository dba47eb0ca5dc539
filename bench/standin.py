"""A stand-in for a model server, in a process of its own and as cheap as it can be made.

python -m bench.standin DELAY    prints its port; a GET gives its call count and CPU seconds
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

REPLY = ("I have thought about it, and this is the move that I would like to make next. " * 3)[:200]
_COMPLETION = {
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

    def __init__(self, delay: float) -> None:
        self.calls = 0
        self._delay = delay
        self._reply = response(_COMPLETION)

    def answer(self, head: bytes, body: bytes, transport: asyncio.Transport) -> None:
        self.calls += 1
        self.send(transport, self._reply)

    def send(self, transport: asyncio.Transport, reply: bytes) -> None:
        if self._delay:
            asyncio.get_running_loop().call_later(self._delay, _write_if_open, transport, reply)
        else:
            transport.write(reply)

    def statistics(self) -> dict[str, float]:
        return {"calls": self.calls, "cpu": time.process_time()}


def _write_if_open(transport: asyncio.Transport, reply: bytes) -> None:
    if not transport.is_closing():
        transport.write(reply)


class _Connection(asyncio.Protocol):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, complete, body = self._received.partition(b"\r\n\r\n")
        length = _LENGTH.search(head)
        if not complete or (length and len(body) < int(length[1])):
            return
        self._received = b""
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
