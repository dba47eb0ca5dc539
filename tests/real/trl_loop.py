"""A rollout loop for TRL's worker, which imports this module in a process of its own."""

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from actors import AsyncGRPORollouts, Task, tool_environment


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


def ranked(episodes):
    """It needs the whole group. The last sample is left without a reward."""
    return [*range(len(episodes) - 1), None]


rollouts = AsyncGRPORollouts(tool_environment([add]), [Task("sum", "Add.")], group_scorer=ranked)


class Loop(AsyncRolloutLoop):
    async def generate_one(self, prompt, tools, group_id=0):
        return await rollouts.generate_one(self, prompt, group_id)
