"""Where remote environments come from, and the way from a reference to files on disk."""

import os
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio.to_thread

from actors.envs.remote.cache import Cache, Lease
from actors.envs.remote.references import DEFAULT_HUB, ENTRY_FILE, Reference, is_commit, parse_reference
from actors.runs.files import HEADER, read_header
from protocol.errors import ConfigError

if TYPE_CHECKING:
    from actors.envs.remote.api import Api

_QUICK_LOOKUP = 10.0


def _setting(variable: str, default: str) -> str:
    return os.environ.get(variable, "").strip() or default


def _default_cache() -> str:
    return _setting("EPISODES_CACHE", f"{_setting('XDG_CACHE_HOME', '~/.cache')}/episode-actors")


@dataclass(frozen=True, slots=True, kw_only=True)
class GitHub:
    """The settings for remote environments. A token is read from `GITHUB_TOKEN`."""

    api_url: str = field(default_factory=lambda: _setting("GITHUB_API_URL", "https://api.github.com"))
    hub: str = field(default_factory=lambda: _setting("EPISODES_HUB", DEFAULT_HUB))
    """The repository that slugs name folders of, as OWNER/REPO[@REF]."""
    cache: str | os.PathLike[str] = field(default_factory=_default_cache)
    timeout: float = 300.0
    """Seconds for a lookup or a download, with all its retries."""

    def __post_init__(self) -> None:
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise ConfigError(f"the fetch timeout must be seconds above 0, not {self.timeout!r}")

    async def pin(self, reference: str) -> str | None:
        """The commit that `reference` stands for now, or None if it is local. It runs no code.

        This is for a service that is accepting a job: it asks once, and waits ten seconds at most.
        """
        if (remote := parse_reference(reference, self.hub)) is None:
            return None
        return known_commit(remote) or await _api(self, remote).commit(min(self.timeout, _QUICK_LOOKUP), 0)


def known_commit(
    reference: Reference, pin: str | None = None, resume: str | os.PathLike[str] | None = None
) -> str | None:
    """The commit, if it can be told without asking. All that tell it must agree."""
    if pin is not None and not is_commit(pin):
        raise ConfigError(f"a pin is a commit's full 40-digit hash, not {pin!r:.80}")
    claims = {"the pin": pin, "the reference": reference.ref if is_commit(reference.ref) else None}
    if resume is not None and (run := Path(resume)).joinpath(HEADER).exists():
        settings = read_header(run).settings
        if settings.get("env") != str(reference) or not is_commit(settings.get("commit")):
            raise ConfigError(
                f"cannot resume {run}: it played {settings.get('env')}, not {reference}; "
                "name that environment, or start a new run directory"
            )
        claims[f"the run in {run}"] = settings["commit"]
    commits = {who: commit.lower() for who, commit in claims.items() if commit}
    if len(set(commits.values())) > 1:
        said = " and ".join(f"{who} says {commit}" for who, commit in commits.items())
        raise ConfigError(f"which commit is meant? {said}; make them agree, or leave one out")
    return next(iter(commits.values()), None)


async def fetch(github: GitHub, reference: Reference, commit: str | None) -> tuple[Path, str, Lease]:
    """The entry file, its commit, and the lease that keeps its tree in the cache."""
    commit = commit or await _api(github, reference).commit(github.timeout)

    async def fill(tree: Path, scratch: Path) -> int:
        from actors.envs.remote.archives import unpack

        await _api(github, reference).download(commit, scratch, github.timeout)
        # anyio's thread is waited for even on cancellation, so it cannot write after the clean-up.
        size = await anyio.to_thread.run_sync(partial(unpack, scratch, tree, str(reference)))
        _entry_file(tree, reference)
        return size

    cache = await anyio.to_thread.run_sync(Cache, github.cache)
    lease = await cache.get(f"{reference.owner}/{reference.repo}@{commit}".lower(), fill, github.timeout)
    return _entry_file(lease.tree, reference), commit, lease


def _api(github: GitHub, reference: Reference) -> "Api":
    from actors.envs.remote.api import Api  # It imports aiohttp, which a cached commit does without.

    if not re.fullmatch(r"https?://[^/@\s?#]+(/[^\s?#]*)?", github.api_url):
        raise ConfigError("the GitHub API's address must look like https://api.github.com, with no user name")
    return Api(github.api_url, reference)


def _entry_file(tree: Path, reference: Reference) -> Path:
    path = tree / reference.path
    path = path / ENTRY_FILE if path.is_dir() else path
    if not path.is_file() or path.suffix != ".py":
        raise ConfigError(
            f"{reference.owner}/{reference.repo}@{reference.ref} has no Python file "
            f"{path.relative_to(tree)}; check the path and its letter case (links are not followed)"
        )
    return path
