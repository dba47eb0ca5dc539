from functools import partial

import pytest

from actors import Decision, break_down, load_environment, open_run, run_episodes
from bench.browser import viewing
from tests.real.viewer.support import PHONE, click, column, is_in_view, report_of, see, texts
from tests.released_runs import FIXTURES
from tests.viewer.support import WEAK, partly_counted, sums, tool_says

pytestmark = pytest.mark.heavy


@pytest.fixture(params=["viewer", "report"])
def weak(request, url, runs, tmp_path):
    """The page of a run that got every third of 30 sums wrong."""
    if request.param == "report":
        return report_of(tmp_path, runs / "suite" / "sums" / "weak")
    return f"{url}#/run?run=suite/sums/weak"


def test_wrong_answers_are_read_in_the_list_and_the_filter_holds_between_them(page, weak):
    page.goto(weak)
    click(page, "no success 10")
    see(page, "10 of 30 episodes", ".found")
    page.locator(".column-choice").get_by_role("button", name="topic").click()
    see(page, "odd", "td[data-label=topic]")
    first = [column(page, name)[0] for name in ("Input", "Answer", "Target", "Explanation", "topic")]
    assert first == ["What is 3 + 3?", "It is 7", "6", "found 7, expected 6", "odd"]

    page.get_by_role("link", name="3", exact=True).click()
    see(page, "found 7, expected 6", ".verdict")
    page.keyboard.press("n")
    see(page, "found 13, expected 12", ".verdict")
    see(page, "topic even", ".verdict")
    page.reload()
    see(page, "2 of 10", ".place")
    page.keyboard.press("Escape")
    see(page, "10 of 30 episodes", ".found")
    assert len(column(page, "topic")) == 10


def test_a_tasks_id_finds_that_task_alone(page, weak):
    page.goto(weak)
    page.get_by_label("search").fill("13")
    see(page, "This is task 13")
    assert column(page, "Task") == ["13"]
    click(page, "Search all text instead")
    see(page, "What is 6 + 6?", "tbody")


def test_a_breakdown_has_the_command_lines_figures_and_filters_the_list(page, weak, runs):
    page.goto(weak)
    page.get_by_label("Break down by").select_option("topic")
    odd = break_down(runs / "suite" / "sums" / "weak", "topic").groups["odd"]
    see(page, f"{odd.low:.4g} to {odd.high:.4g}", ".breakdown")
    click(page, "odd")
    see(page, "15 of 30 episodes", ".found")
    assert texts(page, ".chip:has(.amount)") == ["success 10", "no success 5"]
    page.locator("[aria-label='Episodes by reward'] rect").first.click()
    see(page, "5 of 30 episodes", ".found")
    assert column(page, "Task") == ["3", "9", "15", "21", "27"]


@pytest.mark.parametrize("where", ["viewer", "report"])
def test_the_viewer_and_a_report_filter_search_and_count_alike(page, url, runs, tmp_path, where):
    start = (
        f"{report_of(tmp_path, runs / 'mixed')}#/run?run=." if where == "report" else f"{url}#/run?run=mixed"
    )
    for query, found, counts in (
        ("text=STRASSE 5", 11, ["no success 4", "success 5", "error 2"]),
        ("error=KeyError in env&low=", 12, ["no success 0", "success 0", "error 12"]),
    ):
        page.goto(f"{start}&{query}")
        see(page, f"{found} of 60 episodes", ".found")
        assert sorted(texts(page, ".chip:has(.amount)")) == sorted(counts)
    click(page, "KeyError in env ✕")
    see(page, "60 of 60 episodes", ".found")


def test_a_column_may_have_a_bar_in_its_name_and_a_task_id_stays_on_one_line(page, url, runs, portal):
    portal.call(partial(tool_says, runs / "bars", **{"a|b": "both", "%7C": "escape"}))
    page.goto(f"{url}#/run?run=bars")
    for name, value in (("a|b", "both"), ("%7C", "escape")):
        click(page, name)
        see(page, value, f"td[data-label='{name}']")
    page.goto(f"{url}#/run?run=boxes")
    link = page.get_by_role("link", name="level-1")
    link.evaluate("link => { link.closest('table').style.width = '0'; link.append('-and-more'); }")
    assert link.bounding_box()["height"] < 30


def test_totals_say_how_many_calls_they_leave_out(page, url, runs, portal):
    portal.call(partly_counted, runs / "patchy")
    page.goto(f"{url}#/suite?suite=patchy")
    see(page, "cost 0.0009 or more", ".suite-cell")
    page.locator(".suite-cell").click()
    see(page, "800 tokens in, 40 out, unknown for 1 call", ".tile")
    see(page, "cost 0.0009, and unknown for 1 call", ".tile")
    assert texts(page, ".spend td")[2:4] == ["800 or more", "40 or more"]
    see(page, "Tokens are unknown for 1 call.", ".spend")


def test_a_tasks_samples_share_its_cells(page, url, runs, portal):
    env = portal.call(sums, 3)
    portal.call(
        partial(run_episodes, env=env, policy=lambda turn: 2 * turn.sample, samples=3, out=runs / "k3")
    )
    page.goto(f"{url}#/run?run=k3")
    see(page, "9 of 9 episodes", ".found")
    assert column(page, "Task") == ["1won 1 of 3", "2won 1 of 3", "3won 0 of 3"]
    assert column(page, "Answer") == ["0", "2", "4"] * 3
    click(page, "Group samples by task")
    page.locator("td[data-label=Input]").nth(8).wait_for()
    click(page, "#2", "link")
    click(page, "#1", "link")
    see(page, "1 #1", "h1")


@pytest.mark.parametrize("where", ["viewer", "report"])
def test_failures_are_grouped_by_cause_and_a_report_holds_the_rarest(page, url, runs, tmp_path, where):
    page.goto(
        report_of(tmp_path, runs / "failing", episodes=6) if where == "report" else f"{url}#/run?run=failing"
    )
    see(page, "ZeroDivisionError in scorer", ".cause")
    assert "20ModelError in policy: HTTP 400: Request … was flagged" in texts(page, ".cause")
    click(page, "HTTP 500")
    see(page, "HTTP 500: The server had an error", "tbody")
    click(page, "ZeroDivisionError")
    page.get_by_role("link", name="58").click()
    see(page, "division by zero", ".failure")


def test_every_scored_episode_that_was_not_won_is_under_no_success(page, url, runs, portal):
    env = portal.call(load_environment, "sokoban")

    async def policy(turn):
        number = int(turn.task_id.removeprefix("easy-"))
        if number < 7:
            return await env.baselines["solver"](turn)
        return (
            Decision(invalid="no move")
            if number < 12
            else Decision(stop="gave_up")
            if turn.history
            else ["up"]
        )

    portal.call(partial(run_episodes, env=env, policy=policy, max_tasks=30, out=runs / "thirty"))
    page.goto(f"{url}#/run?run=thirty")
    click(page, "no success 23")
    see(page, "23 of 30 episodes", ".found")
    assert texts(page, ".cause") == [
        "18The policy stopped with gave_up",
        "5Too many unusable actions in a row",
    ]


def test_a_scorer_that_gives_only_0_or_1_can_be_filtered_by_that(page, url, runs, portal):
    def scorer(episode):
        return float(int(episode.task_id) > 4)

    portal.call(
        partial(run_episodes, env=portal.call(sums, 9), policy=WEAK, scorer=scorer, out=runs / "binary")
    )
    page.goto(f"{url}#/run?run=binary")
    click(page, "reward 0 4")
    see(page, "4 of 9 episodes", ".found")


def test_warnings_come_first_and_a_new_page_of_the_list_is_read_from_its_top(page, url):
    page.goto(f"{url}#/run?run=mixed")
    see(page, "only the 48 of 60", "main > :first-child .warning")
    click(page, "Next")
    see(page, "t59", "tbody")
    click(page, "Previous")
    see(page, "Page 1 of 2")
    assert is_in_view(page, ".stacking tbody tr")
    page.get_by_label("search").fill("straße 5")
    click(page, "error 2")
    see(page, "2 of 60 episodes", ".found")
    page.reload()
    see(page, "t54", "tbody")
    assert column(page, "Task") == ["t54", "t59"]
    assert set(texts(page, ".reward")) == {"no reward"}


def test_a_run_of_the_first_release_is_titled_by_its_folder_and_opens_whole(page):
    with viewing(FIXTURES / "format-1") as address:
        page.goto(address)
        see(page, "format-1", "h1")
        click(page, "plain", "link")
        for position in range(1, 1 + (count := len(open_run(FIXTURES / "format-1").episodes))):
            see(page, f"{position} of {count}", ".place")
            page.locator(".transcript[data-whole] .message").first.wait_for()
            page.keyboard.press("n")


def test_every_page_fits_a_phone_and_its_charts_can_be_read(page, url):
    both = "a=suite/sums/weak&b=suite/sums/strong"
    pages = {
        "runs": "Suites",
        "run?run=failing": "Episodes by reward",
        "run?run=feed": "Staleness",
        "suite?suite=suite": "cost of the whole run",
        f"compare?{both}&by=topic": "over groups",
        f"pair?{both}&task=4": "It is 9",
        "episode?run=workshop&task=count": "Plan",
        "episode?run=neon&task=task_easy_data_spire_broker": "running total",
        "race?game=neon": "heuristic",
    }
    page.set_viewport_size(PHONE)
    for address, text in pages.items():
        page.goto(f"{url}#/{address}")
        page.get_by_text(text).or_(page.get_by_label(text)).first.wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], address
        if page.locator(".chart").count():
            assert page.locator(".chart text").first.bounding_box()["height"] >= 11, address
