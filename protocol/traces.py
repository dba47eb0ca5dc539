"""The record of what a policy did inside its turns: its conversations with models, and its programs' runs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from protocol.chat import Message


@dataclass(frozen=True, slots=True)
class Exchange:
    """One request and its reply, as positions in the trace's `messages` and `tools`."""

    step: int
    """The number of the step that it was made for, from 1. A turn that was cut short has left no step."""
    model: str
    """The model's name."""
    role: str
    """`policy`, or the role of another model that an agent called."""
    call: int | None
    """The `id` of its `ModelCall`. None if it got no reply."""
    follows: int | None
    """The earlier exchange whose request and reply this request begins with."""
    prompt: list[tuple[int, int]]
    """The rest of the request, as the start and the end of each slice of `messages`."""
    tools: int | None
    """The tools that it offered."""
    reply: int | None
    """The model's message. None if the call failed or was cancelled."""

    def new_positions(self) -> Iterator[int]:
        """Internal: the positions of the messages that it adds to the exchange that it follows."""
        for start, end in self.prompt:
            yield from range(start, end)
        if self.reply is not None:
            yield self.reply


@dataclass(frozen=True, slots=True)
class ProgramRun:
    """How an agent's program ended in one turn."""

    step: int
    """The number of the step that it ran for, from 1."""
    exit_status: int | None
    """Negative for a signal. None if the engine stopped it."""
    stdout: str
    """The last 4,000 characters of its standard output."""
    stderr: str
    """The last 4,000 characters of its standard error."""

    @property
    def how_it_ended(self) -> str:
        """Internal: how it ended, in words that follow "the program"."""
        if (status := self.exit_status) is None:
            return "was stopped"
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


@dataclass(frozen=True, slots=True)
class Conversation:
    """Calls of one model, of which each request began with the whole of the one before and its reply."""

    messages: list[Message]
    """The last request and its reply."""
    positions: list[int]
    """Internal: where each of those messages is in the trace. Conversations may share some."""
    exchanges: list[Exchange]
    """Its calls, in order."""


@dataclass(frozen=True, slots=True)
class Trace:
    """The model calls that an agent or a policy of your own made in an episode, with each message once."""

    messages: list[Message] = field(default_factory=list)
    """Every distinct message, in chat-completions form."""
    tools: list[list[Any]] = field(default_factory=list)
    """Every distinct list of tools."""
    exchanges: list[Exchange] = field(default_factory=list)
    """The calls, in the order that they ended."""
    programs: list[ProgramRun] = field(default_factory=list)
    """Each run of an agent's program."""

    def conversations(self) -> list[Conversation]:
        """Returns the conversations in the order that they began. A rewritten history begins a new one."""
        threads: list[list[Exchange]] = []
        ending_at: dict[int | None, list[Exchange]] = {}
        for number, exchange in enumerate(self.exchanges):
            thread = ending_at.get(exchange.follows)
            if thread and (thread[-1].model, thread[-1].role) == (exchange.model, exchange.role):
                del ending_at[exchange.follows]
            else:
                threads.append(thread := [])
            thread.append(exchange)
            ending_at[number] = thread
        return [
            Conversation([self.messages[at] for at in positions], positions, thread)
            for thread in threads
            for positions in [self._positions(thread[-1])]
        ]

    def messages_of(self, exchange: Exchange) -> list[Message]:
        """Returns an exchange's whole request, and then its reply if it has one.

        Args:
            exchange: One of `exchanges`.
        """
        return [self.messages[at] for at in self._positions(exchange)]

    def _positions(self, exchange: Exchange) -> list[int]:
        chain = [exchange]
        while chain[-1].follows is not None and len(chain) <= len(self.exchanges):
            chain.append(self.exchanges[chain[-1].follows])
        return [at for each in reversed(chain) for at in each.new_positions()]
