"""The gateway's door: secrets, routes, limits and bad requests."""

import asyncio
import contextvars
import gzip
import json
from types import SimpleNamespace

import aiohttp
import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors import Agent, Runtime
from actors.agents import gateway
from actors.agents.apis import APIS
from actors.agents.apis.requests import Refusal
from actors.envs.datasets.chat import ask
from tests.agents.support import KEY, ROUTES, inside, model_at, post, run, send, tasks, user
from tests.agents.test_agent import Echo
from tests.models.vendors import each_api
from tests.providers import Refused, Says, provider

pytestmark = pytest.mark.anyio


async def test_a_wrong_or_expired_secret_gets_401_and_runs_share_one_gateway():
    contexts = []

    async def solve(context):
        contexts.append(context)
        keys = ["", "wrong", context.api_key[:-1], *(each.api_key for each in contexts)]
        return [(await send(context, "/models", method="GET", key=key)).status for key in keys]

    async with Runtime() as runtime:
        for _ in range(2):
            result = await runtime.run(tasks(), env=ask, policy=Agent(solve, model=Echo()))
        assert result.episodes[0].steps[0].action["content"] == "[401,401,401,401,200]"
        assert contexts[0].base_url == contexts[1].base_url
        assert (await post(contexts[1])).status == 401
    with pytest.raises(aiohttp.ClientConnectorError):
        await post(contexts[1])


async def test_a_call_is_made_in_the_context_variables_of_its_own_run():
    tenant, seen = contextvars.ContextVar("tenant"), []

    class Watching(Echo):
        async def complete(self, messages, **params):
            seen.append(tenant.get())
            return await super().complete(messages, **params)

    async with Runtime() as runtime:
        for name in "ab":
            tenant.set(name)
            await runtime.run(tasks(), env=ask, policy=Agent(lambda each: post(each), model=Watching()))
    assert seen == ["a", "b"]


async def test_it_lists_the_model_counts_tokens_and_takes_anthropics_header_and_path():
    async def solve(context):
        headers, body = {"x-api-key": context.api_key}, {"messages": [user("word " * 80)]}
        return [
            (await send(context, "/models", method="GET")).json["data"][0]["id"],
            (await send(context, "/models/org/any", method="GET")).json["id"],
            (await send(context, "/messages/count_tokens", json=body)).json["input_tokens"] // 50,
            (await send(context, "/v1/messages?beta=true", key="", headers=headers, json=body)).status,
        ]

    assert (await inside(solve, Echo()))[0] == ["echo", "org/any", 2, 200]


def nested(depth):
    return '{"messages": [{"role": "user", "content": "Hi."}], "x": ' + "[" * depth + "]" * depth + "}"


@pytest.mark.parametrize(
    ("route", "data", "status", "problem"),
    [
        ("/embeddings", "{}", 404, "/v1/embeddings is not served"),
        ("/chat/completions", "not JSON", 400, "must be a JSON object"),
        ("/chat/completions", b"\xff\xfe", 400, "must be a JSON object"),
        ("/chat/completions", nested(200), 400, "nest 100 deep"),
        ("/chat/completions", nested(100_000), 400, "must be a JSON object"),
        ("/chat/completions", '{"messages": []}', 400, "at least one message"),
        ("/chat/completions", '{"messages": [{"content": "Hi."}]}', 400, "needs `role`"),
        (
            "/chat/completions",
            '{"messages": [{"role": "user", "content": "Hi."}], "n": 2}',
            400,
            "`n` must be 1",
        ),
        ("/messages", '{"messages": "Hi."}', 400, "must be a list of objects"),
        ("/responses", '{"input": "Hi.", "background": true}', 400, "leave `background` out"),
        ("/responses", '{"input": "Hi.", "previous_response_id": "resp_1"}', 400, "names no reply"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_request_is_refused_by_name_and_warned_of(route, data, status, problem):
    answers = []

    async def solve(context):
        answers.append(await send(context, route, data=data))
        return "Anyway."

    result = await run(solve, Echo())
    assert (answers[0].status, answers[0].headers["x-should-retry"]) == (status, "false")
    assert problem in answers[0].json["error"]["message"]
    [warning] = result.summary.warnings
    assert problem in warning


async def test_a_body_may_be_large_up_to_the_limit_however_it_is_sent(monkeypatch):
    def body(size):
        return json.dumps({"messages": [user("x" * size)]}).encode()

    async def chunked(content):
        yield content

    async def solve(context):
        route, over = ROUTES["chat"], body(3 * 2**20)
        return [
            await send(context, route, data=chunked(body(2 * 2**20)), expect100=True),
            await send(context, route, data=chunked(over), headers={"Content-Length": str(len(over))}),
            await send(context, route, data=chunked(over)),
            await send(context, route, data=gzip.compress(over), headers={"Content-Encoding": "gzip"}),
        ]

    monkeypatch.setattr(gateway, "MAX_BODY_BYTES", 3 * 2**20)
    answers, _ = await inside(solve, Echo())
    assert [each.status for each in answers] == [200, 413, 413, 413]
    assert "3 MiB at most" in answers[1].text


@each_api
@pytest.mark.parametrize("outcome", [Says("Late."), Refused(400, "Late, and no.")], ids=["reply", "error"])
async def test_a_stream_that_waits_is_kept_alive(api, outcome, monkeypatch):
    pinged = anyio.Event()

    async def slow(body):
        await pinged.wait()
        return outcome

    async def solve(context):
        body = {"input": "Hi.", "messages": [user("Hi.")], "stream": True}
        headers = {"Authorization": f"Bearer {context.api_key}"}
        async with aiohttp.request("POST", context.base_url + ROUTES[api], json=body, headers=headers) as got:
            first = await got.content.readline()
            pinged.set()
            return first, (await got.content.read()).decode()

    monkeypatch.setattr(gateway, "KEEP_ALIVE_SECONDS", 0.01)
    async with provider(slow) as server:
        (first, rest), _ = await inside(solve, model_at(server), fails=isinstance(outcome, Refused))
    assert first == b": waiting\n"
    assert "Late" in rest
    assert ('"error":{' in rest) == isinstance(outcome, Refused)


@each_api
async def test_a_server_that_quotes_the_key_does_not_pass_it_to_the_agent(api):
    async def solve(context):
        return [(await post(context, api)).text for _ in range(2)]

    async with provider(Says(f"It is {KEY}."), Refused(400, f"Bad input from {KEY}.")) as server:
        told, episode = await inside(solve, model_at(server))
    assert all("[key]" in text for text in told)
    assert KEY not in repr([told, episode])


async def test_a_call_that_outlives_its_agent_is_cancelled_and_told_so():
    arrived, left = anyio.Event(), []

    async def hang(body):
        arrived.set()
        await anyio.sleep_forever()

    async def solve(context):
        left.append(asyncio.ensure_future(post(context)))
        await arrived.wait()
        return "Early."

    async with provider(hang) as server, Runtime() as runtime:
        result = await runtime.run(tasks(), env=ask, policy=Agent(solve, model=model_at(server)))
        assert (await left[0]).status == 401
    assert result.summary.scored == 1


NAMES = [
    "type",
    "role",
    "content",
    "text",
    "name",
    "function",
    "tools",
    "source",
    "output",
    "format",
    "input",
]
WORDS = [
    "user",
    "assistant",
    "system",
    "text",
    "image",
    "function",
    "namespace",
    "custom",
    "tool_use",
    "message",
]
WORDS += ["tool_result", "function_call", "function_call_output", "input_image", "json_schema", "base64"]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4),
    max_leaves=12,
)
ITEMS = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant"])},
    optional=dict.fromkeys(("type", "content", "tool_calls", "output", "function_call"), ANY_JSON),
)
SETTINGS = ("tools", "tool_choice", "text", "system", "thinking", "output_config", "reasoning", "include")


@each_api
@given(st.lists(ITEMS, max_size=3), st.fixed_dictionaries({}, optional=dict.fromkeys(SETTINGS, ANY_JSON)))
def test_any_json_is_read_or_refused(api, items, settings):
    try:
        request = APIS[api].read_request({"messages": items, "input": items, **settings})
    except Refusal as refusal:
        request = SimpleNamespace(messages=[], untranslatable=[refusal])
    assert request.messages or request.untranslatable
    assert all(isinstance(message["role"], str) for message in request.messages)
