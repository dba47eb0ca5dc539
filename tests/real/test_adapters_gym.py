import pytest

from actors import ChatModel, ChatPolicy, ConfigError, Limits, ScriptedPolicy, load_environment, run_episodes
from tests.standin import completion, stand_in

pytestmark = [pytest.mark.heavy, pytest.mark.anyio]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def gymnasium():
    import gymnasium

    return gymnasium


@pytest.mark.parametrize("name", ["FrozenLake-v1", "Blackjack-v1", "Pendulum-v1"])
async def test_rewards_equal_gymnasiums_own_at_any_concurrency(name, gymnasium):
    import numpy

    env, runs = await load_environment(f"gym:{name}", {"max_episode_steps": 12}), []
    for concurrency in (1, 32):
        result = await run_episodes(
            env=env, policy="random", max_tasks=32, limits=Limits(episodes=concurrency)
        )
        assert result.summary.scored == 32
        for episode in result.episodes:
            direct = gymnasium.make(name, max_episode_steps=12)
            direct.reset(seed=episode.task.seed)
            for step in episode.steps:
                action = numpy.float32(step.action) if name == "Pendulum-v1" else step.action
                state, *outcome, _ = direct.step(action)
                assert [step.reward, step.terminated, step.truncated] == outcome
                assert step.observation["state"] == pytest.approx(numpy.asarray(state).tolist())
            assert episode.reward == pytest.approx(sum(step.reward for step in episode.steps))
        runs.append({episode.task_id: [step.action for step in episode.steps] for episode in result.episodes})
    assert runs[0] == runs[1]


async def test_a_model_sees_the_rules_and_its_place_and_is_told_of_a_bad_move():
    env = await load_environment("gym:FrozenLake-v1", {"is_slippery": False})
    replies = [completion(tool="act", arguments={"action": move}) for move in (7, 1, 1, 2, 1, 2, 2)]
    async with stand_in(*replies) as server:
        policy = ChatPolicy(ChatModel("m", base_url=server.url))
        [episode] = (await run_episodes(env=env, policy=policy, max_tasks=1)).episodes
    system, board = (message["content"] for message in server.bodies[0]["messages"])
    assert "0: Move left" in system
    assert board.startswith("[red:S]FFF\nFHFH")
    assert episode.steps[0].invalid == "7 is not in the action space, Discrete(4)"
    assert (episode.reward, episode.success, episode.stop) == (1, True, "terminated")


@pytest.mark.parametrize("action", [True, 1.5, "1", None, [1], -1, 10**30, {"a": 1}])
async def test_what_is_no_action_is_never_made_into_one(action):
    env = await load_environment("gym:FrozenLake-v1")
    [episode] = (await run_episodes(env=env, policy=ScriptedPolicy([action]), max_tasks=1)).episodes
    assert episode.steps[0].invalid


async def test_hooks_come_from_python_or_a_file_and_the_run_resumes(tmp_path):
    (tmp_path / "hooks.py").write_text("def read(text):\n    return ['left', 'right'].index(text)\n")
    args = {"show": lambda state, env: f"angle {state[2]:.1f}", "read": f"{tmp_path}/hooks.py:read"}
    env = await load_environment("gym:CartPole-v1", args)
    async with stand_in(completion("up"), completion("right")) as server:
        run = {"env": env, "policy": ChatPolicy(ChatModel("m", base_url=server.url)), "out": tmp_path / "run"}
        await run_episodes(**run, max_tasks=1)
        first, second = (await run_episodes(**run, max_tasks=2, resume=True)).episodes
    assert server.bodies[0]["messages"][-1]["content"].startswith("angle ")
    assert first.steps[0].invalid
    assert {step.action for step in second.steps} == {1}


async def test_a_text_environment_is_played_in_text(gymnasium, monkeypatch):
    class Parrot(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Text(5)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return "hello", {}

        def step(self, action):
            return "bye", 1.0, True, False, {"is_success": action == "hello", "live": object()}

    monkeypatch.setitem(
        gymnasium.registry, "Parrot-v0", gymnasium.envs.registration.EnvSpec("Parrot-v0", Parrot)
    )
    env = await load_environment("gym:Parrot-v0")
    async with stand_in(completion("far too long"), completion("hello")) as server:
        policy = ChatPolicy(ChatModel("m", base_url=server.url))
        [episode] = (await run_episodes(env=env, policy=policy, max_tasks=1)).episodes
    assert [step.action for step in episode.steps] == [None, "hello"]
    assert episode.success is True


@pytest.mark.parametrize(
    ("name", "args", "said"),
    [
        ("FrozenLak-v1", {}, "Did you mean"),
        ("FrozenLake-v1", {"icy": 1}, "icy"),
        ("FrozenLake-v1", {"show": "x"}, "FILE.py"),
    ],
)
async def test_mistakes_are_refused_on_loading(name, args, said):
    with pytest.raises(ConfigError, match=said):
        await load_environment(f"gym:{name}", args)
