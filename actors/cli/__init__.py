"""The `episodes` command. Each subcommand is the function of its name in the module of its name."""

import importlib
import io
import sys

from cyclopts import App, CycloptsError

from actors.cli.headers import without_header_secrets
from actors.cli.options import groups, normalize_tokens
from actors.cli.terminal import ExitCode, print_error
from actors.platforms import platform_problem
from protocol import __version__
from protocol.errors import ActorsError, ConfigError

COMMANDS = {
    "run": "Play an environment's tasks, record the episodes, and print a summary.",
    "race": "Play several policies on the same tasks and seeds.",
    "suite": "Play several models on several environments, and print a table.",
    "list": "List environments, with their arguments and policies.",
    "init": "Write a new environment with a test, or the examples.",
    "check": "Check an environment's contract and determinism.",
    "show": "Show a run's summary, or an episode's transcript.",
    "view": "Browse runs in a web page, and watch or join live games.",
    "report": "Write a run, a comparison or a suite as one HTML file.",
    "compare": "Compare two runs task by task.",
    "rescore": "Score a run again, without playing it again.",
    "replay": "Replay a run's actions, and report what differs.",
    "fork": "Branch from the middle of an episode.",
    "export": "Write a run as training data or as a table.",
    "serve": "Serve rollouts, runs and environments over HTTP.",
}
_FUNCTIONS = {"list": "actors.cli.listing:list_environments"}


def make_app(chosen: str | None = None) -> App:
    """Builds the app. Only the `chosen` command is imported, so commands and `--help` start quickly."""
    app = App(
        name="episodes",
        help="Play, score and record episodes of language-model agents.",
        version=__version__,
        result_action="return_value",
    )
    for position, (name, summary) in enumerate(COMMANDS.items()):
        path = _FUNCTIONS.get(name, f"actors.cli.{name}:{name}")
        if name != chosen:
            app.command(path, name=name, help=summary, sort_key=position)
            continue
        module_name, _, function = path.partition(":")
        module = importlib.import_module(module_name)
        app.command(
            getattr(module, function),
            name=name,
            config=[*getattr(module, "CONFIG", ()), normalize_tokens],
            group_arguments=groups.ARGUMENTS,
            group_parameters=groups.MAIN,
            help_epilogue=getattr(module, "EPILOGUE", None),
        )
    return app


def main() -> None:
    """Runs the command line, and turns errors into a message and an exit code."""
    # Escape the characters that the locale cannot encode, as stderr does.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if problem := platform_problem():
            raise ConfigError(problem)
        app = make_app(next((word for word in sys.argv[1:] if not word.startswith("-")), None))
        code = app(sys.argv[1:], exit_on_error=False, print_error=False) or ExitCode.OK
    except CycloptsError as error:
        print_error(without_header_secrets(f"{str(error).strip()} See --help.", sys.argv))
        code = ExitCode.USAGE
    except (ActorsError, OSError) as error:
        print_error(without_header_secrets(str(error), sys.argv))
        code = ExitCode.USAGE if isinstance(error, ConfigError) else ExitCode.FAILED
    except KeyboardInterrupt:
        code = ExitCode.INTERRUPTED
    sys.exit(code)
