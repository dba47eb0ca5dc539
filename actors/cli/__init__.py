"""The `episodes` command."""

import os
import sys

from cyclopts import App, CycloptsError

from actors.cli.check import check
from actors.cli.listing import list_environments
from actors.cli.run import run
from actors.cli.show import show
from actors.cli.terminal import Exit, complain
from protocol import __version__
from protocol.errors import ActorsError, ConfigError

app = App(
    name="episodes",
    help="Play, score and record episodes of language-model agents.",
    version=__version__,
    result_action="return_value",
)
app.command(run)
app.command(list_environments, name="list")
app.command(show)
app.command(check)


def main() -> None:
    try:
        code = app(exit_on_error=False)
        sys.stdout.flush()
    except CycloptsError:  # It has printed what was wrong.
        code = Exit.USAGE
    except ActorsError as error:
        complain(str(error))
        code = Exit.USAGE if isinstance(error, ConfigError) else Exit.FAILED
    except KeyboardInterrupt:
        code = Exit.INTERRUPTED
    except BrokenPipeError:  # As after `| head`. Without this, Python complains again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = Exit.OK
    sys.exit(code)
