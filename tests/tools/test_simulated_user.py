"""Several models in an episode: a simulated user, and spending by role."""

import json
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal

from actors import (
    Budget,
    ChatPolicy,
    ConfigError,
    Judge,
    RunStopped,
    load_environment,
    model_role,
    open_run,
    run_episodes_sync,
    with_simulated_user,
)
from actors.engine.runtime import block_on
from actors.envs.datasets.chat import ask
from tests.agents.support import model_at, tasks, user
from tests.cli.conftest import episodes, scratch
from tests.conftest import ROOT
from tests.providers import Call, Says, Tokens, provider

__all__ = ["episodes", "scratch"]


def customer(messages):
    """States its goal, then says yes, and then leaves."""
    goal = messages[0]["content"].rpartition("Your goal:\n")[2]
    return Says([goal, "Yes.", "Thanks. ###STOP###"][len(messages) // 2 - 1], usage=Tokens(1000, 1))


def clerk(messages, is_careless):
    request, last = messages[1]["content"], messages[-1]
    if last["role"] == "tool" or last["content"] != "Yes.":
        return Says("Done." if last["role"] == "tool" else "Are you sure?", usage=Tokens(10, 1))
    call = (
        Call("cancel_order", {"number": 102}) if is_careless else Call("hand_over", {"summary": "Too late."})
    )
    if "Middlemarch" in request:
        call = Call("cancel_order", {"number": 101})
    elif "Dubliners" in request:
        call = Call("change_address", {"number": 103, "address": "9 Hill Road"})
    return Says(calls=[call], usage=Tokens(10, 1))


def answer(body):
    if body["model"] in ("judge", "critic", "mute"):
        return Says("" if body["model"] == "mute" else "No verdict.", usage=Tokens(500, 1))
    messages = body["messages"]
    return customer(messages) if body["model"] == "customer" else clerk(messages, body["model"] == "careless")


@pytest.fixture
def server():
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(provider(answer)) as serving:
        serving.flags = f"--base-url {serving.url} --user-model customer --user-base-url {serving.url}"
        yield serving


@pytest.mark.parametrize(("model", "rewards"), [("clerk", [1, 1, 1]), ("careless", [1, 1, 0])])
def test_the_bookshop_example(episodes, server, model, rewards):
    line = f"run -k 2 --model {model} {server.flags} --user-ending-tool hand_over"
    line += " --episode-tokens 100 --price 1,0 --out a"
    ran, run = episodes(line, ROOT / "examples" / "bookshop.py"), open_run("a")
    assert [(each.reward, each.ending) for each in run.episodes[::2]] == [
        (each, "terminated") for each in rewards
    ]
    assert run.summary.pass_all_k[2].mean == sum(rewards) / 3
    assert all(label in ran.out for label in ("pass^2", "by the policy", "by the user"))

    roles = run.summary.spend_by_role
    asked = {name: [body for body in server.bodies if body["model"] == name] for name in (model, "customer")}
    assert (roles["policy"].input_tokens, roles["user"].input_tokens) == (
        10 * len(asked[model]),
        1000 * len(asked["customer"]),
    )
    assert roles["user"].cost == pytest.approx(roles["user"].input_tokens / 1e6)
    assert "You are brief" not in json.dumps(asked[model])
    assert "You are brief" in json.dumps(asked["customer"])
    assert not any(word in json.dumps(asked["customer"]) for word in ("cancel_order", "bookshop"))
    assert "simulated user" in episodes("replay a").err


def test_a_data_file_of_personas_and_goals_is_judged_by_the_whole_chat(episodes, server):
    Path("users.csv").write_text("Persona,goal\nA nurse.,Move a booking.\n")
    judge = f"--scorer judge --judge-model judge --judge-base-url {server.url} --judge-criteria Helpful"
    line = f"run users.csv --system Help. --model clerk {server.flags} {judge} --out a"
    episodes(f"{line} --user-turns 1")
    [episode], judged = open_run("a").episodes, server.bodies[-1]["messages"][-1]["content"]
    assert (episode.ending, episode.initial) == (
        "truncated",
        [{"role": "system", "content": "Help."}, user("Move a booking.")],
    )
    assert "A nurse." in server.bodies[0]["messages"][0]["content"]
    assert all(
        words in judged for words in ("goal: Move a booking.", "assistant: Are you sure?", "user: Yes.")
    )
    assert [call.role for call in episode.model_calls()] == ["user", "policy", "user", "judge"]
    assert "user.max_turns was 1" in episodes(f"{line} --resume").err


def test_a_resume_hears_the_user_again_and_a_silent_user_is_no_zero(server):
    async def shop(name):
        return with_simulated_user(
            await load_environment(ROOT / "examples" / "bookshop.py"), model_at(server, name)
        )

    options = {"policy": ChatPolicy(model_at(server, "clerk")), "max_tasks": 1}
    env = block_on(lambda: shop("customer"))
    with pytest.raises(RunStopped):
        run_episodes_sync(env=env, **options, out="a", budget=Budget(tokens=1500))
    summary = run_episodes_sync(env=env, **options, out="a", resume=True).summary
    assert (summary.reward.mean, summary.spend.replayed_calls, server.turns) == (1, 3, 6)
    [episode] = run_episodes_sync(env=block_on(lambda: shop("mute")), **options).episodes
    assert (episode.reward, "said nothing" in episode.error.message) == (None, True)


def test_a_role_of_ones_own_is_reported_apart_and_uses_none_of_the_episodes_budget(server):
    async def with_a_hint(turn):
        with model_role("critic"):
            await model_at(server, "critic").complete([user("Hint.")])
        return (await model_at(server, "clerk").complete([user("Hi."), user("Act.")])).text

    options = {"episode_budget": Budget(tokens=100), "scorer": Judge(model_at(server, "judge"))}
    result = run_episodes_sync(tasks(), env=ask, policy=with_a_hint, **options)
    spent = {role: spend.input_tokens for role, spend in result.summary.spend_by_role.items()}
    assert (spent, result.episodes[0].ending) == ({"policy": 10, "critic": 500, "judge": 500}, "terminated")
    assert [each.role for each in result.episodes[0].trace.exchanges] == ["critic", "policy"]
    with pytest.raises(ConfigError, match="one word"), model_role("a b"):
        pass


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("sokoban --user-model m --user-base-url http://127.0.0.1:1/v1", "no local chat environment"),
        ("sokoban --user-turns 3", "add --user-model"),
        ("sokoban --user-model m", "--user-base-url"),
        (
            "game.py --user-model m --user-base-url http://127.0.0.1:1/v1 --user-ending-tool bye",
            "no tool called 'bye'",
        ),
    ],
)
def test_bad_flags_are_refused(episodes, flags, problem):
    ran = episodes(f"run {flags}")
    assert (ran.code, problem in ran.err) == (2, True), ran.err
