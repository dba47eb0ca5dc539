"""Plays episodes through verl's own workers, old and v1, over a stand-in for its servers. Prints the outcome.

Ray probes for its address and may report usage, so this runs only where there is nothing but loopback.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from verl.experimental.agent_loop.agent_loop import AgentLoopBase
from verl.workers.rollout.replica import TokenOutput

from actors import ChatPolicy, Prompt, Step, Task, VerlRollouts
from tests.real.ray_cluster import bring_loopback_up

REPLY = [500, 600, 2]


class Chat:
    prompt = Prompt(system="Chat.")

    def __init__(self, task):
        self.task, self.left = task, task.input

    async def reset(self):
        return "Hello."

    async def step(self, reply):
        if self.task.id == "broken":
            raise RuntimeError("out of order")
        self.left -= 1
        return Step("More.", reward=1, terminated=not self.left)


def forgetful_if_asked(model):
    whole, forgetful = ChatPolicy(model), ChatPolicy(model, history=0)
    return lambda turn: (forgetful if turn.task_id == "forgetful" else whole)(turn)


tasks = [Task("short", 3), Task("long", 99), Task("broken", 1), Task("forgetful", 2)]
rollouts = VerlRollouts(Chat, tasks, policy=forgetful_if_asked)


class Loop(AgentLoopBase):
    async def run(self, sampling_params, **row):
        return await rollouts.run(self, sampling_params, row)


class Servers:
    """Each reply is aborted after its first token, and the weights then move on a step."""

    async def generate(self, request_id, *, prompt_ids, sampling_params):
        is_resumed = prompt_ids[-1] == REPLY[0]
        ids = (REPLY[1:] if is_resumed else REPLY[:1])[: sampling_params["max_tokens"]]
        steps = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), 7 + is_resumed)
        reason = "completed" if is_resumed else "aborted"
        return TokenOutput(token_ids=ids, log_probs=[-0.5] * len(ids), stop_reason=reason, extra_fields=steps)


def configured(model, folder):
    import hydra
    import verl

    (folder / "loops.yaml").write_text("- name: episodes\n  _target_: tests.real.verl_loop.Loop\n")
    rollout = {
        "name": "vllm",
        "prompt_length": 32,
        "response_length": 64,
        "calculate_log_probs": True,
        "n": 1,
    }
    rollout |= {"agent.agent_loop_config_path": folder / "loops.yaml", "agent.default_agent_loop": "episodes"}
    overrides = [f"actor_rollout_ref.rollout.{name}={value}" for name, value in rollout.items()]
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return hydra.compose("ppo_trainer", [*overrides, f"actor_rollout_ref.model.path={model}"])


async def with_the_old_worker(config, rows):
    from verl.experimental.agent_loop import AgentLoopWorker
    from verl.protocol import DataProto
    from verl.utils.dataset.rl_dataset import collate_fn

    worker = AgentLoopWorker(config, Servers())
    batch = (await worker.generate_sequences(DataProto.from_single_dict(collate_fn(rows[:2])))).batch
    seen = {"rewards": batch["rm_scores"].sum(1).tolist(), "shape": list(batch["responses"].shape)}
    seen["trained"] = batch["responses"][0][batch["response_mask"][0] == 1].tolist()
    seen["logprobs"] = float(batch["rollout_log_probs"][0].sum())
    try:
        await worker.generate_sequences(DataProto.from_single_dict(collate_fn(rows[2:3])))
    except Exception as error:
        seen["refusal"] = str(error)
    return seen


async def with_the_v1_worker(config, rows):
    import ray
    import transfer_queue
    from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
    from verl.utils.tensordict_utils import get_tensordict

    ray.init(num_cpus=8, object_store_memory=80 * 2**20, include_dashboard=False)
    transfer_queue.init()
    columns = {name: [row[name] for row in rows] for name in ("raw_prompt", "index")}
    batch = get_tensordict(columns | {"uid": [task.id for task in tasks]}, {"global_steps": 8})
    worker = AgentLoopWorkerTQ.remote(config, Servers())
    await worker.generate_sequences.remote(batch)
    for _ in range(600):
        tags = (await transfer_queue.async_kv_list("train")).get("train", {})
        if all(tags.get(task.id, {}).get("status") in ("finished", "failure") for task in tasks):
            break
        await asyncio.sleep(0.2)
    return tags


async def main(model, folder):
    import transformers
    from verl.utils.dataset.rl_dataset import RLHFDataset

    config = configured(model, folder)
    rollouts.dataset.to_parquet(folder / "tasks.parquet")
    dataset = RLHFDataset(
        [str(folder / "tasks.parquet")], transformers.AutoTokenizer.from_pretrained(model), config.data
    )
    rows = [dataset[index] for index in range(len(tasks))]
    seen = {"old": await with_the_old_worker(config, rows), "v1": await with_the_v1_worker(config, rows)}
    (folder / "seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    bring_loopback_up()
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    from tests.real import verl_loop  # As the worker imports it.

    asyncio.run(verl_loop.main(sys.argv[1], Path(sys.argv[2])))
