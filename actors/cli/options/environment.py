"""The flags that load an environment: by reference, from a data file, from GitHub or from a recorded run."""

import logging
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from actors.analysis.source_run import SourceRun
from actors.cli.data_report import ReportPrinter
from actors.cli.options import Args, Repeated, Switch, groups
from actors.cli.options.scorer import ScorerOptions, with_scorer
from actors.cli.options.user import UserOptions
from actors.cli.terminal import echo
from actors.envs.arguments import parse_pairs
from actors.envs.datasets.tasks import DataTasks
from actors.envs.loading import load_environment, names_data, remote_reference, warning_about
from actors.envs.remote.github import GitHub
from actors.hooks.threads import run_in_thread
from actors.isolation import isolated_env, isolated_scorer
from actors.runs.settings import changes, recorded_arguments, without_secrets
from actors.scorers.answers import unscored
from protocol.errors import ConfigError
from protocol.interfaces import Environment
from protocol.json_data import as_text, to_json_data
from protocol.logs import LOADING_LOG

Isolate = Literal["env", "scorer", "all"]


@Parameter(name="*", group=groups.DATA)
@dataclass(frozen=True, kw_only=True)
class DataOptions:
    input_column: str | None = None
    """The prompt's column, unless it has a usual name. For a nested field, write COLUMN.FIELD."""
    target_column: str | None = None
    """The target's column, unless it has a usual name."""
    id_column: str | None = None
    """The column of task ids. By default rows are numbered from 1."""
    system: str | None = None
    """A system prompt."""
    template: str | None = None
    """Builds each prompt from its row, as in 'Translate: {text}'."""
    choices_column: str | None = None
    """The column that lists the options, or a column for each with commas between."""
    image_column: str | None = None
    """The column of images to show with the prompt: paths, URLs, base64 or bytes. For several, put commas
    between them, or write 'image_*'."""
    image_folder: Path | None = None
    """Another folder that image paths may start from and lead into. By default only the data file's own."""
    target_separator: str | None = None
    """What separates several right answers in one target, such as ';'."""
    no_header: Switch = False
    """The table's first line is a task. Its columns are called column_1, column_2 and so on."""
    ids: str | None = None
    """Play only the tasks with these ids, with commas between."""
    where: Repeated = None
    """Play only the rows in which COLUMN=VALUE, or COLUMN!=VALUE. Repeat it for more."""
    shuffle: Switch = False
    """Play the rows in an order drawn from --seed, so that -n takes a fair sample."""
    few_shot: Path | None = None
    """A data file whose first rows are shown as worked examples ahead of each prompt."""
    shots: int | None = None
    """How many examples to show. By default 5."""


@Parameter(name="*", group=groups.ENVIRONMENT)
@dataclass(frozen=True, kw_only=True)
class EnvOptions:
    arg: Annotated[Args, groups.IN_MAIN] = None
    """KEY=VALUE for the environment. Repeat it for more."""
    data: DataOptions = DataOptions()
    scoring: ScorerOptions = ScorerOptions()  # noqa: RUF009 - it is frozen.
    user: UserOptions = UserOptions()  # noqa: RUF009

    async def load(self, reference: str, *, seed: int = 0, **remote: Any) -> Environment:
        """Loads the environment. A --scorer replaces the environment's own. `seed` is the run's."""
        scorer = await run_in_thread(self.scoring.make_scorer)
        logging.getLogger(LOADING_LOG).setLevel(logging.WARNING)
        env = await load_environment(reference, arguments := self.arguments(reference), **remote)
        # The seed is recorded as an argument only where it matters, or older runs would not resume.
        if seed and "seed" not in arguments and await run_in_thread(_is_seeded_data, reference, env):
            env = await load_environment(reference, arguments | {"seed": seed}, **remote)
        if isinstance(env.tasks, DataTasks):
            env.tasks.on_report = ReportPrinter()
        env = self.user.apply(with_scorer(scorer, env))
        if env.scorer is unscored:
            echo("No --scorer is named, so answers are recorded but not scored", to_stderr=True)
        return env

    def arguments(self, reference: str) -> dict[str, Any]:
        """The loader's arguments, from -a and the data file flags."""
        arguments: dict[str, Any] = dict(parse_pairs(self.arg or [], "-a"))
        for name, value in asdict(self.data).items():
            flag = f"--{name.replace('_', '-')}"
            if value is None or value is False:
                continue
            if not names_data(reference.strip()):
                raise ConfigError(f"{flag} is for a data file, and {reference} takes its settings by -a")
            if name in arguments:
                raise ConfigError(f"{flag} and -a {name} say the same thing; keep one")
            arguments[name] = str(value) if isinstance(value, Path) else value
        return arguments


def _is_seeded_data(reference: str, env: Environment) -> bool:
    return isinstance(env.tasks, DataTasks) and names_data(reference.strip()) and env.tasks.uses_seed()


def with_isolation(env: Environment, what: Isolate | None) -> Environment:
    """Applies --isolate: moves the environment, the scorers or both into worker processes."""
    if what in ("scorer", "all"):
        scorer, group_scorer = (hook and isolated_scorer(hook) for hook in (env.scorer, env.group_scorer))
        env = replace(env, scorer=scorer, group_scorer=group_scorer)
    return isolated_env(env) if what in ("env", "all") else env


@Parameter(name="*", group=groups.REMOTE)
@dataclass(frozen=True, kw_only=True)
class RemoteOptions:
    trust: Switch = False
    """Run remote code without asking."""
    pin: str | None = None
    """The commit to load, as its full hash. --resume uses the run's own."""
    github_api: str | None = None
    """GitHub's API. By default GITHUB_API_URL, or else https://api.github.com."""
    hub: str | None = None
    """The OWNER/REPO in which slugs are looked up. By default EPISODES_HUB, or else Freesolo's."""
    cache: Path | None = None
    """Where downloads are kept. By default EPISODES_CACHE, or else ~/.cache/episode-actors."""
    fetch_timeout: float = 300
    """The timeout for a lookup or a download, in seconds, retries included."""

    async def load_keywords(self, reference: str, resume: Path | None = None) -> dict[str, Any]:
        """Keyword arguments for `load_environment`. On a terminal, asks before fetching remote code."""
        given: dict[str, Any] = {"api_url": self.github_api, "hub": self.hub, "cache": self.cache}
        github = GitHub(timeout=self.fetch_timeout, **{k: v for k, v in given.items() if v is not None})
        trust, remote = self.trust, remote_reference(reference, github)
        if remote and not trust and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
            echo(f"{warning_about(remote)}\nFetch and run it? [y/N]", to_stderr=True)
            if not (trust := (await run_in_thread(_read_answer)).strip().lower() in (b"y", b"yes")):
                raise ConfigError("nothing was fetched or run")
        return {"trust": trust, "pin": self.pin, "resume": resume, "github": github}


def _read_answer() -> bytes:
    # Unbuffered: a thread that still held stdin's lock after Ctrl-C would abort the interpreter's exit.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as terminal:
        return terminal.readline()


@Parameter(name="*", group=groups.ENVIRONMENT)
@dataclass(frozen=True, kw_only=True)
class SourceEnvOptions:
    env: str | None = None
    """The environment to load, in place of the one that the run names. Loading it runs its code."""
    arg: Args = None
    """KEY=VALUE for the environment, overriding the run's recorded value. Repeat it for more."""
    remote: RemoteOptions = RemoteOptions()

    async def load(self, source: SourceRun, resume: Path | None = None) -> Environment:
        """Loads the environment of a recorded run, and warns if it differs from what was recorded."""
        if (reference := self.env or source.reference) is None:
            raise ConfigError(
                f"{source.path} does not say where its environment, {as_text(source.settings['env'])}, "
                "is loaded from; name it with --env FILE.py:NAME"
            )
        given = parse_pairs(self.arg or [], "-a")
        recorded = recorded_arguments(source.settings, given)

        shown_arguments = "".join(f" {name}={as_text(value):.200}" for name, value in recorded.items())
        echo(
            f"Loading {reference}{shown_arguments}" + ("" if self.env else ", as the run says"),
            to_stderr=True,
        )
        keywords = await self.remote.load_keywords(reference, resume)
        if reference == source.reference and keywords["pin"] is None:
            keywords["pin"] = source.settings.get("commit")
        try:
            env = await load_environment(reference, recorded | given, **keywords)
        except ConfigError as error:
            raise ConfigError(f"{error} (--env and -a override what the run recorded)") from None

        now = without_secrets(
            {"env": env.name, "args": to_json_data(env.args, "an argument"), "commit": env.commit}
        )
        if changed := list(changes(without_secrets({name: source.settings.get(name) for name in now}), now)):
            echo(f"warning: {'; '.join(changed)}", to_stderr=True)
        return env
