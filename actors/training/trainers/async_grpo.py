"""Rollouts for TRL's `AsyncGRPOTrainer`."""

import asyncio
from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from actors.models.tokens.model import TokenModel
from actors.models.tokens.samplers import Sampled
from actors.runs.token_rows import require_reward, sequences_of
from actors.training.trainers.rollouts import Rollouts, on_this_loop, usable
from protocol.records import Episode


@dataclass(slots=True)
class _Group:
    """TRL asks for one episode at a time. The first request plays them all, so that group scorers work."""

    played: Future[list[Episode]] = field(init=False)
    asked: int = 0
    turns: dict[tuple[int, ...], list[Any]] = field(default_factory=dict)
    """TRL's own record of each request, which holds more that its loss uses."""


class AsyncGRPORollouts(Rollouts):
    """Plays the episodes of TRL's `AsyncGRPOTrainer`, on the sampler of its `AsyncRolloutLoop`.

    Make it at the top of a module, as TRL imports the loop in a process of its own. A failed or unscored
    episode has no reward and no tokens, so TRL leaves it out of the baseline.

    Args:
        env: An `Environment`, a factory, or a name that `load_environment` takes.
        tasks: The tasks to train on, which are read into memory. By default the environment's own.
        policy: Takes the model under training, as a `TokenModel`, and returns the policy.
        max_tasks: Uses only the first so many tasks. Without `tasks`, it defaults to `env.default_tasks`.
        seed: Seeds each task that has no seed of its own, and each episode.
        **options: `limits`, and the fields of `RunOptions` that `GRPORollouts` takes.

    Raises:
        ConfigError: An option is refused, or the tasks are missing or share an id.

    Example:
        ```py
        rollouts = AsyncGRPORollouts("sokoban", max_tasks=1000, max_turns=8)


        class Loop(AsyncRolloutLoop):
            async def generate_one(self, prompt, tools, group_id=0):
                return await rollouts.generate_one(self, prompt, group_id)


        class Trainer(AsyncGRPOTrainer):
            loop_cls = Loop
        ```
    """

    @property
    def dataset(self) -> Any:
        """The trainer's `train_dataset`, whose prompts hold the tasks' ids."""
        return self._dataset_of(lambda _, name: {"prompt": [{"role": "user", "content": name}]})

    @cached_property
    def _groups(self) -> dict[int, _Group]:
        return {}

    async def generate_one(self, loop: Any, prompt: Any, group_id: int) -> Any:
        """Plays one episode, and returns it as TRL's `Rollout`.

        Args:
            loop: The `AsyncRolloutLoop`, whose `generate_one_turn` samples.
            prompt: The prompt that TRL passed.
            group_id: The id that TRL passed.

        Raises:
            ConfigError: The prompt is not from `dataset`.
            RunStopped: An error was fatal.
        """
        from trl.trainer.async_grpo_trainer import Rollout

        size = loop.config.num_generations
        if (group := self._groups.get(group_id)) is None:
            group = self._groups[group_id] = self._start_group(loop, prompt, group_id)
        sample, group.asked = group.asked, group.asked + 1
        if group.asked == size:
            del self._groups[group_id]
        episode = (await asyncio.wrap_future(group.played))[sample]
        [rollout] = usable([episode], lambda each: _as_rollout(each, group, loop.tokenizer))
        return rollout or Rollout([], [], [])

    def _start_group(self, loop: Any, prompt: Any, group_id: int) -> _Group:
        group, config = _Group(), loop.config

        async def sample(prompt_ids: list[int], params: dict[str, Any]) -> Sampled:
            turn = await loop.generate_one_turn(prompt_ids)
            key = _key(prompt_ids, turn.output_ids)
            group.turns.setdefault(key, []).append(replace(turn, prompt_ids=[]))
            return Sampled(turn.output_ids, turn.output_log_probs)

        model = TokenModel(
            on_this_loop(sample),
            tokenizer=loop.tokenizer,
            temperature=config.temperature,
            template_options=config.chat_template_kwargs,
        )
        task, place = self._task_named(prompt), (loop.model_version, group_id)
        group.played = self._start([task], config.num_generations, model, *place)
        return group


def _key(prompt: Sequence[int], sampled: Sequence[int]) -> tuple[int, ...]:
    return hash(array("i", prompt).tobytes()), *sampled


def _as_rollout(episode: Episode, group: _Group, tokenizer: Any) -> Any:
    from trl.trainer.async_grpo_trainer import Rollout

    reward, turns = require_reward(episode), []
    # TRL joins a turn only to the one before it, so each sequence's turns go together.
    for sequence in sequences_of(episode):
        for start, call, is_trained in sequence.readings:
            prompt, ids = sequence.ids[:start].tolist(), call.token_ids or []
            records = group.turns[_key(prompt, ids)]
            own = next((each for each in records if each.output_log_probs == call.logprobs), records[0])
            turns.append(replace(own, prompt_ids=prompt, output_mask=None if is_trained else [0] * len(ids)))
    texts = (tokenizer.decode(turn.output_ids, skip_special_tokens=True) for turn in turns)
    completion = [{"role": "assistant", "content": text} for text in texts]
    return Rollout(completion, [token for turn in turns for token in turn.output_ids], turns, reward=reward)
