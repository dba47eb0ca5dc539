"""Rules that replace a policy's bad moves, and say so."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from actors.policies.wrapping import Wrapped
from protocol.errors import ConfigError
from protocol.interfaces import Decision, Policy, Turn

Rule = Callable[[Any, Any], Any]
"""From an observation and a proposed action to the action to play instead, or None to let it through."""

REPLACEMENTS_TRIED = 2


def guarded(
    policy: Policy, rules: Iterable[Rule], *, last_resort: Callable[[Any], Any] | None = None
) -> Policy:
    """The first of `rules` to give an action replaces the move of `policy`. A fallback's move is left alone.

    A replacement must pass the rules too, or else its own replacement must. Failing that, `last_resort`
    chooses from the observation; without one the policy's move stands. Rules are never shown the target.
    They run on the event loop, so they must be quick.
    """
    return Guarded(policy, rules, last_resort)


class Guarded:
    def __init__(
        self, policy: Policy, rules: Iterable[Rule], last_resort: Callable[[Any], Any] | None
    ) -> None:
        self._policy = Wrapped(policy)
        self._rules = [(getattr(rule, "__name__", type(rule).__name__), rule) for rule in rules]
        self._last_resort = last_resort
        for name, rule in self._rules:
            if not callable(rule) or inspect.iscoroutinefunction(rule):
                raise ConfigError(f"the guardrail {name} must be a plain def of (observation, action)")
        self.oracle = self._policy.oracle
        self.settings = {"policy": self._policy.description, "guardrails": [name for name, _ in self._rules]}

    async def __call__(self, turn: Turn) -> Decision:
        decision = await self._policy.decide(turn)
        if decision.source == "fallback" or decision.invalid is not None or decision.stop is not None:
            return decision
        name, action = self._first_objection(turn.observation, decision.action)
        if name is None:
            return decision
        if (action := self._vetted(turn.observation, action)) is None:
            return replace(decision, notes=[*decision.notes, f"{name} objected, but found no better move"])
        return replace(
            decision,
            action=action,
            source="guardrail",
            proposed=decision.proposed if decision.source == "guardrail" else decision.action,
            rule=decision.rule or name,
            notes=[*decision.notes, f"guardrail: {name}"],
        )

    def _first_objection(self, observation: Any, action: Any) -> tuple[str | None, Any]:
        for name, rule in self._rules:
            if (instead := rule(observation, action)) is not None:
                return name, instead
        return None, None

    def _vetted(self, observation: Any, action: Any) -> Any:
        for _ in range(REPLACEMENTS_TRIED):
            name, instead = self._first_objection(observation, action)
            if name is None:
                return action
            action = instead
        return self._last_resort(observation) if self._last_resort else None
