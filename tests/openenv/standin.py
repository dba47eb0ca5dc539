"""A scripted OpenEnv server, for faults and for seeing exactly what was sent."""

import inspect
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio
from aiohttp import web

ACTION = {"type": "object", "properties": {"n": {"type": "integer"}, "metadata": {}}, "required": ["n"]}


def seen(reward=None, done=False, **observation):
    return {"type": "observation", "data": {"observation": observation, "reward": reward, "done": done}}


def error(code, **more):
    return {"type": "error", "data": {"code": code, "message": "no", **more}}


@dataclass
class StandIn:
    capacity: int
    reference: str = ""
    active: int = 0
    peak: int = 0
    refused: int = 0
    frames: list = field(default_factory=list)
    refused_twice: anyio.Event = field(default_factory=anyio.Event)
    ponged: anyio.Event = field(default_factory=anyio.Event)

    def sent(self, kind):
        return [frame.get("data") for frame in self.frames if frame["type"] == kind]


@asynccontextmanager
async def openenv_server(*steps, capacity=100, first=None, handshake=None):
    """Each session answers its steps from `steps`. An entry is a frame, or a function of the socket."""
    server = StandIn(capacity)

    async def session(request):
        if handshake:
            return web.Response(status=handshake, headers={"Location": "/schema"})
        socket = web.WebSocketResponse(autoping=False)
        await socket.prepare(request)
        if server.active >= server.capacity:
            server.refused += 1
            if server.refused == 2:
                server.refused_twice.set()
            await socket.send_json(error("CAPACITY_REACHED", max_sessions=server.capacity))
            return socket
        server.active += 1
        server.peak = max(server.peak, server.active)
        try:
            await converse(socket, iter(steps))
        finally:
            server.active -= 1
        return socket

    async def converse(socket, script):
        async for message in socket:
            if message.type is web.WSMsgType.PONG:
                server.ponged.set()
                continue
            server.frames.append(frame := message.json())
            if frame["type"] == "close":
                return
            fixed = {"state": {"type": "state", "data": {}}, "reset": first or seen(text="go")}
            reply = fixed.get(frame["type"]) or next(script)
            reply = reply(socket) if callable(reply) else reply
            await (reply if inspect.isawaitable(reply) else socket.send_json(reply))

    async def schema(_):
        return web.json_response({"action": ACTION})

    app = web.Application()
    app.add_routes([web.get("/ws", session), web.get("/schema", schema)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server.reference = f"openenv:http://127.0.0.1:{runner.addresses[0][1]}"
        yield server
    finally:
        await runner.cleanup()
