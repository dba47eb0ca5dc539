from random import Random

import pytest

from actors import (
    ActorsError,
    ChatModel,
    ChatPolicy,
    ConfigError,
    GRPORollouts,
    Task,
    export_run,
    guarded,
    run_episodes,
    with_fallback,
)
from actors.training.trainers.grpo import trainer_rows
from tests.standin import completion, stand_in
from tests.training.support import Ladder, climb, ids, rows, with_tokens

pytestmark = pytest.mark.anyio


async def play(turns, *script, wrap=lambda policy: policy, history=None, **options):
    async with stand_in(*script) as server:
        model = ChatModel("m", base_url=server.url)
        options = {name: value(model) if name == "scorer" else value for name, value in options.items()}
        policy = wrap(ChatPolicy(model, history=history))
        return await run_episodes([Task("t", turns)], env=Ladder, policy=policy, out="run", **options)


async def exported(**options):
    await export_run("run", "tokens.jsonl", format="tokens", overwrite=True, **options)
    return rows("tokens.jsonl")


def trained_text(row):
    return "".join(chr(token) for token, mask in zip(row["input_ids"], row["loss_mask"], strict=True) if mask)


async def test_turns_that_extend_each_other_are_one_sequence_of_the_servers_own_ids():
    await play(2, with_tokens("12"), with_tokens("3"))
    [row] = await exported()

    assert row["input_ids"] == ids("Climb.2 left121 left3")
    assert row["loss_mask"] == [0] * 12 + [1, 1] + [0] * 6 + [1]
    assert row["logprobs"] == [-0.5 * mask for mask in row["loss_mask"]]
    assert (row["reward"], row["advantage"], row["model_version"]) == (15, None, "m@v7")
    assert (await exported(model_version="step-9"))[0]["model_version"] == "step-9"


@pytest.mark.parametrize("change", ["ids", "window"])
async def test_turns_are_not_joined_when_anything_before_them_differs(change):
    def first(body):
        reply = with_tokens("12")(body)
        if change == "ids":  # The same text, as other tokens than it is read back as.
            reply["choices"][0]["token_ids"] = [1, 2]
        return reply

    await play(2, first, with_tokens("3"), history=0 if change == "window" else None)
    one, two = await exported()

    assert (one["part"], two["part"], two["parts"]) == (0, 1, 2)
    assert (trained_text(one), trained_text(two)) == ("\1\2" if change == "ids" else "12", "3")


async def test_a_change_of_weights_keeps_one_row_with_a_version_for_each_span():
    def on_sglang(body):
        spans = [{"version": "8", "start": 0, "end": 1}, {"version": "9", "start": 1, "end": 2}]
        return with_tokens("34")(body) | {"metadata": {"weight_version": "9", "weight_versions": spans}}

    await play(2, with_tokens("12"), on_sglang)
    [row] = await exported()
    spans = [(12, 14, "m@v7"), (20, 21, "8"), (21, 22, "9")]
    assert ([tuple(span.values()) for span in row["versions"]], row["model_version"]) == (spans, "m@v7")


async def test_rescued_steps_are_masked():
    def careful(policy):
        return guarded(with_fallback(policy, climb), [lambda _, rungs: 1 if rungs > 8 else None])

    await play(4, *map(with_tokens, ["2", "hmm", "9", "3"]), wrap=careful)
    assert [trained_text(row) for row in await exported()] == ["23"]


async def test_a_call_by_the_environment_is_not_the_policys():
    class Consulting(Ladder):
        async def step(self, rungs):
            await model.complete([{"role": "user", "content": "Well?"}])
            return await super().step(rungs)

    async with stand_in(*map(with_tokens, ["1", "aside", "2", "aside"])) as server:
        model = ChatModel("m", base_url=server.url)
        await run_episodes([Task("t", 2)], env=Consulting, policy=ChatPolicy(model), out="run")

    [row] = await exported()
    assert (row["input_ids"], trained_text(row)) == (ids("Climb.2 left11 left2"), "12")


def by_sample(_model):
    return lambda episode: [1.0, None, 5.0][episode.sample]


async def test_a_baseline_leaves_out_the_unscored_and_ignores_the_filter():
    await play(1, with_tokens("1"), samples=3, scorer=by_sample)
    assert [(row["sample"], row["advantage"]) for row in await exported()] == [(0, -2), (2, 2)]
    assert [(row["sample"], row["advantage"]) for row in await exported(min_reward=2)] == [(2, 2)]


async def test_text_is_never_tokenised_in_place_of_missing_ids():
    await play(2, with_tokens("1"), completion("1"))
    with pytest.raises(ConfigError, match="1 episode: the server sent no token ids"):
        await exported()


async def test_an_unscored_episode_reaches_a_trainer_with_no_reward_and_no_loss():
    episodes = list((await play(2, with_tokens("1"), samples=3, scorer=by_sample)).episodes)
    batch = trainer_rows(episodes, 0, Random(0))

    assert GRPORollouts.reward(**batch) == [1, None, 5]
    assert batch["env_mask"] == [[1, 0, 0, 0, 0, 0, 0, 1], [0], [1, 0, 0, 0, 0, 0, 0, 1]]
    assert (batch["prompt_ids"][0], batch["completion_ids"][0]) == (ids("Climb.2 left"), ids("11 left1"))
    with pytest.raises(ActorsError, match=r"no episode of the batch .*unscored"):
        trainer_rows(episodes[1:2], 0, Random(0))


async def test_grpo_rollouts_refuse_unsupported_arguments():
    with pytest.raises(ConfigError, match="samples= does not apply"):
        GRPORollouts(Ladder, [Task("t", 1)], samples=4)
    with pytest.raises(ConfigError, match="an id of its own"):
        GRPORollouts(Ladder, [Task("t", 1), Task("t", 2)])
    with pytest.raises(ConfigError, match=r"rollouts\.dataset"):
        GRPORollouts(Ladder, [Task("t", 1)])(["What is 2+2?"], None)
