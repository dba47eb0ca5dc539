"""The trainers' adapters, each driven by its own library's classes, and the asynchronous example in short."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import anyio
import pytest

from actors import ConfigError, GRPORollouts, Sampled, Task, open_run, tool_environment
from tests.conftest import ROOT
from tests.real.conftest import CACHE
from tests.real.test_chat_templates import SMOL, no_telemetry, tiny_config, tokenizer_with  # noqa: F401
from tests.real.test_exact_tokens import QWEN, add
from tests.real.test_ray import APART
from tests.rl.servers import serving
from tests.toys import lines

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
ANSWER = "<think>\nSo.\n</think>\n\nDone.<|im_end|>"
SAMPLED = QWEN.format(n=1) + ANSWER


def thinker(tokenizer):
    """Calls a tool, and then answers."""

    async def sample(prompt_ids, params):
        has_result = "<tool_response>\n101" in tokenizer.decode(prompt_ids)
        ids = tokenizer.encode(ANSWER if has_result else QWEN.format(n=1), add_special_tokens=False)
        return Sampled(ids, [-0.5] * len(ids))

    return sample


@pytest.mark.anyio
async def test_trls_async_worker_gets_one_sample_for_each_scored_episode_of_a_group(tmp_path):
    from trl import AsyncGRPOConfig
    from trl.trainer.async_grpo_trainer import AsyncRolloutWorker

    from tests.real.trl_loop import Loop, rollouts

    tokenizer = tokenizer_with("qwen3")
    async with serving("vllm without scale-out", thinker(tokenizer), tokenizer) as server:
        url = server.url.removesuffix("/v1")
        worker = AsyncRolloutWorker(
            AsyncGRPOConfig(
                str(tmp_path),
                num_generations=3,
                max_concurrent_rollouts=2,
                vllm_server_base_url=url,
                use_cpu=True,
                bf16=False,
                report_to="none",
            ),
            loop_cls=Loop,
            model_name="served",
            dataset=rollouts.dataset,
            reward_funcs=[],
            processing_class=tokenizer,
            eos_token_ids=[tokenizer.eos_token_id],
        )
        await anyio.to_thread.run_sync(worker.start)
        try:
            samples = [await anyio.to_thread.run_sync(worker.rollout_buffer.get, True, 60) for _ in range(4)]
        finally:
            await anyio.to_thread.run_sync(worker.stop)

    assert [(each.group_id, round(each.advantage)) for each in samples[:2]] in (
        [(0, -1), (0, 1)],
        [(0, 1), (0, -1)],
    )
    assert samples[2].group_id != 0
    for each in samples:
        assert tokenizer.decode(each.input_ids[each.completion_mask == 1]) == SAMPLED
        assert list(each.old_log_probs) == list(-0.5 * each.completion_mask)
        assert list(each.sampler_ids[:, 0] >= 0) == list(
            each.completion_mask == 1
        )  # TRL's records are whole.


@pytest.mark.anyio
async def test_grpo_rollouts_run_tools_on_a_vllm_server_with_one_runtime_and_only_whole_groups(tmp_path):
    """TRL's own link to vLLM needs NCCL, so a real trainer is told of the server only after it is made."""
    import transformers
    from trl import GRPOConfig, GRPOTrainer

    tokenizer, threads = tokenizer_with("qwen3"), set()

    async def ranked(episodes):
        threads.add(anyio.lowlevel.current_token().native_token)
        return list(range(len(episodes)))

    rollouts = GRPORollouts(
        tool_environment([add]), [Task("a", "Add."), Task("b", "Add.")], group_scorer=ranked
    )
    config = GRPOConfig(
        str(tmp_path),
        per_device_train_batch_size=4,
        num_generations=2,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    network = transformers.LlamaForCausalLM(tiny_config(tokenizer)).train()
    trainer = GRPOTrainer(
        network, rollouts.reward, config, rollouts.dataset, processing_class=tokenizer, rollout_func=rollouts
    )
    async with serving("vllm", thinker(tokenizer), tokenizer) as server:
        config.use_vllm, config.vllm_mode, config.vllm_server_base_url = (
            True,
            "server",
            server.url.removesuffix("/v1"),
        )
        for _ in range(2):
            batch = await anyio.to_thread.run_sync(rollouts, list("aabb"), trainer)
        with pytest.raises(ConfigError, match="a rank has 3 rows and a group 2"):
            rollouts(list("aab"), trainer)
        await anyio.to_thread.run_sync(rollouts.close)

    assert (batch["episode_reward"], len(threads), server.bodies[0]["model"]) == ([0, 1, 0, 1], 1, "served")
    for ids, mask in zip(batch["completion_ids"], batch["env_mask"], strict=True):
        assert tokenizer.decode([token for token, kept in zip(ids, mask, strict=True) if kept]) == SAMPLED


def test_verls_workers_take_episodes_within_their_lengths_and_never_a_failed_one(tmp_path):
    import transformers

    if not shutil.which("unshare") or subprocess.run([*APART, "true"]).returncode:
        pytest.skip("Ray is tested only in a network namespace of its own, and this system gives none")
    (tokenizer := transformers.AutoTokenizer.from_pretrained(SMOL)).save_pretrained(tmp_path / "model")
    (config := tiny_config(tokenizer)).architectures = ["LlamaForCausalLM"]
    config.save_pretrained(tmp_path / "model")
    command = [*APART, sys.executable, "-m", "tests.real.verl_loop", tmp_path / "model", tmp_path]
    env = os.environ | {"PYTHONPATH": f"{CACHE / 'verl'}{os.pathsep}{ROOT}", "HOME": str(tmp_path)}
    subprocess.run(command, cwd=ROOT, env=env, check=True, timeout=400)
    seen = SimpleNamespace(**json.loads((tmp_path / "seen.json").read_text()))

    assert (seen.old["rewards"][0], seen.old["trained"], seen.old["logprobs"]) == (3, [500, 600, 2] * 3, -4.5)
    assert (seen.old["shape"], 3 < seen.old["rewards"][1] < 9) == ([2, 64], True)
    assert "out of order" in seen.old["refusal"]
    outputs = {key: tag for key, tag in seen.v1.items() if tag["status"] == "success"}
    assert sorted(outputs) == ["forgetful_0_0", "forgetful_0_1", "long_0_0", "short_0_0"]
    assert {(tag["min_global_steps"], tag["max_global_steps"]) for tag in outputs.values()} == {(7, 8)}
    assert seen.v1["broken"]["status"] == "finished"


def test_the_asynchronous_example_trains_on_what_the_feed_hands_over(tmp_path):
    command = [
        sys.executable,
        ROOT / "examples/async_grpo.py",
        tmp_path,
        "--steps=2",
        "--batch=1",
        "--held-out=4",
    ]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]

    assert [(each["version"], each["groups"]) for each in lines(tmp_path / "feed", "feed.jsonl")] == [
        (0, 1),
        (1, 1),
        (2, 0),
    ]
    before, after = (open_run(tmp_path / name).episodes for name in ("step-0", "step-2"))
    trained = {word for episode in open_run(tmp_path / "feed").episodes for word in episode.task.input}
    assert trained.isdisjoint(word for episode in after for word in episode.task.input)
    # The same prompts and seeds, so the weights are what changed.
    assert before[0].steps[0].calls[0].logprobs != after[0].steps[0].calls[0].logprobs
