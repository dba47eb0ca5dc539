"""The failures of a fetch that may pass. Those that will not are `ConfigError`s."""

from protocol.errors import ActorsError


class GitHubUnavailable(ActorsError):
    """GitHub gave no answer, or a broken one. `wait` is the seconds that it asked for, if it did."""

    retriable = True

    def __init__(self, message: str, *, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


class GitHubRateLimited(GitHubUnavailable):
    """GitHub refused a request for being one too many."""
