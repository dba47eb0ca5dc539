import base64
import json
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors import Task, break_down, compare_runs, load_environment, open_run, run_episodes
from actors.runs.files import read_header
from actors.runs.reading import FROM_A_FEED
from actors.runs.writing import RunWriter
from actors.viewer import progress
from actors.viewer.comparisons import ComparisonQuery, comparison_view, pair_view
from actors.viewer.episode_views import episode_view, find_episode, transcript_view
from actors.viewer.feed import feed_view
from actors.viewer.index import RunIndex
from actors.viewer.listing import Query, tasks_in_group
from actors.viewer.outcomes import cause_of
from actors.viewer.pictures import draw
from actors.viewer.run_views import breakdown_view, distribution, run_view, runs_view
from actors.viewer.store import NotFound, RunStore
from actors.viewer.suites import suite_view
from protocol.errors import ConfigError
from protocol.json_data import dumps
from protocol.records import Failure
from tests.released_runs import FIXTURES
from tests.toys import lines
from tests.viewer.support import (
    STRONG,
    WEAK,
    failing,
    forked,
    keep_latest,
    mixed,
    partly_counted,
    restarted_feed,
    suite,
    sums,
    train,
    training,
)

pytestmark = pytest.mark.anyio


def ids(index, **query):
    return [row["task_id"] for row in run_view(index, Query(**query))["rows"]]


async def test_filters_pick_episodes_and_a_failure_has_no_reward(tmp_path):
    await mixed(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    index = RunIndex(tmp_path)
    assert ids(index, outcome="success") == ["t1", "t3", "t5", "t7"]
    assert ids(index, cause="KeyError in env: 'no such door'") == ids(index, text="SUCH DOOR") == ["t4", "t9"]
    assert ids(index, text="STRASSE 3") == ["t3"]
    assert ids(index, text="task_index") == []
    assert ids(index, order="lowest")[-3:] == ["t8", "t4", "t9"]
    view = run_view(index, Query(outcome="error"))
    assert [row["reward"] for row in view["rows"]] == [None, None]
    assert sum(count for *_, count in view["distribution"]) == 8
    assert str(view["summary"]) == str(open_run(tmp_path).summary)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


async def test_the_first_page_has_the_whole_summary_before_the_records_are_read(tmp_path):
    result, index = await mixed(tmp_path), RunIndex(tmp_path)
    views = [run_view(index, Query(), slice_seconds=-1) for _ in range(10)]
    assert [view["read"] for view in views] == list(range(1, 11))
    assert [view["reading"] < 1 for view in views] == [True] * 9 + [False]
    assert views[0]["summary"].reward == result.summary.reward
    assert episode_view(RunIndex(tmp_path), "none", 0, {}, slice_seconds=-1).keys() == {"reading"}

    header = json.loads((tmp_path / "run.json").read_text()) | {"status": "running", "summary": None}
    (tmp_path / "run.json").write_text(json.dumps(header))
    assert "read so far" in run_view(RunIndex(tmp_path), Query(), slice_seconds=-1)["summary"].warnings[0]


async def test_the_index_follows_a_growing_file_and_a_resume(tmp_path):
    await mixed(tmp_path)
    path, index = tmp_path / "episodes.jsonl", RunIndex(tmp_path)
    *whole, last = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"\xef\xbb\xbf" + b"".join(whole).replace(b"\n", b"\r\n") + b"\ndamaged\n" + last[:30])
    assert len(ids(index)) == 9
    assert "1 damaged line" in index.summary().warnings[0]
    with path.open("ab") as file:
        file.write(last[30:])
    assert len(ids(index)) == 10
    await mixed(tmp_path, 12, resume=True, retry_failed=True)
    assert ids(index) == [f"t{n}" for n in range(12)]
    assert episode_view(index, "t9", 0, {})["next"].task_id == "t10"


@pytest.mark.parametrize("spoil", [lambda text: b"", lambda text: text.replace(b"\n", b"\r")])
async def test_records_that_have_gone_missing_are_a_warning(tmp_path, spoil):
    await mixed(tmp_path)
    path = tmp_path / "episodes.jsonl"
    path.write_bytes(spoil(path.read_bytes()))
    assert "has only 0 of the 10" in run_view(RunIndex(tmp_path), Query())["summary"].warnings[0]


async def test_no_name_or_link_leads_out_of_the_served_directory(tmp_path):
    served, outside = tmp_path / "served", tmp_path / "outside"
    for directory in (outside, served / "race" / "lane", served / "leaky"):
        await mixed(directory, 1)
    (served / "link").symlink_to(outside)
    (served / "leaky" / "episodes.jsonl").unlink()
    (served / "leaky" / "episodes.jsonl").symlink_to(outside / "episodes.jsonl")
    (served / "broken").mkdir()
    (served / "broken" / "run.json").write_text("{")
    store = RunStore(served)
    listed = {run["name"]: "problem" in run for run in runs_view(store, 0)["runs"]}
    assert listed == {"race/lane": False, "broken": True}
    for name in ("../outside", str(outside), "link", "leaky", "race/../../outside", "", "\0", "x" * 4_000):
        with pytest.raises(NotFound):
            store.directory(name)


async def test_opening_a_run_never_imports_the_code_that_it_names(tmp_path):
    (code := tmp_path / "game.py").write_text("raise SystemExit('imported')")
    await mixed(tmp_path / "run", 1, name=str(code))
    assert episode_view(RunIndex(tmp_path / "run"), "t0", 0, {})["pictures"] == [None, None]
    loaded = {str(code): lambda observation, info, task: f"{task.id}: {observation}"}
    assert episode_view(RunIndex(tmp_path / "run"), "t0", 0, loaded)["pictures"][1] == {"text": "t0: done"}


@pytest.mark.parametrize(
    ("name", "policy", "first", "last"),
    [("sokoban", "solver", "0 of 1 on target", "1 of 1 on target"), ("neon", "expert", "0 OF 5", "5 OF 5")],
)
async def test_the_built_in_games_are_drawn(tmp_path, name, policy, first, last):
    result = await run_episodes(env=await load_environment(name), policy=policy, max_tasks=1, out=tmp_path)
    pictures = episode_view(RunIndex(tmp_path), result.episodes[0].task_id, 0, {})["pictures"]
    trees = [ElementTree.fromstring(base64.b64decode(each["image"].partition(",")[2])) for each in pictures]
    assert first in "".join(trees[0].itertext())
    assert last in "".join(trees[-1].itertext())


@pytest.mark.parametrize("picture", [lambda *_: 1 / 0, lambda *_: 7, lambda *_: "x" * 2**19])
def test_a_bad_picture_is_reported_as_a_problem(picture):
    assert draw(picture, 1, {}, Task("a")).keys() == {"problem"}


@given(st.lists(st.floats(-1e100, 1e100)))
def test_the_distribution_counts_every_reward_once(rewards):
    bins = distribution(rewards)
    assert sum(count for *_, count in bins) == len(rewards)
    for low, high, count in bins[:-1]:
        assert count == sum(low <= reward < high for reward in rewards)


async def test_a_branchs_inherited_steps_are_not_counted_as_its_own(tmp_path):
    await forked(tmp_path)
    view = run_view(RunIndex(tmp_path), Query())
    assert sum(view["rows"][0]["labels"]) == view["summary"].steps == 1


@pytest.mark.parametrize("padding", [0, 8, 40])
async def test_long_choices_leave_the_question_in_the_list(tmp_path, padding):
    question = "Read this first. " * padding + "Which city is the capital of Peru?"
    choices = [f"{city}, which is a large city on the Pacific coast" * 3 for city in ("Lima", "Callao")]
    env = await load_environment([{"question": question, "choices": choices, "answer": "A"}])
    await run_episodes(env=env, policy=lambda turn: "A", out=tmp_path)
    [row] = run_view(RunIndex(tmp_path), Query())["rows"]
    assert "Which city is the capital of Peru?" in row["preview"].input
    assert len(row["preview"].input) < 250


async def test_failures_are_grouped_by_cause_whatever_their_ids(tmp_path):
    await failing(tmp_path)
    causes = {
        cause: count for cause, count, is_error in run_view(RunIndex(tmp_path), Query())["causes"] if is_error
    }
    assert causes == {
        "ModelError in policy: HTTP 400: Request … was flagged": 20,
        "ModelError in policy: HTTP 500: The server had an error; gave up after attempt …": 2,
        "ZeroDivisionError in scorer: division by zero": 1,
    }


async def test_a_cause_keeps_the_words_and_codes_that_tell_failures_apart(tmp_path):
    [episode] = (await mixed(tmp_path, 1)).episodes

    def cause(message):
        error = Failure(stage="env", type="Oops", message=message)
        return cause_of(replace(episode, error=error)).removeprefix("Oops in env: ")

    expected = {
        "Permission denied for https://a.test/x: see log": "Permission denied for …: see log",
        "too long (http://a.test:1/v1: HTTP 500: No room.); cut it": "too long (HTTP 500: No room.); cut it",
        "exit status 137 after 2.5 s": "exit status 137 after … s",
        "[Errno 28] No space": "[Errno 28] No space",
        "no module named 'boto3' or 'h5py'": "no module named 'boto3' or 'h5py'",
        "'row 7' of t3, req_4, ab3f and 9f86d081": "… of …, …, … and …",
    }
    assert {message: cause(message) for message in expected} == expected
    assert set(cause("unabridged " * 50).split()) == {"unabridged", "…"}

    explained = {
        "AssertionError, at `assert f(3.5) == 0.5`": "The answer failed with AssertionError",
        "NameError: name 'x' is not defined": "The answer failed with NameError",
        "ValueError: KeyError: 1": "The answer failed with ValueError",
        "code: SyntaxError: invalid syntax": "The answer failed with SyntaxError",
        "case 2 of 3: it ran for over 3 s": "The answer's code ran out of time",
        "found KeyError, expected 2": None,
    }
    assert {text: cause_of(replace(episode, explanation=text)) for text in explained} == explained


async def test_each_outcomes_count_is_what_choosing_it_would_list(tmp_path):
    await mixed(tmp_path)
    index = RunIndex(tmp_path)
    for filters, among in (({"error": "KeyError in env"}, None), ({"low": 5}, None), ({}, {"t1", "t4"})):
        counts = dict(run_view(index, Query(outcome="success", **filters), among)["outcomes"])
        assert counts == {
            outcome: run_view(index, Query(outcome=outcome, **filters), among)["count"]
            for outcome in ("success", "no success", "error")
        }
    assert (ids(index, error="KeyError in env"), ids(index, error="KeyError in")) == (["t4", "t9"], [])


async def test_a_comparison_by_a_field_of_long_texts_says_so_and_has_all_the_rest(tmp_path):
    rows = [{"question": "What is 3 + 3?", "answer": 6, "notes": "long " * 99}]
    env = await load_environment(rows, {"scorer": "numeric"})
    await run_episodes(env=env, policy=lambda turn: "6", out=tmp_path / "a")
    await run_episodes(env=env, policy=lambda turn: "7", out=tmp_path / "b")
    view = comparison_view(RunStore(tmp_path), ComparisonQuery(a="a", b="b", by="notes"))
    assert "name a column of categories" in view["problem"]
    assert (view["comparison"].breakdown, view["counts"]["lost"]) == (None, 1)


async def test_a_suites_cost_says_how_many_calls_it_leaves_out(tmp_path):
    await partly_counted(tmp_path)
    [row] = suite_view(RunStore(tmp_path), ".")["rows"]
    assert (row["cost"] > 0, row["calls_without_cost"]) == (True, 1)


async def test_an_order_keeps_a_tasks_samples_together_unless_they_are_ungrouped(tmp_path):
    def policy(turn):
        return {"1": (2, 0), "2": (4, 4), "3": (0, 0)}[turn.task_id][turn.sample]

    await run_episodes(env=await sums(3), policy=policy, samples=2, out=tmp_path)
    index = RunIndex(tmp_path)
    assert ids(index, order="lowest") == ["3", "3", "1", "1", "2", "2"]
    assert ids(index, order="lowest", ungrouped=True) == ["1", "3", "3", "1", "2", "2"]
    [first, *_] = run_view(index, Query(outcome="success"))["rows"]
    assert first["task"] == {"samples": 2, "scored": 2, "won": 1, "reward": 0.5}


async def test_comparisons_breakdowns_and_suites_have_the_command_lines_figures(tmp_path):
    await suite(tmp_path / "made")
    (tmp_path / "made").rename(tmp_path / "moved")
    store, a, b = RunStore(tmp_path), "moved/sums/weak", "moved/sums/strong"
    expected = compare_runs(tmp_path / a, tmp_path / b, by="topic")
    view = comparison_view(store, query := ComparisonQuery(a=a, b=b, by="topic", flips="gained"))
    assert (view["comparison"].reward, view["comparison"].breakdown) == (expected.reward, expected.breakdown)
    assert [each["flip"] for each in view["flips"]] == expected.gained
    assert pair_view(store, query, "6")["next"].task_id == "9"
    assert breakdown_view(store, a, "topic")["breakdown"] == break_down(tmp_path / a, "topic")
    assert "name one of" in breakdown_view(store, a, "colour")["problem"]
    assert len(tasks_in_group(store, Query(run=a, by="topic", value="odd"))) == 15

    rows = suite_view(store, "moved")["rows"]
    table = json.loads((tmp_path / "moved" / "suite.json").read_text())
    assert [row["reward"] for row in rows] == [row["reward"] for row in table["rows"]]
    assert (rows[0]["run"], rows[0]["leader"]) == (a, b)
    (tmp_path / "moved" / "suite.json").write_text("[")
    with pytest.raises(ConfigError, match="run the suite again"):
        suite_view(store, "moved")


async def test_a_comparison_follows_a_run_that_has_grown(tmp_path, monkeypatch):
    monkeypatch.setattr("actors.viewer.store._REST_FACTOR", 0)
    await run_episodes(env=await sums(), policy=WEAK, out=tmp_path / "a")
    store, paired = RunStore(tmp_path), []
    for count in (5, 9):
        await run_episodes(env=await sums(), policy=STRONG, max_tasks=count, out=tmp_path / "b", resume=True)
        paired.append(comparison_view(store, ComparisonQuery(a="a", b="b"))["comparison"].reward.tasks)
    assert paired == [5, 9]


async def test_a_restarted_feed_shows_its_own_figures_without_the_versions_that_were_lost(tmp_path):
    stats = await restarted_feed(tmp_path)
    with (tmp_path / "feed.jsonl").open("a") as file:
        file.write('{"version": 1, "time": 17')
    versions = feed_view(tmp_path)["versions"]
    assert [each.time for each in versions] == [each.time for each in stats]
    assert [each.version for each in versions] == [0, 1, 2, 3, 4]
    assert versions[:4] == stats[:4]  # Groups of the last version may finish while the feed closes.


async def test_a_feed_is_known_before_its_first_version_is_written(tmp_path):
    async with training(tmp_path) as feed:
        await feed.take(1)
        view = run_view(RunIndex(tmp_path), Query())
        assert (view["is_feed"], feed_view(tmp_path)["versions"]) == (True, [])
        assert view["summary"].warnings[0] == FROM_A_FEED


async def test_the_index_follows_a_feed_that_is_trimmed_again_and_again(tmp_path):
    index, first_rows = None, set()
    async with training(tmp_path, max_bytes=2**16, max_staleness=0) as feed:
        for _ in range(12):
            await train(feed, 1)
            index = index or RunIndex(tmp_path)
            index.advance()
            first_rows.add((index.rows[0].task_id, index.rows[0].sample))
    index.advance()
    assert [(row.task_id, row.sample) for row in index.rows] == [
        (each["task_id"], each["sample"]) for each in lines(tmp_path)
    ]
    assert len(first_rows) > 2
    with pytest.raises(NotFound, match="only its latest"):
        episode_view(index, *min(first_rows, key=lambda row: row[1]), {})
    assert index.summary().episodes == len(index.rows) < feed.summary.episodes


async def test_the_index_notices_records_that_were_replaced_even_in_the_same_inode(tmp_path):
    await mixed(tmp_path)
    path, index = tmp_path / "episodes.jsonl", RunIndex(tmp_path)
    written = path.read_bytes().splitlines(keepends=True)
    keep_latest(tmp_path, 2)
    assert len(ids(index)) == 2
    path.write_bytes(b"".join(written[:5]))
    assert ids(index) == sorted(json.loads(line)["task_id"] for line in written[:5])


async def test_a_run_is_dead_only_if_it_is_silent_and_nobody_holds_its_lock(tmp_path, monkeypatch):
    def status():
        return run_view(RunIndex(tmp_path), Query())["progress"].status

    await mixed(tmp_path)
    assert run_view(RunIndex(tmp_path), Query())["progress"].expected == 10
    writer = RunWriter(tmp_path)
    writer.claim("id", read_header(tmp_path).settings, resume=True)
    with writer.beginning({}):
        pass
    monkeypatch.setattr(progress, "_GRACE_SECONDS", -60)
    assert status() == "running"
    writer.close()
    assert status() == "dead"
    monkeypatch.setattr(progress, "_GRACE_SECONDS", 600)
    assert status() == "running"


@pytest.mark.parametrize(
    "header", sorted(FIXTURES.glob("format-1*/**/run.json")), ids=lambda path: path.parent.name
)
def test_a_run_of_the_first_release_opens_whole(header, tmp_path):
    directory = shutil.copytree(header.parent, tmp_path / "run")
    view = run_view(index := RunIndex(directory), Query(), slice_seconds=60)
    assert view["lines"] == [row for row in open_run(directory).summary.rows() if row[0] != "warning"]
    assert len(view["rows"]) == len(open_run(directory).episodes) > 0
    for row in index.rows:
        assert dumps(episode_view(index, row.task_id, row.sample, {})["timeline"])
        piece = transcript_view(find_episode(index, row.task_id, row.sample), 1, slice_seconds=60)
        assert len(json.loads(dumps(piece["entries"]))) == max(0, piece["count"] - 1)
