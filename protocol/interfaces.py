"""What users write: environments, policies and scorers. Any hook may be `async def` or plain `def`."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from protocol.chat import Message
from protocol.records import Episode, Source, StepRecord, Task

ObservationT = TypeVar("ObservationT")


@dataclass(frozen=True, slots=True)
class Step(Generic[ObservationT]):
    """What an environment returns for an action. The last step's `info["success"]` says if it was won."""

    observation: ObservationT
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: Mapping[str, Any] = field(default_factory=dict)


class Env(Protocol):
    """Plays one episode: `reset` once, `step` until the end, then `close` once if it has that method."""

    def reset(self) -> Any: ...

    def step(self, action: Any, /) -> Step[Any] | Awaitable[Step[Any]]: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    """How a game is put to a model: how to show an observation and how to read an action.

    `show`, `read` and `join` only format values. They run on the event loop, so they must be quick.
    """

    system: str = ""
    show: Callable[[Any], str] | None = None
    """Observation to text. By default text is shown as it is and anything else as JSON."""
    schema: Any = None
    """The action's arguments, as a JSON schema or a pydantic model. Without one the action is the text."""
    read: Callable[[Any], Any] | None = None
    """The arguments (or the text) to an action. Raise `InvalidAction` to tell the model what was wrong."""
    write: Callable[[Any], Any] | None = None
    """The reverse of `read`, for training on a scripted policy's play. By default the action itself."""
    join: Callable[[list[Any]], Any] | None = None
    """The actions of several calls in one reply to one action. Without it such a reply is invalid."""
    tool: str = "act"
    description: str = "Take your next action."
    tools: Sequence[Mapping[str, Any]] = ()
    """For a chat environment, in place of all the above: the OpenAI-style tools that the model may call."""


@dataclass(slots=True)
class Seat:
    """What a policy keeps for the whole of one episode."""

    task_id: str
    sample: int
    seed: int
    prompt: Prompt | None = None
    initial: Any = None
    target: Any = None
    memory: dict[Any, Any] = field(default_factory=dict)
    rng: Random | None = None


@dataclass(slots=True)
class Turn:
    """What a policy decides from: the latest observation, and the record of the steps before it."""

    observation: Any
    history: Sequence[StepRecord]
    _seat: Seat

    @property
    def task_id(self) -> str:
        return self._seat.task_id

    @property
    def sample(self) -> int:
        return self._seat.sample

    @property
    def initial(self) -> Any:
        """The record of the observation that `reset` returned."""
        return self._seat.initial

    @property
    def prompt(self) -> Prompt | None:
        return self._seat.prompt

    @property
    def target(self) -> Any:
        """The task's target, for a policy whose `oracle` attribute is true. None for any other."""
        return self._seat.target

    @property
    def memory(self) -> dict[Any, Any]:
        """Scratch space that lasts for this episode and is not recorded."""
        return self._seat.memory

    @property
    def rng(self) -> Random:
        """This episode's generator, seeded by the run's seed, the task and the sample."""
        seat = self._seat
        if seat.rng is None:  # Made on demand: it weighs 2.5 KB and most model policies never ask.
            seat.rng = Random(seat.seed)
        return seat.rng


@dataclass(slots=True)
class Decision:
    """An action with an account of how it was chosen. A policy may also return the bare action."""

    action: Any = None
    source: Source = "native"
    invalid: str | None = None
    """Why there is no usable action. The step is recorded and the policy is asked again."""
    stop: str | None = None
    """Truncates the episode, without a step, with this word as its `ending`."""
    proposed: Any = None
    """The action that this one replaced."""
    prompt: list[Message] | None = None
    """The messages that were new to the model this turn, unless they are the observation itself."""
    reply: Message | None = None
    """The model's message, unless it is the action itself."""
    notes: Sequence[str] = ()
    parsed: Any = None
    """The object found in the reply, before it was made into an action."""
    rule: str | None = None
    """The name of the guardrail that replaced `proposed`."""


@dataclass(frozen=True, slots=True)
class Score:
    """A scorer's verdict. A `reward` of None leaves the episode unscored, which is not zero."""

    reward: float | None
    success: bool | None = None
    scores: Mapping[str, float] = field(default_factory=dict)
    explanation: str | None = None


Verdict = Score | float | None
Tasks = Iterable[Task] | AsyncIterable[Task]
EnvFactory = Callable[[Task], Env | Awaitable[Env]]
Policy = Callable[[Turn], Any]
Scorer = Callable[[Episode], Verdict | Awaitable[Verdict]]
GroupVerdicts = Sequence[Verdict | Exception]
"""One for each episode. An exception in an episode's place fails that episode alone."""
GroupScorer = Callable[[Sequence[Episode]], GroupVerdicts | Awaitable[GroupVerdicts]]
Picture = Callable[[Any, Mapping[str, Any], Task], str]


@runtime_checkable
class VettedTasks(Protocol):
    """Tasks that are too many to hold, but can be checked before a run spends anything on them."""

    async def vet(self, most: int | None, scorer: Scorer | None) -> int:
        """Counts the first `most` tasks, and raises ConfigError if one could not be played or scored."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Environment:
    """An environment's factory, with all that comes with it."""

    factory: EnvFactory
    tasks: Tasks | None = None
    """Iterated once for each run, so a collection or a re-iterable object serves better than a generator."""
    default_tasks: int | None = None
    """How many of `tasks` a run plays unless told. Endless tasks need it."""
    scorer: Scorer | None = None
    group_scorer: GroupScorer | None = None
    transcript_scorer: Callable[[Task, Sequence[Message] | str, Sequence[Message]], Verdict] | None = None
    """Scores a completion that was made elsewhere, given its task, itself and its prompt. It may block."""
    demonstration: Callable[[Task], tuple[list[Message], list[Message]]] | None = None
    """A task's prompt and the messages that should follow it, for supervised training. It may block."""
    prompt: Prompt | None = None
    baselines: Mapping[str, Policy] = field(default_factory=dict)
    """Policies that need no model, by name. The command line plays the first unless told."""
    replayable: bool = True
    """False for one with side effects: an episode that is resumed or retried is then played anew."""
    model_policies: Mapping[str, Callable[[Any], Policy]] = field(default_factory=dict)
    """Its own ways for a model to play, by name. Each takes the model and gives the policy."""
    guard: Callable[[Policy], Policy] | None = None
    """Puts its guardrails around any policy."""
    picture: Picture | None = None
    """Draws a recorded observation, given also its step's `info` and its task, as SVG or as plain text."""
    name: str = ""
    args: Mapping[str, Any] = field(default_factory=dict)
    """What it was loaded with. A run records these and resumes only with the same."""
    commit: str | None = None
    """The commit that a remote environment was loaded from. A run records this too."""
    reference: str | None = None
    """What loads it again, from any working directory."""

    @classmethod
    def of(cls, env: "Environment | EnvFactory") -> "Environment":
        """A bare class may carry `tasks`, `scorer`, `prompt` and the rest as class attributes."""
        if isinstance(env, Environment):
            return env
        parts: tuple[str, ...] = ("tasks", "default_tasks", "scorer", "group_scorer", "prompt")
        parts += ("baselines", "replayable", "model_policies", "guard", "picture")
        return cls(factory=env, **{part: getattr(env, part) for part in parts if hasattr(env, part)})
