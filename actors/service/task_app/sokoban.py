"""Sokoban in the exact shapes of synth-ai's own Sokoban task app."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from actors.envs.sokoban.game import ACTION_NAMES, Observation
from actors.envs.sokoban.generator import difficulty_named, generate, shortest_solution
from actors.envs.sokoban.tasks import FILE_MAX_STEPS, Factory, GeneratedTasks
from actors.envs.sokoban.xsb import read_level
from actors.models.chat_model import ChatModel
from actors.service.caps import Caps
from actors.service.offers import Offer
from actors.service.task_app.dialect import Dialect, Setup
from actors.service.task_app.schemas import PolicyConfig
from actors.service.task_app.sokoban_policy import TokenPolicy
from protocol.errors import InvalidAction
from protocol.interfaces import Policy
from protocol.records import StepRecord, Task

# Clients put settings of their own in `config` too, and those are ignored.
_ARGUMENTS = ("difficulty", "max_steps", "levels", "script", "max_actions")
_MODEL_DEFAULTS: dict[str, dict[str, float]] = {
    "groq": {"temperature": 0.0, "top_p": 0.95, "max_tokens": 128},
    "openai": {"max_tokens": 4_000},
}


class SokobanDialect(Dialect):
    max_invalid = 1

    def __init__(self, offer: Offer, caps: Caps) -> None:
        super().__init__(offer, caps)
        self.title = "Sokoban"
        self.max_turns = min(FILE_MAX_STEPS, caps.steps)

    async def set_up(self, config: Mapping[str, Any], seed: int, max_ops: int | None = None) -> Setup:
        asked = {name: config[name] for name in _ARGUMENTS if config.get(name)}
        if isinstance(asked.get("difficulty"), str):
            asked["difficulty"] = asked["difficulty"].strip().lower()
        args = self._offer.allowed(asked)
        asked_limit = args.pop("max_steps", None)
        env = await self._offer.load(args)
        if isinstance(env.tasks, GeneratedTasks):
            name, own_limit = env.tasks.difficulty.name, env.tasks.difficulty.max_steps
            task = Task(id=f"{name}-{seed}", input={"difficulty": name}, seed=seed)
        else:
            name, own_limit, task = None, FILE_MAX_STEPS, await self._offer.task(args, seed)
        limit = int(asked_limit or env.args.get("max_steps") or own_limit)
        limit = min(limit, self._caps.steps, max_ops or limit)
        return Setup(replace(env, factory=Factory(limit).make_env), task, limit, {"difficulty": name})

    async def task_info(self, setup: Setup, seed: int) -> dict[str, Any]:
        if setup.facts["difficulty"] is None:
            board, shortest = read_level(setup.task.input["level"]), None
        else:
            difficulty = difficulty_named(setup.facts["difficulty"])
            board, shortest = await generate(difficulty, seed), await shortest_solution(difficulty, seed)
        room = setup.facts | {"num_boxes": board.boxes.bit_count(), "dim_room": [board.height, board.width]}
        level = room | {"max_steps": setup.max_turns, "shortest_path_length": shortest}
        info = self.overview()
        info["dataset"] |= {"seed": seed, **room}
        info["action_space"]["tools"][0]["schema"]["action"] = "int"
        summary = "The Sokoban grid as text, with the player's position and the score so far."
        return info | {
            "task_metadata": {"seed": seed, **level, "generation_params": f"level={setup.task.id}"},
            "observation": {"summary": summary, "keys": list(Observation.__annotations__), **level},
        }

    def action(self, given: Any) -> Any:
        number = int(given) if isinstance(given, str) and re.fullmatch(r"\s*[0-9]\s*", given) else given
        if isinstance(number, bool) or number not in range(len(ACTION_NAMES)):
            raise InvalidAction("an action is an engine id from 0 to 8; 1 to 4 are up, down, left and right")
        return {"engine_id": int(number)}

    def model_policy(self, model: ChatModel, config: PolicyConfig) -> Policy:
        return TokenPolicy(model, min(max(config.max_actions_per_call or 4, 1), 8))

    def model_defaults(self, provider: str) -> dict[str, float]:
        return _MODEL_DEFAULTS.get(provider, {})

    def observation_text(self, value: Any) -> str:
        return str(value["room_text"].strip()[:512])

    def step_reply(self, step: StepRecord) -> dict[str, Any]:
        return {"observation": step.observation}

    def tool_call(self, step: StepRecord) -> dict[str, Any]:
        if isinstance(step.action, dict):
            return {"tool": "interact", "args": {"action": step.action["engine_id"]}}
        return {"tool": "interact_many", "args": {"actions": step.info["moves"]}}

    def action_text(self, step: StepRecord) -> str:
        words = ", ".join(step.info["moves"])
        return words if isinstance(step.action, dict) else f"[{words}]"

    def moves(self, step: StepRecord) -> list[tuple[Any, float]]:
        return [] if step.invalid else list(zip(step.info["moves"], step.info["rewards"], strict=True))
