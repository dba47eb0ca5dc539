"""A scripted model server on loopback, for faults and for seeing exactly what was sent."""

import asyncio
import inspect
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web


def completion(content=None, *, tool=None, arguments=None, finish="stop", **extra):
    message = {"role": "assistant", "content": content}
    if tool is not None:
        function = {"name": tool, "arguments": json.dumps(arguments)}
        message["tool_calls"] = [{"id": "call_1", "type": "function", "function": function}]
    usage = {"prompt_tokens": 10, "completion_tokens": 2}
    return {"choices": [{"message": message, "finish_reason": finish}], "usage": usage, **extra}


def refusal(status, message="no", headers=None, **error):
    return web.json_response({"error": {"message": message, **error}}, status=status, headers=headers)


@dataclass
class StandIn:
    url: str = ""
    bodies: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    peers: list = field(default_factory=list)
    props_asked: int = 0


@asynccontextmanager
async def stand_in(*script, props=None, ssl_context=None):
    """Answers POSTs from `script`, whose last entry repeats.

    An entry is a JSON body, a response, or a function (plain or async) of the request's body that gives one.
    A handler is cancelled when its client hangs up.
    """
    server = StandIn()

    async def answer(request):
        body = await request.json()
        entry = script[min(len(server.bodies), len(script) - 1)]
        server.bodies.append(body)
        server.requests.append(request)
        server.peers.append(request.transport.get_extra_info("peername") if request.transport else None)
        if callable(entry):
            entry = entry(body)
            entry = await entry if inspect.isawaitable(entry) else entry
        if isinstance(entry, web.Response):  # A response can be sent only once.
            return web.Response(body=entry.body, status=entry.status, headers=entry.headers)
        return web.json_response(entry)

    async def describe(request):
        server.props_asked += 1
        return web.json_response(props) if props else web.Response(status=404)

    app = web.Application(client_max_size=2**26)
    app.router.add_get("/props", describe)
    app.router.add_post("/{path:.*}", answer)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context, backlog=1024).start()
        server.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{runner.addresses[0][1]}/v1"
        yield server
    finally:
        await runner.cleanup()
        await asyncio.sleep(0)
