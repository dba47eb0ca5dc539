"""The exceptions that episode-actors raises or gives a meaning to.

ActorsError
├── ConfigError      bad settings or input, raised before any work starts
├── ContractError    a hook returned something that its contract forbids
├── InvalidAction    an action that the environment cannot play
├── ModelError       a model call failed
│   └── ContextOverflow
├── FatalError       no later episode can succeed either, so the run stops
└── RunStopped       the run ended early; it carries what did finish
"""

from typing import Any


class ActorsError(Exception):
    """The root of the family. Every message names the cause and, where there is one, the remedy."""

    retriable = False
    """Whether playing the episode again might end differently."""


class ConfigError(ActorsError, ValueError):
    """Settings or input that cannot work."""


class ContractError(ActorsError):
    """An environment, policy or scorer returned something that its contract forbids."""


class InvalidAction(ActorsError, ValueError):
    """Raise this from `step` or `Prompt.read`: the step is recorded as invalid and the policy is told why."""


class ModelError(ActorsError):
    """A model call failed, after whatever retries applied. `status` is the last HTTP status, if any came."""

    def __init__(self, message: str, *, status: int | None = None, retriable: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.retriable = retriable


class ContextOverflow(ModelError):
    """The conversation no longer fits the model's context window."""


class FatalError(ActorsError):
    """Raise this from any hook to stop the whole run, as a refused key or a spent quota does."""


class FatalModelError(ModelError, FatalError):
    """A model call failed in a way that every later call would too."""


class RunStopped(ActorsError):
    """The run ended before its tasks did. From `run_episodes`, `result` holds what finished."""

    result: Any = None


def explain(error: BaseException) -> str:
    """One line for a person: our own messages stand alone, and other exceptions need their type."""
    if isinstance(error, ActorsError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
