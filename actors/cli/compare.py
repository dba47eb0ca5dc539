"""`episodes compare`."""

from dataclasses import asdict
from pathlib import Path

from actors.analysis.compare import compare_results
from actors.analysis.gates import no_worse
from actors.analysis.results import RunResults
from actors.cli.options import Switch
from actors.cli.terminal import ExitCode, print_json, print_rows
from protocol.errors import ConfigError


def compare(
    a: Path,
    b: Path,
    /,
    *,
    by: str | None = None,
    fail_if_worse: Switch = False,
    margin: float | None = None,
    json: Switch = False,
) -> int:
    """Compare two runs task by task: the difference, its interval and the tasks that flipped.

    Parameters
    ----------
    a
        The baseline run.
    b
        The other run. Differences are B minus A.
    by
        A column of the tasks' metadata. The difference is also given for each of its values.
    fail_if_worse
        Exit with 1 if B's reward is shown to be lower. An episode that B failed or left out counts as 0.
    margin
        With --fail-if-worse, the fall in reward to allow, such as 0.02.
    json
        Print the comparison as JSON, with every task that flipped.
    """
    if margin is not None and not fail_if_worse:
        raise ConfigError("--margin is for the gate; add --fail-if-worse")
    first, second = RunResults("A", a, by), RunResults("B", b)
    gate = no_worse(first, second, margin or 0.0) if fail_if_worse else None
    comparison = compare_results(first, second)
    if json:
        print_json(asdict(comparison) | ({"gate": gate} if gate else {}))
    else:
        print_rows([*comparison.rows(), *([gate.row()] if gate else [])])
    return ExitCode.FAILED if gate and not gate.passed else ExitCode.OK
