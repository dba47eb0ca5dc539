"""What ChatPolicy sends, and what it records."""

import json
from typing import Literal

import pydantic
import pytest

from actors import (
    ChatModel,
    ChatPolicy,
    ConfigError,
    InvalidAction,
    Prompt,
    ScriptedPolicy,
    Step,
    run_episodes,
)
from actors.models.transport import Transport
from tests.models.games import PROMPT, TOOL, calling, move, play, policy_for, tasks, walk
from tests.standin import completion, stand_in

pytestmark = pytest.mark.anyio

UP = '{"actions": ["up"]}'
PROSE = completion("Let me see.")
REFUSAL = {"choices": [{"message": {"content": None, "refusal": "No."}}]}


def ignoring_tools(body):
    return completion(UP) if "response_format" in body else PROSE


def said(body):
    return [message["content"] for message in body["messages"]]


def assert_valid_order(messages):
    """Turns alternate from the user's, each call has its result, and all arguments are JSON objects."""
    owed, last = [], "assistant"
    for message in messages[messages[0]["role"] == "system" :]:
        if message["role"] == "tool":
            assert owed
            assert message["tool_call_id"] == owed.pop(0)
        else:
            assert not owed
            assert message["role"] == ("user" if last == "assistant" else "assistant")
        for call in message.get("tool_calls", ()):
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            owed.append(call["id"])
        last = message["role"]
    assert (owed, last != "assistant") == ([], True)


class Interview:
    """A chat of four questions, which refuses the answer `pass` and answers calls with results."""

    def __init__(self, task):
        self.asked = 0

    async def reset(self):
        return [{"role": "system", "content": "rules"}, {"role": "user", "content": "q0"}]

    async def step(self, message):
        if message["content"] == "pass" or any(
            "malformed" in call["function"]["arguments"] for call in message.get("tool_calls", ())
        ):
            raise InvalidAction("answer properly")
        self.asked += 1
        results = [{"role": "tool", "tool_call_id": call["id"]} for call in message.get("tool_calls", ())]
        new = [head | {"content": f"q{self.asked}"} for head in results or [{"role": "user"}]]
        return Step(new, terminated=self.asked == 4)


@pytest.mark.parametrize(
    ("mode", "fields"),
    [
        ("auto", {"tools", "tool_choice"}),
        ("tool", {"tools", "tool_choice"}),
        ("schema", {"response_format"}),
        ("text", set()),
    ],
)
async def test_each_mode_asks_in_its_own_way(mode, fields):
    async with stand_in(lambda body: move() if "tools" in body else completion(UP)) as server:
        episode = await play(policy_for(server, action_mode=mode))
    (body,) = server.bodies
    assert body.keys() - {"model", "messages"} == fields
    assert ('"required":["actions"]' in said(body)[0]) == ("tools" not in fields)
    assert server.props_asked == (mode == "auto")
    assert [(step.action, step.source) for step in episode.steps] == [(["up"], "native")]
    if "tools" in fields:
        assert (body["tool_choice"], body["tools"][0]["function"]["name"]) == ("required", TOOL)
    if mode == "schema":
        assert body["response_format"]["json_schema"] == {
            "name": TOOL,
            "schema": PROMPT.schema,
            "strict": True,
        }


@pytest.mark.parametrize("supported", [True, False])
async def test_auto_asks_llama_cpp_once_and_wastes_no_call(supported):
    props = {"chat_template_caps": {"supports_tools": supported}}
    async with stand_in(move() if supported else ignoring_tools, props=props) as server:
        result = await run_episodes(tasks(5), env=walk(2), policy=policy_for(server))
    assert server.props_asked == 1
    assert ["tools" in body for body in server.bodies] == [supported] * 10
    assert [(e.reward, bool(e.steps[0].notes)) for e in result.episodes] == [(2, not supported)] * 5


async def test_auto_gives_up_on_a_props_page_that_never_answers(monkeypatch):
    asked = []

    async def peek(self, route, path):
        asked.append(path)

    monkeypatch.setattr(Transport, "peek", peek)
    async with stand_in(move()) as server:
        policy = policy_for(server)
        assert [(await play(policy)).reward for _ in range(4)] == [1] * 4
    assert len(asked) == 2


async def test_auto_goes_on_by_schema_when_tools_are_silently_ignored():
    async with stand_in(ignoring_tools) as server:
        result = await run_episodes(tasks(2), env=walk(2), policy=policy_for(server))
    for episode in result.episodes:
        assert [step.action for step in episode.steps] == [None, ["up"], ["up"]]
        assert "--action-mode schema" in episode.steps[0].notes[0]


async def test_the_switch_to_schema_forgets_the_failed_reply_and_nothing_else():
    async with stand_in(completion(UP), ignoring_tools) as server:
        await play(policy_for(server), walk(2))
    *earlier, now = said(server.bodies[2])[1:]
    assert (earlier, now.endswith("room 1")) == (["room 0", UP], True)


async def test_auto_keeps_to_tools_once_the_model_has_called_one():
    async with stand_in(move(), PROSE, move()) as server:
        await play(policy_for(server), walk(2))
    assert ["tools" in body for body in server.bodies] == [True] * 3


async def test_tool_mode_on_a_server_that_ignores_tools_ends_and_names_the_flag():
    async with stand_in(ignoring_tools) as server:
        episode = await play(policy_for(server, action_mode="tool"), max_invalid=4)
    assert (episode.stop, episode.error, len(episode.steps), len(server.bodies)) == ("invalid", None, 4, 4)
    assert "--action-mode schema" in episode.steps[-1].notes[0]


async def test_an_invalid_reply_is_a_step_and_the_model_is_told_why():
    async with stand_in(move("north"), move()) as server:
        episode = await play(policy_for(server))
    first = episode.steps[0]
    assert (first.action, first.reward, first.invalid) == (None, 0, "'north' is no direction")
    assert first.invalid in said(server.bodies[1])[-1]
    assert said(server.bodies[1])[-1].endswith("room 0")


async def test_a_reply_spent_on_reasoning_names_the_token_limit():
    async with stand_in(completion(f"<think>{UP}", finish="length"), move()) as server:
        episode = await play(policy_for(server))
    assert "token limit" in episode.steps[0].invalid
    assert "--max-tokens" in episode.steps[0].notes[0]


async def test_malformed_arguments_are_kept_in_the_record():
    async with stand_in(calling('{"actions": [up'), move()) as server:
        episode = await play(policy_for(server))
    (call,) = episode.steps[0].reply["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"malformed_arguments": '{"actions": [up'}


@pytest.mark.parametrize(("history", "rooms"), [(None, "0123"), (9, "0123"), (2, "123"), (1, "23"), (0, "3")])
async def test_a_games_history_is_whole_a_window_or_none(history, rooms):
    async with stand_in(move()) as server:
        await play(policy_for(server, history=history), walk(4))
    system, *rest = said(server.bodies[-1])
    assert system.startswith("Walk.")
    assert rest[::2] == [f"room {room}" for room in rooms]


@pytest.mark.parametrize(
    ("history", "sent"),
    [
        (None, "rules q0 a0 q1 a1 q2 a2 q3"),
        (2, "rules q0 a1 q2 a2 q3"),
        (1, "rules q0 a2 q3"),
        (0, "rules q3"),
    ],
)
async def test_a_chats_history_is_whole_a_window_or_none_and_a_retry_keeps_it(history, sent):
    async with stand_in(*map(completion, ["a0", "a1", "a2", "pass", "a3"])) as server:
        episode = await play(policy_for(server, history=history), Interview)
    assert said(server.bodies[3]) == sent.split()
    *again, complaint = said(server.bodies[4])
    assert (again, "answer properly" in complaint) == ([*sent.split(), "pass"], True)
    assert episode.steps[-1].action == {"role": "assistant", "content": "a3"}


@pytest.mark.parametrize("env", [walk(4), Interview], ids=["game", "chat"])
@pytest.mark.parametrize("history", [None, 0, 1, 2, 3])
async def test_whatever_the_model_does_every_request_is_in_valid_order(env, history):
    script = [REFUSAL, calling(UP, UP), calling(UP, "{oops"), completion("pass"), move(), REFUSAL]
    async with stand_in(*script, calling(UP, name="jump"), completion(UP), move()) as server:
        episode = await play(policy_for(server, history=history), env)
    assert (episode.stop, len(server.bodies) >= 8) == ("terminated", True)
    for body in server.bodies:
        assert_valid_order(body["messages"])


async def test_a_games_steps_hold_each_message_once():
    async with stand_in(move(), calling("{oops"), calling(UP, UP), move()) as server:
        episode = await play(policy_for(server), walk(3))
    stored = [message for step in episode.steps for message in (*step.prompt, step.reply)]
    assert stored[:-1] == server.bodies[-1]["messages"]


async def test_a_chats_messages_are_its_actions_and_observations_and_are_not_stored_again():
    async with stand_in(completion("a")) as server:
        episode = await play(policy_for(server), Interview)
    assert [(step.prompt, step.reply) for step in episode.steps] == [(None, None)] * 4
    assert server.bodies[0].keys() == {"model", "messages"}


async def test_a_chat_may_answer_in_plain_text():
    class Terse(Interview):
        async def step(self, message):
            return Step("go on")

    async with stand_in(completion("a")) as server:
        await play(policy_for(server), Terse, max_turns=2)
    assert server.bodies[1]["messages"][-1] == {"role": "user", "content": "go on"}


async def test_a_pydantic_schema_is_offered_and_enforced():
    class Move(pydantic.BaseModel):
        way: Literal["up", "down"]
        far: int = 1

    env = walk(prompt=Prompt(schema=Move, read=lambda move: [move.way] * move.far))
    async with stand_in(completion('{"way": "in"}'), completion('{"way": "up", "far": 2}')) as server:
        episode = await play(policy_for(server, action_mode="schema"), env)
    offered = server.bodies[0]["response_format"]["json_schema"]
    assert (offered["schema"], offered["strict"]) == (Move.model_json_schema(), False)
    assert "'up' or 'down'" in episode.steps[0].invalid
    assert episode.steps[1].action == ["up", "up"]


async def test_a_schema_that_no_reply_could_meet_is_an_error_before_any_call():
    async with stand_in(completion("3")) as server:
        episode = await play(policy_for(server), walk(prompt=Prompt(schema={"type": "integer"})))
    assert ("must describe an object" in episode.error.message, server.bodies) == (True, [])


async def test_without_a_prompt_text_goes_in_and_text_comes_out():
    async with stand_in(completion("<think>hmm</think>look"), move(), completion("go")) as server:
        episode = await play(policy_for(server), walk(2, prompt=None))
    assert [step.action for step in episode.steps] == ["look", None, "go"]
    assert (said(server.bodies[1]), server.props_asked) == (["room 0", "look", "room 1"], 0)


async def test_sent_seeds_differ_by_sample_and_repeat_by_run():
    async with stand_in(move()) as server:
        for _ in range(2):
            await run_episodes(tasks(1), env=walk(), policy=policy_for(server, send_seed=True), samples=3)
    seeds = [body["seed"] for body in server.bodies]
    assert (len(set(seeds)), set(seeds[:3])) == (3, set(seeds[3:]))


@pytest.mark.parametrize("bad", [{"model": "gpt"}, {"action_mode": "json"}, {"history": -1}])
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(ConfigError, match=min(bad)):
        ChatPolicy(**{"model": ChatModel("m", base_url="http://127.0.0.1:8000/v1"), **bad})


async def test_a_script_that_runs_out_truncates_its_episode():
    episode = await play(ScriptedPolicy("ab"), walk(5))
    assert ([step.action for step in episode.steps], episode.ending) == (["a", "b"], "script_ended")
