"""The `episodes` command."""

import io
import sys

from cyclopts import App, CycloptsError

from actors.cli.check import check
from actors.cli.compare import compare
from actors.cli.export import export
from actors.cli.fork import fork
from actors.cli.init import init
from actors.cli.listing import list_environments
from actors.cli.race import race
from actors.cli.replay import replay
from actors.cli.report import report
from actors.cli.rescore import rescore
from actors.cli.run import run
from actors.cli.run_file import fill_from_run_file
from actors.cli.serve import serve
from actors.cli.show import show
from actors.cli.terminal import Exit, complain
from actors.cli.view import view
from protocol import __version__
from protocol.errors import ActorsError, ConfigError

app = App(
    name="episodes",
    help="Play, score and record episodes of language-model agents.",
    version=__version__,
    result_action="return_value",
)
app.command(run, config=fill_from_run_file)
app.command(race)
app.command(list_environments, name="list")
app.command(show)
app.command(init)
app.command(view)
app.command(report)
app.command(compare)
app.command(rescore)
app.command(replay)
app.command(fork)
app.command(export)
app.command(check)
app.command(serve)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # What the locale cannot show is spelled out, as on stderr.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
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
