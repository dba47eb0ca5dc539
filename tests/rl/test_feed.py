import itertools
import json
import re
from collections import Counter
from contextlib import asynccontextmanager

import anyio
import anyio.lowlevel
import pytest

from actors import (
    ChatModel,
    ChatPolicy,
    ConfigError,
    Environment,
    FatalError,
    Limits,
    Prompt,
    RunStopped,
    Runtime,
    Step,
    Task,
    export_run,
    image_part,
    mix,
    open_run,
    replay_run,
    rescore_run,
    run_episodes,
    with_fallback,
)
from actors.engine.feed.pacing import OpenGroup, Pacer
from tests.pictures import png
from tests.rl.support import Say, Script, by_sample, model_of, policy_of, said, say
from tests.standin import completion, stand_in
from tests.toys import Gate, lines, tasks

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def feeding(given=None, *, limits=None, **options):
    options = {"env": say, "policy": policy_of("Hi."), "samples": 2, "scorer": by_sample} | options
    given = tasks(10, 1) if given is None and not isinstance(options["env"], Environment) else given
    with anyio.fail_after(60):
        async with Runtime(limits) as runtime, runtime.feed(given, **options) as feed:
            feed.runtime = runtime
            yield feed


def ids(groups):
    return [group.episodes[0].task_id for group in groups]


async def update(feed):
    async with feed.updating(feed.version + 1):
        pass


async def train(feed, steps, batch):
    groups = []
    for _ in range(steps):
        groups += await feed.take(batch)
        await update(feed)
    return groups


async def test_each_epoch_has_every_task_once_in_an_order_that_the_seed_decides():
    orders = []
    for seed in (0, 0, 1):
        async with feeding(seed=seed, max_staleness=0) as feed:
            groups = await train(feed, 6, 5)
        orders.append(order := ids(groups))
        epochs = [order[:10], order[10:20], order[20:]]
        assert [sorted(epoch) for epoch in epochs] == [list("0123456789")] * 3
        assert epochs[0] != epochs[1]
        assert [episode.sample for episode in groups[-1].episodes] == [4, 5]
        assert [row.advantage for row in groups[-1].rows] == [-0.5, 0.5]
    assert orders[0] == orders[1] != orders[2]


async def test_endless_tasks_are_taken_in_order_and_a_spent_generator_is_explained():
    endless = Environment(factory=say, tasks=(Task(str(n)) for n in itertools.count()), default_tasks=2)
    async with feeding(env=endless, max_staleness=0) as feed:
        assert ids(await feed.take(5)) == list("01234")
    async with feeding(iter(tasks(2, 1))) as feed:
        with pytest.raises(RunStopped, match="pass them as a list"):
            await feed.take(5)


async def test_a_mix_is_drawn_by_weight_however_few_tasks_a_part_has():
    both = mix(
        {
            "a": (Environment(factory=say, tasks=tasks(2, 1)), 3),
            "b": (Environment(factory=say, tasks=tasks(50, 1)), 1),
        }
    )
    async with feeding(env=both, max_staleness=0) as feed:
        assert Counter(name[0] for name in ids(await feed.take(40))) == {"a": 30, "b": 10}


async def test_a_trainer_that_stops_taking_or_never_updates_stops_the_sampling():
    script = Script("Hi.")
    async with feeding(policy=ChatPolicy(model_of(script)), max_staleness=2) as feed:
        await anyio.wait_all_tasks_blocked()
        assert not script.prompts
        for taken in range(1, 30):
            await feed.take(3)
            assert len(feed.state()["open"]) <= 9
            assert len(script.prompts) <= 2 * (3 * taken + 9)


async def test_groups_of_equal_reward_are_dropped_counted_and_replaced():
    async def nearly_equal_if_odd(episode):
        return episode.sample % 2 * (1e-9 if int(episode.task_id) % 2 else 1)

    async with feeding(scorer=nearly_equal_if_odd, max_staleness=0) as feed:
        assert {int(name) % 2 for name in ids(await feed.take(8))} == {0}
    [stats] = feed.stats
    assert stats.dropped["equal"] >= 5
    assert (stats.tokens, stats.dropped_tokens) == (8 * 2 * 4, {"equal": stats.dropped["equal"] * 2 * 4})
    assert stats.reward == pytest.approx(4 / (8 + stats.dropped["equal"]))

    for options in ({"keep_equal": True}, {"tolerance": 0}):
        async with feeding(scorer=nearly_equal_if_odd, max_staleness=0, **options) as feed:
            assert len(set(ids(await feed.take(10)))) == 10


async def test_a_feed_that_drops_everything_warns_and_then_stops(caplog):
    async with feeding(scorer=None, max_dropped=70) as feed:
        with pytest.raises(RunStopped, match=r"70 groups in a row .* equal rewards of 1"):
            await feed.take(1)
    assert "nearly_all_groups_dropped" in caplog.text


async def test_a_failed_episode_has_no_row_and_is_not_in_the_baseline():
    async def flaky(episode):
        return 1 / (episode.sample % 3) if episode.task_id == "0" else 1 / (episode.sample % 3 == 1)

    async with feeding(tasks(2, 1), scorer=flaky, samples=3, max_staleness=0) as feed:
        groups = await feed.take(3)
    assert ids(groups) == ["0"] * 3
    assert [episode.error is None for episode in groups[0].episodes] == [False, True, True]
    assert [row.advantage for row in groups[0].rows] == [0.25, -0.25]
    stats = feed.stats[0]
    assert stats.dropped_tokens["failed"] == 4 * (3 + 3 * stats.dropped["failed"])


async def test_a_rescued_steps_tokens_are_counted_as_masked():
    class Picky(Say):
        prompt = Prompt(read=int)

    async def rescue(turn):
        return 1

    policy = with_fallback(ChatPolicy(model_of(Script(alternate))), rescue)
    async with feeding(tasks(1, 2), env=Picky, policy=policy, max_staleness=0) as feed:
        await feed.take(1)
    assert (feed.stats[0].tokens, feed.stats[0].dropped_tokens) == (2 * 2, {"masked": 2 * 4})


async def alternate(prompt):
    return "Erm" if "More." in prompt else "7"


async def test_an_update_holds_new_calls_stamps_later_ones_and_uses_no_deadline():
    gate, script = Gate(), Script("Hi.")

    class Slow(Say):
        async def step(self, text):
            if self.task.id == "slow":
                await gate.hold()
            return await super().step(text)

    given, limits = [Task("slow", 2), *(Task(str(n), 1) for n in range(3))], Limits(policy_timeout=0.5)
    endless = itertools.chain(given, (Task(f"more {n}", 1) for n in itertools.count()))
    async with feeding(endless, env=Slow, policy=ChatPolicy(model_of(script)), limits=limits) as feed:
        await feed.take(1)
        await gate.holding(2)
        async with feed.updating(version=1, drain=True):
            calls = len(script.prompts)
            gate.open()
            await anyio.sleep(0.6)  # Past the policy's deadline.
            assert len(script.prompts) == calls
        [slow] = [group for group in await feed.take(5) if ids([group]) == ["slow"]]
    assert (slow.staleness, [span.version for span in slow.rows[0].versions]) == (1, ["0", "1"])


async def test_a_drained_update_waits_for_calls_in_flight_and_an_aborted_one_goes_on_under_the_new_version():
    gate, entered = Gate(), anyio.Event()

    async def sample(prompt):
        if prompt.endswith("old"):
            return "new"
        await gate.hold()
        return said("old", ended=False, finish_reason="abort")

    async def update_weights():
        async with feed.updating(version=1, drain=True):
            assert gate.inside == 0
            entered.set()

    async def take():
        groups.extend(await feed.take(1))

    groups = []
    async with feeding(policy=policy_of(sample), max_staleness=1) as feed, anyio.create_task_group() as both:
        both.start_soon(take)
        await gate.holding(4)
        both.start_soon(update_weights)
        await anyio.wait_all_tasks_blocked()
        assert not entered.is_set()
        gate.open()
    assert [(span.end - span.start, span.version) for span in groups[0].rows[0].versions] == [
        (3, "0"),
        (4, "1"),
    ]


async def test_a_group_that_grows_too_old_is_cancelled_and_never_handed_over():
    gate = Gate()

    async def sample(prompt):
        if "task stuck;" in prompt:
            await gate.hold()
        return "Hi."

    endless = (Task(name) for name in itertools.chain(["stuck"], map(str, itertools.count())))
    async with feeding(endless, policy=policy_of(sample), max_staleness=2) as feed:
        groups = await feed.take(2)
        await gate.holding(2)
        await update(feed)
        groups += await train(feed, 6, 2)
        assert gate.inside == 0
    assert "stuck" not in ids(groups)
    assert max(group.staleness for group in groups) <= 2
    assert [each.dropped for each in feed.stats][3] == {"stale": 1}


async def test_an_update_that_raises_keeps_the_version_and_lets_calls_go_on():
    async with feeding() as feed:
        with pytest.raises(OSError, match="no weights"):
            async with feed.updating(version=1):
                raise OSError("no weights")
        assert (feed.version, len(await feed.take(2))) == (0, 2)
        with pytest.raises(ConfigError, match="from 1 up"):
            async with feed.updating(version=0):
                pass
        async with feed.updating(version=1):
            with pytest.raises(ConfigError, match="inside updating"):
                await feed.take(1)


@pytest.mark.parametrize(("tokens_at_stake", "waits"), [(10, False), (100, True)])
def test_the_trainer_waits_for_an_old_group_only_if_its_loss_would_matter(tokens_at_stake, waits):
    pacer = Pacer(max_staleness=1, version=1)
    pacer.count_sampled(1000)
    pacer.want(1)
    old, ready = (
        OpenGroup(0, oldest_version=0, tokens=tokens_at_stake),
        OpenGroup(1, oldest_version=1, rows=["row"]),
    )
    assert pacer.choose([old, ready]) == (None if waits else [ready])


async def test_a_cancelled_take_loses_no_group():
    gate = Gate()

    async def sample(prompt):
        if "task 1;" in prompt:
            await gate.hold()
        return "Hi."

    async with feeding(
        (Task(str(n)) for n in itertools.count()), policy=policy_of(sample), max_staleness=0
    ) as feed:
        async with anyio.create_task_group() as taking:
            taking.start_soon(feed.take, 3)
            await gate.holding(2)
            taking.cancel_scope.cancel()
        gate.open()
        assert ids(await feed.take(3)) == list("012")


async def test_a_restart_neither_repeats_nor_skips_a_task_and_plays_with_the_new_weights(tmp_path):
    async with feeding(tasks(30, 1), policy=policy_of("Old."), out=tmp_path, max_staleness=3) as feed:
        before = await train(feed, 3, 4)
        state = json.loads(json.dumps(feed.state()))
        await train(feed, 2, 4)  # Lost with the trainer.
    assert state["open"]

    async with feeding(
        tasks(30, 1), policy=policy_of("New."), out=tmp_path, state=state, max_staleness=0
    ) as feed:
        assert (feed.version, feed.state()) == (3, state)
        after = await train(feed, 3, 6)
    assert sorted(map(int, ids(before + after))) == list(range(30))
    assert {episode.steps[0].action for group in after for episode in group.episodes} == {"New."}
    names = [(each["task_id"], each["sample"]) for each in lines(tmp_path)]
    assert len(names) == len(set(names)) == 60
    assert [each["version"] for each in lines(tmp_path, "feed.jsonl")] == [0, 1, 2, 3, 4, 5, 3, 4, 5, 6]

    for options, problem in (
        ({"out": tmp_path}, "state="),
        ({"state": state, "seed": 1}, "differ from when"),
        ({"state": {"version": 1}}, "what feed.state"),
        ({"state": state | {"drawn": -1}}, "what feed.state"),
    ):
        with pytest.raises(ConfigError, match=problem):
            async with feeding(tasks(30, 1), **options):
                pass
    with pytest.raises(ConfigError, match="cannot resume"):
        await run_episodes(
            tasks(1), env=say, policy=policy_of("Hi."), samples=2, scorer=by_sample, out=tmp_path, resume=True
        )


async def test_a_group_that_a_fatal_error_cut_short_is_still_open_in_the_state():
    async def refuse(prompt):
        raise FatalError("no credit")

    async with feeding(policy=policy_of(refuse), max_staleness=0) as feed:
        with pytest.raises(RunStopped, match="no credit"):
            await feed.take(2)
    assert feed.state()["open"] == [0, 1]


async def test_the_directory_stays_within_its_bound_and_keeps_the_latest_whole_groups(tmp_path):
    colours = itertools.count()

    class Pictured(Say):
        async def step(self, text):
            picture = image_part(png() + b"%04d" % next(colours) * 300)
            return Step(None, terminated=True, info={"picture": picture})

    out = tmp_path / "run"
    async with feeding(env=Pictured, out=out, max_bytes=2**16, max_staleness=0) as feed:
        for _ in range(40):
            [latest] = await train(feed, 1, 1)
            assert (
                sum(path.stat().st_size for path in (out / "episodes.jsonl", *out.glob("images/*"))) <= 2**16
            )
    result = open_run(out)
    assert 4 < len(result.episodes) < 40
    assert set(Counter(episode.task_index for episode in result.episodes).values()) == {2}
    assert (result.episodes[-1].task_index, feed.summary.episodes) == (latest.episodes[0].task_index, 80)
    assert re.match("A feed keeps only", result.summary.warnings[0])
    assert not any("lacks" in warning for warning in result.summary.warnings)
    await export_run(out, tmp_path / "rows.jsonl", format="tokens")
    written = lines(tmp_path, "rows.jsonl")[-1]
    assert (written["input_ids"], written["model_version"]) == (list(latest.rows[1].input_ids), "39")


async def test_an_evaluation_runs_meanwhile_even_during_an_update():
    async with feeding(limits=Limits(episodes=16, policy=2)) as feed:
        await feed.take(4)
        async with feed.updating(version=1):
            result = await feed.runtime.run(tasks(3, 2), env=say, policy=policy_of("Hi."))
    assert result.summary.scored == 3
    assert {call.feed_version for episode in result.episodes for call in episode.model_calls()} == {None}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_model_with_no_ids_stops_the_feed_at_once():
    async with (
        stand_in(completion("Hi.")) as server,
        feeding(policy=ChatPolicy(ChatModel("m", base_url=server.url))) as feed,
    ):
        with pytest.raises(RunStopped, match="use a TokenModel"):
            await feed.take(1)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"samples": 1}, "a group of one"),
        ({"resume": True, "out": "unused"}, "pass state="),
        ({"max_staleness": -1}, "max_staleness must be"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"given": []}, "has no tasks"),
        ({"given": [Task("a"), Task("a")]}, "the same id"),
    ],
)
async def test_what_cannot_work_is_refused_at_the_start(options, problem):
    with pytest.raises(ConfigError, match=problem):
        async with feeding(**options):
            pass


async def test_an_evaluation_of_large_groups_runs_inside_an_update_although_the_feed_fills_the_runtime():
    gate = Gate()

    class Slow(Say):
        async def step(self, text):
            if self.task.id != "0" and self.left == 2:
                await gate.hold()
            return await super().step(text)

    endless = (Task(str(n), 2) for n in itertools.count())
    async with feeding(endless, env=Slow, limits=Limits(episodes=4)) as feed:
        await feed.take(1)
        await gate.holding(4)
        async with feed.updating(version=1):
            gate.open()
            result = await feed.runtime.run(tasks(2, 1), env=say, policy=policy_of("Hi."), samples=4)
        assert (result.summary.scored, len(await feed.take(3))) == (8, 3)


async def test_a_drained_update_waits_for_a_judge_that_shares_the_policys_model():
    gate, entered = Gate(), []

    async def sample(prompt):
        if "Judge." in prompt:
            await gate.hold()
        return "Hi."

    async def judge(episode):
        await model.complete([{"role": "user", "content": "Judge."}])
        return episode.sample

    async def update_weights():
        async with feed.updating(version=1, drain=True):
            entered.append(gate.inside)

    model = model_of(Script(sample))
    async with (
        feeding(policy=ChatPolicy(model), scorer=judge, max_staleness=1) as feed,
        anyio.create_task_group() as both,
    ):
        both.start_soon(feed.take, 1)
        await gate.holding(4)
        both.start_soon(update_weights)
        await anyio.wait_all_tasks_blocked()
        gate.open()
    assert entered == [0]


async def test_a_take_that_began_before_an_update_gets_no_group_that_the_update_makes_too_old():
    gate, groups = Gate(), []

    async def sample(prompt):
        await gate.hold()
        return "Hi."

    async def take():
        groups.extend(await feed.take(1))

    async with feeding(policy=policy_of(sample), max_staleness=0) as feed, anyio.create_task_group() as both:
        both.start_soon(take)
        await gate.holding(2)
        async with feed.updating(version=1):
            gate.open()
            while not feed.stats[0].episodes:
                await anyio.lowlevel.checkpoint()
            await anyio.wait_all_tasks_blocked()
    assert [span.version for span in groups[0].rows[0].versions] == ["1"]


@pytest.mark.parametrize("rises", [[1, 1, 1, 1], [4], [10], [2]])
async def test_a_version_that_rises_by_several_for_each_batch_wastes_no_group_once_that_is_learnt(rises):
    async with feeding(max_staleness=4) as feed:
        for step in range(12):
            if step == 4:
                learnt = len(feed.stats)
            await feed.take(3)
            for rise in rises:
                await anyio.wait_all_tasks_blocked()
                async with feed.updating(feed.version + rise):
                    pass
    assert not any(each.dropped for each in feed.stats[learnt:])


async def test_groups_that_failed_one_after_another_are_played_again_after_a_restart():
    async def crash(prompt):
        raise RuntimeError("the engine died")

    async with feeding(policy=policy_of(crash), max_dropped=5, max_staleness=0) as feed:
        with pytest.raises(RunStopped, match=r"the engine died.*restart from feed.state"):
            await feed.take(1)
    assert feed.state()["open"] == list(range(feed.state()["drawn"]))


async def test_another_feeds_state_leaves_a_directory_as_it_was(tmp_path):
    async with feeding() as other, feeding(out=tmp_path) as feed:
        await train(feed, 2, 2)
    before = lines(tmp_path)
    with pytest.raises(ConfigError, match="holds another run"):
        async with feeding(out=tmp_path, state=other.state()):
            pass
    assert lines(tmp_path) == before


async def test_every_epoch_of_a_feed_is_rescored_in_its_own_groups_and_replayed(tmp_path):
    async with feeding(tasks(3, 1), out=tmp_path / "feed", max_staleness=0) as feed:
        await train(feed, 2, 3)
        await feed.take(3)
    result = await rescore_run(tmp_path / "feed", group_scorer=lambda group: [len(group)] * len(group))
    assert [episode.reward for episode in result.episodes] == [2] * 18
    assert (await replay_run(tmp_path / "feed", env=say)).identical == 18
