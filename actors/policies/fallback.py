"""A second policy that plays when the first gives no usable move."""

from dataclasses import replace

from actors.models.local import ModelNotLoaded
from actors.policies.wrapping import Wrapped
from protocol.errors import ConfigError, FatalError, explain
from protocol.interfaces import Decision, Policy, Turn


def with_fallback(policy: Policy, fallback: Policy, *, even_if_fatal: bool = False) -> Policy:
    """`fallback` plays each turn on which `policy` raises, gives an unusable reply or cannot load its model.

    Any other `FatalError`, such as a refused key, still stops the run unless `even_if_fatal` is set.
    """
    return Fallback(policy, fallback, covers=(FatalError if even_if_fatal else ModelNotLoaded,))


class Fallback:
    """`covers` names the fatal errors that are rescued like any other."""

    def __init__(self, policy: Policy, fallback: Policy, *, covers: tuple[type[FatalError], ...]) -> None:
        self._policy, self._fallback, self._covers = Wrapped(policy), Wrapped(fallback), covers
        self.oracle = self._policy.oracle or self._fallback.oracle
        self.settings = {"policy": self._policy.description, "fallback": self._fallback.description}
        if FatalError in covers:
            self.settings["even_if_fatal"] = True

    async def __call__(self, turn: Turn) -> Decision:
        try:
            first = await self._policy.decide(turn)
        except Exception as error:
            if isinstance(error, FatalError | ConfigError) and not isinstance(error, self._covers):
                raise
            first = Decision(invalid=f"{explain(error):.500}")
        if first.invalid is None or first.stop is not None:
            return first
        second = await self._fallback.decide(turn)
        # The record keeps the exchange that failed, as that is what a reader will want to look into.
        asked = first if first.prompt or first.reply else second
        return replace(
            asked,
            action=second.action,
            source="fallback",
            invalid=second.invalid,
            stop=second.stop,
            notes=[*first.notes, f"fallback: {first.invalid}", *second.notes],
        )
