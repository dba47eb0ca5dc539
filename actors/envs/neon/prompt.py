"""How a mission is put to a model, and how its answer is read."""

import math
from collections.abc import Mapping
from typing import Any

from actors.envs.neon.actions import CHOICES, MAX_AMOUNT, SCHEMA, USES, Action, validated
from actors.envs.neon.game import ALLY_AT, DEPLOY_COST, MAX_TRADE, PACT_COST, Observation
from actors.models.replies import read_arguments
from actors.policies.parsing import json_objects
from protocol.interfaces import Prompt

_EFFECTS = {
    "scout_sector": "gains intel",
    "negotiate_pact": f"costs {PACT_COST} influence; reputation {ALLY_AT} makes an ally",
    "trade_resources": f"gains up to {MAX_TRADE}",
    "deploy_asset": f"costs {DEPLOY_COST} energy",
    "run_operation": "needs a deployed asset and an ally",
    "secure_extraction": "ends the mission",
    "noop": "does nothing",
}

RULES = "\n".join(
    [
        "You lead a crew in Neon Syndicate. Maximise your score: make the right allies, build up resources, "
        "run the right operation, then extract from the right sector with a message that reports the job. "
        "Repeating a move is penalised.",
        "Each action_type, with its fields:",
        *(f"- {kind} ({', '.join(USES[kind]) or 'none'}): {effect}" for kind, effect in _EFFECTS.items()),
        *(f"{name}: {', '.join(CHOICES[name])}" for name in ("faction", "sector", "resource")),
        f"amount: 1 to {MAX_AMOUNT}",
    ]
)


def show(seen: Observation) -> str:
    mission = seen["mission"]
    return "\n".join(
        [
            f"Mission {mission['mission_id']} ({seen['task_id']}, {seen['difficulty']})",
            f"Objective: {seen['objective']}",
            f"Stakes: {mission['stakes']}",
            f"Rumors: {' '.join(mission['rumors'])}",
            f"Turns used: {seen['step_count']} of {seen['max_steps']}. Threat: {seen['known_threat']}",
            f"Resources: {_listed(seen['resources'])}",
            f"Reputation: {_listed(seen['reputation'])}",
            f"Allies: {', '.join(seen['alliances']) or 'none'}. "
            f"Deployed: {seen['deployed_sector'] or 'nowhere'}",
            f"Operation ready: {_yes(seen['operation_ready'])}. Executed: {_yes(seen['operation_executed'])}",
            f"Last move played: {seen['last_action'] or 'none'}",
        ]
    )


def find_action(text: str) -> dict[str, Any] | None:
    """The earliest-starting whole JSON object that has an `action_type`, whatever surrounds it."""
    objects = (found for _, found in json_objects(text, nested=True) if "action_type" in found)
    return read_arguments(next(objects, None))


def normalised(parsed: Mapping[str, Any]) -> Action:
    """The fields that the action's type uses, with `amount` made to fit. Raises InvalidAction."""
    kind = validated({"action_type": parsed.get("action_type")})["action_type"]
    fields = {**parsed, "amount": _amount(parsed.get("amount"))}
    return validated({name: fields.get(name) for name in ("action_type", *USES[kind])})


PROMPT = Prompt(system=RULES, show=show, schema=SCHEMA, read=normalised, description="Make your next move.")


def _amount(value: Any) -> int | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(min(max(number, 1), MAX_AMOUNT)) if math.isfinite(number) else None


def _listed(amounts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {amount}" for name, amount in amounts.items())


def _yes(flag: bool) -> str:
    return "yes" if flag else "no"
