"""HTTP as servers really speak it, byte by byte."""

import asyncio
import gzip
import json
import re
from contextlib import asynccontextmanager

import pytest

from actors import ChatModel, ModelError
from tests.standin import completion

pytestmark = pytest.mark.anyio
BODY = json.dumps(completion("fine")).encode()
OK = b"HTTP/1.1 200 OK\r\n"
HELLO = [{"role": "user", "content": "héllo"}]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def sized(body, *headers):
    return (
        OK
        + b"".join(header + b"\r\n" for header in headers)
        + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    )


@asynccontextmanager
async def speaking(reply, *, then_close):
    """Gives its URL, and for each connection the requests that came on it."""
    connections, handlers = [], []

    async def serve(reader, writer):
        connections.append(requests := [])
        handlers.append(asyncio.current_task())
        try:
            while not (requests and then_close):
                head = await reader.readuntil(b"\r\n\r\n")
                requests.append((head, await reader.readexactly(int(re.search(rb"Length: (\d+)", head)[1]))))
                writer.write(reply)
        except (asyncio.IncompleteReadError, OSError):
            pass
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1?v=a%20b", connections
        await asyncio.gather(*handlers)


@pytest.mark.parametrize(
    ("reply", "reusable"),
    [
        (sized(BODY), True),
        (sized(gzip.compress(BODY), b"Content-Encoding: gzip"), True),
        (
            OK
            + b"Transfer-Encoding: chunked\r\n\r\n5\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n"
            % (BODY[:5], len(BODY) - 5, BODY[5:]),
            True,
        ),
        (b"HTTP/1.1 102 Processing\r\n\r\n" + sized(BODY), True),
        (sized(BODY, b"Connection: close"), False),
        (b"HTTP/1.0 200 OK\r\n\r\n" + BODY, False),
    ],
    ids=["sized", "gzip", "chunked", "interim", "close", "until the end"],
)
async def test_each_way_of_sending_a_reply_is_read_and_its_connection_reused_if_it_may_be(reply, reusable):
    async with (
        speaking(reply, then_close=not reusable) as (url, connections),
        ChatModel("m", base_url=url, retries=0) as model,
    ):
        assert [(await model.complete(HELLO)).text for _ in range(2)] == ["fine", "fine"]
    assert list(map(len, connections)) == ([2] if reusable else [1, 1])
    head, body = connections[0][0]
    assert head.startswith(b"POST /v1/chat/completions?v=a%20b HTTP/1.1\r\nHost: 127.0.0.1:")
    assert (head.count(b"Content-Length"), head.count(b"Content-Type"), json.loads(body)["messages"]) == (
        1,
        1,
        HELLO,
    )


@pytest.mark.parametrize(
    "reply",
    [b"", b"not HTTP at all\r\n\r\n", sized(BODY)[:-9], sized(BODY, b"Content-Encoding: gzip")],
    ids=["nothing", "nonsense", "cut short", "not gzip"],
)
async def test_a_broken_exchange_is_a_retriable_error(reply):
    async with speaking(reply, then_close=True) as (url, _):
        with pytest.raises(ModelError, match="the connection broke") as failed:
            await ChatModel("m", base_url=url, retries=0).complete(HELLO)
    assert failed.value.retriable
