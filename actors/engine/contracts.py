"""Checking what hooks return, and turning it into plain data at once, before its owner can change it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from protocol.chat import ModelCall, is_messages
from protocol.errors import ContractError
from protocol.interfaces import Decision, Score, Step
from protocol.plain import finite, plain, safe_text
from protocol.records import Episode, Source, StepRecord

_SOURCES = get_args(Source)


def as_decision(answer: Any) -> tuple[Any, Decision]:
    """The action to play, and the decision as it will be recorded."""
    if not isinstance(answer, Decision):
        return answer, Decision(plain(answer, "the action"))
    if answer.source not in _SOURCES:
        raise ContractError(f"a Decision's source is one of {', '.join(_SOURCES)}, not {answer.source!r:.80}")
    if answer.prompt is not None and not is_messages(answer.prompt):
        raise ContractError("a Decision's prompt is a list of messages, each a dict with a role")
    if answer.reply is not None and not is_messages([answer.reply]):
        raise ContractError("a Decision's reply is one message, a dict with a role")
    notes = [answer.notes] if isinstance(answer.notes, str) else answer.notes
    return answer.action, Decision(
        action=plain(answer.action, "the action") if answer.invalid is None else None,
        source=answer.source,
        invalid=_text(answer.invalid),
        stop=answer.stop if answer.stop is None else _text(answer.stop) or "policy_stopped",
        proposed=plain(answer.proposed, "the proposed action"),
        prompt=plain(answer.prompt, "the prompt"),
        reply=plain(answer.reply, "the reply"),
        notes=[safe_text(str(note)) for note in notes],
        parsed=plain(answer.parsed, "the parsed object"),
        rule=_text(answer.rule),
    )


def record_step(
    decision: Decision, outcome: Any, calls: Sequence[ModelCall], started: float, decided: float
) -> StepRecord:
    if decision.invalid is not None:
        outcome = Step(None)
    elif not isinstance(outcome, Step):
        raise ContractError(
            f"step() returned {outcome!r:.80}; it must return Step(observation, reward=..., terminated=...)"
        )
    info = plain(outcome.info, "the step's info") if outcome.info else {}
    if not isinstance(info, dict):
        raise ContractError(f"a step's info must be a mapping, not {outcome.info!r:.80}")
    return StepRecord(
        action=decision.action,
        observation=plain(outcome.observation, "the observation"),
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


def with_verdict(episode: Episode, verdict: Any) -> Episode:
    """`episode` as scored. What the verdict leaves unsaid stays as it was."""
    if not isinstance(verdict, Score):
        verdict = Score(verdict, success=verdict if _is_truth_value(verdict) else None)
    if not isinstance(verdict.scores, Mapping):
        raise ContractError(f"a Score's scores must map names to numbers, not {verdict.scores!r:.80}")
    scores = {
        safe_text(str(name)): finite(value, f"the score {name!r}") for name, value in verdict.scores.items()
    }
    success = episode.success if verdict.success is None else bool(verdict.success)
    return replace(
        episode,
        reward=None if verdict.reward is None else finite(verdict.reward, "a scorer's reward"),
        success=None if verdict.reward is None else success,
        scores=episode.scores | scores,
        explanation=_text(verdict.explanation) or episode.explanation,
    )


def _is_truth_value(value: object) -> bool:
    return type(value).__name__ in ("bool", "bool_")  # NumPy's too, without importing it.


def _text(value: object) -> str | None:
    return None if value is None else safe_text(str(value))
