"""What users write: environments, policies and scorers.

Each of their functions and methods is a *hook*, and may be `async def` or plain `def`.
"""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, Generic, Protocol, TypeVar, runtime_checkable

from protocol.chat import Message, Reply
from protocol.errors import ConfigError
from protocol.records import Episode, Source, StepRecord, Task
from protocol.sandboxes import SandboxSpec

ObservationT = TypeVar("ObservationT")


@dataclass(frozen=True, slots=True)
class Step(Generic[ObservationT]):
    """What an environment's `step` returns for an action.

    Example:
        ```python
        from actors import Step

        won = Step("You found it.", reward=1.0, terminated=True, info={"success": True})
        ```
    """

    observation: ObservationT
    """What the policy sees next: JSON data, a dataclass, a pydantic model or an array."""
    reward: float = 0.0
    """A finite number. Without a scorer, an episode's reward is the sum of these."""
    terminated: bool = False
    """Whether the episode has reached a natural end, won or lost."""
    truncated: bool = False
    """Whether a limit cut the episode short."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """Anything else to record. The last step's `info["success"]` says whether the episode was won."""


class Env(Protocol):
    """One live environment, which plays a single episode. No base class is needed.

    The engine makes it from a `Task`, calls `reset` once, calls `step` until the end, and then calls
    `close` once if there is such a method. Each may be `async def` or plain `def`.

    If it has a method `grade_final_state`, that is called once before `close`, however play ended. It returns
    what a scorer would, which is recorded as the episode's `grade`, and is its score if there is no scorer.

    Example:
        ```python
        from actors import Step


        class Countdown:
            def __init__(self, task):
                self.left = task.input

            def reset(self):
                return self.left

            def step(self, take):
                self.left -= take
                return Step(self.left, reward=float(self.left == 0), terminated=self.left <= 0)
        ```
    """

    def reset(self) -> Any:
        """Returns the first observation. A list of chat messages makes this a chat environment."""

    def step(self, action: Any, /) -> Step[Any] | Awaitable[Step[Any]]:
        """Plays one action and returns a `Step`. Raise `InvalidAction` to refuse the action."""


class Model(Protocol):
    """A chat model, as `ChatPolicy` and `Judge` need one. `ChatModel` and `LocalModel` are two.

    A class of your own makes its calls through `record_call`, which records, journals and budgets them. Its
    `settings` attribute, a mapping, is written to `run.json`, and a resume refuses different ones.
    """

    async def complete(self, messages: Sequence[Message], **params: Any) -> Reply:
        """Returns the reply to `messages`. `params` are chat-completions fields, such as `tools`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    """How a game is put to a model: how to show an observation and how to read an action.

    `show`, `read` and `join` only format values. They run on the event loop, so they must be quick.

    Example:
        ```python
        from actors import Prompt

        prompt = Prompt(
            system="Count down to exactly zero.",
            show=lambda left: f"{left} left.",
            schema={"type": "object", "properties": {"take": {"type": "integer"}}, "required": ["take"]},
            read=lambda arguments: arguments["take"],
        )
        ```
    """

    system: str = ""
    """The system message."""
    show: Callable[[Any], Any] | None = None
    """Turns an observation into text, or into a list of text and `image_part`s.

    By default text is shown as it is and anything else as JSON."""
    schema: Any = None
    """The action's arguments, as a JSON schema or a pydantic model. Without one the action is the text."""
    read: Callable[[Any], Any] | None = None
    """Turns the arguments (or the text) into an action. Raise `InvalidAction` to say what was wrong."""
    write: Callable[[Any], Any] | None = None
    """The reverse of `read`, for training on a scripted policy's play. By default the action itself."""
    join: Callable[[list[Any]], Any] | None = None
    """Combines the actions of several tool calls in one reply. Without it such a reply is invalid."""
    tool: str = "act"
    """The name of the tool through which the model acts."""
    description: str = "Take your next action."
    """That tool's description."""
    tools: Sequence[Mapping[str, Any]] = ()
    """For a chat environment, in place of all the above: the OpenAI-style tools that the model may call."""


def action_json_schema(prompt: Prompt | None) -> dict[str, Any] | None:
    """A prompt's `schema` as a JSON schema, even if it was given as a pydantic model."""
    schema: Any = prompt.schema if prompt else None
    found: dict[str, Any] | None = (
        schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    )
    return found


@dataclass(slots=True)
class PolicyState:
    """The parts of a `Turn` that last for the whole episode."""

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
    """What a policy decides from. The engine makes one for each turn, and `Turn.create` one for a test."""

    observation: Any
    """The latest observation, as the environment returned it."""
    history: Sequence[StepRecord]
    """The records of the episode's earlier steps."""
    _state: PolicyState

    @classmethod
    def create(
        cls,
        observation: Any,
        history: Sequence[StepRecord] = (),
        *,
        task_id: str = "test",
        sample: int = 0,
        seed: int = 0,
        initial: Any = None,
        prompt: Prompt | None = None,
        target: Any = None,
    ) -> "Turn":
        """Builds a turn outside a run, for a policy's unit test.

        Args:
            observation: What the policy sees.
            history: Earlier steps, such as a slice of a recorded episode's `steps`.
            task_id: The id of the task.
            sample: The number of the sample, from 0.
            seed: Seeds `rng`.
            initial: The episode's first observation. It is needed with a `history`, and is otherwise
                `observation`.
            prompt: The environment's prompt, which `ChatPolicy` uses.
            target: The task's target, as an oracle sees it.

        Raises:
            ConfigError: There is a `history` but no `initial`.

        Example:
            ```python
            from actors import Turn


            def greedy(turn):
                return min(turn.observation, 3)


            assert greedy(Turn.create(2)) == 2
            ```
        """
        if history and initial is None:
            raise ConfigError(
                "a turn with a history needs the first observation too; pass initial=episode.initial"
            )
        first = observation if initial is None else initial
        return cls(observation, tuple(history), PolicyState(task_id, sample, seed, prompt, first, target))

    @property
    def task_id(self) -> str:
        """The id of the task being played."""
        return self._state.task_id

    @property
    def sample(self) -> int:
        """Which of the task's samples this episode is, from 0."""
        return self._state.sample

    @property
    def initial(self) -> Any:
        """The observation that `reset` returned, as JSON data."""
        return self._state.initial

    @property
    def prompt(self) -> Prompt | None:
        """The environment's `Prompt`, if it has one."""
        return self._state.prompt

    @property
    def target(self) -> Any:
        """The task's target, for a policy whose `oracle` attribute is true. None for any other."""
        return self._state.target

    @property
    def memory(self) -> dict[Any, Any]:
        """Scratch space that lasts for this episode and is not recorded."""
        return self._state.memory

    @property
    def rng(self) -> Random:
        """This episode's random generator, seeded by the run's seed, the task and the sample."""
        state = self._state
        if state.rng is None:  # Made on demand: it takes 2.5 KB, and most model policies never use it.
            state.rng = Random(state.seed)
        return state.rng


def without_target(turn: Turn) -> Turn:
    """`turn` as a policy that is not an oracle may see it. The memory and the generator are shared."""
    return replace(turn, _state=replace(turn._state, target=None, rng=turn.rng))


@dataclass(slots=True)
class Decision:
    """A policy's action, with how it was chosen. A policy may also return the bare action.

    Example:
        ```python
        from actors import Decision


        def cautious(turn):
            return Decision(stop="gave_up") if len(turn.history) > 20 else Decision(1, notes=["the least"])
        ```
    """

    action: Any = None
    """What is passed to the environment's `step`."""
    source: Source = "native"
    """Who chose the action: the policy itself (`native`), a `fallback` or a `guardrail`."""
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
    """Remarks for the step's record. The summary counts the commonest."""
    parsed: Any = None
    """The object found in the reply, before it was made into an action."""
    rule: str | None = None
    """The name of the guardrail that replaced `proposed`."""


@dataclass(frozen=True, slots=True)
class Score:
    """A scorer's verdict on one episode. A scorer may also return a bare number, a bool or None.

    Example:
        ```python
        from actors import Score


        def brevity(episode):
            steps = len(episode.steps)
            return Score(1 / steps, success=steps < 5, explanation=f"It took {steps} steps.")
        ```
    """

    reward: float | None
    """A finite number. None leaves the episode unscored, which is not the same as zero."""
    success: bool | None = None
    """Whether the episode counts as won. None keeps what the environment's last step said."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """Further named figures, each of which gets a mean in the summary."""
    explanation: str | None = None
    """The reason, for a person who reads the episode."""


Verdict = Score | float | None
Tasks = Iterable[Task] | AsyncIterable[Task]
EnvFactory = Callable[[Task], Env | Awaitable[Env]]
Policy = Callable[[Turn], Any]
"""Any callable, async or plain, that takes a `Turn` and returns an action or a `Decision`.

One policy serves all of a run's episodes at once, so it keeps an episode's state in `turn.memory`.
"""
Scorer = Callable[[Episode], Verdict | Awaitable[Verdict]]
"""Any callable, async or plain, that takes an `Episode` and returns a `Score`, a number, a bool or None."""
GroupVerdicts = Sequence[Verdict | Exception]
"""One verdict for each episode. An exception in an episode's place fails that episode alone."""
GroupScorer = Callable[[Sequence[Episode]], GroupVerdicts | Awaitable[GroupVerdicts]]
Picture = Callable[[Any, Mapping[str, Any], Task], str]


@runtime_checkable
class ValidatedTasks(Protocol):
    """Tasks that are too many to hold in memory, but can still be checked before a run starts."""

    async def validate_tasks(self, most: int | None, scorer: Scorer | None) -> int:
        """Counts the first `most` tasks, and raises ConfigError if one could not be played or scored."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Environment:
    """An environment's factory, with its tasks, scorer, prompt and built-in policies.

    A run also accepts the bare factory. `load_environment` returns one of these.

    Example:
        ```python
        from actors import Environment, Step, Task


        class Echo:
            def __init__(self, task):
                self.word = task.input

            def reset(self):
                return self.word

            def step(self, said):
                return Step(None, reward=float(said == self.word), terminated=True)


        env = Environment(factory=Echo, tasks=[Task("1", "hi")], baselines={"copy": lambda t: t.observation})
        ```
    """

    factory: EnvFactory
    """A class or function that takes a `Task` and returns the `Env` for one episode."""
    tasks: Tasks | None = None
    """Iterated once for each run, so a collection or a re-iterable object serves better than a generator."""
    default_tasks: int | None = None
    """How many of `tasks` a run plays unless it is given `max_tasks`. Endless tasks need it."""
    scorer: Scorer | None = None
    """Scores one episode. Without one, the reward is the sum of the steps' rewards."""
    group_scorer: GroupScorer | None = None
    """Takes the episodes of one task, after `scorer`, and returns a verdict for each."""
    transcript_scorer: Callable[[Task, Sequence[Message] | str, Sequence[Message]], Verdict] | None = None
    """Scores a completion that was made elsewhere, given its task, itself and its prompt. It may block."""
    demonstration: Callable[[Task], tuple[list[Message], list[Message]]] | None = None
    """Gives a task's prompt and the messages that should follow, for supervised training. It may block."""
    prompt: Prompt | None = None
    """How `ChatPolicy` puts the game to a model. A chat environment needs none."""
    baselines: Mapping[str, Policy] = field(default_factory=dict)
    """Policies that need no model, by name. The command line plays the first by default."""
    replayable: bool = True
    """False if stepping has side effects. A resumed or retried episode then starts anew, with new calls."""
    model_policies: Mapping[str, Callable[[Any], Policy]] = field(default_factory=dict)
    """The environment's own ways for a model to play, by name. Each takes the model and gives the policy."""
    guard: Callable[[Policy], Policy] | None = None
    """Wraps any policy in the environment's guardrails."""
    picture: Picture | None = None
    """Draws a recorded observation, given its step's `info` and its task, as SVG or as plain text."""
    name: str = ""
    """The name that a run records. By default the factory's."""
    args: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that it was loaded with. A run records them, and resumes only with the same."""
    commit: str | None = None
    """The commit that a remote environment was loaded from. A run records this too."""
    reference: str | None = None
    """What to pass to `load_environment` to load it again, from any working directory."""
    sandbox: SandboxSpec | Callable[[Task], SandboxSpec] | None = None
    """The sandbox that each episode gets, or a quick function that gives a task's. See `current_sandbox`."""
    parts: Mapping[str, "Environment"] = field(default_factory=dict)
    """For one that `mix` made, its environments by name."""

    @classmethod
    def of(cls, env: "Environment | EnvFactory") -> "Environment":
        """Returns `env` as an `Environment`.

        Args:
            env: An `Environment`, which is returned as it is, or a factory. A class may carry `tasks`,
                `scorer`, `prompt` and the like as class attributes.
        """
        if isinstance(env, Environment):
            return env
        parts: tuple[str, ...] = ("tasks", "default_tasks", "scorer", "group_scorer", "prompt")
        parts += ("baselines", "replayable", "model_policies", "guard", "picture")
        if isinstance(getattr(env, "sandbox", None), SandboxSpec):  # Any other is the class's own business.
            parts += ("sandbox",)
        return cls(factory=env, **{part: getattr(env, part) for part in parts if hasattr(env, part)})
