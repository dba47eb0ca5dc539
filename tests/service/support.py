import json
import os
import re
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, nullcontext

import aiohttp
import anyio
import httpx
import uvicorn

from actors import Environment, Runtime, create_service
from tests.conftest import ROOT
from tests.standin import completion
from tests.toys import one, tasks, walk

KEY = "k7Qz-own-Xw93hTb2Lm"
ROOM = "######\n#    #\n#@$ .#\n#    #\n######"  # Two pushes to the right solve it.


class Server(uvicorn.Server):
    capture_signals = staticmethod(nullcontext)


@asynccontextmanager
async def serving(envs=("sokoban",), *, on_a_socket=False, limits=None, caps=None, **settings):
    """Yields a client that sends the key. Disconnecting or reading a live stream needs `on_a_socket`."""
    settings = {"keys": [KEY], "caps": {"drain_seconds": 0.01, **(caps or {})}, **settings}
    async with Runtime(limits) as runtime, create_service(runtime, envs, **settings) as service:
        options = {"headers": {"X-API-Key": KEY}, "trust_env": False, "verify": False, "timeout": 30}
        async with _socket(service) if on_a_socket else nullcontext("http://service") as url:
            transport = None if on_a_socket else httpx.ASGITransport(service)
            async with httpx.AsyncClient(base_url=url, transport=transport, **options) as client:
                client.service = service
                yield client


@asynccontextmanager
async def _socket(app):
    server = Server(uvicorn.Config(app, lifespan="off", log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with anyio.create_task_group() as running:
            running.start_soon(server.serve, [listener])
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            server.should_exit = True


@contextmanager
def serve_command(*words, cwd, **variables):
    """Runs `episodes serve` on a free port. Yields the process, with its `url` and its output as `said`."""
    with subprocess.Popen(
        [sys.executable, "-m", "actors", "serve", "--port", "0", *words],
        cwd=cwd,
        env={"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            process.said = ""
            while not (found := re.search(r"Serving .* at (\S+)\n", process.said)):
                line = process.stdout.readline()
                assert line, process.said
                process.said += line
            process.url = found[1]
            yield process
        finally:
            process.kill()


def rollout(env=None, **config):
    return {"run_id": "r1", "env": env or {}, "policy": {"config": config}, "ops": [], "mode": "eval"}


def moves(*actions, tool="interact_many"):
    return completion(tool=tool, arguments={"actions": list(actions)})


def walks(count=3, length=2, **baselines):
    return {
        "walk": Environment(factory=walk, tasks=tasks(count, length), baselines=baselines or {"one": one})
    }


async def events_of(response):
    event = {}
    async for line in response.aiter_lines():
        name, _, value = line.partition(": ")
        event[name] = json.loads(value) if name == "data" else value
        if not line:
            if "event" in event:
                yield event
            event = {}


async def all_events(client, run_id, **options):
    async with client.stream("GET", f"/v1/runs/{run_id}/events", **options) as response:
        return [event async for event in events_of(response)]


async def metric(client, name):
    return float(re.search(rf"(?m)^{re.escape(name)} (\S+)$", (await client.get("/metrics")).text)[1])


class MatchSocket:
    """The viewer's page in a match."""

    def __init__(self, socket):
        self.socket = socket

    async def send(self, **command):
        await self.socket.send_json(command)

    async def until(self, name):
        """The events up to the next one of that name. `waiting` depends on timing, and is left out."""
        seen = []
        while not seen or seen[-1]["event"] != name:
            event = await self.socket.receive_json(timeout=30)
            if event["event"] != "waiting" or name == "waiting":
                seen.append(event)
        return seen


@asynccontextmanager
async def playing(client, *lanes, game="walk", **settings):
    """Starts a match in the viewer of a service that is `on_a_socket`."""
    token = (await client.get("/viewer/api/menu")).json()["token"]
    async with (
        aiohttp.ClientSession(headers={"X-API-Key": KEY}) as http,
        http.ws_connect(str(client.base_url.join("/viewer/api/match"))) as socket,
    ):
        await socket.send_json({"token": token, "game": game, "lanes": lanes, "pause": 0} | settings)
        yield MatchSocket(socket)
