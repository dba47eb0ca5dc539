"""Real training: the example in short, and TRL's GRPOTrainer on this engine's episodes."""

import csv
import json
import os
import subprocess
import sys

import pytest

from actors import GRPORollouts, Prompt, Step, Task, export_run, open_run, run_episodes
from tests.conftest import ROOT
from tests.training.support import Ladder, climb

pytestmark = pytest.mark.heavy

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.timeout(600)
def test_the_example_teaches_the_model_to_answer_in_moves_on_levels_that_it_never_saw(tmp_path):
    command = [sys.executable, ROOT / "examples/train_sokoban.py", tmp_path, "--steps=5", "--held-out=6"]
    ran = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})

    assert ran.returncode == 0, ran.stderr[-3000:]
    before, after = (
        [episode.steps[0] for episode in open_run(tmp_path / name).episodes] for name in ("before", "after")
    )
    taught = [json.loads(line)["prompt"] for line in (tmp_path / "expert.jsonl").read_bytes().splitlines()]
    assert len(taught) > 500
    assert [step.prompt for step in before] == [step.prompt for step in after]
    assert all(step.prompt not in taught and step.prompt[0] == taught[0][0] for step in after)
    assert {step.source for step in before + after} == {"native"}
    assert sum(step.invalid is None for step in after) > sum(step.invalid is None for step in before)
    assert after[0].calls[0].version.startswith(f"{tmp_path / 'model'}@20")
    assert len(before[0].calls[0].version.removeprefix(f"{SMOL}@")) == 40


class Chatter:
    """Three turns, paid by the letter. The first episode of the task `flaky` in each batch fails."""

    prompt = Prompt(system="Be brief.")
    begun = 0

    def __init__(self, task):
        self.left, self.fails = 3, False
        self.task = task

    async def reset(self):
        if self.task.id == "flaky":
            Chatter.begun += 1
            self.fails = Chatter.begun % 3 == 1
        return "Name an animal."

    async def step(self, action):
        if self.fails:
            raise RuntimeError("out of order")
        self.left -= 1
        return Step("Another.", reward=len(action) / 10, terminated=not self.left)


@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore")  # TRL's and its dependencies' own.
def test_two_grpo_steps_learn_from_whole_episodes_and_never_from_a_failed_one(tmp_path, monkeypatch):
    import huggingface_hub.constants
    import torch
    import transformers

    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    network = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    from trl import GRPOConfig, GRPOTrainer

    network.requires_grad_(False)
    weight = network.model.layers[-1].requires_grad_(True).mlp.down_proj.weight
    rollouts = GRPORollouts(Chatter, [Task("steady"), Task("flaky")])
    batches = []

    class Watched(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            longest = int(batch["tool_mask"].mul(batch["completion_mask"]).sum(1).argmax())
            self.check_logprobs({name: batch[name][longest] for name in batch if batch[name].dim()})
            batches.append(([row["prompt"] for row in inputs], rollouts.episodes, batch, weight.clone()))
            return batch

        @torch.no_grad()
        def check_logprobs(self, row):
            """They are those of the weights as they are now, and line up with the ids and the mask."""
            prompt, real = row["prompt_ids"][row["prompt_mask"] == 1], row["completion_mask"] == 1
            ids, sampled = row["completion_ids"][real], row["tool_mask"][real] == 1
            logits = network(torch.cat([prompt, ids])[None]).logits[0, len(prompt) - 1 : -1]
            own = logits.log_softmax(-1).gather(1, ids[:, None])[:, 0]
            assert torch.allclose(own[sampled], row["sampling_per_token_logps"][real][sampled], atol=0.01)

    config = GRPOConfig(
        str(tmp_path),
        max_steps=2,
        per_device_train_batch_size=6,
        num_generations=3,
        max_completion_length=4,
        learning_rate=1e-3,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
    )
    trainer = Watched(
        network,
        args=config,
        processing_class=tokenizer,
        train_dataset=rollouts.dataset,
        rollout_func=rollouts,
        reward_funcs=rollouts.reward,
    )
    own_config = network.generation_config
    assert trainer.train().global_step == 2

    assert network.generation_config is own_config
    (*_, first), (*_, second) = batches
    assert not torch.equal(first, second)
    assert not torch.equal(second, weight)
    for number, (prompts, episodes, batch, _) in enumerate(batches):
        assert [episode.task_id for episode in episodes] == prompts
        assert {call.version for episode in episodes for call in episode.model_calls()} == {f"step-{number}"}
        masks = (batch["tool_mask"] * batch["completion_mask"]).tolist()
        [failed] = [row for row, episode in enumerate(episodes) if episode.error]
        assert (float(batch["advantages"][failed]), sum(masks[failed])) == (0, 0)
        # Had the failure counted as a zero, the other two of its group would both be above the baseline.
        group = batch["advantages"][failed // 3 * 3 :][:3]
        assert float(group.sum()) == pytest.approx(0, abs=1e-4)
        assert any("".join(map(str, mask)).count("01") >= 2 for mask in masks), "no row holds three turns"


@pytest.mark.anyio
async def test_parquet_holds_what_csv_holds_with_types_and_unmarked_text(tmp_path):
    import pyarrow.parquet

    await run_episodes([Task("=1+1", 2), Task("b", "broken")], env=Ladder, policy=climb, out=tmp_path / "run")
    for name in ("t.csv", "t.parquet"):
        await export_run(tmp_path / "run", tmp_path / name)

    table = pyarrow.parquet.read_table(tmp_path / "t.parquet")
    assert table.column_names == next(csv.reader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines()))
    assert table.select(["task_id", "reward", "success"]).to_pydict() == {
        "task_id": ["=1+1", "b"],
        "reward": [2.0, None],
        "success": [True, None],
    }
