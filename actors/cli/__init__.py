"""The `episodes` command."""

import importlib
import io
import sys

from cyclopts import App, CycloptsError

from actors.cli.options import tidy_words
from actors.cli.terminal import Exit, complain
from protocol import __version__
from protocol.errors import ActorsError, ConfigError

COMMANDS = {
    "run": "Play an environment's tasks, record them, and sum them up.",
    "race": "Play several policies on the same tasks and seeds.",
    "list": "List environments, with their arguments and policies.",
    "init": "Write a new environment with a test.",
    "check": "Check an environment's contract and determinism.",
    "show": "Show a run's summary, or an episode's transcript.",
    "view": "Browse runs in a web page, and watch or join live games.",
    "report": "Write a run as one HTML file.",
    "compare": "Compare two runs task by task.",
    "rescore": "Score a run anew, without playing it again.",
    "replay": "Step a run's actions again, and name what differs.",
    "fork": "Branch from the middle of an episode.",
    "export": "Write a run as training data or as a table.",
    "serve": "Serve rollouts, runs and environments over HTTP.",
}
_FUNCTIONS = {"list": "actors.cli.listing:list_environments"}


def make_app(chosen: str | None = None) -> App:
    """Only the `chosen` command is imported, so each starts quickly and the list of them at once."""
    app = App(
        name="episodes",
        help="Play, score and record episodes of language-model agents.",
        version=__version__,
        result_action="return_value",
    )
    for place, (name, summary) in enumerate(COMMANDS.items()):
        path = _FUNCTIONS.get(name, f"actors.cli.{name}:{name}")
        if name != chosen:
            app.command(path, name=name, help=summary, sort_key=place)
            continue
        module_name, _, function = path.partition(":")
        module = importlib.import_module(module_name)
        app.command(getattr(module, function), name=name, config=[*getattr(module, "CONFIG", ()), tidy_words])
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # What the locale cannot show is spelled out, as on stderr.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app = make_app(next((word for word in sys.argv[1:] if not word.startswith("-")), None))
        code = app(sys.argv[1:], exit_on_error=False, print_error=False) or Exit.OK
    except CycloptsError as error:
        complain(f"{str(error).strip()} See --help.")
        code = Exit.USAGE
    except (ActorsError, OSError) as error:
        complain(str(error))
        code = Exit.USAGE if isinstance(error, ConfigError) else Exit.FAILED
    except KeyboardInterrupt:
        code = Exit.INTERRUPTED
    sys.exit(code)
