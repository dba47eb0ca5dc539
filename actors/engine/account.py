"""An episode's model calls: replayed from its tape where they can be, and otherwise paid for and kept."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from actors.engine.budgets import Purse
from actors.runs.journal import Tape
from protocol.chat import ModelCall, Reply
from protocol.errors import FatalError
from protocol.plain import dumps
from protocol.site import Ask, Site

SCORING = 2**40
GROUP_SCORING = SCORING + 1
"""The turns in which scorers run: later than any of play."""

DIVERGED = "a request differed from the one in the journal, so the episode went on with new model calls"


@dataclass(slots=True)
class Account(Site):
    tape: Tape | None = None
    purse: Purse | None = None
    turn: int = 0
    replays: bool = True
    """False while an environment that must not be replayed is in play."""
    loose_calls: list[ModelCall] = field(default_factory=list)
    """Calls that were paid for, that belong to no step, and that no retry will hear again."""

    async def call_model(self, request: Mapping[str, Any], call: ModelCall, ask: Ask) -> Reply:
        call.stage = self.stage
        if not self.shared.is_at_hand:
            return await self._call_off_the_loop(call, ask)

        tape, purse, turn, digest = self.tape if self.replays else None, self.purse, self.turn, 0
        if tape is not None:
            encoded = dumps(request)
            digest = len(encoded) << 32 | zlib.crc32(encoded)
            if (heard := tape.recall(turn, digest)) is not None:
                self.calls.append(heard.call)
                return heard

        if purse is not None:
            await purse.begin(call)
        self.calls.append(call)  # Now, so that a call that fails or is cancelled is accounted for too.
        reply = None
        try:
            reply = await ask(call)
        finally:
            if purse is not None:
                purse.end(call, answered=reply is not None)
        if tape is not None:
            tape.keep(turn, digest, reply)
        return reply

    async def _call_off_the_loop(self, call: ModelCall, ask: Ask) -> Reply:
        """From a plain `def` hook's own loop, which can reach no tape and cannot wait on the purse."""
        if self.purse is not None and (refusal := self.purse.refusal()):
            raise FatalError(refusal)
        self.calls.append(call)
        try:
            return await ask(call)
        finally:
            if self.purse is not None:
                self.purse.charge(call)

    def adopt(self, calls: list[ModelCall]) -> None:
        Site.adopt(self, calls)
        if self.purse is not None:
            for call in calls:
                self.purse.charge(call)
            if refusal := self.purse.refusal():
                self.purse.refuse(refusal)

    def advance(self, turn: int) -> None:
        """A reply that is left over from an earlier turn shows that play has taken another course."""
        self.turn = turn
        unheard = self.tape.first_unheard_turn() if self.tape is not None else None
        if unheard is not None and unheard < turn:
            self.notes.append(DIVERGED)
            self.write_off_unheard()

    def start_over(self, calls: list[ModelCall], turn: int) -> None:
        """For a retry from `turn`. Of `calls`, those on the tape will be heard again or written off then."""
        self.loose_calls += (call.without_tokens() for call in calls if call.journal is None)
        self.turn = turn
        if self.tape is not None:
            self.tape.rewind(turn)

    def write_off_unheard(self) -> None:
        if self.tape is not None and self.tape.first_unheard_turn() is not None:
            self.loose_calls += self.tape.write_off()

    def take_loose_calls(self) -> list[ModelCall]:
        calls, self.loose_calls = self.loose_calls + self.take_calls(), []
        return calls
