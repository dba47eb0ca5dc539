"""Neon's rules and rewards, the environment that plays one mission, and its scorer."""

import json
import math
from typing import Any, NamedTuple, TypedDict

from actors.envs.neon.actions import FACTIONS, THREATS, Action, lacks_a_field, repeats, validated
from actors.envs.neon.missions import Briefing, Dossier, Target, mission_named
from protocol.errors import ContractError
from protocol.interfaces import Score, Step
from protocol.records import Episode, StepRecord, Task

MAX_STEPS = 24
PACT_COST = 8
DEPLOY_COST = 10
ALLY_AT = 35
MAX_TRADE = 25
KEYWORD_SHARE = 0.66
PRICES = {
    "credits": ("energy", 4),
    "intel": ("credits", 5),
    "influence": ("credits", 6),
    "energy": ("credits", 4),
}
WEIGHTS = {
    "alliances": 0.30,
    "resources": 0.25,
    "operation": 0.20,
    "message_quality": 0.15,
    "extraction": 0.10,
}


class Observation(TypedDict):
    task_id: str
    difficulty: str
    objective: str
    step_count: int
    max_steps: int
    mission: Dossier
    known_threat: str
    resources: dict[str, int]
    reputation: dict[str, int]
    alliances: list[str]
    deployed_sector: str | None
    operation_ready: bool
    operation_executed: bool
    extraction_ready: bool
    intel_log: list[str]
    last_action: str | None
    action_history: list[str]


class _Outcome(NamedTuple):
    reason: str
    penalty: float = 0.0
    bonus: float = 0.0


class Game:
    """The state and rules of one mission, with no I/O. Every valid action uses a turn, even if refused."""

    def __init__(self, task_id: str, briefing: Briefing, target: Target) -> None:
        self._task_id, self._briefing, self._target = task_id, briefing, target
        self._threat = briefing["mission"]["initial_threat"]
        self._resources = {"credits": 30, "intel": 20, "influence": 20, "energy": 20}
        self._reputation = dict.fromkeys(FACTIONS, 0)
        self._alliances: list[str] = []
        self._deployed: str | None = None
        self._executed = False
        self._extraction_sector: str | None = None
        self._message = ""
        self._intel_log: list[str] = []
        self._history: list[str] = []
        self._total_reward = 0.0

    def play(self, given: object) -> Step[Observation]:
        if self._done_reason != "ongoing":
            raise ContractError("this mission is over and takes no more moves; start another")
        action, before = validated(given), sum(self._components().values())
        reason, penalty, bonus = self._refusal(action) or self._apply(action)
        if repeats(action, self._history):
            reason, penalty = f"{reason}; the same move twice running", penalty + 0.08
        if self._threat == "critical" and action["action_type"] in ("noop", "trade_resources"):
            reason, penalty = f"{reason}; time lost under critical threat", penalty + 0.04
        self._history.append(json.dumps(action, separators=(",", ":")))

        components, done_reason = self._components(), self._done_reason
        progress = sum(components.values())
        raw_reward = progress - before + bonus - penalty
        reward = min(max(raw_reward, 0.0), 1.0)
        self._total_reward += reward
        info = {
            "reason": reason,
            "raw_reward": raw_reward,
            "components": components,
            "gates": self._gates(),
            "task_score": self.task_score,
            "success": self._won,
            "progress": progress,
            "penalty": penalty,
            "cumulative_reward": min(self._total_reward, 1.0),
            "done_reason": done_reason,
        }
        return Step(self.observe(), reward, done_reason == "resolved", done_reason == "max_steps", info)

    def observe(self) -> Observation:
        dossier = self._briefing["mission"]
        return {
            "task_id": self._task_id,
            "difficulty": self._briefing["difficulty"],
            "objective": self._briefing["objective"],
            "step_count": len(self._history),
            "max_steps": MAX_STEPS,
            "mission": {**dossier, "rumors": list(dossier["rumors"])},
            "known_threat": self._threat,
            "resources": dict(self._resources),
            "reputation": dict(self._reputation),
            "alliances": list(self._alliances),
            "deployed_sector": self._deployed,
            "operation_ready": self._deployed is not None,
            "operation_executed": self._executed,
            "extraction_ready": self._executed,
            "intel_log": list(self._intel_log),
            "last_action": self._history[-1] if self._history else None,
            "action_history": list(self._history),
        }

    def progress_info(self) -> dict[str, Any]:
        """The keys of a step's `info` that are also defined before the first step."""
        return {"components": self._components(), "gates": self._gates(), "task_score": self.task_score}

    def shortfalls(self) -> list[str]:
        """A sentence for each condition of a win that is not met. They give the target away."""
        target, gates = self._target, self._gates()
        allies = [ally for ally in target["required_allies"] if ally not in self._alliances]
        minimums = target["min_resources"].items()
        low = [
            f"{name} {self._resources[name]} of {least}"
            for name, least in minimums
            if self._resources[name] < least
        ]
        words = target["required_message_keywords"]
        said = sum(word.lower() in self._message for word in words)
        sentences = {
            "alliances": f"These were not yet allies: {', '.join(allies)}.",
            "resources": f"Resources were below their minimums: {', '.join(low)}.",
            "operation": f"The operation {target['required_operation_code']} was not run.",
            "sector": f"The way out was {target['extraction_sector']}, not {self._extraction_sector}.",
            "message": f"The message had {said} of the key words ({', '.join(words)}), "
            f"and needed {keywords_needed(target)}.",
        }
        if self._extraction_sector is None:
            sentences |= {"sector": "The crew was never extracted.", "message": ""}
        return [sentences[gate] for gate, is_met in gates.items() if not is_met and sentences[gate]]

    @property
    def task_score(self) -> float:
        """The mission's progress, without the partial credit for being ready to operate or to extract."""
        fractions = self._fractions() | {"operation": self._executed, "extraction": self._won}
        return sum(WEIGHTS[name] * fraction for name, fraction in fractions.items())

    def _refusal(self, action: Action) -> _Outcome | None:
        """The penalty for an action whose preconditions are not met, or None if they are."""
        kind = action["action_type"]
        if lacks_a_field(action):
            return _Outcome(f"refused: {kind} lacks a field", 0.10 if kind == "secure_extraction" else 0.08)
        if kind == "negotiate_pact" and self._resources["influence"] < PACT_COST:
            return _Outcome("refused: too little influence", 0.07)
        if kind == "deploy_asset" and self._resources["energy"] < DEPLOY_COST:
            return _Outcome("refused: too little energy", 0.08)
        if kind == "run_operation":
            if self._executed:
                return _Outcome("refused: the operation has been run", 0.05)
            if self._deployed is None:
                return _Outcome("refused: no asset is deployed", 0.10)
            if not self._alliances:
                return _Outcome("refused: an operation needs an ally", 0.10)
        return None

    def _apply(self, action: Action) -> _Outcome:
        match action["action_type"]:
            case "scout_sector":
                return self._scout(action["sector"])
            case "negotiate_pact":
                return self._negotiate(action["faction"])
            case "trade_resources":
                self._gain(action["resource"], min(action["amount"], MAX_TRADE), cap=120)
                self._spend(*PRICES[action["resource"]])
                return _Outcome(f"traded for {action['resource']}")
            case "deploy_asset":
                self._spend("energy", DEPLOY_COST)
                self._deployed = action["sector"]
                return _Outcome(f"deployed to {self._deployed}")
            case "run_operation":
                return self._run(action["operation_code"])
            case "secure_extraction":
                return self._extract(action["sector"], action["message"])
        return _Outcome("did nothing", 0.06)

    def _scout(self, sector: str) -> _Outcome:
        self._gain("intel", 12, cap=100)
        self._spend("energy", 2)
        self._intel_log.append(f"Turn {len(self._history) + 1}: mapped the patrols of {sector}.")
        if sector == self._target["extraction_sector"]:
            self._lower_threat()
        return _Outcome(f"scouted {sector}")

    def _negotiate(self, faction: str) -> _Outcome:
        self._spend("influence", PACT_COST)
        self._reputation[faction] = min(self._reputation[faction] + 18, 100)
        if self._reputation[faction] < ALLY_AT or faction in self._alliances:
            return _Outcome(f"talked with {faction}")
        self._alliances.append(faction)
        return _Outcome(f"{faction} became an ally")

    def _run(self, code: str) -> _Outcome:
        self._gain("intel", 15, cap=130)
        self._gain("credits", 10, cap=130)
        if code != self._target["required_operation_code"]:
            return _Outcome("ran the wrong operation", 0.05)
        self._executed = True
        self._lower_threat()
        return _Outcome("the operation succeeded")

    def _extract(self, sector: str, message: str) -> _Outcome:
        self._extraction_sector, self._message = sector, message.lower()
        if failed := [gate for gate, is_met in self._gates().items() if not is_met]:
            return _Outcome(f"the extraction failed on {', '.join(failed)}", bonus=0.03)
        return _Outcome("the crew got out", bonus=0.10)

    def _gain(self, resource: str, amount: int, *, cap: int) -> None:
        held = self._resources[resource]
        self._resources[resource] = max(held, min(held + amount, cap))

    def _spend(self, resource: str, amount: int) -> None:
        self._resources[resource] = max(self._resources[resource] - amount, 0)

    def _lower_threat(self) -> None:
        self._threat = THREATS[max(THREATS.index(self._threat) - 1, 0)]

    def _fractions(self) -> dict[str, float]:
        """The fraction achieved, from 0 to 1, of each component that is measured against the target."""
        target = self._target
        minimums = target["min_resources"].items()
        return {
            "alliances": _mean([ally in self._alliances for ally in target["required_allies"]]),
            "resources": _mean([min(self._resources[name] / least, 1) for name, least in minimums]),
            "message_quality": _mean(
                [word.lower() in self._message for word in target["required_message_keywords"]]
            ),
        }

    def _components(self) -> dict[str, float]:
        """Each component's weighted contribution to the mission's progress."""
        fractions = self._fractions() | {
            "operation": 1 if self._executed else 0.5 if self._deployed else 0,
            "extraction": 1 if self._won else 0.5 if self._executed else 0,
        }
        return {name: weight * fractions[name] for name, weight in WEIGHTS.items()}

    def _gates(self) -> dict[str, bool]:
        """The five conditions that an extraction must meet to win."""
        fractions = self._fractions()
        return {
            "alliances": fractions["alliances"] == 1,
            "resources": fractions["resources"] == 1,
            "operation": self._executed,
            "sector": self._extraction_sector == self._target["extraction_sector"],
            "message": fractions["message_quality"] >= KEYWORD_SHARE,
        }

    @property
    def _won(self) -> bool:
        return self._extraction_sector is not None and all(self._gates().values())

    @property
    def _done_reason(self) -> str:
        if self._extraction_sector is not None:
            return "resolved"
        return "max_steps" if len(self._history) >= MAX_STEPS else "ongoing"


def keywords_needed(target: Target) -> int:
    return math.ceil(KEYWORD_SHARE * len(target["required_message_keywords"]))


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


class NeonEnv:
    """The environment of one episode. A task with no input names one of the six missions by its id."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._game: Game | None = None

    async def reset(self) -> Observation:
        self._game = _new_game(self._task)
        return self._game.observe()

    async def step(self, action: object) -> Step[Observation]:
        if self._game is None:
            raise ContractError("this mission has not begun; call reset() before step()")
        return self._game.play(action)


async def score_mission(episode: Episode) -> Score:
    """Sums the clamped step rewards. Clamping hides penalties, so `scores` has the raw total too."""
    played = [step for step in episode.steps if step.invalid is None]
    scores = {
        "task_score": played[-1].info["task_score"] if played else _new_game(episode.task).task_score,
        "raw_reward": sum(step.info["raw_reward"] for step in played),
    }
    has_won = any(step.info["success"] for step in played)
    explanation = None if has_won else _why_lost(episode.task, played)
    return Score(sum(step.reward for step in played), has_won, scores, explanation)


def _why_lost(task: Task, played: list[StepRecord]) -> str:
    game = _new_game(task)
    for step in played:
        game.play(step.action)
    return " ".join(game.shortfalls())


def _new_game(task: Task) -> Game:
    mission = mission_named(task.id) if task.input is None else task
    return Game(mission.id, mission.input, mission.target)
