"""An agent's requests take the one model path, with its limits and budgets."""

import asyncio

import anyio
import pytest

from actors import Agent, Budget, ChatModel, Limits, Price, Runtime, batched, final_answer, run_episodes
from actors.agents import session
from actors.envs.datasets.chat import ask
from actors.runs.pace import find_bottleneck
from tests.agents.support import PROGRAM, chatter, inside, model_at, post, run, tasks, user
from tests.providers import Says, provider

pytestmark = pytest.mark.anyio


class Overlap:
    """A script's entry that holds the first requests until so many are in flight, and notes the peak."""

    def __init__(self, count):
        self.count, self.now, self.peak, self.reached = count, 0, 0, anyio.Event()

    async def __call__(self, body):
        self.now += 1
        self.peak = max(self.peak, self.now)
        if self.now == self.count:
            self.reached.set()
        await self.reached.wait()
        for _ in range(20):
            await anyio.lowlevel.checkpoint()
        self.now -= 1
        return Says("Yes.")


async def test_an_agent_that_is_busy_with_a_tool_holds_no_slot():
    in_tool = asyncio.Barrier(6)

    async def solve(context):
        await post(context)
        await in_tool.wait()
        return await chatter(context, 1)

    async with provider(overlap := Overlap(1)) as server:
        result = await run(solve, model_at(server, max_in_flight=1), 6, limits=Limits(policy=1))
    assert (result.summary.scored, server.turns, overlap.peak) == (6, 12, 1)


@pytest.mark.parametrize(("limit", "in_flight", "peak"), [(64, None, 8), (3, None, 3), (64, 2, 2)])
async def test_parallel_calls_run_in_parallel_up_to_the_limits(limit, in_flight, peak):
    async def solve(context):
        return await asyncio.gather(*(post(context) for _ in range(8)))

    async with provider(overlap := Overlap(peak)) as server:
        _, episode = await inside(
            solve, model_at(server, max_in_flight=in_flight), limits=Limits(policy=limit)
        )
    assert (overlap.peak, server.turns, len(episode.steps[0].calls)) == (peak, 8, 8)


async def test_no_slot_is_lost_or_gained_when_a_run_is_left():
    async def solve(context):
        await asyncio.gather(*(post(context) for _ in range(4)))

    async with provider(overlap := Overlap(3), overlap, lambda body: anyio.sleep_forever()) as server:
        policy = Agent(solve, model=model_at(server, max_in_flight=3))
        overlap.count = 2
        async with Runtime(Limits(policy=5)) as runtime:
            async with runtime.stream(tasks(4), env=ask, policy=policy):
                await overlap.reached.wait()
            assert runtime._context.policy_stage.slots.free == 5
            assert (runtime.meters()["policy"].active, runtime.meters()["policy"].queued) == (0, 0)


async def test_programs_have_a_limit_that_can_be_named_as_the_bottleneck():
    async with provider(overlap := Overlap(2)) as server:
        result = await run(
            [*PROGRAM, "chat", "{prompt}", "1"], model_at(server), 8, limits=Limits(programs=2)
        )
    pace = result.summary.pace
    assert (result.summary.scored, overlap.peak, pace.stages["programs"].peak) == (8, 2, 2)
    assert find_bottleneck(pace.stages, pace.seconds, 0, 0).limit == "programs"


@pytest.mark.parametrize("noticed", [True, False], ids=["hung_up", "retry_header"])
async def test_a_retry_joins_the_call_in_flight(noticed, monkeypatch):
    arrived, retried, submit, calls = anyio.Event(), anyio.Event(), session.Session.submit, []

    def watched(*args, **options):
        calls.append(submit(*args, **options))
        if len(calls) == 2:
            retried.set()
        return calls[-1]

    async def slow(body):
        arrived.set()
        await retried.wait()
        return Says("Late.")

    async def solve(context):
        first = asyncio.ensure_future(post(context))
        await arrived.wait()
        if noticed:
            first.cancel()
            while calls[0].has_client:  # noqa: ASYNC110
                await anyio.sleep(0.001)
        second = await post(context, headers={} if noticed else {"x-stainless-retry-count": "1"})
        await asyncio.wait([first])
        return second.message["content"], (await post(context)).message["content"]

    monkeypatch.setattr(session.Session, "submit", watched)
    async with provider(slow, Says("Another.")) as server:
        said, episode = await inside(solve, model_at(server))
    assert (said, server.turns, len(episode.steps[0].calls)) == (("Late.", "Another."), 2, 2)


@pytest.mark.parametrize(
    ("budget", "ending"), [(Budget(tokens=30), "token_budget"), (Budget(cost=30), "cost_budget")]
)
@pytest.mark.parametrize(
    "agent",
    [lambda context: chatter(context, 60), [*PROGRAM, "chat", "{prompt}", "60"]],
    ids=["function", "program"],
)
async def test_a_spent_budget_ends_the_agent_and_the_episode_is_scored(agent, budget, ending):
    options = {"episode_budget": budget, "prices": {"*": Price(1e6, 1e6)}}
    async with provider(Says("More.")) as server:
        result = await run(
            agent, model_at(server), 2, scorer=lambda each: len(each.trace.exchanges), **options
        )
    assert [(each.stop, each.ending, each.reward) for each in result.episodes] == [
        ("truncated", ending, 3)
    ] * 2
    assert result.summary.spend.calls == server.turns == 6


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_an_agent_that_handles_the_refusal_still_gives_its_answer(api):
    async def solve(context):
        return [await post(context, api, stream=True) for _ in range(2)][-1]

    async with provider(Says("More.")) as server:
        refused, episode = await inside(solve, model_at(server), episode_budget=Budget(tokens=1))
    assert (refused.status, refused.headers["x-should-retry"]) == (400, "false")
    assert refused.json["error"]["message"] == "the episode's token budget is spent"
    assert (final_answer(episode), episode.ending) == ("Done.", "token_budget")


async def test_an_agent_that_ignores_the_refusal_is_stopped(monkeypatch):
    monkeypatch.setattr(session, "GRACE_SECONDS", 0.05)
    async with provider(Says("More.")) as server:
        result = await run(
            [*PROGRAM, "stubborn", "{prompt}"], model_at(server), episode_budget=Budget(tokens=20)
        )
    [episode] = result.episodes
    assert (episode.ending, episode.reward, server.turns) == ("token_budget", 0, 2)
    assert episode.trace.programs[0].exit_status is None


async def test_calls_that_were_queued_when_the_budget_ran_out_are_not_sent():
    async def solve(context):
        return [each.status for each in await asyncio.gather(*(post(context) for _ in range(6)))]

    async with provider(Says("More.")) as server:
        statuses, _ = await inside(solve, model_at(server, max_in_flight=1), episode_budget=Budget(tokens=20))
    assert (sorted(statuses), server.turns) == ([200, 200, 400, 400, 400, 400], 2)


async def test_a_time_budget_ends_the_agent_and_the_episode_is_scored():
    async def solve(context):
        await anyio.sleep_forever()

    model = ChatModel("m", base_url="http://127.0.0.1:9/v1")  # It is never called.
    [episode] = (await run(solve, model, episode_budget=Budget(seconds=0.05))).episodes
    assert (episode.ending, episode.reward) == ("time_budget", 0)


async def test_an_ordinary_policys_inner_calls_keep_to_the_episodes_budget():
    async def policy(turn):
        for _ in range(60):
            await model.complete(turn.observation)

    async with provider(Says("More.")) as server:
        model = model_at(server)
        result = await run_episodes(tasks(), env=ask, policy=policy, episode_budget=Budget(tokens=30))
    assert (result.episodes[0].ending, result.episodes[0].reward, server.turns) == ("token_budget", 0, 3)


async def test_a_batchs_calls_are_not_refused_or_traced_as_its_first_episodes():
    async def decide(turns):
        return [(await model.complete(turn.observation)).message for turn in turns]

    async with provider(Says("Yes.")) as server:
        model, options = model_at(server), {"episode_budget": Budget(tokens=20)}
        result = await run_episodes(tasks(4), env=ask, policy=batched(decide, size=4, wait=60), **options)
    assert [(each.ending, each.trace) for each in result.episodes] == [("terminated", None)] * 4


async def test_a_model_name_goes_to_its_role_and_any_other_to_the_runs_model():
    async def solve(context):
        said = [(await post(context, model=name)).message["content"] for name in ("gpt-4o", "mini", "m")]
        return " ".join([*said, (await context.model.complete([user("Hi.")], model="mini")).text])

    async with provider(lambda body: Says(body["model"])) as server:
        agent = Agent(solve, model=model_at(server), roles={"mini": model_at(server, "small")})
        [episode] = (await run(agent, None)).episodes
    assert final_answer(episode) == "m small m small"
    assert [call.role for call in episode.steps[0].calls] == ["policy", "mini", "policy", "mini"]


async def test_an_episodes_calls_keep_to_one_of_several_servers():
    async with provider(Says("A")) as one, provider(Says("B")) as other:
        result = await run(chatter, ChatModel("m", base_url=[one.url, other.url]), 6)
    served_by = [{call.attempts[0].endpoint for call in each.steps[0].calls} for each in result.episodes]
    assert [len(each) for each in served_by] == [1] * 6
    assert one.turns + other.turns == 18
