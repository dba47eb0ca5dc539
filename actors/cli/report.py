"""`episodes report`."""

from pathlib import Path

from actors.cli.options import Args, Out
from actors.cli.terminal import echo
from actors.engine.runtime import block_on
from actors.envs.arguments import parse_pairs
from actors.envs.loading import load_environment
from actors.runs.files import read_header, run_directory
from actors.runs.summary import plural
from protocol.errors import ConfigError, require_count
from protocol.interfaces import Picture


def report(
    run: Path,
    other: Path | None = None,
    /,
    *,
    out: Out = None,
    episodes: int = 200,
    env: str | None = None,
    arg: Args = None,
) -> None:
    """Write a run, a comparison or a suite as one HTML file that needs no server and fetches nothing.

    Parameters
    ----------
    run
        A run directory, or a suite's.
    other
        A second run, to compare with the first.
    out
        The file. By default the run's name with .html, in the working directory.
    episodes
        The most episodes to include in full. The summary always covers them all.
    env
        Your own environment, as file.py or module:factory, to draw its picture.
    arg
        KEY=VALUE for --env. Repeat it for more.
    """
    from actors.analysis.suite_table import TABLE
    from actors.viewer.report import report_of_comparison, report_of_run, report_of_suite

    require_count("--episodes", episodes, least=0)
    if arg and env is None:
        raise ConfigError("-a is for an environment of your own; add --env FILE.py")
    if is_suite := other is None and (run / TABLE).is_file():
        directories = [run]
    else:
        directories = [run_directory(path) for path in (run, other) if path is not None]
        for directory in directories:
            read_header(directory)
    out = out or Path("-vs-".join(directory.resolve().name for directory in directories) + ".html")
    _check_writable(out)
    picture = None if env is None else _picture_of(env, arg or [])
    if other is not None:
        made = report_of_comparison(directories[0], directories[1], episodes, picture)
    else:
        made = (report_of_suite if is_suite else report_of_run)(directories[0], episodes, picture)
    try:
        out.write_text(made.html, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write to {out}: {error.strerror}; name another file (--out)") from None
    covered = plural(made.covered, "episode")
    echo(f"Wrote {out}: the figures of {covered}, and {made.included:,} of them in full")
    if made.kinds_left_out:
        remedy = "raise --episodes" if made.included == episodes else "it is as large as a report may be"
        echo(
            f"It has no example of {plural(made.kinds_left_out, 'kind')} of failure; {remedy}", to_stderr=True
        )


def _check_writable(out: Path) -> None:
    from actors.viewer.report import is_report

    try:
        if out.is_dir():
            raise ConfigError(f"{out} is a directory; name a file, such as {out / 'report.html'} (--out)")
        if out.exists() and not (out.is_file() and is_report(out)):
            raise ConfigError(f"{out} already exists and is not a report; name another file (--out)")
    except OSError as error:
        raise ConfigError(f"cannot write to {out}: {error.strerror}; name another file (--out)") from None


def _picture_of(env: str, args: list[str]) -> Picture:
    loaded = block_on(lambda: load_environment(env, parse_pairs(args, "-a")))
    if loaded.picture is None:
        raise ConfigError(f"{env} has no picture; leave --env out")
    return loaded.picture
