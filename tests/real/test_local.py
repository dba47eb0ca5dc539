"""SmolLM2-135M-Instruct in this process, and a tiny random checkpoint for what it cannot show."""

import shutil

import anyio
import pytest

from actors import ChatPolicy, ContextOverflow, FatalError, Runtime, Task, load_environment, run_episodes
from actors.models.local import LocalModel, Sampling
from actors.racing import start_race
from bench.scenarios.batching import OneQuestion

pytestmark = [pytest.mark.heavy, pytest.mark.anyio]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Hi",
    "What is the capital of France? One word.",
    "Count to ten.",
    "Name a colour, " * 6,
    "2+2=",
    "Ünï 🙂?",
]


def asking(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def smol():
    return LocalModel(SMOL, batch_wait=0.3)


@pytest.fixture
async def batches(smol, monkeypatch):
    """The size of each `generate` call."""
    network, sizes = (await smol._loaded())._model, []
    generate = network.generate
    monkeypatch.setattr(
        network, "generate", lambda **given: sizes.append(len(given["input_ids"])) or generate(**given)
    )
    return sizes


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A GPT-2 of 32 positions, with no chat template and no pad token."""
    import transformers

    directory = tmp_path_factory.mktemp("tiny")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = tokenizer.pad_token = None
    tokenizer.save_pretrained(directory)
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=32,
        n_embd=8,
        n_layer=1,
        n_head=1,
        bos_token_id=1,
        eos_token_id=2,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(directory)
    return directory


async def together(model, questions, **params):
    replies = [None] * len(questions)

    async def ask(index):
        replies[index] = await model.complete(asking(questions[index]), seed=index, **params)

    async with anyio.create_task_group() as tasks:
        for index in range(len(questions)):
            tasks.start_soon(ask, index)
    return replies


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.9, "top_p": 0.9}])
async def test_batched_generation_matches_unbatched(smol, batches, sampling):
    batched = await together(smol, QUESTIONS, max_tokens=8, **sampling)
    assert batches == [len(QUESTIONS)]
    for index, reply in enumerate(batched):
        alone = await smol.complete(asking(QUESTIONS[index]), seed=index, max_tokens=8, **sampling)
        assert (alone.text, alone.call.token_ids) == (reply.text, reply.call.token_ids)
        assert alone.call.logprobs == pytest.approx(reply.call.logprobs, abs=1e-3)


async def test_ids_and_logprobs_are_the_models_own_and_hold_no_padding(smol):
    import torch

    checkpoint = await smol._loaded()
    questions = [QUESTIONS[1], "Tell a long story."]
    replies = await together(smol, questions, max_tokens=12, temperature=0)
    assert [reply.call.finish_reason for reply in replies] == ["stop", "length"]
    assert "Paris" in replies[0].text
    for question, reply in zip(questions, replies, strict=True):
        prompt, sampled = reply.call.prompt_token_ids, reply.call.token_ids
        assert prompt == checkpoint._tokenizer.apply_chat_template(
            asking(question), add_generation_prompt=True, return_dict=False
        )
        with torch.inference_mode():
            scores = checkpoint._model(torch.tensor([prompt + sampled])).logits[0, len(prompt) - 1 : -1]
        best = scores.log_softmax(-1).max(-1)
        assert sampled == best.indices.tolist()
        assert reply.call.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


async def test_it_plays_trained_and_hybrid(smol):
    # Most of its replies are unusable. In this mission, with this seed, the second is a move.
    neon = await load_environment("neon", {"mission": "task_medium_undergrid_blackout"})
    lanes, episodes = {name: make(smol) for name, make in neon.model_policies.items()}, {}
    async with Runtime() as runtime, start_race(runtime, neon, lanes, max_turns=2) as race:
        await race.finish(episodes.__setitem__)
    for name in ("trained", "hybrid"):
        steps = episodes[name].steps
        assert all(step.calls[0].token_ids and step.reply["content"] for step in steps)
        assert any(step.parsed and step.source != "fallback" for step in steps)


async def test_it_plays_sokoban_by_schema(smol):
    sokoban = await load_environment("sokoban", {"difficulty": "ultra_easy"})
    model = LocalModel(SMOL, max_tokens=8)
    model._checkpoint = await smol._loaded()
    result = await run_episodes(env=sokoban, policy=ChatPolicy(model), max_tasks=1, max_turns=1)
    [step] = result.episodes[0].steps
    assert "JSON object" in step.prompt[0]["content"]
    assert step.calls[0].usage.output_tokens > 0


async def test_a_runs_seed_decides_a_chat_at_any_batch_size(tiny):
    async def replies(seed, size):
        policy = ChatPolicy(LocalModel(tiny, max_tokens=4, batch_size=size))
        tasks = [Task(text, text) for text in QUESTIONS[:3]]
        result = await run_episodes(tasks, env=OneQuestion, policy=policy, seed=seed, samples=2)
        return [episode.steps[0].action["content"] for episode in result.episodes]

    first = await replies(0, 8)
    assert len(set(first)) == 6
    assert first == await replies(0, 1) != await replies(1, 8)


async def test_a_prompt_near_or_past_the_window_harms_no_other(tiny):
    model = LocalModel(tiny)
    short, long = await together(model, ["a", "a " * 20], max_tokens=12)
    assert short.call.usage.output_tokens == 12
    assert long.call.usage.input_tokens + long.call.usage.output_tokens == 32
    with pytest.raises(ContextOverflow):
        await model.complete(asking("a " * 40))


async def test_a_checkpoint_that_lacks_weights_is_not_played_with_noise(tiny, tmp_path):
    config = shutil.copytree(tiny, tmp_path / "torn") / "config.json"
    config.write_text(config.read_text().replace('"n_layer": 1', '"n_layer": 2'))
    with pytest.raises(FatalError, match="lacks"):
        await LocalModel(config.parent).complete(asking("a"))


@pytest.mark.parametrize(
    ("limits", "drawn"), [({}, {0, 1, 2}), ({"top_p": 0.7}, {1, 2}), ({"top_k": 1}, {1}), ({"top_p": 0}, {1})]
)
def test_top_p_and_top_k_keep_the_likeliest_tokens(limits, drawn):
    import torch

    from actors.models.checkpoint import draw

    logprobs, generator = torch.tensor([0.2, 0.5, 0.3]).log(), torch.Generator().manual_seed(0)
    assert {draw(logprobs, Sampling(**limits), generator) for _ in range(100)} == drawn


@pytest.mark.parametrize(
    ("cuda", "mps", "device"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_an_accelerator_is_chosen_if_torch_reports_one(monkeypatch, cuda, mps, device):
    from actors.models.checkpoint import best_device

    monkeypatch.setattr("torch.cuda.is_available", lambda: cuda)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: mps)
    assert best_device() == device
