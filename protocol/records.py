"""Tasks and the records of their episodes. Every value in a record is plain JSON data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from protocol.chat import Message, ModelCall, TokenChain

Source = Literal["native", "fallback", "guardrail"]
Stop = Literal["terminated", "truncated", "invalid", "error", "cancelled"]


@dataclass(frozen=True, slots=True)
class Task:
    """One problem. Its `id` is unique in a run, and policies never see its `target`.

    `seed` is the environment's seed. Left as None, it is derived from the run's seed and the id.
    """

    id: str
    input: Any = None
    target: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True, slots=True)
class StepRecord:
    """One decision and what came of it.

    A step with `invalid` set did not move the environment, so it has no action and no observation.
    The three times are Unix seconds: the policy was asked, it answered, and the environment answered.
    """

    action: Any
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    source: Source
    invalid: str | None
    proposed: Any
    prompt: list[Message] | None
    reply: Message | None
    notes: Sequence[str]
    calls: Sequence[ModelCall]
    started: float
    decided: float
    ended: float
    parsed: Any = None
    rule: str | None = None
    inherited: bool = False
    """Whether a fork took it over from another episode, so that it is not the work of this run's policy."""


@dataclass(frozen=True, slots=True)
class Lineage:
    """The episode of the same task that this one was made from. Its first `steps` were played there."""

    kind: Literal["rescore", "fork", "replay"]
    run: str | None
    sample: int
    steps: int


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an episode has no reward. A `fatal` failure stopped its run."""

    stage: str
    type: str
    message: str
    traceback: str = ""
    fatal: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """One line of `episodes.jsonl`: everything that is known of one sample of one task."""

    task_index: int
    """The task's position in the run, from 0."""
    sample: int
    task_id: str
    stop: Stop
    ending: str | None = None
    """Exactly how play ended, such as `max_steps` or `context_overflow`; None if it never did."""
    reward: float | None = None
    success: bool | None = None
    scores: dict[str, float] = field(default_factory=dict)
    explanation: str | None = None
    error: Failure | None = None
    retried: Sequence[Failure] = ()
    """The failures of earlier tries."""
    notes: Sequence[str] = ()
    started: float
    ended: float
    task: Task
    initial: Any = None
    """The observation that `reset` returned."""
    steps: Sequence[StepRecord] = ()
    calls: Sequence[ModelCall] = ()
    """Model calls that belong to no step: a scorer's, a failed one, or those of an earlier try."""
    lineage: Lineage | None = None

    @property
    def is_unfinished(self) -> bool:
        """Whether it was cut short by its run's end, so that a resume takes it up again."""
        return self.stop == "cancelled" or (self.error is not None and self.error.fatal)

    def model_calls(self) -> Iterator[ModelCall]:
        """Every model call that this episode paid for."""
        for step in self.steps if self.lineage is None else self.steps[self.lineage.steps :]:
            yield from step.calls
        yield from self.calls

    def token_sequences(self) -> Iterator[tuple[list[int], ModelCall]]:
        """The calls of its own steps that have the server's prompt ids, with those ids made whole again."""
        chain = TokenChain()
        for step in self.steps:
            for call in () if step.inherited else step.calls:
                if call.prompt_token_ids is not None:
                    yield chain.whole_prompt(call), call


def stop_for(ending: str) -> Stop:
    """Every ending but a real end or a policy that could not play is a kind of truncation."""
    if ending == "terminated":
        return "terminated"
    return "invalid" if ending == "invalid" else "truncated"
