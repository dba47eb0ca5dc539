"""`episodes show`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from actors.analysis.breakdowns import Breakdown, break_down_results
from actors.analysis.gates import Gate, at_least
from actors.analysis.results import RunResults
from actors.cli.options import Switch
from actors.cli.terminal import ExitCode, echo, print_json, print_rows
from actors.cli.transcript import transcript
from actors.runs.files import read_header, run_directory
from actors.runs.reading import RunReader, open_run
from actors.runs.summary import Summary
from protocol.errors import ConfigError
from protocol.json_data import as_text
from protocol.records import episode_name


def show(
    run: Path,
    episode: str | None = None,
    /,
    *,
    by: str | None = None,
    fail_below: float | None = None,
    json: Switch = False,
) -> int:
    """Show a run's summary, or the transcript of one of its episodes.

    Parameters
    ----------
    run
        A run directory.
    episode
        A task's id, with #SAMPLE after it for any sample but the first; or a position in the run, from 0.
    by
        A column of the tasks' metadata. The reward is also given for each of its values.
    fail_below
        Exit with 1 if the mean reward is lower, or the run is unfinished. A failed episode counts as 0.
    json
        Print the summary or the episode's record as JSON.
    """
    directory = run_directory(run)
    if episode is not None:
        if by is not None or fail_below is not None:
            raise ConfigError("--by and --fail-below are about the whole run; leave the episode out")
        found = RunReader(directory).find(episode)
        print_json(found) if json else echo("\n".join(transcript(found)))
        return ExitCode.OK
    header, result = read_header(directory), open_run(directory)
    settings = header.settings
    about = [
        ("environment", format_description({"name": settings["env"], **settings["args"]})),
        ("policy", format_description(settings["policy"])),
        ("status", ": ".join(filter(None, (header.status, header.stopped_because)))),
    ]
    if lineage := settings.get("lineage"):
        place = (
            f", {episode_name(lineage['task_id'], lineage['sample'])} after step {lineage['steps']}"
            if "steps" in lineage
            else ""
        )
        about.append((f"{lineage['kind']} of", f"{lineage.get('source_path', 'a run in memory')}{place}"))
    breakdown = gate = None
    if by is not None or fail_below is not None:
        results = RunResults("the run", directory, by)
        breakdown = None if by is None else break_down_results(results)
        gate = None if fail_below is None else at_least(results, fail_below)
    print_summary(result.summary, directory, as_json=json, about=about, breakdown=breakdown, gate=gate)
    return ExitCode.FAILED if gate and not gate.passed else ExitCode.OK


def print_summary(
    summary: Summary,
    path: Path,
    *,
    as_json: bool,
    about: Sequence[tuple[str, str]] = (),
    breakdown: Breakdown | None = None,
    gate: Gate | None = None,
) -> None:
    if as_json:
        asked = {name: value for name, value in (("breakdown", breakdown), ("gate", gate)) if value}
        print_json({"path": path, **asdict(summary), **asked})
    else:
        rows = [*about, *summary.rows(), ("directory", str(path))]
        rows += [*(breakdown.rows() if breakdown else ()), *([gate.row()] if gate else ())]
        print_rows(sorted(rows, key=lambda row: row[0] != "warning"))


def format_description(description: object) -> str:
    """Formats a hook's description from `run.json` as `name key=value ...`."""
    if not isinstance(description, dict):
        return as_text(description)
    given = (
        f"{key}={as_text(value)}" for key, value in description.items() if key != "name" and value is not None
    )
    return " ".join([as_text(description["name"]), *given])
