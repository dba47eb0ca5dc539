import base64
import gzip
import json
import re
import subprocess
import sys

import pytest

from actors.viewer import report
from protocol.json_data import dumps
from tests.conftest import ROOT
from tests.viewer.support import failing, mixed, pictured, suite

pytestmark = pytest.mark.anyio
WITHOUT_EXTRAS = "import sys; sys.modules.update(starlette=None, uvicorn=None); import actors.__main__"


def unpacked(html):
    return gzip.decompress(base64.b64decode(re.search(r'text/plain">([^<]*)', html)[1]))


def rows_in(html):
    runs = json.loads(unpacked(html))["runs"]
    return {run["name"]: [each["row"] for each in run["episodes"]] for run in runs}


async def test_a_report_needs_no_extra_holds_each_outcome_and_overwrites_only_a_report(tmp_path):
    await mixed(tmp_path / "run", 30)

    def episodes(*words):
        command, env = [sys.executable, "-c", WITHOUT_EXTRAS, *words], {"PYTHONPATH": str(ROOT)}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert "30 episodes, and 3 of them in full" in episodes("report", "run", "--episodes", "3").stdout
    html = (tmp_path / "run.html").read_text()
    assert {row["outcome"] for row in rows_in(html)["."]} == {"success", "no success", "error"}
    assert json.loads(unpacked(html))["runs"][0]["view"]["summary"]["episodes"] == 30
    assert "no example of 2 kinds of failure; raise" in episodes("report", "run", "--episodes", "0").stderr
    assert "is not a report" in episodes("report", "run", "-o", "run/episodes.jsonl").stderr
    assert "run is a directory; name a file" in episodes("report", "run", "-o", "run").stderr
    assert "other is not a run directory" in episodes("report", "run", "other").stderr
    assert 'pip install ".[serve]"' in episodes("view").stderr


async def test_a_report_holds_each_image_once_and_counts_it_towards_its_limit(tmp_path, monkeypatch):
    await pictured(tmp_path)
    made = report.report_of_run(tmp_path, 10, None)
    data = unpacked(made.html)
    assert (made.included, data.count(b"data:image/png")) == (2, 2)
    whole = json.loads(data)
    assert {f"image:{path.name}" for path in (tmp_path / "images").iterdir()} == whole["images"].keys()
    held = sum(len(dumps(each["held"])) for each in whole["runs"][0]["episodes"])
    monkeypatch.setattr(report, "MAX_BYTES", held + 10)
    assert report.report_of_run(tmp_path, 10, None).included == 1


async def test_an_example_of_each_kind_of_failure_comes_before_a_second_of_any(tmp_path):
    await failing(tmp_path)
    made = report.report_of_run(tmp_path, 5, None)
    assert (len({row["cause"] for row in rows_in(made.html)["."]}), made.kinds_left_out) == (5, 0)


async def test_a_comparison_holds_both_attempts_at_the_tasks_that_flipped(tmp_path):
    await suite(tmp_path)
    made = report.report_of_comparison(tmp_path / "sums" / "weak", tmp_path / "sums" / "strong", 24, None)
    flipped = {"4", *map(str, range(6, 31, 3))}
    assert [flipped - {row["task_id"] for row in rows} for rows in rows_in(made.html).values()] == [
        set(),
        set(),
    ]
    assert str(tmp_path).encode() not in dumps(json.loads(unpacked(made.html))["comparisons"])


async def test_a_run_can_be_compared_with_itself(tmp_path):
    await mixed(tmp_path)
    assert report.report_of_comparison(tmp_path, tmp_path, 200, None).included == 10


async def test_a_report_follows_the_links_that_its_owner_made(tmp_path):
    await suite(made := tmp_path / "made")
    (linked := tmp_path / "links" / "run").mkdir(parents=True)
    for path in (made / "few" / "weak").iterdir():
        (linked / path.name).symlink_to(path)
    for path in made.iterdir():
        (linked.parent / path.name).symlink_to(path)
    assert report.report_of_run(linked, 1, None).covered == 6
    assert report.report_of_comparison(linked, linked, 1, None).covered == 6
    assert report.report_of_suite(linked.parent, 1, None).covered == 72
