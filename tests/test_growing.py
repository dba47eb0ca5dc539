"""A long request is encoded from what is new in it, and is still exactly what its caller gave."""

import copy
import functools
import gc
import tracemalloc
import zlib
from collections import OrderedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors import Agent, ChatModel, ChatPolicy, Step, Task, image_part, run_episodes
from actors.agents.history import Replies
from actors.agents.session import Session
from actors.models.chat_model import preview
from actors.models.dialects.messages import _prefix_digests
from protocol.context import EpisodeContext, RuntimeResources, current_episode
from protocol.growing import Growing, RequestEncoder
from protocol.json_data import dumps
from protocol.token_ids import TokenIds
from tests.agents.support import post, user
from tests.pictures import png
from tests.standin import completion, stand_in

LONG = "x" * 20_000


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Note:
    def __init__(self):
        self.text = "a"

    def model_dump(self, mode):
        return {"text": self.text}


def edit(messages, kind, at):
    message = messages[at % len(messages)]
    match kind:
        case "add":
            messages.append(
                {"role": "user", "content": [{"text": f"é{at}", "type": "text"}], "flag": 1, "note": Note()}
            )
        case "text":
            message["content"][0]["text"] += "\ud800"
        case "equal value":
            message["flag"] = (1, True, 1.0)[at % 3]
        case "order":
            message["flag"] = message.pop("flag")
            message["content"][0] = dict(reversed(message["content"][0].items()))
        case "object":
            message["note"].text += "b"
        case "remove" if len(messages) > 1:
            messages.remove(message)
        case "reverse":
            messages.reverse()


EDITS = st.sampled_from(["add", "add", "text", "equal value", "order", "object", "remove", "reverse", "none"])


@given(st.lists(st.tuples(st.integers(0, 5), EDITS, st.integers(0, 9), st.booleans()), max_size=30))
def test_whatever_is_done_to_several_histories_each_request_is_encoded_and_digested_as_a_whole_one(edits):
    encoder, histories = RequestEncoder(), [[] for _ in range(6)]
    for messages in histories:
        messages.append({"role": "system", "content": [{"text": LONG}], "flag": 1, "note": Note()})
    for which, kind, at, has_seed in edits:
        edit(histories[which], kind, at)
        request = {"model": f"m{at % 2}", "messages": histories[which]} | ({"seed": at} if has_seed else {})
        whole = dumps(request)
        assert encoder.digest(request) == len(whole) << 32 | zlib.crc32(whole)
        assert encoder.encode(request) == whole


def test_token_ids_are_encoded_alike_whether_they_grow_change_or_are_none():
    encoder, first = RequestEncoder(), TokenIds.of(range(10_000))
    longer = first + range(2)
    for ids in (first, first, longer, longer + range(3), longer[:-1], longer[::-1], first[:0]):
        assert encoder.encode({"token_ids": ids, "n": 1}) == dumps({"token_ids": list(ids), "n": 1})
    assert encoder.encode({"token_ids": []}) == b'{"token_ids":[]}'


def test_each_item_of_conversations_that_take_turns_is_worked_on_once():
    seen = []

    def count(total, new):
        seen.extend(new)
        return total + len(new)

    growing, chats = Growing(0), {"a": [], "b": []}
    for turn in range(5):
        for name, messages in chats.items():
            messages.append({"content": f"{name}{turn}"})
            assert growing.of([dict(each) for each in messages], count) == turn + 1
    assert len(seen) == 10


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
@given(
    edits=st.lists(
        st.tuples(st.sampled_from(["add", "add", "edit", "slide"]), st.integers(0, 99)), max_size=12
    )
)
def test_a_history_is_translated_in_an_episode_as_it_is_outside_one(api, edits):
    model, messages = ChatModel("m", base_url="http://127.0.0.1:9/v1", api=api), [user("Begin.")]
    context = EpisodeContext("run", "episode", RuntimeResources())
    for kind, at in [("add", 0)] * 4 + edits:
        if kind == "add":
            call = {"id": str(at), "type": "function", "function": {"name": "f", "arguments": "{}"}}
            layout = [{"item": {"type": "thinking", "thinking": str(at)}}, {"call": 0, "fields": {"n": at}}]
            kept = {
                "from": f"{api}::m",
                "layout": layout,
                "after": _prefix_digests({"messages": messages})[-1],
            }
            messages.append(
                {"role": "assistant", "content": "", "tool_calls": [call], "provider_fields": kept}
            )
            result = [image_part(png())] if at % 2 else "Done."
            messages.append({"role": "tool", "tool_call_id": str(at), "content": result})
        elif kind == "edit":
            messages[at % len(messages)]["content"] = f"edited {at}"
        else:
            del messages[1:3]
        _, outside = preview(model, messages, {})
        token = current_episode.set(context)
        try:
            assert preview(model, messages, {})[1] == outside
        finally:
            current_episode.reset(token)
    assert context.model_state


def test_numbers_in_a_history_are_remembered_in_little_memory():
    encoder, ids = RequestEncoder(), list(range(20_000))
    requests = [{"prompt": ids}, {"messages": [{"ids": ids}, *({"n": n} for n in range(1_000))]}]
    tracemalloc.start()
    try:
        for request in requests * 2:
            assert encoder.encode(request) == dumps(request)
        assert tracemalloc.get_traced_memory()[0] < 1_000_000
    finally:
        tracemalloc.stop()


def test_a_change_to_one_branch_does_not_reach_another_and_an_example_reply_takes_no_real_ones_place():
    replies, said = Replies(), {"role": "assistant", "content": "OK"}
    messages = [OrderedDict(role="user", content=({"text": "Example."},)), said, user("Go.")]
    replies.restore(messages)
    branch = copy.deepcopy(messages)
    messages[0]["content"][0]["text"] = "Edited."
    replies.add(said, sampled := said | {"provider_fields": {}})
    assert replies.restore([*branch, said])[1] == [*branch, sampled]


class Reader:
    def __init__(self, task):
        self.turns = 0

    async def reset(self):
        return [user(LONG)]

    async def step(self, reply):
        self.turns += 1
        return Step([user(f"page {self.turns}")], terminated=self.turns == 5)


@functools.wraps(ChatModel.complete)
async def forgetful(model, messages, **params):
    if len(messages) == 7:
        messages[2]["content"] = "[forgotten]"
    return await forgetful.__wrapped__(model, messages, **params)


@pytest.mark.anyio
@pytest.mark.parametrize("where", ["subclass", "instance", "class"])
async def test_a_change_to_an_earlier_message_is_sent_and_leaves_the_record_as_it_was(
    where, tmp_path, monkeypatch
):
    async with stand_in(*[completion("Go on.")] * 5) as server:
        kind = type("Forgetful", (ChatModel,), {"complete": forgetful}) if where == "subclass" else ChatModel
        policy = ChatPolicy(model := kind("m", base_url=server.url))
        if where == "instance":
            model.complete = functools.partial(forgetful, model)
        elif where == "class":
            monkeypatch.setattr(ChatModel, "complete", forgetful)
        [episode] = (await run_episodes([Task("0")], env=Reader, policy=policy, out=tmp_path)).episodes
    sent = [request["messages"][2]["content"] for request in server.bodies[1:]]
    assert sent == ["page 1", "page 1", "[forgotten]", "[forgotten]"]
    assert episode.steps[0].observation == [user("page 1")]


@pytest.mark.anyio
async def test_a_subclass_of_the_chat_policy_gets_copies_of_the_records():
    class Meddling(ChatPolicy):
        async def __call__(self, turn):
            for step in turn.history:
                step.observation[0]["content"] = "changed"
            return await super().__call__(turn)

    async with stand_in(*[completion("Go on.")] * 5) as server:
        policy = Meddling(ChatModel("m", base_url=server.url))
        [episode] = (await run_episodes([Task("0")], env=Reader, policy=policy)).episodes
    assert server.bodies[-1]["messages"][2] == user("changed")
    assert episode.steps[0].observation == [user("page 1")]


@pytest.mark.anyio
@pytest.mark.parametrize("over_http", [True, False])
async def test_an_agents_change_to_an_earlier_message_is_sent_and_traced(over_http, tmp_path):
    async def solve(context):
        messages = [user(LONG)]
        for turn in range(4):
            messages += [{"role": "assistant", "content": "Go on."}, user(f"page {turn}")]
            if turn == 3:
                messages[2]["content"] = "[forgotten]"
            await (post(context, messages=messages) if over_http else context.model.complete(messages))

    class Once(Reader):
        async def step(self, reply):
            return Step([], terminated=True)

    async with stand_in(*[completion("Go on.")] * 4) as server:
        policy = Agent(solve, model=ChatModel("m", base_url=server.url))
        [episode] = (await run_episodes([Task("0")], env=Once, policy=policy, out=tmp_path)).episodes
    traced = [episode.trace.messages_of(exchange)[:-1] for exchange in episode.trace.exchanges]
    assert traced == [request["messages"] for request in server.bodies]
    assert [messages[2]["content"] for messages in traced] == ["page 0"] * 3 + ["[forgotten]"]


@pytest.mark.anyio
async def test_an_agents_change_to_the_models_own_reply_is_sent():
    async def solve(context):
        message = (await context.model.complete(context.messages)).message
        message["tool_calls"][0]["function"]["arguments"] = '{"n":2}'
        result = {"role": "tool", "tool_call_id": "call_1", "content": "Done."}
        await context.model.complete([*context.messages, message, result])

    async with stand_in(completion(tool="f", arguments={"n": 1}), completion("OK")) as server:
        policy = Agent(solve, model=ChatModel("m", base_url=server.url))
        await run_episodes([Task("0")], env=Reader, policy=policy, max_turns=1)
    assert server.bodies[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"n":2}'


@pytest.mark.anyio
async def test_an_agents_histories_are_freed_without_the_cyclic_collector():
    async def solve(context):
        return await context.model.complete(context.messages)

    gc.collect()
    gc.disable()
    try:
        async with stand_in(*[completion("Go on.")] * 5) as server:
            await run_episodes(
                [Task("0")], env=Reader, policy=Agent(solve, model=ChatModel("m", base_url=server.url))
            )
        assert not [each for each in gc.get_objects() if isinstance(each, Session)]
    finally:
        gc.enable()
