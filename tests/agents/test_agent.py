"""`Agent` as a policy: what it is given, what it returns, and how it fails."""

import asyncio
import logging
import threading
from dataclasses import replace

import anyio
import pytest

from actors import (
    Agent,
    Budget,
    ConfigError,
    Environment,
    Limits,
    RunStopped,
    ScriptedPolicy,
    Task,
    Usage,
    Workers,
    final_answer,
    image_part,
    load_environment,
    record_call,
    run_episodes,
    tool_environment,
    with_fallback,
)
from actors.envs.datasets.chat import LATER_TURNS, ask
from tests.agents.support import KEY, PROGRAM, chatter, inside, model_at, post, run, tasks, user
from tests.providers import Refused, Says, provider

pytestmark = pytest.mark.anyio
PNG = b"\x89PNG\r\n\x1a\n and so on"


class Echo:
    settings = {"model": "echo", "temperature": 0}  # noqa: RUF012
    needs_seed = True

    def __init__(self):
        self.params = []

    async def complete(self, messages, **params):
        def send(call):
            call.usage = Usage(3, 1)
            return messages[-1]["content"].upper()

        self.params.append(params)
        return await record_call("echo", {"messages": messages, **params}, send)


async def direct(context):
    return await context.model.complete(context.messages)


def plain(context):
    assert threading.current_thread() is not threading.main_thread()
    return asyncio.run(context.model.complete(context.messages)).text


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("agent", [direct, plain])
async def test_a_function_calls_the_model_without_http(agent):
    result = await run(agent, Echo(), 3)
    assert [final_answer(each) for each in result.episodes] == [f"QUESTION {n}." for n in range(3)]
    assert (result.summary.spend.calls, result.summary.warnings) == (3, [])


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_on_trio_the_gateway_is_refused_by_name():
    with pytest.raises(ConfigError, match="needs an asyncio event loop"):
        await run(PROGRAM, Echo())
    with pytest.raises(RunStopped, match="needs an asyncio event loop"):
        await run(lambda context: context.base_url, Echo())


async def test_any_model_serves_the_gateway_with_its_own_settings_and_a_seed_for_each_sample():
    async def solve(context):
        return [(await post(context, temperature=1, top_p=0.5)).message["content"] for _ in range(2)]

    models = Echo(), Echo()
    for model in models:
        said, episode = await inside(solve, model)
    assert said == ["QUESTION 0."] * 2
    assert episode.notes == ["the run's `temperature` replaced the agent's own"]
    first, second = models[0].params
    assert first.keys() == {"top_p", "seed"}
    assert first["seed"] != second["seed"]
    assert models[0].params == models[1].params


async def test_it_is_given_the_whole_chat_at_each_turn_and_never_the_target():
    seen = []

    def solve(context):
        seen.append((context.prompt, len(context.messages), context.api_key, repr(vars(context))))
        context.messages[0]["content"] = "changed"
        return f"Answer {len(seen)}."

    chat = [{"role": "system", "content": "Be brief."}, user("One?")]
    task = Task("1", chat, target="the target", metadata={LATER_TURNS: ["Two?"]})
    [episode] = (await run_episodes([task], env=ask, policy=Agent(solve, model=Echo()))).episodes
    assert [each[:2] for each in seen] == [
        ("Be brief.\n\nOne?", 2),
        ("system: Be brief.\n\nuser: One?\n\nassistant: Answer 1.\n\nuser: Two?", 4),
    ]
    assert seen[0][2] == seen[1][2]
    assert "the target" not in repr(seen)
    assert (episode.initial, final_answer(episode)) == (chat, "Answer 2.")


@pytest.mark.parametrize(
    ("returned", "answer"),
    [
        (42, "42"),
        (0, "0"),
        ({"a": [1]}, '{"a":[1]}'),
        ({"role": "assistant", "content": "Hi"}, "Hi"),
        (None, ""),
    ],
)
async def test_any_value_is_an_answer(returned, answer):
    [episode] = (await run(lambda context: returned, Echo())).episodes
    assert final_answer(episode) == answer
    assert ("the agent gave no answer" in episode.notes) == (returned is None)


async def test_it_plays_a_game_in_text():
    sokoban = await load_environment("sokoban")
    policy = Agent(lambda context: '{"actions": ["up"]}' if "schema" in context.prompt else "", model=Echo())
    [episode] = (await run_episodes(env=sokoban, policy=policy, max_tasks=1, max_turns=2)).episodes
    assert [step.action for step in episode.steps] == [["up"], ["up"]]


async def test_it_can_call_the_environments_tools():
    def double(number: int) -> int:
        """Doubles a number."""
        return 2 * number

    def solve(context):
        if context.messages[-1]["role"] == "tool":
            return context.messages[-1]["content"]
        function = {"name": context.tools[0]["function"]["name"], "arguments": '{"number": 21}'}
        return {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}

    [episode] = (await run(solve, Echo(), env=tool_environment([double]))).episodes
    assert final_answer(episode) == "42"


async def test_an_image_that_the_model_never_saw_is_noted():
    async def only_text(context):
        return await context.model.complete([user(context.prompt)])

    task = Task("1", [user([image_part(PNG), {"type": "text", "text": "What is it?"}])])
    async with provider(Says("A cat.")) as server:
        for agent, notes in ((direct, 0), (only_text, 1)):
            result = await run_episodes([task], env=ask, policy=Agent(agent, model=model_at(server)))
            assert sum("never showed" in note for note in result.episodes[0].notes) == notes


async def test_an_agent_that_makes_no_call_is_warned_of_at_once_and_in_the_summary(caplog):
    with caplog.at_level(logging.WARNING):
        result = await run(lambda context: "From elsewhere.", Echo(), 3)
    [warning] = result.summary.warnings
    assert warning.startswith("In 3 episodes, the agent finished without one model call")
    assert "context.base_url" in warning
    assert caplog.text.count("agent_made_no_call") == 1


@pytest.mark.parametrize("error", [KeyError("lost"), SystemExit(3)])
async def test_a_crash_fails_its_episode_alone_and_keeps_its_calls(error):
    async def solve(context):
        answer = await chatter(context, 2)
        if context.prompt == "Question 1.":
            raise error
        return answer

    async with provider(Says("Yes.")) as server:
        result = await run(solve, model_at(server), 3)
    assert [each.stop for each in result.episodes] == ["terminated", "error", "terminated"]
    crashed = result.episodes[1]
    assert (crashed.reward, crashed.error.stage, len(crashed.trace.exchanges)) == (None, "policy", 2)
    assert result.summary.spend.calls == server.turns == 6


async def test_a_retry_hears_the_replies_again_and_records_them_once():
    tries = []

    async def solve(context):
        answer = await chatter(context, 2)
        tries.append(context.api_key)
        return answer if len(tries) > 1 else 1 / 0

    async with provider(Says("One."), Says("Two.")) as server:
        result = await run(solve, model_at(server), retries=1)
    [episode] = result.episodes
    assert (final_answer(episode), server.turns, len(episode.trace.exchanges)) == ("Two.", 2, 2)
    assert result.summary.spend.calls == 2


async def test_a_fallback_covers_an_agents_crash():
    policy = with_fallback(Agent(lambda context: 1 / 0, model=Echo()), ScriptedPolicy(["Saved."]))
    [episode] = (await run_episodes(tasks(), env=ask, policy=policy)).episodes
    assert [step.source for step in episode.steps] == ["fallback"]


async def swallowing(context):
    await post(context)
    return "Sorry, I could not."


async def test_an_agent_is_never_scored_on_a_server_that_failed():
    async with provider(Refused(500, "down")) as server:
        result = await run(swallowing, model_at(server, retries=1), patience=0)
    [episode] = result.episodes
    assert (episode.reward, episode.error.type, server.turns) == (None, "ModelError", 2)


async def test_a_refused_key_stops_the_run_whatever_the_agent_does():
    async with provider(Refused(401, "bad key")) as server:
        with pytest.raises(RunStopped, match="check the key"):
            await run(swallowing, model_at(server))


async def test_an_outage_is_waited_out_unseen_by_the_agent():
    async with provider(Says("Up."), *[Refused(503, "down")] * 4, Says("Back.")) as server:
        [episode] = (await run(chatter, model_at(server, retries=1))).episodes
    assert final_answer(episode) == "Back."
    assert episode.notes == ["episodes waited out an outage of m"]
    assert len(episode.trace.exchanges) == 3


OVERFLOW = Refused(400, "too many tokens", code="context_length_exceeded")


async def test_an_agent_that_gives_up_on_a_full_context_is_scored_unless_it_never_played():
    async with provider(Says("One."), OVERFLOW) as server:
        [played, never] = (await run(chatter, model_at(server), 2, limits=Limits(episodes=1))).episodes
    assert (played.ending, played.reward) == ("context_overflow", 0)
    assert ("never fitted" in never.error.message, never.reward) == (True, None)
    assert "the agent then ended with AssertionError" in played.notes[-1]


@pytest.mark.parametrize("budget", [None, Budget(tokens=15)])
async def test_an_agent_whose_prompt_never_fits_does_not_pay_for_summaries_for_ever(budget):
    def small(body):
        if "tools" in body:
            raise OVERFLOW
        return Says("A summary.")

    async def solve(context):
        for _ in range(50):
            await post(context, tools=[{"type": "function", "function": {"name": "bash"}}])
            if (await post(context)).status != 200:
                break
        return "I give up."

    async with provider(small) as server:
        result = await run(solve, model_at(server), episode_budget=budget)
    assert (result.episodes[0].reward, "never fitted" in result.episodes[0].error.message) == (None, True)
    assert len(server.bodies) <= 7


@pytest.mark.parametrize("refusal", [OVERFLOW, Refused(400, "bad image")])
async def test_an_agent_that_hides_its_refusals_in_an_answer_is_not_scored(refusal):
    async def solve(context):
        await post(context)
        return "Sorry."

    async with provider(refusal) as server:
        [episode] = (await run(solve, model_at(server))).episodes
    assert (episode.reward, episode.error.stage) == (None, "policy")


@pytest.mark.parametrize("in_state", [False, True])
async def test_langchains_message_is_read_as_its_text(in_state):
    message = {"type": "ai", "content": [{"type": "text", "text": "It is 7."}], "tool_calls": []}
    returned = {"messages": [{"type": "human", "content": "Hi."}, message]} if in_state else message
    assert final_answer((await run(lambda context: returned, Echo())).episodes[0]) == "It is 7."


async def test_an_agent_that_calls_only_another_role_is_warned_of():
    async def solve(context):
        return await context.model.complete(context.messages, model="helper")

    result = await run(Agent(solve, model=Echo(), roles={"helper": Echo()}), None)
    assert "never called the run's model" in result.summary.warnings[0]


async def test_a_key_does_not_reach_the_record_without_http_either(tmp_path):
    async def solve(context):
        return await context.model.complete([user(f"KEY={KEY}")])

    async with provider(Says("Seen.")) as server:
        result = await run(solve, model_at(server), out=tmp_path / "run")
    assert result.episodes[0].trace.messages[0] == server.bodies[0]["messages"][0] == user("KEY=[key]")


@pytest.mark.parametrize(
    ("api", "words"), [("chat", "maximum context length"), ("messages", "prompt is too long")]
)
async def test_an_agent_may_shorten_its_history_and_go_on(api, words):
    async def solve(context):
        return [await post(context, api), await post(context, api)]

    async with provider(OVERFLOW, Says("Short.")) as server:
        (refused, answered), episode = await inside(solve, model_at(server))
    assert words in refused.json["error"]["message"]
    assert (refused.status, answered.status, episode.ending) == (400, 200, "terminated")


async def test_a_deadline_aborts_the_call_in_flight_and_keeps_the_conversation():
    aborted = anyio.Event()

    async def hang(body):
        try:
            await anyio.sleep_forever()
        finally:
            aborted.set()

    async with provider(Says("One."), hang) as server:
        [episode] = (await run(chatter, model_at(server), limits=Limits(policy_timeout=2))).episodes
        await aborted.wait()
    assert episode.error.type == "TimeoutError"
    assert [each.reply is None for each in episode.trace.exchanges] == [False, True]


@pytest.mark.parametrize("agent", [chatter, [*PROGRAM, "chat", "{prompt}", "3"]], ids=["function", "program"])
async def test_it_plays_in_workers(agent):
    async with provider(Says("Yes.")) as server:
        result = await run(agent, model_at(server), 4, workers=Workers(2))
    assert [(final_answer(each), len(each.trace.exchanges)) for each in result.episodes] == [("Yes.", 3)] * 4
    assert result.summary.spend.calls == server.turns == 12


@pytest.mark.parametrize(("replayable", "turns"), [(True, 3), (False, 5)])
async def test_a_resume_goes_on_inside_the_agent_if_the_environment_is_replayable(
    replayable, turns, tmp_path
):
    starts = []

    async def solve(context):
        starts.append(None)
        call = {"id": f"new-{len(starts)}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        context.messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": f"{context.base_url} {context.api_key}"},
        ]
        return await chatter(context)

    options = {"env": replace(Environment.of(ask), replayable=replayable), "out": tmp_path, "resume": True}
    async with provider(Says("Yes.")) as server:
        with pytest.raises(RunStopped):
            await run(solve, model_at(server), budget=Budget(tokens=24), **options)
        result = await run(solve, model_at(server), **options)
    assert result.summary.spend.calls == server.turns == turns
    assert len(result.episodes[0].trace.exchanges) == 3


async def test_a_resume_goes_live_where_the_requests_differ(tmp_path):
    second = iter(["Monday.", "Tuesday."])

    async def solve(context):
        for text in ("First.", next(second), "Third."):
            answer = await post(context, messages=[user(text)])
        return answer.message["content"]

    async with provider(Says("Yes.")) as server:
        with pytest.raises(RunStopped):
            await run(solve, model_at(server), budget=Budget(tokens=24), out=tmp_path)
        result = await run(solve, model_at(server), out=tmp_path, resume=True)
    assert [body["messages"][0]["content"] for body in server.bodies] == [
        "First.",
        "Monday.",
        "Tuesday.",
        "Third.",
    ]
    assert result.summary.spend.calls == 4
    assert "a request differed" in result.episodes[0].notes[0]


@pytest.mark.parametrize(
    ("agent", "options", "problem"),
    [
        (lambda: 1, {}, "must take one argument"),
        (direct, {"cwd": "."}, "are for an agent that is a program"),
        (direct, {"model": "gpt-4o"}, "needs a model"),
        (direct, {"roles": {"policy": Echo()}}, "another name"),
        (3, {}, "a function, a command or a preset"),
        ("", {}, "a function, a command or a preset"),
        ("run 'it", {}, "check its quotes"),
        ("run {prompt} | tee log", {}, "not run by a shell"),
        ("sh -c 'run {prompt}'", {}, "whole argument"),
        (["{prompt}"], {}, "whole argument"),
        ("run", {"env": {"A": 1}}, "all as text"),
    ],
)
def test_a_bad_agent_is_refused_with_its_remedy(agent, options, problem):
    with pytest.raises(ConfigError, match=problem):
        Agent(agent, **{"model": Echo()} | options)
