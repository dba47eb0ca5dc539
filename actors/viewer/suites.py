"""The data of a suite's page: the table that `episodes suite` wrote, with each row's run."""

from codecs import BOM_UTF8
from contextlib import suppress
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any

from actors.analysis.suite_table import TABLE, SuiteResult, SuiteRow
from actors.runs.files import adapter, read_header
from actors.viewer.store import NotFound, RunStore
from protocol.errors import ConfigError


def suite_view(store: RunStore, name: str) -> dict[str, Any]:
    """It blocks. A row's `run` is None if the run was refused, or is no longer there."""
    path = store.suite_directory(name) / TABLE
    try:
        table: SuiteResult = adapter(SuiteResult).validate_json(path.read_bytes().removeprefix(BOM_UTF8))
    except ValueError:
        raise ConfigError(f"{TABLE} is damaged; run the suite again, which only writes it anew") from None
    rows = [
        asdict(row) | {"path": None, "leader": None, "run": _run_of(store, name, row)} for row in table.rows
    ]
    _name_leaders(rows)
    runs = dict.fromkeys(row["run"] for row in rows if row["run"])
    resumed = [run for run in runs if _is_running(store, run)]
    stale = [f"{run} has been started again, so its figures here are out of date." for run in resumed]
    return {"title": store.title(name), "by": table.by, "rows": rows, "warnings": stale + table.warnings}


def _name_leaders(rows: list[dict[str, Any]]) -> None:
    """Gives each row a `leader`: the run with the highest reward in its environment, if that is another."""
    ranked = [row for row in rows if row["run"] and row["group"] is None and row["reward"] is not None]
    leaders = {row["env"]: row["run"] for row in sorted(ranked, key=lambda row: row["reward"])}
    for row in ranked:
        if leaders[row["env"]] != row["run"]:
            row["leader"] = leaders[row["env"]]


def _is_running(store: RunStore, run: str) -> bool:
    with suppress(ConfigError):
        return read_header(store.directory(run)).status == "running"
    return False


def _run_of(store: RunStore, suite: str, row: SuiteRow) -> str | None:
    """Only the last two parts of the recorded path are used, so that a suite can be moved."""
    if row.path is not None:
        name = str(PurePosixPath(suite, *row.path.parts[-2:]))
        with suppress(NotFound):
            store.directory(name)
            return name
    return None
