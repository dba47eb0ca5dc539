"""The exceptions that episode-actors raises or gives a meaning to.

ActorsError
├── ConfigError      bad settings or input, raised before any work starts
├── ContractError    a hook returned something that its contract forbids
├── InvalidAction    an action that the environment cannot play
├── ModelError       a model call failed
│   └── ContextOverflow
├── EpisodeBudgetSpent
├── FatalError       no later episode can succeed either, so the run stops
├── SandboxError     a sandbox did not start, or broke
├── Shortage         this machine is out of threads, descriptors, processes or disk space
└── RunStopped       the run ended early; it carries what did finish
"""

import re
from typing import Any


class ActorsError(Exception):
    """The base of every exception that episode-actors defines.

    Each message names the cause and, where there is one, the remedy.
    """

    retriable = False
    """Whether playing the episode again might end differently."""


class ConfigError(ActorsError, ValueError):
    """Settings or input that cannot work. A run raises it before any episode starts."""


class ContractError(ActorsError):
    """An environment, policy or scorer returned something that its contract forbids.

    It fails that episode and is not retried. A reward of NaN is an example.
    """


class InvalidAction(ActorsError, ValueError):
    """Raise this from `step` or `Prompt.read` to refuse an action.

    The step is recorded as invalid, and the policy is asked again and shown the message. After
    `max_invalid` refusals in a row the episode ends.
    """


class ModelError(ActorsError):
    """A model call failed, after any retries. It fails the episode, which then has no reward.

    Args:
        message: The cause, and the remedy if there is one.
        status: The last HTTP status, if any response came.
        retriable: Whether the run's `retries` may play the episode again.
    """

    def __init__(self, message: str, *, status: int | None = None, retriable: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.retriable = retriable


class ContextOverflow(ModelError):
    """The conversation does not fit the model's context window.

    `ChatPolicy` catches it and truncates the episode, with the ending `context_overflow`.
    """


class EpisodeBudgetSpent(ActorsError):
    """A policy's model call was refused for the episode's budget. The episode ends, and is still scored."""

    def __str__(self) -> str:
        return f"the episode's {self.args[0]} budget is spent"


class FatalError(ActorsError):
    """Raise this from any hook to stop the whole run, as a refused key or a spent quota does.

    The run raises `RunStopped`, and a resume plays the episode again.
    """


class FatalModelError(ModelError, FatalError):
    """A model call failed in a way that every later call would too."""


class SandboxError(ActorsError):
    """A sandbox did not start, or broke. It fails the episode, which then has no reward."""

    retriable = True


class RunStopped(ActorsError):
    """The run ended before its tasks did: a budget was spent, an error was fatal or too many failed."""

    result: Any = None
    """From `run_episodes` and `Runtime.run`, the `RunResult` of the episodes that did finish."""


class Shortage(ActorsError):
    """This machine has run out of `resource` for now. A run waits, and tries again."""

    retriable = True

    def __init__(self, resource: str, remedy: str) -> None:
        super().__init__(resource, remedy)
        self.resource = resource

    def __str__(self) -> str:
        return f"this machine is out of {self.resource}; {self.args[1]}"


def explain(error: BaseException) -> str:
    """An error as one line. Our own messages stand alone, and other exceptions need their type."""
    if isinstance(error, ActorsError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def require_count(name: str, value: object, *, least: int) -> None:
    """Raises ConfigError unless the setting `name` is an integer of `least` or more."""
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ConfigError(f"{name} must be a whole number from {least} up, not {value!r}")


def missing_extra(feature: str, extra: str, error: ImportError | None = None) -> ConfigError:
    """The error for a `feature` whose optional packages, the project's `extra`, are not installed."""
    cause = f" ({error})" if error else ""
    remedy = f'run `pip install ".[{extra}]"` in the checkout, or add [{extra}] to the name of the wheel'
    return ConfigError(f"{feature} needs an extra{cause}; {remedy}")


def with_flags_of(role: str, error: Exception) -> str:
    """A model's error, naming the flags of the judge or the user in place of the policy's."""
    return f"the {role}: " + re.sub(
        r"--(base-url|api-key-env|param|header|api\b)", rf"--{role}-\1", str(error)
    )
