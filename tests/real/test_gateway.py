"""The official SDKs read the gateway's replies strictly, and their types check what it sends on."""

import pytest

from actors import Agent, ChatModel, Task, run_episodes
from actors.envs.datasets.chat import ask
from tests.models.games import HELLO
from tests.models.vendors import PLAIN, STRICT, streamed_or_not
from tests.providers import Call, Says, Tokens, provider
from tests.providers.samples import AWKWARD

pytestmark = [pytest.mark.heavy, pytest.mark.anyio]

SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "move", "parameters": SCHEMA}}],
    "responses": [{"type": "function", "name": "move", "parameters": SCHEMA, "strict": False}],
    "messages": [{"name": "move", "input_schema": SCHEMA}],
}
CALLS = [Call("move", {"to": AWKWARD}), Call("move", {"to": "left"})]
USAGE = Tokens(1000, 30, cached=600, cache_write=100, reasoning=20)


def results(api, history):
    if api == "chat":
        return [{"role": "tool", "tool_call_id": c["id"], "content": "ok"} for c in history[0]["tool_calls"]]
    if api == "responses":
        calls = [item for item in history if item["type"] == "function_call"]
        return [{"type": "function_call_output", "call_id": c["call_id"], "output": "ok"} for c in calls]
    uses = [block for block in history[0]["content"] if block["type"] == "tool_use"]
    blocks = [{"type": "tool_result", "tool_use_id": use["id"], "content": "ok"} for use in uses]
    return [{"role": "user", "content": blocks}]


@streamed_or_not
@pytest.mark.parametrize("server_streams", [False, True], ids=["from_whole", "from_stream"])
@pytest.mark.parametrize("server_api", PLAIN)
@pytest.mark.parametrize("api", PLAIN)
async def test_each_sdk_plays_a_tool_loop_on_each_kind_of_server(api, server_api, server_streams, stream):
    from tests.real import sdks
    from tests.real.request_types import request_faults

    told = []

    async def solve(context):
        options = {"stream": stream, "key": context.api_key, "tools": TOOLS[api]}
        told.append(await sdks.reply(api, context.base_url, **options))
        history = sdks.as_history(api, told[0])
        options["input" if api == "responses" else "messages"] = [*HELLO, *history, *results(api, history)]
        told.append(await sdks.reply(api, context.base_url, **options))
        return "Done."

    script = Says("Both.", reasoning="Think.", calls=CALLS, usage=USAGE), Says(AWKWARD, usage=USAGE)
    async with provider(*script, vendor=STRICT[server_api]()) as server:
        model = ChatModel("m", base_url=server.url, api=server_api, stream=server_streams, api_key="the-key")
        result = await run_episodes([Task("1", "Go.")], env=ask, policy=Agent(solve, model=model))

    [episode], spend = result.episodes, result.summary.spend
    assert episode.error is None
    assert server.refused == []
    first, second = (sdks.meaning_of(api, body) for body in told)
    assert (first.text, first.calls) == ("Both.", [(call.name, call.arguments) for call in CALLS])
    assert (second.text, second.calls, second.tokens) == (AWKWARD, [], USAGE)
    assert (spend.calls, spend.input_tokens, spend.output_tokens) == (server.turns, 2000, 60)
    assert [len(each.messages) for each in episode.trace.conversations()] == [5]
    if api != server_api:
        assert [request_faults(server_api, body) for body in server.bodies] == [[], []]
