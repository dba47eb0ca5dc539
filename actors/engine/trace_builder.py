"""Building an episode's `Trace`, which grows with what is new in each request and not with its length."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from protocol.chat import POLICY, Message, ModelCall, without_provider_fields
from protocol.context import Exchanged
from protocol.errors import ContractError
from protocol.growing import Growing
from protocol.interfaces import Decision
from protocol.json_data import dumps, to_json_data
from protocol.traces import Exchange, Trace

OTHER_ROLE = "other"

_Placed = tuple[list[int], list[int]]
"""Where a history's messages are in the trace, and the running hash before and after each."""


class TraceBuilder:
    def __init__(self) -> None:
        self.trace = Trace()
        self._messages, self._tools = _Distinct(self.trace.messages), _Distinct(self.trace.tools)
        self._exchange_ending_in: dict[int, int] = {}
        """By a running hash of the positions of an exchange's messages."""
        self._histories = Growing[_Placed](([], [0]))

    def add(self, step: int, exchanged: Exchanged) -> None:
        positions, hashes = self._histories.of(exchanged.messages, self._place_more)
        known = next((n for n in reversed(range(len(hashes))) if hashes[n] in self._exchange_ending_in), 0)
        follows = self._exchange_ending_in.get(hashes[known])
        reply = None
        if exchanged.reply is not None:
            reply = self._messages.position(without_provider_fields(exchanged.reply))
            self._exchange_ending_in[hash((hashes[-1], reply))] = len(self.trace.exchanges)
        tools = self._tools.position(exchanged.tools) if exchanged.tools else None
        prompt = _as_slices(positions[known:])
        self.trace.exchanges.append(
            Exchange(step, exchanged.model, exchanged.role, exchanged.call, follows, prompt, tools, reply)
        )

    def _place_more(self, earlier: _Placed, new: Sequence[Message]) -> _Placed:
        positions, hashes = earlier[0].copy(), earlier[1].copy()
        for message in new:
            positions.append(self._messages.position(without_provider_fields(message)))
            hashes.append(hash((hashes[-1], positions[-1])))
        return positions, hashes

    def says_no_more_than(self, decision: Decision) -> bool:
        """Whether all that it holds is one exchange, which is the decision's own `prompt` and `reply`."""
        trace = self.trace
        if (
            len(trace.exchanges) != 1
            or trace.tools
            or trace.programs
            or not (decision.prompt and decision.reply)
        ):
            return False
        own = [*decision.prompt, decision.reply]
        return trace.messages_of(trace.exchanges[0]) == list(map(without_provider_fields, own))

    def mark_other_models(self, step: int, decision: Decision, calls: Iterable[ModelCall]) -> None:
        """A decision's `reply` shows which model is the policy's. The step's others are not trained on."""
        if not decision.reply:
            return
        exchanges, reply = self.trace.exchanges, without_provider_fields(decision.reply)
        ours = [*takewhile(lambda at: exchanges[at].step == step, reversed(range(len(exchanges))))]
        replies = ((exchanges[at].model, exchanges[at].reply) for at in ours)
        if models := {model for model, at in replies if at is not None and self.trace.messages[at] == reply}:
            others = [at for at in ours if exchanges[at].role == POLICY and exchanges[at].model not in models]
            for at in others:
                exchanges[at] = replace(exchanges[at], role=OTHER_ROLE)
            ids = {exchanges[at].call for at in others}
            for call in (each for each in calls if each.id in ids):
                call.role = OTHER_ROLE


class _Distinct:
    """Keeps a copy of each distinct value in `values`."""

    def __init__(self, values: list[Any]) -> None:
        self._values = values
        self._positions: dict[bytes, int] = {}

    def position(self, value: Any) -> int:
        key = hashlib.sha256(dumps(value)).digest()
        if (position := self._positions.setdefault(key, len(self._values))) == len(self._values):
            self._values.append(_recordable(value))
        return position


def _recordable(value: Any) -> Any:
    """The call has been paid for, so a value that is too large or too deep does not fail the episode."""
    try:
        return to_json_data(value, "this")
    except ContractError as error:
        left_out = f"[{str(error).partition(';')[0]}]"
        return {"role": str(value["role"]), "content": left_out} if isinstance(value, dict) else [left_out]


def _as_slices(positions: Iterable[int]) -> list[tuple[int, int]]:
    slices: list[tuple[int, int]] = []
    for position in positions:
        start = slices.pop()[0] if slices and slices[-1][1] == position else position
        slices.append((start, position + 1))
    return slices
