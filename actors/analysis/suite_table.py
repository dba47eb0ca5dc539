"""A suite's table: its rows, which policies cannot be told from the best, and its four formats."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Literal, NamedTuple

from actors.analysis.breakdowns import break_down_results
from actors.analysis.differences import paired_difference
from actors.analysis.results import RunResults
from actors.runs.estimates import Estimate
from actors.runs.summary import Summary
from actors.spreadsheets import escape_formula
from protocol.chat import POLICY
from protocol.errors import ConfigError
from protocol.json_data import dumps

Format = Literal["text", "markdown", "csv", "json"]
TABLE = "suite.json"
_FALSE_SEPARATIONS = 0.025
"""For a whole table. It is half of the 5% that is promised, because the intervals are approximate."""
_LEGEND = "* No other model is shown to be better there, by paired comparisons that allow for their number."
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!#@]|(?<=\w):(?=//)")

Rewards = Mapping[str, Sequence[float]]
"""By task."""


class Outcome(NamedTuple):
    env: str
    policy: str
    path: Path
    summary: Summary | None
    """None if its run did not start."""
    problem: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class SuiteRow:
    """One policy on one environment, or on one group of its tasks. None is unknown."""

    env: str
    """The environment's name."""
    policy: str
    """The policy's name."""
    group: str | None = None
    """With `by`, one of that field's values. None for the whole run."""
    status: str
    """The run's, or `refused` if it did not start."""
    reward: float | None = None
    """The mean over the episodes that have one."""
    low: float | None = None
    """With `high`, its 95% interval."""
    high: float | None = None
    """The interval's upper end."""
    among_best: bool | None = None
    """Whether no other policy is shown to be better. None for a group, or a run that is not compared."""
    scored: int = 0
    """Episodes with a reward."""
    without_reward: int = 0
    """Episodes that failed, were cancelled or were left unscored."""
    cost: float | None = None
    """Of the calls of every role, as far as it is known."""
    calls_without_cost: int = 0
    """The calls that `cost` leaves out, for lack of a price or of token counts."""
    seconds_per_call: float | None = None
    """The mean latency of the policy's model."""
    problem: str | None = None
    """Why it was refused or stopped, or else the cause of one failure."""
    path: Path | None = None
    """The run directory."""


@dataclass(frozen=True, slots=True)
class SuiteResult:
    """What `run_suite` returns. Print it for the table."""

    rows: list[SuiteRow]
    """By environment, and then in the order of the policies."""
    warnings: list[str]
    """Those of the runs' summaries."""
    by: str | None = None
    """The field whose values the groups are."""

    def table(self, format: Format = "text") -> str:
        """Returns the table.

        Args:
            format: `text`, `markdown`, `csv` or `json`.
        """
        if format == "json":
            return dumps(self).decode()
        if format == "csv":
            writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
            writer.writerow(each.name for each in fields(SuiteRow))
            writer.writerows(map(escape_formula, asdict(row).values()) for row in self.rows)
            return text.getvalue().rstrip("\n")
        if format not in ("text", "markdown"):
            raise ConfigError(f"a table is text, markdown, csv or json, not {format!r:.40}")
        notes = [_LEGEND] * any(row.among_best for row in self.rows)
        notes += [f"{row.policy} on {row.env}: {row.problem}" for row in self.rows if row.problem]
        notes = [*map(_one_line, notes + self.warnings)]
        cells = [{name: _one_line(text) for name, text in _shown(row).items()} for row in self.rows]
        names = [name for name in cells[0] if any(row[name] for row in cells)]
        lines = [names, *([row[name] for name in names] for row in cells)]
        return "\n".join((_markdown if format == "markdown" else _text)(lines, notes)).rstrip()

    def __str__(self) -> str:
        return self.table()


def _shown(row: SuiteRow) -> dict[str, str]:
    has_interval = row.low is not None and row.high is not None and row.low != row.high
    return {
        "environment": row.env,
        "model": row.policy,
        "group": row.group or "",
        "reward": ("-" if row.reward is None else f"{row.reward:.3g}") + " *" * bool(row.among_best),
        "95% interval": f"{row.low:.3g} to {row.high:.3g}" if has_interval else "",
        "scored": f"{row.scored:,}",
        "no reward": f"{row.without_reward:,}",
        "cost": "" if row.cost is None else f"{row.cost:,.4f}" + " or more" * bool(row.calls_without_cost),
        "s a call": "" if row.seconds_per_call is None else f"{row.seconds_per_call:.3g}",
        "status": "" if row.status == "complete" else row.status,
    }


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _text(lines: list[list[str]], notes: list[str]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    yield from ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    yield from ("", *notes)


def _markdown(lines: list[list[str]], notes: list[str]) -> Iterator[str]:
    def escaped(text: str) -> str:
        return _MARKUP.sub(r"\\\g<0>", text)

    head, *rows = (f"| {' | '.join(map(escaped, line))} |" for line in lines)
    yield from (head, "|---" * len(lines[0]) + "|", *rows, "")
    yield from (f"- {escaped(note)}" for note in notes)


def make_table(outcomes: Sequence[Outcome], out: Path, by: str | None) -> SuiteResult:
    """Reads the runs, and writes the table beside them. It blocks."""
    rows, warnings = list[SuiteRow](), list[str]()
    complete: dict[str, dict[str, RunResults]] = {}
    for outcome in outcomes:
        if outcome.summary is None:
            rows.append(
                SuiteRow(env=outcome.env, policy=outcome.policy, status="refused", problem=outcome.problem)
            )
            continue
        try:
            results = RunResults(outcome.policy, outcome.path, by)
        except ConfigError as error:
            results = RunResults(outcome.policy, outcome.path)
            warnings.append(f"{outcome.env} has no groups: {error}")
        row = _row(outcome, outcome.summary, results)
        rows += [row, *_group_rows(row, results)]
        warnings += (f"{outcome.policy} on {outcome.env}: {each}" for each in outcome.summary.warnings)
        if row.status == "complete" and row.scored:
            complete.setdefault(outcome.env, {})[outcome.policy] = results
    marks = among_best(ranked := {env: _rewards_to_rank(runs) for env, runs in complete.items()})
    for env, runs in complete.items():
        for policy in (each for each in runs if each not in ranked[env] and len(runs) > 1):
            warnings.append(f"{policy} on {env} is not compared, as it lacks some tasks or rewards.")
    rows = [row if row.group else replace(row, among_best=marks.get((row.env, row.policy))) for row in rows]
    result = SuiteResult(rows, [*dict.fromkeys(warnings)], by)
    with suppress(OSError):  # The runs hold all that it says.
        (out / TABLE).write_bytes(dumps(result) + b"\n")
    return result


def _row(outcome: Outcome, summary: Summary, results: RunResults) -> SuiteRow:
    own, reward = summary.spend_by_role.get(POLICY), summary.reward
    if summary.success and all(each in (0, 1) for task in results.tasks.values() for each in task.rewards):
        # Wilson's interval, which still holds at 0 and at 1.
        reward = summary.success if reward and reward.mean == summary.success.mean else reward
    failures = (f"{each.count:,} failed, such as {each.example}" for each in summary.failures.values())
    return SuiteRow(
        env=outcome.env,
        policy=outcome.policy,
        status=summary.status,
        reward=reward.mean if reward else None,
        low=reward.low if reward else None,
        high=reward.high if reward else None,
        scored=summary.scored,
        without_reward=summary.episodes - summary.scored,
        cost=None if summary.spend.cost is None else round(summary.spend.cost, 10),
        calls_without_cost=summary.spend.calls_without_cost,
        seconds_per_call=own.seconds / own.calls if own and own.seconds else None,
        problem=outcome.problem or next(failures, None),
        path=outcome.path,
    )


def _group_rows(whole: SuiteRow, results: RunResults) -> Iterator[SuiteRow]:
    if results.by is None:
        return
    breakdown = break_down_results(results)
    for group, figure in [*breakdown.groups.items(), ("(mean of groups)", breakdown.over_groups)]:
        row = SuiteRow(env=whole.env, policy=whole.policy, group=group, status=whole.status, path=whole.path)
        if isinstance(figure, Estimate):
            row = replace(row, reward=figure.mean, low=figure.low, high=figure.high, scored=figure.count)
        missing = breakdown.left_out.get(group, 0) if group in breakdown.groups else whole.without_reward
        yield replace(row, without_reward=missing)


def _rewards_to_rank(runs: Mapping[str, RunResults]) -> dict[str, Rewards]:
    """As in a gate, a missing reward counts as 0. A run is left out if that could flatter it."""
    has_floor = not any(run.has_negative_rewards for run in runs.values())
    all_tasks = {task_id for run in runs.values() for task_id in run.tasks}
    return {
        policy: {
            task_id: task.rewards + [0.0] * (task.episodes - len(task.rewards))
            for task_id, task in run.tasks.items()
        }
        for policy, run in runs.items()
        if len(run.tasks) == len(all_tasks) > 1 and (has_floor or not run.missing)
    }


def among_best(rewards: Mapping[str, Mapping[str, Rewards]]) -> dict[tuple[str, str], bool]:
    """By environment and policy. Every pair is compared, and Bonferroni's rule allows for them all."""
    pairs = [(env, *pair) for env, runs in rewards.items() for pair in itertools.combinations(runs, 2)]
    marks = {(env, policy): True for env, *pair in pairs for policy in pair}
    for env, first, second in pairs:
        a, b = rewards[env][first], rewards[env][second]
        if len(paired := [(a[task], b[task]) for task in a if a[task] and b.get(task)]) > 1:
            gap = paired_difference(paired, 1 - _FALSE_SEPARATIONS / len(pairs))
            low, high = (gap.mean, gap.mean) if gap.low is None or gap.high is None else (gap.low, gap.high)
            marks[env, first] &= low <= 0
            marks[env, second] &= high >= 0
    return marks
