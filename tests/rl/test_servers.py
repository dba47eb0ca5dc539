from types import SimpleNamespace

import pytest

from actors import Budget, ChatModel, ChatPolicy, RunStopped, Task, run_episodes, token_rows
from actors.models.tokens.apis import _aligned
from tests.rl.servers import ROUTES, serving
from tests.rl.support import TOKENIZER, Say, Script, model_of, said, trained_text
from tests.standin import completion, refusal, stand_in

pytestmark = pytest.mark.anyio
each_server = pytest.mark.parametrize("kind", ROUTES)


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def play(url, turns=1, *, samples=1, retries=0, **options):
    model = model_of(ChatModel("m", base_url=url, retries=retries, max_tokens=50), params={"seed": 1})
    return await run_episodes(
        [Task("t", turns)], env=Say, policy=ChatPolicy(model), samples=samples, **options
    )


@each_server
async def test_the_route_is_found_with_no_retry_and_an_episode_is_one_row(kind):
    script = Script(said("<think>A.</think>Hi.", version="v7"))
    async with serving(kind, script, TOKENIZER, "/behind/a/proxy") as server:
        found = token_rows((await play(server.url, 3, samples=4)).episodes)

    assert [list(row.input_ids) for row in found] == [
        script.prompts[-1] + said("<think>A.</think>Hi.").token_ids
    ] * 4
    assert list(found[0].logprobs) == [-0.5 * mask for mask in found[0].loss_mask]
    assert {span.version for span in found[0].versions} == {None if "without" in kind else "v7"}
    assert (script.params[0]["temperature"], script.params[0]["top_p"]) == (1, 1)


@each_server
async def test_aborts_use_no_retry_and_leave_the_budget_able_to_stop_the_run(kind):
    aborted = [said(letter, ended=False, finish_reason="abort") for letter in ("", *"abcdefg")]
    async with serving(kind, Script(*aborted, "h"), TOKENIZER) as server:
        [row] = token_rows((await play(server.url)).episodes)
        with pytest.raises(RunStopped, match="budget is spent"):
            await play(server.url, 5, budget=Budget(tokens=10))
    assert trained_text(row) == "abcdefgh<|im_end|>"


async def test_a_failure_between_pieces_is_retried_and_keeps_the_tokens(monkeypatch):
    monkeypatch.setattr("actors.models.client.FIRST_BACKOFF", 0)
    script = Script(said("a", ended=False, finish_reason="abort"), refusal(503), "b")
    async with serving("vllm", script, TOKENIZER) as server:
        [row] = token_rows((await play(server.url, retries=1)).episodes)
    assert trained_text(row) == "ab<|im_end|>"


async def test_a_full_context_truncates_the_episode():
    full = refusal(400, "The decoder prompt (length 2100) is longer than the maximum model length of 2048.")
    async with serving("vllm", Script("Hi.", full), TOKENIZER) as server:
        [episode] = (await play(server.url, 3)).episodes
    assert (episode.ending, episode.reward) == ("context_overflow", 1)


async def test_another_models_tokenizer_stops_the_run():
    other = SimpleNamespace(encode=lambda text, **_: [len(word) for word in text.split()])
    async with serving("sglang", Script("Hi."), other) as server:
        with pytest.raises(RunStopped, match="tokenizer is not the one"):
            await play(server.url)


async def test_a_server_with_no_ids_or_without_the_model_stops_the_run_and_says_so():
    async with stand_in(*[refusal(404)] * 3, completion("Hi.")) as server:
        with pytest.raises(RunStopped, match="returns no token ids"):
            await play(server.url)
    async with serving(
        "vllm without scale-out", Script(refusal(404, "The model `m` does not exist.")), TOKENIZER
    ) as server:
        with pytest.raises(RunStopped, match="does not exist; check the model's name"):
            await play(server.url)


def test_llama_cpps_one_entry_for_a_split_character_goes_to_its_last_token_or_to_none():
    def aligned(ids, *listed):
        return _aligned(ids, [{"id": each, "logprob": -each} for each in listed])

    assert aligned([7, 8, 9, 5], 9, 5) == [None, None, -9, -5]
    assert aligned([7, 8, 8, 5], 8, 5) == [None, None, None, -5]


async def test_with_no_max_tokens_a_reply_goes_past_the_16_that_vllms_completions_stop_at():
    text = "abcdefghijklmnopqrstuvwxyz"

    async def go_on(prompt):
        return text.removeprefix(prompt.rpartition("assistant\n")[2])

    async with serving("vllm without scale-out", Script(go_on), TOKENIZER) as server:
        policy = ChatPolicy(model_of(ChatModel("m", base_url=server.url)))
        [row] = token_rows((await run_episodes([Task("t", 2)], env=Say, policy=policy)).episodes)
    assert (trained_text(row), row.cut_off) == (f"{text}<|im_end|>" * 2, False)
    assert [body.get("max_tokens", 0) + len(body["prompt"]) for body in server.bodies[1:]] == [4096] * 2
