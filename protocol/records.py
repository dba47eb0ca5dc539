"""Tasks and the records of their episodes. Every value in a record is plain JSON data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from protocol.chat import Message, ModelCall, TokenChain
from protocol.token_ids import TokenIds
from protocol.traces import Trace

Source = Literal["native", "fallback", "guardrail"]
Stop = Literal["terminated", "truncated", "invalid", "error", "cancelled"]
NO_ANSWER = "found no answer"
"""How the built-in scorers' explanations say that a reply held no answer. The summary counts these."""
DRY_RUN = "dry_run"
"""The ending of an episode that was started only to see its first request. It is not graded."""
NO_CALLS = "the agent finished without one model call through the gateway"
NO_POLICY_CALLS = "the agent never called the run's model"
REFUSED_REQUEST = "an agent's request was refused"
"""How an agent's notes begin in those two cases. The summary warns of both."""


@dataclass(frozen=True, slots=True)
class Task:
    """One problem, which a run plays `samples` times.

    Example:
        ```python
        from actors import Task

        task = Task("sum-1", input="What is 2 + 2?", target="4", metadata={"topic": "sums"})
        ```
    """

    id: str
    """Unique within a run."""
    input: Any = None
    """What the environment needs to set the problem."""
    target: Any = None
    """The right answer, for scorers. Policies never see it, unless they are oracles."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Anything else to record with the task."""
    seed: int | None = None
    """The environment's seed. Left as None, it is derived from the run's seed and the id."""


@dataclass(frozen=True, slots=True)
class StepRecord:
    """One recorded step: a policy's `Decision`, and the `Step` that the environment answered with."""

    action: Any
    """The action that was played. None if the step is invalid."""
    observation: Any
    """What the environment returned for it. None if the step is invalid."""
    reward: float
    """The environment's reward for this step."""
    terminated: bool
    """Whether the episode reached a natural end here."""
    truncated: bool
    """Whether the environment cut the episode short here."""
    info: dict[str, Any]
    """The environment's `info`."""
    source: Source
    """Who chose the action: the policy itself (`native`), a `fallback` or a `guardrail`."""
    invalid: str | None
    """Why there was no usable action. An invalid step did not move the environment."""
    proposed: Any
    """The action that a guardrail replaced or the environment refused."""
    prompt: list[Message] | None
    """The messages that were new to the model this turn, unless they are the previous observation."""
    reply: Message | None
    """The model's message, unless it is the action itself."""
    notes: Sequence[str]
    """The policy's remarks."""
    calls: Sequence[ModelCall]
    """The model calls that the policy and the environment made during this step."""
    started: float
    """When the policy was asked, in Unix seconds."""
    decided: float
    """When the policy answered."""
    ended: float
    """When the environment answered."""
    parsed: Any = None
    """The object found in the reply, before it was made into an action."""
    rule: str | None = None
    """The name of the guardrail that replaced `proposed`."""
    inherited: bool = False
    """Whether a fork copied it from another episode, so that it is not the work of this run's policy."""


@dataclass(frozen=True, slots=True)
class LiveStep:
    """A reset or a step of an episode that is still in play, as a run's `on_step` receives it."""

    task_id: str
    """The id of the episode's task."""
    sample: int
    """Which of the task's samples the episode is, from 0."""
    number: int
    """The step's number, from 1. Number 0 is the reset, which comes again if the episode is retried."""
    observation: Any
    """The observation, as JSON data."""
    step: StepRecord | None
    """The step's record. None for the reset."""


@dataclass(frozen=True, slots=True)
class Lineage:
    """The episode of the same task that this one was derived from."""

    kind: Literal["rescore", "fork", "replay", "reuse"]
    """How it was derived."""
    run: str | None
    """The id of the source's run, if it had a directory."""
    sample: int
    """The source's sample."""
    steps: int
    """How many of the first steps were played in the source."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an episode has no reward."""

    stage: str
    """Where it failed: `sandbox`, `env`, `policy`, `scorer` or `worker`."""
    type: str
    """The name of the exception's class."""
    message: str
    """The exception's message."""
    traceback: str = ""
    """The end of the traceback. Empty for episode-actors' own errors, whose message says it all."""
    fatal: bool = False
    """Whether it stopped the run."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """The record of one sample of one task, and one line of `episodes.jsonl`. Scorers are given one."""

    task_index: int
    """The task's position in the run, from 0."""
    sample: int
    """Which of the task's samples this is, from 0."""
    task_id: str
    """The task's id."""
    stop: Stop
    """How it ended: `terminated`, `truncated`, `invalid`, `error` or `cancelled`."""
    ending: str | None = None
    """Exactly how play ended, such as `max_turns` or `context_overflow`. None if play never ended."""
    reward: float | None = None
    """None if the episode failed, was cancelled or was left unscored."""
    success: bool | None = None
    """Whether it was won. None if neither the environment nor the scorer said."""
    scores: dict[str, float] = field(default_factory=dict)
    """The scorer's further named figures."""
    explanation: str | None = None
    """The scorer's reason."""
    error: Failure | None = None
    """Why it failed, if it did."""
    retried: Sequence[Failure] = ()
    """The failures of earlier tries."""
    notes: Sequence[str] = ()
    """Remarks that belong to no step."""
    started: float
    """When play started, in Unix seconds."""
    ended: float
    """When play ended."""
    task: Task
    """The task, as JSON data."""
    initial: Any = None
    """The observation that `reset` returned."""
    steps: Sequence[StepRecord] = ()
    """Every step in order, invalid ones included."""
    calls: Sequence[ModelCall] = ()
    """Model calls that belong to no step: a scorer's, a failed one, or those of an earlier try."""
    lineage: Lineage | None = None
    """The episode that this one was forked or rescored from."""
    own_score: dict[str, Any] | None = None
    """In a run with both kinds of scorer, the fields of the `Score` that the group scorer started from."""
    trace: Trace | None = None
    """The conversations of an agent, or of a policy that calls models itself. None if there were none."""
    grade: dict[str, Any] | None = None
    """The fields of the `Score` that the environment gave its final state. None if it gave none."""

    @property
    def is_unfinished(self) -> bool:
        """Whether it was cut short by its run's end, so that a resume takes it up again."""
        return self.stop == "cancelled" or (self.error is not None and self.error.fatal)

    @property
    def is_taken_over(self) -> bool:
        """Internal: whether it came whole, with its score, from a run that was reused."""
        return (
            self.lineage is not None
            and self.lineage.kind == "reuse"
            and self.stop not in ("cancelled", "error")
        )

    def model_calls(self) -> Iterator[ModelCall]:
        """Yields every model call that this episode paid for."""
        for step in self.steps if self.lineage is None else self.steps[self.lineage.steps :]:
            yield from step.calls
        yield from self.calls

    def token_sequences(self) -> Iterator[tuple[list[int], ModelCall]]:
        """Yields the whole prompt's token ids and the call, for each call of its own play that has ids."""
        return ((list(prompt), call) for prompt, call in self.prompts_and_calls())

    def prompts_and_calls(self) -> Iterator[tuple[TokenIds, ModelCall]]:
        """Internal: `token_sequences` with prompts that share their memory."""
        chain = TokenChain()
        in_steps = (call for step in self.steps if not step.inherited for call in step.calls)
        for call in (*in_steps, *calls_in_trace(self.calls, self.trace)):
            if call.prompt_token_ids is not None:
                yield chain.whole_prompt(call), call


def calls_in_trace(calls: Sequence[ModelCall], trace: Trace | None) -> list[ModelCall]:
    """Given an episode's calls outside any step, these are the ones of a turn that was cut short."""
    traced = {exchange.call for exchange in trace.exchanges} if trace and calls else ()
    return [call for call in calls if call.id in traced]


def episode_name(task_id: str, sample: int) -> str:
    """How logs, messages and commands name an episode."""
    return f"{task_id}#{sample}"


def stop_for(ending: str) -> Stop:
    """The `stop` of an episode whose play ended with `ending`. Most endings are kinds of truncation."""
    if ending == "terminated":
        return "terminated"
    return "invalid" if ending == "invalid" else "truncated"
