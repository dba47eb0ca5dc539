"""The pooled HTTP client. Importing this imports aiohttp, so nothing does until a model is called."""

import asyncio
import errno
import os
import socket
import ssl
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import anyio
from yarl import URL

from actors.models.streams import ReplyStream
from protocol.errors import FatalModelError

MAX_REPLY_BYTES = 64 * 2**20
MAX_STREAM_BYTES = 256 * 2**20  # Each token comes in an event of a few hundred bytes.
DESCRIPTOR_REMEDY = "raise `ulimit -n`, or lower Limits.policy (--policy-limit)"
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_KEEP_ALIVE = 4.0  # vLLM closes an idle connection after 5 s; letting go first avoids a reset.
_CONNECT_TIMEOUT = 30.0
_PEEK_TIMEOUT = 5.0
_END_OF_STREAM_TIMEOUT = 0.25
_TCP_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
"""Gateways forget a connection that is silent for minutes. The first two are one option's two names."""


@dataclass(slots=True)
class Response:
    status: int
    headers: Mapping[str, str]
    body: bytes


class NoResponse(Exception):
    """The exchange broke. `connected` is False if the server was never reached."""

    def __init__(self, cause: str, *, connected: bool = True) -> None:
        super().__init__(cause)
        self.connected = connected


class TimedOut(NoResponse):
    """The server took the request and did not answer in time."""


class OutOfDescriptors(NoResponse):
    def __init__(self) -> None:
        super().__init__(
            f"this process has no file descriptor left for a connection; {DESCRIPTOR_REMEDY}",
            connected=False,
        )


class Route:
    """How requests reach one address, worked out once. aiohttp's own `trust_env` does it on every request."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        timeout: float,
        ca_file: str | None,
        silence_timeout: float | None = None,
    ) -> None:
        self.url = URL(url)
        self.timeout = timeout
        connect = min(timeout, _CONNECT_TIMEOUT)
        self.options: dict[str, Any] = {
            "headers": {name.title(): value for name, value in headers.items()},  # Names differ by case.
            "proxy": _proxy_for(url),
            "timeout": aiohttp.ClientTimeout(total=timeout, sock_connect=connect),
            "allow_redirects": False,  # A redirect could carry the key to a host that the user never named.
        }
        if self.url.scheme == "https":
            self.options["ssl"] = _tls(ca_file)
        self.silence_timeout = silence_timeout
        streamed = aiohttp.ClientTimeout(total=timeout, sock_connect=connect, sock_read=silence_timeout)
        self.stream_options = self.options | {"timeout": streamed}
        # llama.cpp offers to keep a stream's connection and then closes it. Without TLS a new one is cheap.
        if self.url.scheme == "http":
            self.stream_options["headers"] = self.options["headers"] | {"Connection": "close"}


class Transport:
    """One connection pool. It has no size of its own: the stages' limits bound the calls."""

    def __init__(self) -> None:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise FatalModelError("HTTP models need an asyncio event loop, and this is not one") from None
        pool = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE, socket_factory=_new_socket)
        self._session = aiohttp.ClientSession(connector=pool, cookie_jar=aiohttp.DummyCookieJar())

    async def post(
        self,
        route: Route,
        body: bytes,
        stream: ReplyStream | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Response:
        """Cancelling this closes the request's socket, which tells the server to stop generating.

        With `stream`, a reply that comes as events is returned as the body that they add up to.
        The route's own headers replace any of `headers`.
        """
        options: dict[str, Any] = route.options if stream is None else route.stream_options
        if headers:
            options = options | {"headers": {**headers, **options["headers"]}}
        try:
            async with self._session.post(route.url, data=body, **options) as response:
                if stream and response.status == 200 and response.content_type == "text/event-stream":
                    return Response(200, response.headers, await _read_stream(response.content, stream))
                return Response(response.status, response.headers, await _read(response.content))
        except aiohttp.ClientConnectorCertificateError as error:
            raise FatalModelError(
                f"the certificate of {route.url.host} is not trusted ({error.certificate_error}); "
                "name the authority that signed it in SSL_CERT_FILE or ca_file="
            ) from None
        except aiohttp.ClientHttpProxyError as error:
            raise NoResponse(f"the proxy answered {error.status}", connected=False) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise OutOfDescriptors from None
            through = " through the proxy" if route.options["proxy"] else ""
            cause = getattr(error, "os_error", None) or "timed out"
            raise NoResponse(f"cannot connect{through}: {cause}", connected=False) from None
        except aiohttp.SocketTimeoutError:
            raise TimedOut(
                f"the stream was silent for {route.silence_timeout:g} s (--silence-timeout)"
            ) from None
        except TimeoutError:
            raise TimedOut(f"no reply within {route.timeout:g} s (--request-timeout)") from None
        except (aiohttp.ClientError, OSError) as error:
            raise NoResponse(f"the connection broke: {type(error).__name__}") from None

    async def peek(self, route: Route, path: str) -> Response | None:
        """A quick GET of another path on the same server. None if no answer came."""
        options: dict[str, Any] = route.options | {"timeout": aiohttp.ClientTimeout(total=_PEEK_TIMEOUT)}
        try:
            async with self._session.get(route.url.with_path(path), **options) as response:
                return Response(response.status, response.headers, await _read(response.content))
        except (aiohttp.ClientError, OSError, NoResponse):
            return None

    async def aclose(self) -> None:
        await self._session.close()


async def _read(stream: aiohttp.StreamReader) -> bytes:
    first = await stream.readany()
    if stream.at_eof():
        return first
    content = bytearray(first)
    while chunk := await stream.readany():
        content += chunk
        if len(content) > MAX_REPLY_BYTES:
            raise NoResponse(f"the reply passed the limit of {MAX_REPLY_BYTES >> 20} MiB")
    return bytes(content)


async def _read_stream(content: aiohttp.StreamReader, stream: ReplyStream) -> bytes:
    size = 0
    while chunk := await content.readany():
        if (size := size + len(chunk)) > MAX_STREAM_BYTES:
            raise NoResponse(f"the stream passed the limit of {MAX_STREAM_BYTES >> 20} MiB")
        if (body := stream.feed(chunk)) is not None:
            if not content.at_eof():  # Only a connection that was read to its end can be used again.
                with suppress(aiohttp.ClientError, OSError), anyio.move_on_after(_END_OF_STREAM_TIMEOUT):
                    await content.readany()
            return body
    if (body := stream.finish()) is None:
        raise NoResponse("the stream ended before its closing event")
    return body


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    with suppress(OSError):  # Not every system has every option.
        made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_KEEP_ALIVE.items():
            if hasattr(socket, name):
                made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return made


def _proxy_for(url: str) -> str | None:
    # Only the environment is read. Asking macOS for its own settings can crash a process that was forked.
    parts, proxies = urlsplit(url), urllib.request.getproxies_environment()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass_environment(parts.netloc):  # type: ignore[attr-defined]
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        raise FatalModelError(
            f"the proxy setting names a {proxy.partition(':')[0]} proxy, and only HTTP proxies work; "
            f"change it, or add {parts.hostname} to NO_PROXY"
        )
    return proxy


def _tls(ca_file: str | None) -> ssl.SSLContext:
    ca_file = ca_file or next(filter(None, map(os.environ.get, _CA_VARIABLES)), None)
    try:
        return ssl.create_default_context(cafile=ca_file, capath=os.environ.get("SSL_CERT_DIR") or None)
    except OSError as error:
        raise FatalModelError(
            f"cannot read certificates from {ca_file}: {error.strerror}; name a PEM file"
        ) from None
