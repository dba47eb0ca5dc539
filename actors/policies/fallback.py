"""A second policy that plays when the first gives no usable move."""

from dataclasses import replace

from actors.hooks.wrapper import InnerPolicy, Wrapper, describe
from actors.models.local import ModelNotLoaded
from protocol.context import has_fallback
from protocol.errors import ConfigError, EpisodeBudgetSpent, FatalError, explain
from protocol.interfaces import Decision, Policy, Turn


def with_fallback(policy: Policy, fallback: Policy, *, even_if_fatal: bool = False) -> Policy:
    """Makes a policy in which `fallback` plays whenever `policy` gives no usable move.

    That is when `policy` raises, gives an invalid reply or cannot load its local model. Such steps have the
    source `fallback`, so that they are never credited to the model. The model's retries apply, but its calls
    wait out no outage.

    Args:
        policy: The policy that is asked first.
        fallback: The policy that plays in its place.
        even_if_fatal: Whether to fall back on a `FatalError`, such as a refused key, and not stop the run.

    Raises:
        ConfigError: One of the policies is not callable.
    """
    return Fallback(policy, fallback, covers=(FatalError if even_if_fatal else ModelNotLoaded,))


class Fallback(Wrapper):
    """`covers` names the fatal errors that it falls back on like any other error."""

    def __init__(self, policy: Policy, fallback: Policy, *, covers: tuple[type[FatalError], ...]) -> None:
        super().__init__(policy, fallback)
        self._policy, self._fallback, self._covers = InnerPolicy(policy), InnerPolicy(fallback), covers
        self.settings = {"policy": describe(policy), "fallback": describe(fallback)}
        if FatalError in covers:
            self.settings["even_if_fatal"] = True

    async def __call__(self, turn: Turn) -> Decision:
        token = has_fallback.set(True)
        try:
            first = await self._policy.decide(turn)
        except Exception as error:
            is_final = isinstance(error, FatalError | ConfigError | EpisodeBudgetSpent)
            if is_final and not isinstance(error, self._covers):
                raise
            first = Decision(invalid=f"{explain(error):.500}")
        finally:
            has_fallback.reset(token)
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
