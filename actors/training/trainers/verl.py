"""Rollouts for verl's agent loop."""

import asyncio
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from actors.models.tokens.model import TokenModel
from actors.models.tokens.samplers import ABORTED, Sampled
from actors.runs.token_rows import TokenRow, rows_of
from actors.training.trainers.rollouts import Rollouts, on_this_loop, usable
from protocol.errors import ActorsError, ConfigError, ContextOverflow
from protocol.records import Episode


class VerlRollouts(Rollouts):
    """Plays the episodes of a verl trainer, on the sampler of an `AgentLoopBase`.

    An episode ends once its replies and observations fill `response_length`. With verl's v1 trainer, an
    episode gives an output for each row, and a failed or unscored one gives none. The older trainer takes
    exactly one, so there any other number raises. verl plays each sample apart, so a group scorer is refused.

    Args:
        env: An `Environment`, a factory, or a name that `load_environment` takes.
        tasks: The tasks to train on, which are read into memory. By default the environment's own.
        policy: Takes the model under training, as a `TokenModel`, and returns the policy.
        max_tasks: Uses only the first so many tasks. Without `tasks`, it defaults to `env.default_tasks`.
        seed: Seeds each task that has no seed of its own.
        **options: `limits`, and the fields of `RunOptions` that `GRPORollouts` takes.

    Raises:
        ConfigError: An option is refused, or the tasks are missing or share an id.

    Example:
        ```py
        rollouts = VerlRollouts("sokoban", max_tasks=1000, max_turns=8)


        class Loop(AgentLoopBase):
            async def run(self, sampling_params, **row):
                return await rollouts.run(self, sampling_params, row)
        ```
    """

    @property
    def dataset(self) -> Any:
        """The rows to train on, whose prompts hold the tasks' ids. Save them with `to_parquet`."""
        return self._dataset_of(
            lambda index, name: {
                "prompt": [{"role": "user", "content": name}],
                "data_source": self._env.name or "episodes",
                "reward_model": {"style": "rule", "ground_truth": ""},
                "extra_info": {"index": index},
            }
        )

    async def run(self, loop: Any, sampling_params: Mapping[str, Any], row: Mapping[str, Any]) -> Any:
        """Plays one episode, and returns verl's `AgentLoopOutput`, or for the v1 trainer a list of them.

        Args:
            loop: The `AgentLoopBase`, whose `server_manager` samples.
            sampling_params: The settings that verl passed.
            row: The other arguments that verl passed.

        Raises:
            ConfigError: The row is not from `dataset`, or there is a group scorer.
            ActorsError: An error was fatal, or the older trainer cannot take the episode.
        """
        if self._has_group_scorer:
            raise ConfigError("verl plays each sample apart, so it cannot use a group scorer; use a feed")
        task, sampler = self._task_named(row["raw_prompt"]), _Sampler(loop, dict(sampling_params))
        model = TokenModel(
            on_this_loop(sampler.sample),
            tokenizer=loop.tokenizer,
            temperature=sampling_params.get("temperature"),
            template_options=loop.apply_chat_template_kwargs,
        )
        [episode] = await asyncio.wrap_future(self._start([task], 1, model, sampler.request_id))
        [rows] = usable([episode], lambda each: rows_of(each, None))
        outputs = [_as_output(each, episode, sampler) for each in rows or ()]
        if "session_id" in row:  # Only the v1 trainer passes this.
            return outputs
        if len(outputs) != 1:
            cause = (
                f"has {len(outputs)} rows" if outputs else f"has no reward ({episode.error or 'unscored'})"
            )
            raise ActorsError(
                f"an episode of {task.id!r} {cause:.300}; set trainer.use_v1=True, which takes that"
            )
        return outputs[0]


@dataclass(slots=True)
class _Sampler:
    """One episode's requests. They share an id, which keeps them on the replica that has their cache."""

    loop: Any
    settings: dict[str, Any]
    request_id: str = field(default_factory=lambda: secrets.token_hex(16))
    longest: int = 0
    seconds: float = 0.0
    steps: list[int] = field(default_factory=list)
    """The trainer's steps whose weights sampled."""

    async def sample(self, prompt_ids: list[int], params: dict[str, Any]) -> Sampled:
        config = self.loop.rollout_config
        self.longest = self.longest or min(len(prompt_ids), config.prompt_length) + config.response_length
        if (room := self.longest - len(prompt_ids)) < 1:
            raise ContextOverflow(
                f"the episode has filled verl's response_length of {config.response_length:,}"
            )
        settings = self.settings | {"stop_token_ids": params["stop_token_ids"]}
        settings["max_tokens"] = min(params.get("max_tokens") or room, room)
        began = time.perf_counter()
        output = await self.loop.server_manager.generate(
            self.request_id, prompt_ids=prompt_ids, sampling_params=settings
        )
        self.seconds += time.perf_counter() - began
        steps = [output.extra_fields.get(name) for name in ("min_global_steps", "max_global_steps")]
        self.steps += (step for step in steps if step is not None)
        is_aborted = output.stop_reason in ("aborted", ABORTED)
        return Sampled(output.token_ids, output.log_probs or None, "abort" if is_aborted else None, steps[0])


def _as_output(row: TokenRow, episode: Episode, sampler: _Sampler) -> Any:
    from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

    start = min(row.versions[0].start, sampler.loop.rollout_config.prompt_length)
    steps = {
        "min_global_steps": min(sampler.steps, default=None),
        "max_global_steps": max(sampler.steps, default=None),
    }
    return AgentLoopOutput(
        prompt_ids=row.input_ids[:start].tolist(),
        response_ids=row.input_ids[start:].tolist(),
        response_mask=row.loss_mask[start:].tolist(),
        response_logprobs=row.logprobs[start:].tolist() if sampler.settings.get("logprobs") else None,
        reward_score=row.reward,
        num_turns=2 * len(episode.steps),
        metrics={"generate_sequences": sampler.seconds},
        extra_fields={**steps, "reward_extra_info": {}, "turn_scores": [], "tool_rewards": []},
    )
