"""Checking what hooks return, and copying it as JSON data before the hook's code can change it."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from protocol.chat import ModelCall, is_messages
from protocol.context import current_episode
from protocol.errors import ContractError
from protocol.interfaces import Decision, Score, Step
from protocol.json_data import finite, safe_text, to_json_data
from protocol.records import Source, StepRecord

NO_GRADE = ...
"""What a stand-in for an environment gives as the final grade, if the environment has none. It pickles."""

_SOURCES = get_args(Source)


def recordable(value: Any, what: str) -> Any:
    """`value` as JSON data. If JSON cannot hold it exactly, the current episode gets a note that says so."""
    return to_json_data(value, what, _note)


def _note(change: str) -> None:
    if (context := current_episode.get()) is not None:
        context.add_note(change)


def as_decision(answer: Any) -> Decision:
    """What a policy returned, as a checked `Decision`.

    The action stays the policy's own object, because the environment's `step` takes that. Every other field
    is a copy.
    """
    if not isinstance(answer, Decision):
        return Decision(answer)
    if answer.source not in _SOURCES:
        raise ContractError(f"a Decision's source is one of {', '.join(_SOURCES)}, not {answer.source!r:.80}")
    if answer.prompt is not None and not is_messages(answer.prompt):
        raise ContractError("a Decision's prompt is a list of messages, each a dict with a role")
    if answer.reply is not None and not is_messages([answer.reply]):
        raise ContractError("a Decision's reply is one message, a dict with a role")
    notes = [answer.notes] if isinstance(answer.notes, str) else answer.notes
    return Decision(
        action=answer.action if answer.invalid is None else None,
        source=answer.source,
        invalid=_optional_text(answer.invalid),
        stop=answer.stop if answer.stop is None else _optional_text(answer.stop) or "policy_stopped",
        proposed=recordable(answer.proposed, "the proposed action"),
        prompt=recordable(answer.prompt, "the prompt"),
        reply=recordable(answer.reply, "the reply"),
        notes=[safe_text(str(note)) for note in notes],
        parsed=recordable(answer.parsed, "the parsed object"),
        rule=_optional_text(answer.rule),
    )


def as_step_record(
    decision: Decision, outcome: Any, calls: Sequence[ModelCall], started: float, decided: float
) -> StepRecord:
    """The record of a step. `decision` holds only JSON data, and `outcome` is what `step` returned."""
    if decision.invalid is not None:
        outcome = Step(None)
    elif not isinstance(outcome, Step):
        raise ContractError(
            f"step() returned {outcome!r:.80}; it must return Step(observation, reward=..., terminated=...)"
        )
    info = recordable(outcome.info, "the step's info") if outcome.info else {}
    if not isinstance(info, dict):
        raise ContractError(f"a step's info must be a mapping, not {outcome.info!r:.80}")
    return StepRecord(
        action=decision.action,
        observation=recordable(outcome.observation, "the observation"),
        reward=finite(outcome.reward, "a step's reward"),
        terminated=bool(outcome.terminated),
        truncated=bool(outcome.truncated),
        info=info,
        source=decision.source,
        invalid=decision.invalid,
        proposed=decision.proposed,
        prompt=decision.prompt,
        reply=decision.reply,
        notes=decision.notes or [],
        calls=calls,
        started=started,
        decided=decided,
        ended=time.time(),
        parsed=decision.parsed,
        rule=decision.rule,
    )


def as_score(verdict: Any, what: str = "a scorer's reward") -> Score:
    """What a scorer returned, as a checked `Score`. An error calls the reward `what`."""
    if not isinstance(verdict, Score):
        is_bool = type(verdict).__name__ in ("bool", "bool_")  # NumPy's too, without importing it.
        verdict = Score(verdict, success=verdict if is_bool else None)
    if not isinstance(verdict.scores, Mapping):
        raise ContractError(f"a Score's scores must map names to numbers, not {verdict.scores!r:.80}")
    return Score(
        None if verdict.reward is None else finite(verdict.reward, what),
        None if verdict.success is None else bool(verdict.success),
        {
            safe_text(str(name)): finite(value, f"the score {name!r}")
            for name, value in verdict.scores.items()
        },
        _optional_text(verdict.explanation),
    )


def _optional_text(value: object) -> str | None:
    return None if value is None else safe_text(str(value))
