"""Requests pass through whole to a server of their own API, and are translated for any other."""

import json

import pytest

from tests.agents.support import inside, model_at, post, run, user
from tests.models.vendors import PLAIN, STRICT, each_api, objects_in, streamed_or_not
from tests.providers import (
    Anthropic,
    Call,
    DeepSeek,
    Gemini,
    OpenAIResponses,
    Refused,
    Says,
    Tokens,
    provider,
)

pytestmark = pytest.mark.anyio
each_server = pytest.mark.parametrize("server_api", PLAIN)

SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "move", "parameters": SCHEMA}}],
    "responses": [{"type": "function", "name": "move", "parameters": SCHEMA, "strict": False}],
    "messages": [{"name": "move", "input_schema": SCHEMA}],
}
MOVE = Says("Going.", reasoning="Up is free.", calls=[Call("move", {"to": "up"})], usage=Tokens(100, 7))
PIXELS = "iVBORw0KGgo="


def call_id_in(answer):
    found = objects_in(answer.events if answer.text.startswith(("data", "event")) else answer.json)
    calls = (each for each in found if each.get("type") in ("function", "function_call", "tool_use"))
    return next(each.get("call_id") or each["id"] for each in calls if each.keys() & {"id", "call_id"})


def second_turn(api, call_id):
    """The history as a library that knows only text and calls sends it back, with its own spacing."""
    arguments = '{ "to" : "up" }'
    if api == "chat":
        call = {"id": call_id, "type": "function", "function": {"name": "move", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": call_id, "content": "Moved."}
        return {
            "messages": [
                user("Go."),
                {"role": "assistant", "content": "Going.", "tool_calls": [call]},
                result,
            ]
        }
    if api == "responses":
        call = {"type": "function_call", "call_id": call_id, "name": "move", "arguments": arguments}
        result = {"type": "function_call_output", "call_id": call_id, "output": "Moved."}
        return {"input": [user("Go."), {"role": "assistant", "content": "Going."}, call, result]}
    call = {"type": "tool_use", "id": call_id, "name": "move", "input": {"to": "up"}}
    said = {"role": "assistant", "content": [{"type": "text", "text": "Going."}, call]}
    return {
        "messages": [
            user("Go."),
            said,
            user([{"type": "tool_result", "tool_use_id": call_id, "content": "Moved."}]),
        ]
    }


def tool_loop(api, **options):
    async def solve(context):
        context.messages = [user("Go.")]
        first = await post(context, api, tools=TOOLS[api], **options)
        return await post(context, api, tools=TOOLS[api], **second_turn(api, call_id_in(first)), **options)

    return solve


@each_api
@each_server
@streamed_or_not
async def test_every_pair_plays_a_tool_loop_and_the_books_balance(api, server_api, stream):
    async with provider(MOVE, Says("There.", usage=Tokens(120, 3)), vendor=PLAIN[server_api]()) as server:
        model = model_at(server, api=server_api, stream=not stream)
        last, episode = await inside(tool_loop(api, stream=stream), model)
    assert (last.status, last.headers["Content-Type"] == "text/event-stream") == (200, stream)
    assert "There." in last.text
    assert "Moved." in json.dumps(server.bodies[1])
    usages = [call.usage for call in episode.model_calls()]
    assert [(usage.input_tokens, usage.output_tokens) for usage in usages] == [(100, 7), (120, 3)]
    [conversation] = episode.trace.conversations()
    assert [message["content"] for message in conversation.messages] == ["Go.", "Going.", "Moved.", "There."]
    assert episode.notes == []


@pytest.mark.parametrize(
    ("api", "server_api", "vendor"),
    [
        *[(api, "chat", vendor) for api in PLAIN for vendor in (DeepSeek, Gemini)],
        *[(api, "messages", Anthropic) for api in ("chat", "responses")],
        *[(api, "responses", OpenAIResponses) for api in ("chat", "messages")],
    ],
)
async def test_a_provider_gets_back_the_reasoning_that_the_agent_dropped(api, server_api, vendor):
    async with provider(MOVE, Says("There."), vendor=vendor()) as server:
        last, _ = await inside(tool_loop(api), model_at(server, api=server_api))
    assert (last.status, server.refused) == (200, [])
    kept = ("reasoning_content", "thought_signature", "signature", "encrypted_content")
    assert any(each.keys() & kept for each in objects_in(server.bodies[1]))


@each_api
async def test_the_same_api_passes_through_whole_in_both_directions(api):
    odd = {"role": "user", "content": [{"type": "hologram", "depth": 3}], "mood": "calm"}
    body = {"input" if api == "responses" else "messages": [odd], "max_tokens": 5, "novelty": {"a": [1]}}
    body["tools"] = [{"type": "web_search"}]
    says = Says("Hi.", extra={"glow": "green"})

    async def solve(context):
        return await post(context, api, headers={"anthropic-beta": "a,b", "x-private": "1"}, **body)

    async with provider(says) as server:
        answer, episode = await inside(solve, model_at(server, api=api))
    assert server.bodies == [body | {"model": "m"}]
    assert answer.json == PLAIN[api]().body(says, server.bodies[0])
    headers = server.requests[0].headers
    assert (headers["anthropic-beta"], "x-private" in headers, episode.notes) == ("a,b", False, [])
    assert "episode-" not in repr(headers)


@each_api
@each_server
async def test_the_runs_settings_replace_the_agents(api, server_api):
    limit = {"chat": "max_completion_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}

    async def solve(context):
        await post(context, api, temperature=1, top_p=0.5, **{limit[api]: 900})

    async with provider(Says("Hi.")) as server:
        _, episode = await inside(solve, model_at(server, api=server_api, temperature=0, max_tokens=7))
    [body] = server.bodies
    assert (body["temperature"], body["top_p"]) == (0, 0.5)
    assert [value for name, value in body.items() if name.startswith("max_")] == [7]
    assert sorted(episode.notes) == [
        f"the run's `{n}` replaced the agent's own" for n in ("max_tokens", "temperature")
    ]


@each_api
@each_server
async def test_system_text_images_and_schemas_are_translated(api, server_api):
    url, schema = (
        f"data:image/png;base64,{PIXELS}",
        SCHEMA | {"additionalProperties": False, "required": ["to"]},
    )
    source = {"type": "base64", "media_type": "image/png", "data": PIXELS}
    body = {
        "chat": {
            "messages": [
                {"role": "system", "content": "Be brief."},
                user([{"type": "image_url", "image_url": {"url": url}}]),
            ],
            "response_format": {"type": "json_schema", "json_schema": {"name": "m", "schema": schema}},
        },
        "responses": {
            "instructions": "Be brief.",
            "input": [user([{"type": "input_image", "image_url": url, "detail": "auto"}])],
            "text": {"format": {"type": "json_schema", "name": "m", "schema": schema}},
        },
        "messages": {
            "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
            "messages": [user([{"type": "image", "source": source}])],
            "output_config": {"format": {"type": "json_schema", "schema": schema}},
        },
    }[api]
    async with provider(Says('{"to": "up"}'), vendor=STRICT[server_api]()) as server:
        answer, episode = await inside(lambda each: post(each, api, **body), model_at(server, api=server_api))
    assert (answer.status, server.refused, episode.notes) == (200, [], [])
    [sent] = server.bodies
    assert all(text in json.dumps(sent) for text in ("Be brief.", PIXELS))
    assert any(each.get("schema") == schema for each in objects_in(sent))
    assert episode.trace.messages[1]["content"] == [{"type": "image_url", "image_url": {"url": url}}]


async def test_codexs_kinds_of_tool_go_to_a_chat_server_and_come_back_as_they_were():
    tools = [
        {
            "type": "namespace",
            "name": "files",
            "tools": [{"type": "function", "name": "read", "parameters": SCHEMA}],
        },
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /.+/"}},
        {"type": "web_search"},
    ]
    says = Says(
        calls=[Call("files__read", {"to": "a"}), Call("patch", {"input": "*** Begin"}), Call("x", "{oops")]
    )
    async with provider(says) as server:
        answer, episode = await inside(lambda each: post(each, "responses", tools=tools), model_at(server))
    assert [tool["function"]["name"] for tool in server.bodies[0]["tools"]] == ["files__read", "patch"]
    read, patch, malformed = answer.json["output"]
    assert (read["type"], read["namespace"], read["name"]) == ("function_call", "files", "read")
    assert (patch["type"], patch["input"], malformed["arguments"]) == (
        "custom_tool_call",
        "*** Begin",
        "{oops",
    )
    [note] = episode.notes
    assert note.startswith("the built-in tool 'web_search' of the agent's responses request has no")


@pytest.mark.parametrize(
    ("api", "server_api", "body", "problem"),
    [
        ("responses", "chat", {"conversation": "conv_1"}, "`conversation` cannot be translated"),
        ("responses", "chat", {"input": [{"type": "computer_call"}]}, "'computer_call' cannot be"),
        ("responses", "chat", {"input": [user([{"type": "input_file", "file_id": "f"}])]}, "'input_file'"),
        ("responses", "chat", {"tool_choice": {"type": "web_search"}}, "`tool_choice`"),
        (
            "messages",
            "chat",
            {"messages": [user("Hi."), {"role": "assistant", "content": "("}]},
            "to continue",
        ),
        ("chat", "messages", {"functions": [{"name": "f"}]}, "`functions` cannot be"),
        (
            "chat",
            "messages",
            {"response_format": {"type": "json_object"}},
            "no form for this `response_format`",
        ),
        ("chat", "messages", {"messages": [user([{"kind": 1}]), {"role": "tool"}]}, "not a valid request"),
        ("chat", "responses", {"stop": ["Observation:"]}, "no form for this `stop`"),
    ],
)
async def test_what_cannot_be_translated_is_refused_and_the_run_goes_on(api, server_api, body, problem):
    async with provider(Says("Hi.")) as server:
        answer, episode = await inside(
            lambda each: post(each, api, **body), model_at(server, api=server_api), fails=True
        )
    assert (answer.status, server.turns) == (400, 0)
    assert problem in answer.json["error"]["message"]
    assert problem in episode.notes[-1]


@each_api
async def test_a_setting_of_the_agents_that_the_server_refuses_is_the_agents_to_change(api):
    def picky(body):
        if "novelty" in body:
            raise Refused(400, "Unknown parameter: 'novelty'.", code="unknown_parameter", param="novelty")
        return Says("Hi.")

    async def solve(context):
        return [(await post(context, api, **body)).status for body in ({"novelty": 1}, {})]

    async with provider(picky) as server:
        result = await run(solve, model_at(server, api=api))
    assert result.episodes[0].steps[0].action["content"] == "[400,200]"
    assert "Unknown parameter: 'novelty'" in result.summary.warnings[0]


async def test_a_value_that_the_server_refuses_does_not_cost_other_calls_theirs():
    def picky(body):
        if body.get("reasoning_effort") == "minimal":
            message = "Unsupported value: 'reasoning_effort' does not support 'minimal' with this model."
            raise Refused(400, message, code="unsupported_value", param="reasoning_effort")
        return Says("Hi.")

    async def solve(context):
        return [
            (await post(context, reasoning_effort=each)).status for each in ("minimal", "high", "minimal")
        ]

    async with provider(picky) as server:
        statuses, _ = await inside(solve, model_at(server))
    assert statuses == [200] * 3
    assert [body.get("reasoning_effort") for body in server.bodies] == ["minimal", None, "high", None]


async def test_tools_may_be_offered_in_an_input_item():
    tools = [{"type": "namespace", "name": "functions", "tools": [{"type": "custom", "name": "exec"}]}]

    async def solve(context):
        items = [{"type": "additional_tools", "role": "developer", "tools": tools}, *context.messages]
        return (await post(context, "responses", input=items)).json["output"][-1]

    async with provider(Says(calls=[Call("functions__exec", {"input": "1"})])) as server:
        call, episode = await inside(solve, model_at(server))
    assert (call["namespace"], call["name"], call["input"]) == ("functions", "exec", "1")
    assert ([each["role"] for each in episode.trace.messages], len(episode.trace.tools)) == (
        ["user", "assistant"],
        1,
    )


async def test_a_forced_tool_call_stays_forced():
    async with provider(MOVE) as server:
        model = model_at(server, "claude-opus-5", api="messages")
        await inside(lambda each: post(each, tools=TOOLS["chat"], tool_choice="required"), model)
    assert server.bodies[0]["tool_choice"] == {"type": "any"}


@each_server
@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_a_history_that_the_provider_would_keep_is_kept_for_any_server(api, server_api):
    async def solve(context):
        body = {"thread": {"type": "create"}, "system": "Be brief."} if api == "messages" else {}
        for text in ("Two?", "Three?", None):
            answered = (await post(context, api, **body)).json["id"]
            body = {"previous_response_id": answered, "input": text}
            if api == "messages":
                body = {
                    "thread": {"type": "continue", "previous_message_id": answered},
                    "messages": [user(text)],
                }

    async with provider(Says("One."), Says("Two."), Says("Three.")) as server:
        _, episode = await inside(solve, model_at(server, api=server_api))
    [conversation] = episode.trace.conversations()
    texts = [message["content"] for message in conversation.messages]
    assert texts == ["Be brief."] * (api == "messages") + [
        "Question 0.",
        "One.",
        "Two?",
        "Two.",
        "Three?",
        "Three.",
    ]
    assert all(text in json.dumps(server.bodies[-1]) for text in texts[:-1])
    assert not server.bodies[-1].keys() & {"thread", "previous_response_id"}


@pytest.mark.parametrize(
    ("api", "sign"),
    [
        ("chat", '"finish_reason":"length"'),
        ("responses", "response.incomplete"),
        ("messages", '"max_tokens"'),
    ],
)
@each_server
async def test_a_reply_that_was_cut_off_says_so(api, sign, server_api):
    async with provider(Says("One, two", finish="length")) as server:
        answer, _ = await inside(lambda each: post(each, api, stream=True), model_at(server, api=server_api))
    assert sign in answer.text
