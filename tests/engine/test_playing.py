import dataclasses
import functools
import random
import sqlite3
import threading

import anyio
import anyio.lowlevel
import pytest

from actors import (
    ConfigError,
    Decision,
    Environment,
    InvalidAction,
    Limits,
    Runtime,
    Score,
    ScriptedPolicy,
    Step,
    Task,
    load_environment,
    open_run,
    run_episodes,
    run_episodes_sync,
)
from tests.toys import Walk, essence, one, tasks, walk

pytestmark = pytest.mark.anyio


async def test_an_episode_records_each_step_in_causal_order():
    result = await run_episodes(tasks(1, length=3), env=Walk, policy=ScriptedPolicy([5, 6, 7]))

    [episode] = result.episodes
    assert (episode.initial, episode.stop, episode.reward) == (3, "terminated", 18)
    assert [(s.action, s.observation, s.terminated) for s in episode.steps] == [
        (5, 2, False),
        (6, 1, False),
        (7, 0, True),
    ]
    times = [time for s in episode.steps for time in (s.started, s.decided, s.ended)]
    assert [episode.started, *times, episode.ended] == sorted([episode.started, *times, episode.ended])


async def test_an_onlooker_sees_each_step_and_cannot_spoil_it():
    seen = []

    def on_step(live):
        seen.append((live.task_id, live.number, live.observation, live.step and live.step.action))
        raise OSError("the screen is off")

    result = await run_episodes(tasks(1), env=Walk, policy=one, on_step=on_step)
    assert (seen, result.summary.scored) == ([("0", 0, 2, None), ("0", 1, 1, 1), ("0", 2, 0, 1)], 1)


async def test_a_runtimes_meters_add_up_its_runs():
    async with Runtime() as runtime:
        for count in (2, 3):
            await runtime.run(tasks(count), env=Walk, policy=one)
        policy = runtime.meters()["policy"]
    assert (policy.calls, policy.active, policy.limit) == (10, 0, 64)


async def test_tasks_may_come_from_an_async_iterable():
    async def source():
        for task in tasks(3):
            yield task

    result = await run_episodes(source(), env=Walk, policy=one)
    assert [episode.task_id for episode in result.episodes] == ["0", "1", "2"]


async def test_async_hooks_run_on_the_loop_and_plain_hooks_on_threads():
    on_loop = {}
    loop_thread = threading.current_thread()

    def note(hook):
        on_loop[hook] = threading.current_thread() is loop_thread

    class Mixed:
        def __init__(self, task):
            note("init")

        async def reset(self):
            note("reset")

        def step(self, action):
            note("step")
            return Step(None, terminated=True)

        def close(self):
            note("close")

    class Policy:
        async def __call__(self, turn):
            note("policy")

    def scorer(weight, episode):
        note("scorer")
        return weight

    result = await run_episodes(tasks(1), env=Mixed, policy=Policy(), scorer=functools.partial(scorer, 3))
    assert result.episodes[0].reward == 3
    assert [hook for hook, there in on_loop.items() if there] == ["reset", "policy"]
    assert len(on_loop) == 6


async def test_an_environment_may_hold_what_is_bound_to_a_thread():
    class Database:
        def __init__(self, task):
            self.connection = sqlite3.connect(":memory:")

        def reset(self):
            return self.connection.execute("SELECT 1").fetchone()

        def step(self, action):
            return Step(self.reset(), reward=1, terminated=action == 2)

        def close(self):
            self.connection.close()

    result = await run_episodes(tasks(40), env=Database, policy=lambda turn: len(turn.history))
    assert (result.summary.scored, result.summary.reward.mean, result.summary.notes) == (40, 3, {})


async def test_a_lambda_that_returns_a_coroutine_is_awaited():
    result = await run_episodes(tasks(1), env=lambda task: walk(task), policy=lambda turn: one(turn))
    assert result.episodes[0].reward == 2


class Dice:
    def __init__(self, task):
        self.rng = random.Random(task.seed)

    async def reset(self):
        return self.rng.random()

    async def step(self, action):
        return Step(self.rng.random(), reward=action, terminated=self.rng.random() < 0.3)


async def dither(turn):
    for _ in range(random.randrange(4)):  # Shuffles the order in which episodes advance.
        await anyio.lowlevel.checkpoint()
    return turn.rng.random()


async def test_results_are_equal_at_concurrency_1_and_256():
    async def play(at_once, seed=7):
        limits = Limits(episodes=at_once, policy=at_once, env=at_once, scorer=at_once)
        return await run_episodes(tasks(300), env=Dice, policy=dither, limits=limits, seed=seed)

    alone, together, reseeded = await play(1), await play(256), await play(256, seed=8)
    assert list(map(essence, alone.episodes)) == list(map(essence, together.episodes))
    assert alone.summary.reward == together.summary.reward != reseeded.summary.reward


async def test_sokoban_is_equal_at_concurrency_1_and_256():
    sokoban = await load_environment("sokoban", {"max_steps": 4})
    alone, together = [
        await run_episodes(env=sokoban, policy="random", limits=Limits(episodes=at_once), max_tasks=256)
        for at_once in (1, 256)
    ]
    assert list(map(essence, alone.episodes)) == list(map(essence, together.episodes))
    assert alone.summary.steps == 1024


async def test_samples_share_the_environments_seed_and_differ_in_the_policys():
    result = await run_episodes(tasks(2), env=Dice, policy=dither, samples=4)
    assert len({episode.initial for episode in result.episodes}) == 2
    assert len({episode.steps[0].action for episode in result.episodes}) == 8


async def test_a_tasks_own_seed_is_kept():
    result = await run_episodes([Task("a", seed=5)], env=Dice, policy=dither)
    assert result.episodes[0].initial == random.Random(5).random()


@pytest.mark.parametrize("oracle", [False, True])
async def test_only_an_oracle_sees_the_target(oracle):
    seen = []

    async def policy(turn):
        seen.append(repr(turn) + repr(turn.target))
        return 0

    policy.oracle = oracle
    await run_episodes([Task("a", input=1, target="hidden")], env=Walk, policy=policy)
    assert ("hidden" in seen[0]) is oracle


async def test_a_record_is_safe_from_later_changes_and_samples_from_each_other():
    class Reuses:
        def __init__(self, task):
            self.state = task.input

        async def reset(self):
            return self.state

        async def step(self, action):
            self.state.append(action.pop())
            return Step(self.state, terminated=len(self.state) == 2)

    result = await run_episodes([Task("a", input=[])], env=Reuses, policy=lambda turn: [9], samples=2)
    for episode in result.episodes:
        assert (episode.task.input, episode.initial) == ([], [])
        assert [(step.action, step.observation) for step in episode.steps] == [([9], [9]), ([9], [9, 9])]


async def test_a_scorer_sees_what_the_file_will_hold(tmp_path):
    @dataclasses.dataclass
    class Board:
        cells: tuple

    class Game(Walk):
        async def reset(self):
            return Board((1, {2}))

    seen = []

    async def policy(turn):
        seen.append(turn.observation)
        return 1

    await run_episodes(tasks(1, 1), env=Game, policy=policy, scorer=seen.append, out=tmp_path)
    live, scored = seen
    [recorded] = open_run(tmp_path).episodes
    assert live == Board((1, {2}))
    assert scored.initial == recorded.initial == {"cells": [1, [2]]}
    assert list(scored.steps) == list(recorded.steps)


async def test_each_step_says_who_played_it():
    answers = [
        1,
        Decision(1, "fallback"),
        Decision(1, "guardrail", proposed=0),
        Decision(invalid="mumbled"),
        1,
    ]
    result = await run_episodes(tasks(1, 4), env=Walk, policy=lambda turn: answers[len(turn.history)])

    steps = result.episodes[0].steps
    assert [step.source for step in steps] == ["native", "fallback", "guardrail", "native", "native"]
    assert (steps[2].proposed, steps[3].action, steps[3].invalid) == (0, None, "mumbled")
    assert result.summary.step_shares == {"native": 0.4, "invalid": 0.2, "fallback": 0.2, "guardrail": 0.2}


async def test_refused_actions_are_steps_and_too_many_in_a_row_end_the_episode():
    class Picky(Walk):
        async def step(self, action):
            if action < 0:
                raise InvalidAction("not backwards")
            return await super().step(action)

    result = await run_episodes(
        tasks(1, 9), env=Picky, policy=ScriptedPolicy([-1, 2, -1, -1, 5]), max_invalid=2
    )
    [episode] = result.episodes
    assert (episode.stop, episode.reward) == ("invalid", 2)
    assert [(s.action, s.proposed, s.invalid) for s in episode.steps[:2]] == [
        (None, -1, "not backwards"),
        (2, None, None),
    ]
    assert "not backwards" in result.summary.warnings[0]


@pytest.mark.parametrize(
    ("policy", "options", "ending"),
    [(one, {"max_turns": 2}, "max_turns"), (ScriptedPolicy([1, 1]), {}, "script_ended")],
)
async def test_a_truncated_episode_keeps_its_reward_and_says_why(policy, options, ending):
    result = await run_episodes(tasks(1, 9), env=Walk, policy=policy, **options)
    [episode] = result.episodes
    assert (episode.stop, episode.ending, episode.reward) == ("truncated", ending, 2)
    assert f"1 truncated (1 {ending})" in str(result.summary)


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        (0.5, (0.5, None, {})),
        (True, (1, True, {})),
        (None, (None, None, {})),
        (Score(2, success=False, scores={"style": 1}), (2, False, {"style": 1})),
    ],
)
async def test_a_scorer_may_answer_in_several_ways(verdict, expected):
    [episode] = (await run_episodes(tasks(1), env=Walk, policy=one, scorer=lambda _: verdict)).episodes
    assert (episode.reward, episode.success, episode.scores) == expected
    assert episode.error is None


async def test_a_group_scorer_sees_the_scored_survivors_in_order():
    async def policy(turn):
        return 10 / turn.sample  # Sample 0 fails.

    def relative(episodes):
        mean = sum(episode.reward for episode in episodes) / len(episodes)
        return [episode.reward - mean for episode in episodes]

    result = await run_episodes(
        tasks(5, 1), env=Walk, policy=policy, group_scorer=relative, samples=3, limits=Limits(episodes=4)
    )
    assert [episode.reward for episode in result.episodes] == [None, 2.5, -2.5] * 5


async def test_an_environment_brings_its_tasks_scorer_and_baselines():
    env = Environment(
        factory=Walk, tasks=tasks(9), default_tasks=2, scorer=lambda _: 7, baselines={"one": one}
    )
    assert [e.reward for e in (await run_episodes(env=env, policy="ONE")).episodes] == [7, 7]
    assert len((await run_episodes(env=env, policy=one, max_tasks=5)).episodes) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 16, "limits": Limits(episodes=8)}, "samples=16 cannot fit in Limits.episodes=8"),
        ({"samples": 0}, r"samples \(-k\) must be a whole number from 1"),
        ({"tasks": [*tasks(2), Task("1")]}, "tasks 1 and 2 have the same id"),
        ({"tasks": ["2+2?"]}, "not a Task"),
        ({"tasks": [Task(1)]}, "an id must be text"),
        ({"tasks": [Task("a", input=object())]}, "task 'a' cannot be recorded"),
        ({"tasks": None}, "brings no tasks"),
        ({"env": "sokoban"}, "load_environment"),
        ({"policy": "best"}, "no policy called 'best'"),
        ({"resume": True, "out": None}, "pass out="),
    ],
)
async def test_bad_settings_are_refused_before_any_work(options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        await run_episodes(
            **{"tasks": tasks(1), "env": Walk, "policy": one, "out": tmp_path / "run"} | options
        )
    assert not (tmp_path / "run").exists()


async def test_a_runtime_must_be_open():
    with pytest.raises(ConfigError, match="async with Runtime"):
        await Runtime().run(tasks(1), env=Walk, policy=one)


async def test_the_blocking_twin_says_what_to_do_inside_a_loop():
    with pytest.raises(ConfigError, match=r"await run_episodes\(\.\.\.\)"):
        run_episodes_sync(tasks(1), env=Walk, policy=one)


def test_the_blocking_twin_serves_scripts():
    assert run_episodes_sync(tasks(3), env=Walk, policy=one).summary.reward.mean == 2
