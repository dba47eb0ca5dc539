"""Connections: pooling, cancelling, proxies and certificates."""

import asyncio
import base64
import socket
import ssl
import struct
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
import trustme
from aiohttp import web

from actors import (
    ChatModel,
    ChatPolicy,
    FatalError,
    Limits,
    ModelError,
    RunStopped,
    Runtime,
    open_run,
    run_episodes,
)
from actors.models import transport
from tests.models.games import HELLO, ask, move, play, policy_for, tasks, walk
from tests.standin import completion, stand_in

pytestmark = pytest.mark.anyio


class Hang:
    """Never answers. Says when `count` requests have arrived, and when all have hung up."""

    def __init__(self, count):
        self.to_arrive = self.to_leave = count
        self.arrived, self.left = anyio.Event(), anyio.Event()

    async def __call__(self, body):
        self.to_arrive -= 1
        if not self.to_arrive:
            self.arrived.set()
        try:
            await anyio.sleep_forever()
        finally:
            self.to_leave -= 1
            if not self.to_leave:
                self.left.set()


async def test_the_runs_of_a_runtime_share_their_connections():
    async with stand_in(move()) as server, Runtime(Limits(policy=4)) as runtime:
        for _ in range(2):
            await runtime.run(tasks(8), env=walk(3), policy=policy_for(server))
    assert len(server.peers) == 48
    assert len(set(server.peers)) <= 4


async def test_outside_a_run_a_block_keeps_the_connection():
    async with stand_in(completion("ok")) as server, ChatModel("m", base_url=server.url) as model:
        await model.complete(HELLO)
        await model.complete(HELLO)
    assert server.peers[0] == server.peers[1]


async def test_a_reset_kept_alive_connection_is_retried_on_a_new_one():
    def reset(body):
        connection = server.requests[-1].transport
        connection.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
        )
        connection.abort()
        return {}

    async with stand_in(move(), reset, move()) as server:
        episode = await play(policy_for(server), walk(2))
    assert server.peers[0] == server.peers[1] != server.peers[2]
    assert [attempt.status for attempt in episode.steps[1].calls[0].attempts] == [None, 200]


async def test_leaving_a_run_closes_every_socket_while_the_pool_lives_on():
    hang = Hang(120)  # More than aiohttp's default pool would let through.
    async with stand_in(hang) as server, Runtime(Limits(policy=120)) as runtime:
        with anyio.fail_after(30):
            async with runtime.stream(tasks(120), env=walk(), policy=policy_for(server)):
                await hang.arrived.wait()
            await hang.left.wait()
    assert (hang.to_leave, len(server.bodies)) == (0, 120)


async def test_a_cancelled_call_is_in_its_episodes_record(tmp_path):
    hang = Hang(1)
    async with (
        stand_in(move(), hang) as server,
        Runtime() as runtime,
        runtime.stream(tasks(1), env=walk(2), policy=policy_for(server), out=tmp_path / "run"),
    ):
        await hang.arrived.wait()
    (episode,) = open_run(tmp_path / "run").episodes
    assert episode.stop == "cancelled"
    assert [call.attempts[0].status for call in episode.model_calls()] == [200, None]


async def test_a_policy_timeout_closes_the_socket_and_records_the_attempt():
    hang = Hang(1)
    async with stand_in(move(), hang) as server, Runtime(Limits(policy_timeout=0.5)) as runtime:
        policy = policy_for(server, action_mode="tool")
        await play(policy)  # Sets the client up, which must not use up the timeout.
        (episode,) = (await runtime.run(tasks(1), env=walk(), policy=policy)).episodes
        with anyio.fail_after(30):
            await hang.left.wait()
    assert episode.error.type == "TimeoutError"
    assert [attempt.error for attempt in episode.calls[0].attempts] == ["the request was abandoned"]


async def test_a_request_that_times_out_is_retried_and_names_its_flag(waits):
    async with stand_in(Hang(2)) as server:
        with pytest.raises(ModelError, match=r"--request-timeout|timed out"):
            await ask(server, timeout=0.05, retries=1)
    assert len(waits) == 1


async def test_a_long_reply_is_read_whole_up_to_the_limit(monkeypatch):
    async with stand_in(completion("x" * 2**21)) as server:
        assert len((await ask(server)).text) == 2**21
        monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 2**20)
        with pytest.raises(ModelError, match="limit of 1 MiB"):
            await ask(server, retries=0)


async def test_a_redirect_is_not_followed():
    async with stand_in(completion("ok")) as elsewhere:
        redirect = web.Response(status=307, headers={"Location": f"{elsewhere.url}/chat/completions"})
        async with stand_in(redirect) as server:
            with pytest.raises(FatalError, match="redirects are not followed"):
                await ask(server)
    assert elsewhere.bodies == []


@pytest.fixture
def authority(tmp_path):
    """A server's TLS context, and the file of the authority that signed it."""
    ca, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert("127.0.0.1").configure_cert(context)
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context, str(tmp_path / "ca.pem")


@pytest.mark.parametrize("variable", [None, "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"])
async def test_a_named_authority_is_trusted(authority, monkeypatch, variable):
    context, ca_file = authority
    if variable:
        monkeypatch.setenv(variable, ca_file)
    async with stand_in(completion("ok"), ssl_context=context) as server:
        assert (await ask(server, ca_file=None if variable else ca_file)).text == "ok"


async def test_certificate_trouble_is_fatal_and_says_what_to_set(authority, tmp_path):
    async with stand_in(completion("ok"), ssl_context=authority[0]) as server:
        with pytest.raises(FatalError, match=r"not trusted.*SSL_CERT_FILE"):
            await ask(server)
        with pytest.raises(FatalError, match=r"absent\.pem"):
            await ask(server, ca_file=str(tmp_path / "absent.pem"))
    assert server.bodies == []


@asynccontextmanager
async def tunnel_to(port):
    """A CONNECT proxy to one loopback port. Gives its address and the request heads that it saw."""
    heads, handlers = [], []

    async def pipe(reader, writer):
        with suppress(ConnectionError):
            while chunk := await reader.read(2**16):
                writer.write(chunk)
        writer.close()

    async def serve(reader, writer):
        handlers.append(asyncio.current_task())
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as proxy:
        yield f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}", heads
        await asyncio.gather(*handlers)


async def test_https_tunnels_through_the_proxy_which_gets_its_password_and_not_the_key(
    authority, monkeypatch
):
    context, ca_file = authority
    async with stand_in(completion("ok"), ssl_context=context) as server:
        port = int(server.url.removesuffix("/v1").rpartition(":")[2])
        async with tunnel_to(port) as (address, heads):
            monkeypatch.setenv("HTTPS_PROXY", f"http://me:pass@{address}")
            assert (await ask(server, ca_file=ca_file, api_key="planted")).text == "ok"
    (head,) = heads
    assert head.startswith(f"CONNECT 127.0.0.1:{port} ")
    assert base64.b64encode(b"me:pass").decode() in head
    assert "planted" not in head
    assert "Proxy-Authorization" not in server.requests[0].headers


async def test_http_goes_through_the_proxy_unless_no_proxy_names_the_host(monkeypatch):
    async with stand_in(completion("direct")) as server, stand_in(completion("proxied")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
        assert (await ask(server)).text == "proxied"
        monkeypatch.setenv("NO_PROXY", "example.test, 127.0.0.1")
        assert (await ask(server)).text == "direct"


async def test_a_socks_proxy_is_refused_by_name(monkeypatch):
    async with stand_in(completion("ok")) as server:
        monkeypatch.setenv("ALL_PROXY", server.url.replace("http", "socks5"))
        with pytest.raises(FatalError, match=r"socks5 proxy.*NO_PROXY"):
            await ask(server)


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_trio_is_told_that_http_models_need_asyncio():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        policy = ChatPolicy(ChatModel("m", base_url=f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"))
        with pytest.raises(RunStopped, match="need an asyncio event loop"):
            await run_episodes(tasks(3), env=walk(), policy=policy)
