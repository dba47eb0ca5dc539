import json

import pytest

from actors import compare_runs, load_environment, run_episodes
from actors.viewer.feed import feed_view
from bench.browser import viewing
from tests.real.viewer.support import click, column, report_of, see, texts
from tests.toys import lines
from tests.viewer.support import train, training

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("where", ["viewer", "report"])
def test_two_runs_are_compared_down_to_both_attempts_at_a_task(page, url, runs, tmp_path, where):
    a, b = runs / "suite" / "sums" / "weak", runs / "suite" / "sums" / "strong"
    if where == "report":
        page.goto(report_of(tmp_path, a, b))
    else:
        page.goto(url)
        page.get_by_label("Compare suite/sums/weak").check()
        page.get_by_label("Compare suite/sums/strong").check()
        click(page, "Compare A and B", "link")
    expected = compare_runs(a, b, by="topic")
    gap, odd = expected.reward, expected.breakdown.groups["odd"]
    see(page, f"{gap.mean:+.4g}", ".difference")
    see(page, f"95% interval {gap.low:+.4g} to {gap.high:+.4g}", ".difference")
    see(page, "B is higher", ".difference")
    assert (column(page, "A"), column(page, "B")) == (
        ["It is 8success found 8"],
        ["It is 9no success found 9, expected 8"],
    )
    page.get_by_label("Break down by").select_option("topic")
    see(page, f"{odd.low:+.4g} to {odd.high:+.4g}", ".breakdown")

    click(page, "9 gained")
    page.get_by_role("link", name="6", exact=True).click()
    see(page, "1 of 9", ".place")
    page.keyboard.press("n")
    see(page, "It is 19", ".attempt:first-child .transcript")
    see(page, "It is 18", ".attempt:last-child .transcript")
    left, right = (each.bounding_box() for each in page.locator(".transcript").all())
    assert (left["y"], left["x"] + left["width"] < right["x"]) == (right["y"], True)
    page.keyboard.press("Escape")
    see(page, "solved by B alone", ".tools")


@pytest.mark.parametrize("where", ["viewer", "report"])
def test_a_suite_opens_as_its_table_and_each_cell_leads_to_its_run(page, runs, tmp_path, where):
    rows = [
        row for row in json.loads((runs / "suite" / "suite.json").read_text())["rows"] if not row["group"]
    ]
    with viewing(runs / "suite") as address:
        page.goto(report_of(tmp_path, runs / "suite") if where == "report" else address)
        page.locator("[aria-label='Reward against cost on sums'] circle").nth(1).wait_for()
        assert texts(page, ".suite-cell .big") == [
            f"{row['reward']:.3g}" + "★" * row["among_best"] for row in rows
        ]
        see(page, f"cost {rows[0]['cost']:.4f}", ".suite-cell")
        see(page, "sums, by topic")
        page.locator(".suite-cell").nth(2).click()
        see(page, "few/weak", "h1")
        click(page, "3", "link")
        see(page, "It is 7", ".transcript")
        page.go_back()
        page.go_back()
        click(page, "Compare with the highest", "link")
        see(page, "A is higher")


def test_a_comparison_goes_on_after_a_field_of_long_texts_and_after_an_error(page, url, runs, portal):
    async def play():
        rows = [{"question": "3 + 3?", "answer": 6, "topic": "sums", "notes": "long " * 99}]
        env = await load_environment(rows, {"scorer": "numeric"})
        await run_episodes(env=env, policy=lambda turn: "6", out=runs / "notes")

    portal.call(play)
    page.goto(f"{url}#/compare?a=notes&b=notes&by=topic")
    see(page, "over groups")
    page.get_by_label("Break down by").select_option("notes")
    see(page, "name a column of categories", ".card .warning")
    assert page.locator(".breakdown").count() == 0

    page.route("**/api/comparison*", lambda route: route.fulfill(body="not JSON"))
    click(page, "0 gained")
    page.get_by_role("alert").wait_for()
    page.unroute_all()
    page.get_by_label("Break down by").select_option("topic")
    see(page, "over groups")


def test_a_suite_with_many_warnings_folds_the_later_ones(page, url, runs):
    table = json.loads((runs / "suite" / "suite.json").read_text())
    (runs / "warned").mkdir()
    warnings = [f"Warning {letter}." for letter in "abcdef"]
    (runs / "warned" / "suite.json").write_text(json.dumps(table | {"warnings": warnings}))
    page.goto(f"{url}#/suite?suite=warned")
    see(page, "2 more warnings")
    assert texts(page, ".warning:visible") == warnings[:4]
    page.get_by_text("2 more warnings").click()
    assert texts(page, ".warning:visible") == warnings


@pytest.mark.parametrize("where", ["viewer", "report"])
def test_a_feed_shows_reward_staleness_and_dropped_groups_by_version(page, url, runs, tmp_path, where):
    def hints(chart):
        return texts(page, f"[aria-label='{chart} by version'] title")

    stats = feed_view(runs / "feed")["versions"]
    page.goto(report_of(tmp_path, runs / "feed") if where == "report" else f"{url}#/run?run=feed")
    dropped = sum(sum(each.dropped.values()) for each in stats)
    see(page, f"Taken up to version 4: 16 groups, 128 tokens. Dropped: {dropped} groups")
    page.locator("[aria-label='Dropped groups by version'] rect").first.wait_for()
    scored = [each for each in stats if each.episodes]
    shown = dict(hint.removeprefix("Version ").split(": ") for hint in hints("Reward"))
    assert list(shown) == [str(each.version) for each in scored]
    assert list(map(float, shown.values())) == pytest.approx([each.reward for each in scored], rel=1e-3)
    assert {f"Version 3: {stats[3].staleness:g}", f"Version 3: {stats[3].max_staleness}"} <= set(
        hints("Staleness")
    )
    assert sum(int(hint.split()[2]) for hint in hints("Dropped groups")) == dropped > 0


def test_a_live_feeds_page_follows_new_versions_and_trimmed_records(page, url, runs, portal):
    directory = runs / "training"
    with portal.wrap_async_context_manager(training(directory, max_bytes=2**16, max_staleness=0)) as feed:
        page.goto(f"{url}#/run?run=training")
        see(page, "The first version is still being played")
        portal.call(train, feed, 1)
        see(page, "Taken up to version 0: 4 groups")
        first = page.locator("td.task a").first.text_content()
        portal.call(train, feed, 3)
        see(page, "Taken up to version 3: 16 groups")
        see(page, "running", ".tag")
    kept = lines(directory)
    assert first not in {each["task_id"] for each in kept}
    see(page, "closed", ".tag")
    see(page, f"{len(kept)} of {len(kept)} episodes", ".found")
    assert set(texts(page, "td.task a")) == {each["task_id"] for each in kept}
    page.locator("td.task a").first.click()
    see(page, "Hi.", ".card:has-text('Raw reply')")
