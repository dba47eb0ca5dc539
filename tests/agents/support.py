"""Agents written on bare HTTP, as the APIs' references describe it."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from actors import Agent, ChatModel, Task, run_episodes
from actors.envs.datasets.chat import ask

KEY = "sk-planted-0123456789abcdef"
ROUTES = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages"}
PROGRAM = [sys.executable, "-I", "-S", str(Path(__file__).with_name("program.py"))]


def user(text):
    return {"role": "user", "content": text}


@dataclass
class Answer:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        lines = [line.removeprefix("data: ") for line in self.text.split("\n") if line.startswith("data: ")]
        return [json.loads(line) for line in lines if line != "[DONE]"]

    @property
    def message(self):
        return self.json["choices"][0]["message"]


async def send(context, route, *, method="POST", key=None, headers=None, **options):
    headers = {"Authorization": f"Bearer {context.api_key if key is None else key}", **(headers or {})}
    async with aiohttp.request(method, context.base_url + route, headers=headers, **options) as response:
        return Answer(response.status, response.headers, await response.text())


async def post(context, api="chat", *, headers=None, **body):
    """One request. By default it asks the task's own messages."""
    least = {"input" if api == "responses" else "messages": context.messages, "model": "any"}
    least |= {"max_tokens": 100} if api == "messages" else {}
    return await send(context, ROUTES[api], json=least | body, headers=headers)


async def chatter(context, turns=3):
    """One conversation of so many calls. It raises if one is refused."""
    messages = context.messages
    for turn in range(turns):
        answer = await post(context, messages=messages)
        assert answer.status == 200, answer.text
        messages = [*messages, answer.message, user(f"Turn {turn + 2}.")]
    return answer.message["content"]


def model_at(server, name="m", **options):
    return ChatModel(name, base_url=server.url, api_key=KEY, **options)


def tasks(count=1):
    return [Task(str(number), f"Question {number}.", target="the target") for number in range(count)]


async def run(agent, model, count=1, *, env=ask, **options):
    policy = agent if isinstance(agent, Agent) else Agent(agent, model=model)
    return await run_episodes(tasks(count), env=env, policy=policy, **options)


async def inside(agent, model, *, fails=False, **options):
    """Plays one episode. Returns what the agent returned, which need not be an answer, and the record."""
    returned = []

    async def solve(context):
        returned.append(await agent(context))
        return "Done."

    [episode] = (await run(solve, model, **options)).episodes
    assert bool(episode.error) == fails, episode.error
    return returned[0], episode


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
