"""Rollouts for TRL's `GRPOTrainer`, played by the model that it is training."""

import logging
import urllib.request
from collections import Counter
from collections.abc import Sequence
from random import Random
from typing import Any

import orjson

from actors.engine.tasks import derive_seed
from actors.models.chat_model import ChatModel
from actors.models.local import LocalModel
from actors.models.tokens.model import TokenModel
from actors.runs.token_rows import NoTokensError, TokenRow, rows_of, trained_tokens
from actors.training.trainers.rollouts import Rollouts, usable
from protocol.errors import ActorsError, ConfigError
from protocol.logs import log
from protocol.records import Episode


class GRPORollouts(Rollouts):
    """Plays the episodes of TRL's `GRPOTrainer` on this engine, with the model that is being trained.

    Pass the object as the trainer's `rollout_func`, its `dataset` as `train_dataset` and its `reward` as
    `reward_funcs`. It needs the `trl` extra. A failed or unscored episode gets the reward None and adds
    nothing to the loss.

    Args:
        env: An `Environment`, a factory, or a name that `load_environment` takes.
        tasks: The tasks to train on, which are read into memory. By default the environment's own.
        policy: Takes the model under training, as a `TokenModel`, and returns the policy.
        max_tasks: Uses only the first so many tasks. Without `tasks`, it defaults to `env.default_tasks`.
        seed: Seeds each task that has no seed of its own, and each batch's sampling.
        **options: `limits`, and the fields of `RunOptions`, such as `max_turns`. `samples`, `out`, `resume`,
            `retry_failed`, `enough_groups` and `workers` are refused.

    Raises:
        ConfigError: An option is refused, or the tasks are missing or share an id.

    Example:
        ```py
        from trl import GRPOConfig, GRPOTrainer

        from actors import GRPORollouts

        rollouts = GRPORollouts("sokoban", max_tasks=1000, max_turns=8)
        GRPOTrainer(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            args=GRPOConfig("trained", num_generations=8, max_completion_length=64, report_to="none"),
            train_dataset=rollouts.dataset,
            rollout_func=rollouts,
            reward_funcs=rollouts.reward,
        ).train()
        ```
    """

    episodes: Sequence[Episode] = ()
    """The latest batch's episodes, in the order of its rows."""
    _batches = 0
    _served: TokenModel | None = None

    @property
    def dataset(self) -> Any:
        """The trainer's `train_dataset`. TRL passes on only the `prompt` column, so that holds task ids."""
        return self._dataset_of(lambda _, name: {"prompt": name})

    @staticmethod
    def reward(episode_reward: list[float | None], **_: Any) -> list[float | None]:
        """The trainer's reward function.

        Args:
            episode_reward: Each episode's reward, which TRL passes on from the rollout.
            **_: TRL's other arguments, which are ignored.

        Returns:
            The same rewards. TRL leaves a None out of its group's baseline.
        """
        return episode_reward

    def __call__(self, prompts: Sequence[str], trainer: Any) -> dict[str, list[Any]]:
        """Plays one episode for each task id in `prompts`, and returns their rows in the same order.

        TRL has already repeated each prompt `num_generations` times, although its docstring says otherwise.
        """
        ids = [self._task_named(prompt).id for prompt in prompts]
        self._require_whole_groups(len(ids), trainer)
        self._batches += 1
        place = trainer.state.global_step, trainer.args.process_index, self._batches
        network = trainer.accelerator.unwrap_model(trainer.model)
        was_training = network.training
        network.eval()
        try:
            self.episodes = self._play(ids, self._model(network, trainer), place)
        finally:
            network.train(was_training)
        filler_id = trainer.processing_class.eos_token_id
        return trainer_rows(self.episodes, filler_id, Random(derive_seed(self._seed, *place)))

    def _require_whole_groups(self, count: int, trainer: Any) -> None:
        """Every rank has as many rows, so all refuse together and none is left waiting for the others."""
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        if self._has_group_scorer and count % size:
            raise ConfigError(
                f"a group scorer must see a whole group, but a rank has {count} rows and a group {size}; "
                "make per_device_train_batch_size times steps_per_generation a multiple of num_generations"
            )

    def _play(self, ids: Sequence[str], model: TokenModel, place: tuple[int, ...]) -> list[Episode]:
        counts = Counter(ids)
        runs = [
            self._start(
                [self._tasks[name] for name in counts if counts[name] == samples], samples, model, *place
            )
            for samples in sorted(set(counts.values()))
        ]
        played: dict[str, list[Episode]] = {name: [] for name in counts}
        try:
            for episode in (episode for run in runs for episode in run.result()):
                played[episode.task_id].append(episode)
        finally:
            for run in runs:
                run.cancel()
        return [played[name].pop(0) for name in ids]

    def _model(self, network: Any, trainer: Any) -> TokenModel:
        """The trainer's vLLM server, or else its network, with the trainer's sampling settings."""
        args, tokenizer = trainer.args, trainer.processing_class
        settings: dict[str, Any] = {
            "temperature": args.temperature,
            "max_tokens": args.max_completion_length,
            "params": {
                name: getattr(args, name) for name in ("top_p", "top_k", "min_p", "repetition_penalty")
            },
            "template_options": args.chat_template_kwargs,
        }
        if args.use_vllm and args.vllm_mode == "server":
            trainer.accelerator.wait_for_everyone()  # Only the main process knows when the weights are there.
            self._served = self._served or TokenModel(_vllm_server(args), tokenizer=tokenizer, **settings)
            return self._served
        if args.use_vllm or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise ConfigError(
                "episodes cannot be played on a sharded network or a colocated vLLM; "
                "start a vLLM server, and pass use_vllm=True, vllm_mode='server'"
            )
        from actors.models.checkpoint import Checkpoint

        checkpoint = Checkpoint(network, tokenizer, f"step-{trainer.state.global_step}")
        return TokenModel(LocalModel.of_checkpoint(checkpoint, "trainer"), **settings)


def _vllm_server(args: Any) -> ChatModel:
    root = (args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}").rstrip(
        "/"
    )
    try:
        with urllib.request.urlopen(f"{root}/v1/models", timeout=args.vllm_server_timeout) as response:
            name = orjson.loads(response.read())["data"][0]["id"]
    except (OSError, ValueError, LookupError) as error:
        raise ActorsError(f"{root} does not list its model ({error}); check vllm_server_base_url") from None
    return ChatModel(name, base_url=f"{root}/v1")


def trainer_rows(episodes: Sequence[Episode], filler_id: int, rng: Random) -> dict[str, list[Any]]:
    """TRL's columns for a batch. An unusable episode keeps its row, with no reward and no loss."""
    of_episodes = usable(episodes, lambda episode: rows_of(episode, None))
    if not any(of_episodes):
        try:
            rows_of(episodes[0], None)
        except NoTokensError as error:
            raise ActorsError(f"no episode of the batch can be trained on ({error})") from None
    # TRL takes one sequence for each episode. Choosing at random favours no part of the episode.
    chosen = [rng.choice(rows) if rows else None for rows in of_episodes]
    sampled = sum(trained_tokens(row) for rows in of_episodes for row in rows or ())
    if left_out := sampled - sum(trained_tokens(row) for row in chosen if row):
        why = "a prompt did not extend the tokens before it"
        log(logging.WARNING, "episodes_trained_on_in_part", tokens_left_out=left_out, of=sampled, why=why)
    columns = [_columns(row) if row else _filler(filler_id) for row in chosen]
    return {name: [each[name] for each in columns] for name in columns[0]}


def _columns(row: TokenRow) -> dict[str, Any]:
    start = row.versions[0].start
    return {
        "prompt_ids": row.input_ids[:start].tolist(),
        "completion_ids": row.input_ids[start:].tolist(),
        "logprobs": row.logprobs[start:].tolist(),
        "env_mask": row.loss_mask[start:].tolist(),
        "episode_reward": row.reward,
    }


def _filler(token: int) -> dict[str, Any]:
    return {
        "prompt_ids": [token],
        "completion_ids": [token],
        "logprobs": [0.0],
        "env_mask": [0],
        "episode_reward": None,
    }
