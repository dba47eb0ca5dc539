"""What is recorded of a policy's conversations, and who reads it."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors import Agent, Budget, ChatPolicy, Decision, Judge, ModelCall, export_run, run_episodes
from actors.cli.transcript import transcript
from actors.engine.trace_builder import TraceBuilder
from actors.envs.datasets.chat import ask
from actors.viewer.transcript import transcript_of
from protocol.chat import TokenChain
from protocol.context import Exchanged
from protocol.json_data import dumps
from tests.agents.support import PROGRAM, chatter, model_at, post, run, tasks, user
from tests.providers import Says, provider
from tests.standin import completion, stand_in

pytestmark = pytest.mark.anyio


def tokenized(body):
    """Replies `Re: LAST`. Its tokens are characters."""
    prompt, text = (
        "".join(each["content"] for each in body["messages"]),
        f"Re: {body['messages'][-1]['content']}",
    )
    reply = completion(text, prompt_token_ids=[*map(ord, prompt)])
    reply["choices"][0]["token_ids"] = [*map(ord, text)]
    reply["choices"][0]["message"]["reasoning_content"] = "Hmm."
    return reply


async def story(context):
    """A main conversation, with a side one and another model's in between, and then a rewritten history."""
    main = [user("Start.")]
    main += [(await post(context, messages=main)).message, user("Middle.")]
    await post(context, messages=[user("Aside.")])
    await post(context, messages=[user("Shorten.")], model="small")
    main += [(await post(context, messages=main)).message, user("End.")]
    await post(context, messages=[main[0], *main[2:]])
    return "Told."


STORY = [
    ["Start.", "Re: Start.", "Middle.", "Re: Middle."],
    ["Aside.", "Re: Aside."],
    ["Shorten.", "Re: Shorten."],
    ["Start.", "Middle.", "Re: Middle.", "End.", "Re: End."],
]


@pytest.fixture
async def told(tmp_path):
    async with stand_in(tokenized) as server:
        agent = Agent(story, model=model_at(server), roles={"small": model_at(server, "s")})
        return await run(agent, None, out=tmp_path / "run")


def texts(messages):
    return [message["content"] for message in messages]


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def sampled(row):
    return "".join(chr(token) for token, mask in zip(row["input_ids"], row["loss_mask"], strict=True) if mask)


async def test_every_conversation_is_recorded_with_each_message_once(told):
    trace = told.episodes[0].trace
    assert [texts(each.messages) for each in trace.conversations()] == STORY
    assert sorted(texts(trace.messages)) == sorted({text for each in STORY for text in each})
    assert [each.call for each in trace.exchanges] == [call.id for call in told.episodes[0].steps[0].calls]


async def test_show_and_the_viewer_give_each_message_once(told):
    shown = "\n".join(transcript(episode := told.episodes[0]))
    assert "Conversation 1: 2 calls to m\n" in shown
    assert "Conversation 3: 1 call to s as small" in shown
    assert (shown.count("Re: Middle."), shown.count("Hmm."), shown.count("3 messages as above")) == (1, 5, 1)
    assert [each["count"] for each in transcript_of(episode) if each["kind"] == "repeated"][-1] == 3


async def test_the_sft_export_has_the_policys_conversations_and_trains_on_each_reply_once(told, tmp_path):
    await export_run(told.path, tmp_path / "sft.jsonl")
    rows = rows_of(tmp_path / "sft.jsonl")
    assert [texts(row["messages"]) for row in rows] == [STORY[0], STORY[1], STORY[3]]
    assert [message.get("weight") for message in rows[2]["messages"]] == [None, None, 0, None, 1]


async def test_the_token_export_has_a_row_for_each_of_the_policys_conversations(told, tmp_path):
    await export_run(told.path, tmp_path / "tokens.jsonl", format="tokens")
    rows = rows_of(tmp_path / "tokens.jsonl")
    assert ["".join(map(chr, row["input_ids"])) for row in rows] == ["".join(STORY[at]) for at in (0, 1, 3)]
    assert [sampled(row) for row in rows] == ["Re: Start.Re: Middle.", "Re: Aside.", "Re: End."]


async def test_a_turn_that_its_budget_cut_short_is_exported(tmp_path):
    async with stand_in(tokenized) as server:
        result = await run(chatter, model_at(server), episode_budget=Budget(tokens=20), out=tmp_path / "run")
    assert result.episodes[0].steps == []
    assert result.episodes[0].calls[1].prompt_token_ids == [*map(ord, "Turn 2.")]
    for format in ("sft", "tokens"):
        await export_run(result.path, tmp_path / f"{format}.jsonl", format=format)
    assert [len(row["messages"]) for row in rows_of(tmp_path / "sft.jsonl")] == [4]
    assert [sampled(row) for row in rows_of(tmp_path / "tokens.jsonl")] == ["Re: Question 0.Re: Turn 2."]


async def test_the_judge_reads_the_conversations_up_to_a_limit():
    async with provider(Says("x" * 10_000)) as server, provider(Says("No verdict.")) as judge:
        for turns in ("1", "40"):
            await run([*PROGRAM, "chat", "{prompt}", turns], model_at(server), scorer=Judge(model_at(judge)))
    short, long = (body["messages"][1]["content"].partition("<transcript-")[2] for body in judge.bodies)
    assert "user: Question 0.\n\nassistant: xxx" in short
    assert "[6,000 characters left out]" in short
    assert "[The agent's program exited with status 0]" in long
    assert len(long.partition("</transcript-")[0]) < 48_100


@pytest.mark.parametrize("on_thread", [False, True])
async def test_an_ordinary_policys_inner_calls_are_recorded_and_exported(on_thread, tmp_path):
    async def think_twice(turn):
        messages = [user("Plan.")]
        messages += [(await model.complete(messages)).message, user("Act.")]
        reply = await model.complete(messages)
        messages[0]["content"] = "Changed since."
        return reply.text

    policy = (lambda turn: asyncio.run(think_twice(turn))) if on_thread else think_twice
    async with stand_in(tokenized) as server:
        model = model_at(server)
        result = await run_episodes(
            tasks(), env=ask, policy=policy, out=tmp_path / "run", scorer=Judge(model)
        )
    [conversation] = result.episodes[0].trace.conversations()
    await export_run(result.path, tmp_path / "sft.jsonl", env=ask)
    [row] = rows_of(tmp_path / "sft.jsonl")
    assert (
        texts(conversation.messages) == texts(row["messages"]) == ["Plan.", "Re: Plan.", "Act.", "Re: Act."]
    )


async def test_a_policy_that_names_its_reply_is_not_trained_on_another_models(tmp_path):
    async def with_a_hint(turn):
        await model_at(server, "critic").complete([user("Hint.")])
        reply = await model_at(server).complete([user("Act.")])
        return Decision(reply.message, prompt=[user("Act.")], reply=reply.message)

    async with stand_in(tokenized) as server:
        result = await run_episodes(tasks(), env=ask, policy=with_a_hint, out=tmp_path / "run")
    await export_run(result.path, tmp_path / "sft.jsonl", env=ask)
    assert [texts(row["messages"]) for row in rows_of(tmp_path / "sft.jsonl")] == [["Act.", "Re: Act."]]
    assert [call.role for call in result.episodes[0].steps[0].calls] == ["other", "policy"]


async def test_what_the_steps_already_hold_is_not_traced():
    async def own(turn):
        reply = await model.complete(prompt := [user("Mine.")])
        return Decision(reply.text, prompt=prompt, reply=reply.message)

    async with provider(Says("Yes.")) as server:
        model = model_at(server)
        for policy in (ChatPolicy(model), own):
            assert (await run_episodes(tasks(), env=ask, policy=policy)).episodes[0].trace is None


async def test_a_scorer_cannot_change_the_trace():
    def meddle(episode):
        episode.trace.messages[0]["content"] = "Changed."
        episode.trace.exchanges[0].prompt.clear()
        return 1

    async with provider(Says("Yes.")) as server:
        [episode] = (await run(chatter, model_at(server), scorer=meddle)).episodes
    assert episode.trace.conversations()[0].messages[0] == user("Question 0.")


def test_a_trace_and_its_token_ids_grow_linearly_though_conversations_alternate_and_repeat():
    def size(turns):
        builder, chain, calls = TraceBuilder(), TokenChain(), []
        chats = [[user(name)] for name in "abc"]
        for turn in range(turns):
            chat, reply = chats[turn % 3], {"role": "assistant", "content": f"Reply {turn}."}
            builder.add(1, Exchanged("m", "policy", chat, [{"name": "tool"}], turn, reply))
            ids = [*map(ord, "".join(texts(chat)))]
            calls.append(chain.shortened(ModelCall("m", prompt_token_ids=ids, token_ids=[1])))
            chat += [reply, user("Go on.")]
        return len(dumps([builder.trace, calls]))

    assert size(600) < 2.1 * size(300)


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 2), max_size=6), st.none() | st.integers(0, 2)), max_size=40)
)
def test_any_requests_read_back_as_they_were_made(made):
    builder, writer, reader = TraceBuilder(), TokenChain(), TokenChain()
    for prompt, reply in made:
        message = None if reply is None else user(reply)
        builder.add(1, Exchanged("m", "policy", [*map(user, prompt)], None, 1, message))
        stored = writer.shortened(ModelCall("m", prompt_token_ids=prompt, token_ids=[reply or 0]))
        assert list(reader.whole_prompt(stored)) == prompt
    trace = builder.trace
    wholes = [prompt + [reply] * (reply is not None) for prompt, reply in made]
    assert [texts(trace.messages_of(each)) for each in trace.exchanges] == wholes
    assert sum(len(each.exchanges) for each in trace.conversations()) == len(made)
