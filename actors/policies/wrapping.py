"""What every wrapper owes to the policy inside it."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from actors.runs.settings import describe
from actors.threads import Threads, on_a_thread
from protocol.errors import ConfigError
from protocol.interfaces import Decision, Turn
from protocol.site import current_site


class Wrapped:
    """Calls a policy as the engine would: off the loop if it is a plain `def`, and blind unless an oracle."""

    def __init__(self, policy: Callable[..., Any]) -> None:
        if not callable(policy):
            hint = (
                f"; for one of an environment's, pass env.baselines[{policy!r}]"
                if isinstance(policy, str)
                else ""
            )
            raise ConfigError(f"a policy must be callable, not {policy!r:.80}{hint}")
        self.oracle = getattr(policy, "oracle", False) is True
        self.description = describe(policy)
        self._policy = policy
        self._is_async = any(map(inspect.iscoroutinefunction, (policy, type(policy).__call__)))

    async def decide(self, turn: Turn) -> Decision:
        if turn.target is not None and not self.oracle:  # The wrapper has it for another of its policies.
            turn = replace(turn, _seat=replace(turn._seat, target=None, rng=turn.rng))
        answer = await self.call(turn)
        if not isinstance(answer, Decision):
            return Decision(answer)
        return replace(answer, notes=[answer.notes]) if isinstance(answer.notes, str) else answer

    async def call(self, subject: Any) -> Any:
        if self._is_async:
            return await self._policy(subject)
        site = current_site.get()
        on_thread = site.shared.get(_Pool).call if site and site.shared.is_at_hand else on_a_thread
        answer = await on_thread(self._policy, subject)
        return await answer if inspect.isawaitable(answer) else answer


class _Pool(Threads):
    async def aclose(self) -> None:
        self.close()
