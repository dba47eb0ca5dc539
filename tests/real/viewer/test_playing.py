import re
import subprocess
import sys
import threading
from contextlib import ExitStack

import anyio
import pytest

from actors import Environment, Step, Task, load_environment, run_episodes
from actors.cli.init import init
from bench.browser import viewing
from tests.providers import Refused, Says, provider
from tests.real.viewer.support import PHONE, click, is_drawn, is_in_view, see, service, texts
from tests.service.support import KEY, serve_command, walks
from tests.toys import one

pytestmark = pytest.mark.heavy


def start(page, address):
    page.goto(address)
    click(page, "Start")


def places(page):
    see(page, "Result")
    return texts(page, "td:first-child b")


def play_neon(page, actions):
    for turn, action in enumerate(actions, 1):
        see(page, "It is your turn")
        for name, value in action.items():
            control = page.locator(f".move-panel .field:has(> span:text-is('{name}')) > :last-child")
            is_menu = control.evaluate("control => control.tagName") == "SELECT"
            control.select_option(label=value) if is_menu else control.fill(str(value))
        click(page, "Move")
        see(page, f"Turn {turn}", ".turns")


@pytest.mark.parametrize(
    ("message", "verdict", "reason"),
    [
        ("The relay is ours, and it was a clean exit.", "won", "the crew got out"),
        (
            "The relay is ours.",
            "lost",
            "The message had 1 of the key words (window, relay, clean exit), and needed 2.",
        ),
    ],
)
def test_neon_is_won_from_what_is_on_screen_or_else_says_why_not(page, url, portal, message, verdict, reason):
    async def experts_moves():
        result = await run_episodes(env=await load_environment("neon"), policy="expert", max_tasks=1)
        return [step.action for step in result.episodes[0].steps]

    *moves, extraction = portal.call(experts_moves)
    start(page, f"{url}#/play?game=neon&lanes=you")
    see(page, "The union pays only for a clean exit.", ".briefing")
    assert all(is_in_view(page, each) for each in (".briefing", ".move-panel", "img.picture"))
    play_neon(page, [*moves, extraction | {"message": message}])
    see(page, reason, ".ending")
    assert texts(page, ".lane-head .tag") == [verdict]
    assert "Model's mind" not in page.inner_text("main")


def test_a_form_asks_only_for_what_its_action_needs_and_a_double_click_is_one_move(page, url):
    start(page, f"{url}#/play?game=neon&lanes=you")
    see(page, "It is your turn")
    click(page, "Move")
    page.get_by_label("action_type").select_option(label="trade_resources")
    assert texts(page, ".move-panel .field:visible:has(:required) > span") == [
        "action_type",
        "resource",
        "amount",
    ]
    click(page, "Move")
    page.get_by_label("action_type").select_option(label="noop")
    assert texts(page, ".move-panel .field:visible > span") == ["action_type"]
    page.get_by_role("button", name="Move").dblclick()
    see(page, "did nothing", ".log")
    see(page, "It is your turn")
    page.get_by_label("action_type").select_option(label="scout_sector")
    page.get_by_role("combobox", name="sector", exact=True).select_option(label="undergrid")
    click(page, "Move")
    see(page, "scouted undergrid", ".log")
    assert page.locator(".entry").count() == 2


@pytest.mark.parametrize("way", ["Enter", "click"])
def test_a_typed_argument_is_kept_and_the_match_starts(page, url, way):
    page.goto(f"{url}#/play?game=neon&lanes=you")
    page.get_by_label("level").press_sequentially("2")
    page.keyboard.press("Enter") if way == "Enter" else click(page, "Start")
    see(page, "Task task_proc_lvl2_0")
    assert page.get_by_label("level").input_value() == "2"


def test_a_person_wins_with_the_arrow_keys_and_other_keys_restart_nothing(page, url):
    start(page, f"{url}#/race?game=sokoban&lanes=you|solver&pause=0")
    see(page, "It is your turn")
    page.keyboard.press("ArrowRight")
    see(page, "Turn 1", ".own")
    for key in ("Space", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    assert places(page) == ["1. you", "1. solver"]
    assert texts(page, "td[data-label=Reward]") == ["0.98", "0.98"]


def test_rewards_that_differ_only_by_rounding_share_a_place(page, portal):
    class Pays:
        def __init__(self, task): ...

        async def reset(self):
            return 0

        async def step(self, amount):
            return Step(1, amount, terminated=True)

    lanes = {"sum": lambda turn: 0.1 + 0.2, "less": lambda turn: 0.29, "whole": lambda turn: 0.3}
    with service(
        portal, page, {"pays": Environment(factory=Pays, tasks=[Task("a")], baselines=lanes)}
    ) as address:
        start(page, f"{address}#/race?lanes=whole|less|sum&pause=0")
        assert places(page) == ["1. whole", "1. sum", "3. less"]


def test_a_race_is_watched_to_its_result(page, url):
    page.goto(f"{url}#/race?game=neon&pause=0")
    page.get_by_label("expert").check()
    click(page, "Start")
    assert places(page) == ["1. expert", "2. heuristic", "2. trained", "4. random"]
    rows = texts(page, "tbody tr")
    assert "won" in rows[0]
    assert "made no move of its own" in rows[2]
    assert "100% fallback" in rows[2]
    assert is_drawn(page)


def test_a_turn_that_is_clicked_stays_open_and_a_race_can_be_paused(page, portal):
    with service(portal, page, walks(length=999, one=one, two=lambda turn: 2)) as address:
        start(page, f"{address}#/race?lanes=one|two&pause=0.1")
        see(page, "Turn 2", ".turns")
        click(page, "Pause")
        (oldest := page.locator(".lane").first.locator(".entry").last).click()
        see(page, "Played", ".decision")
        shown, turns = page.inner_text(".decision"), page.locator(".entry").count()
        start(unpaused := page.context.new_page(), f"{address}#/play?lanes=one&pause=0.1")
        unpaused.locator(".entry").nth(5).wait_for(state="attached")
        unpaused.close()
        assert page.locator(".entry").count() <= turns + 2  # A turn of each lane may have been on its way.
        click(page, "Resume")
        page.locator(".entry").nth(turns + 6).wait_for(state="attached")
        assert (page.inner_text(".decision"), oldest.get_attribute("aria-current")) == (shown, "step")


def test_a_lane_whose_model_has_gone_says_that_its_fallback_is_playing(page, portal):
    script = (
        Says('{"action_type": "scout_sector", "sector": "docklands"}'),
        Refused(400, "The model was unloaded"),
    )
    with portal.wrap_async_context_manager(provider(*script)) as server:
        settings = {"providers": {"mine": server.url}, "allow": {"mine": {"model": ["m"]}}}
        with service(portal, page, ["neon"], **settings) as address:
            start(page, f"{address}#/race?lanes=hybrid with mine:m|expert&pause=0")
            see(page, "The model was unloaded", ".lane .warning:has-text('its fallback is playing')")


def test_a_slow_lane_is_named_stops_my_clock_and_can_be_left_behind(page, portal):
    may_move = threading.Event()

    async def slow(turn):
        while turn.history or not may_move.is_set():  # noqa: ASYNC110 - the event belongs to another thread.
            await anyio.sleep(0.02)
        return 1

    def move():
        see(page, "It is your turn")
        page.get_by_label("Your move").fill("1")
        page.keyboard.press("Enter")

    with service(portal, page, walks(length=3, slow=slow), caps={"idle_seconds": 4}) as address:
        start(page, f"{address}#/race?lanes=you|slow&pause=0")
        move()
        see(page, "Waiting for slow. Your clock is stopped.", ".move-panel")
        page.locator(".awaited").get_by_text(re.compile(r"slow, ([5-9]|\d\d) s so far")).wait_for()
        may_move.set()
        move()
        click(page, "Go on without slow")
        move()
        assert places(page) == ["1. you", "–. slow"]  # noqa: RUF001
        see(page, "Stopped: you stopped waiting for it")


@pytest.mark.parametrize("size", [{"width": 1400, "height": 900}, PHONE], ids=["desktop", "phone"])
def test_my_board_and_my_controls_are_in_view_together_among_five_lanes(page, url, size):
    page.set_viewport_size(size)
    start(page, f"{url}#/race?game=neon&lanes=heuristic|expert|random|trained|you")
    see(page, "It is your turn")
    assert is_drawn(page)
    assert is_in_view(page, ".own img.picture")
    assert is_in_view(page, ".move-panel")
    bar, score = (page.locator(each).bounding_box() for each in (".match-bar", ".own .big"))
    assert bar["y"] + bar["height"] <= score["y"]


def test_a_match_is_restarted_at_the_cap(page, portal):
    with service(portal, page, caps={"runs": 1, "environments": 1}) as address:
        start(page, f"{address}#/play?lanes=you")
        for _ in range(5):
            see(page, "It is your turn")
            page.keyboard.press("ArrowUp")
            see(page, "Turn 1")
            click(page, "Start")
            see(page, "Turn 0")


def test_seven_open_matches_leave_room_for_a_move(page, url):
    for tab in [*(page.context.new_page() for _ in range(6)), page]:
        start(tab, f"{url}#/play?game=sokoban&lanes=you")
        see(tab, "It is your turn")
    page.keyboard.press("ArrowRight")
    see(page, "Turn 1")


def test_two_games_of_one_file_name_are_both_offered_and_a_refused_move_is_tried_again(page, tmp_path):
    for name in "ab":
        init(str(tmp_path / name))
    words = [word for name in "ab" for word in ("--env", tmp_path / name / "environment.py")]
    page.may_be_offline = True
    with viewing(tmp_path, *words, "--fallback", "heuristic") as address:
        start(page, f"{address}#/play?game=b&lanes=you")
        assert texts(page, "label:has-text('game') >> nth=0 >> option") == ["a", "b", "sokoban", "neon"]
        for guess in (101, 102, 103, 104):
            see(page, "It is your turn")
            page.get_by_label("guess").fill(str(guess))
            page.locator(".feedback").evaluate("feedback => feedback.replaceChildren()")
            page.keyboard.press("Enter")
            see(page, "That move was not played: guess a whole number from 1 to 100. Try again.")
        see(page, "It is your turn")
        assert texts(page, ".turns") == ["Turn 0"]
    see(page, "The connection to the server was lost")
    assert page.get_by_text("It is your turn").count() == 0


def test_two_games_that_cannot_be_told_apart_are_refused(tmp_path):
    command = [sys.executable, "-m", "actors", "view", "--env", "a/game.py", "--env", "b/game.py"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, "would both be called game; rename one" in ended.stderr) == (2, True)


def test_the_task_in_the_address_is_the_one_that_is_shown_and_played(page, portal):
    with service(portal, page, walks(count=200), providers={"mine": "http://127.0.0.1:9/v1"}) as address:
        start(page, f"{address}#/play?task=150&lanes=you")
        see(page, "Task 150")
        assert texts(page, "label:has-text('task') option:checked") == ["150"]
        see(page, "Start the service with --allow mine.model=NAME")
        page.goto(f"{address}#/play?task=250")
        see(page, "There is no task 250 here")


def test_an_environments_own_picture_is_shown_and_runs_no_script(page, url):
    start(page, f"{url}#/play?game=drawn")
    see(page, "It is your turn")
    assert is_drawn(page)
    page.get_by_role("textbox").fill("3")
    page.keyboard.press("Enter")
    see(page, "finished")
    assert page.inner_text(".lane .big") == "3"


def test_the_services_viewer_opens_with_its_key_until_it_is_signed_out_of(page, runs, portal):
    with ExitStack() as stack:
        first = stack.enter_context(serve_command("--runs", str(runs), cwd=runs, ENVIRONMENT_API_KEY=KEY))
        page.goto(f"{first.url}/viewer/#/run?run=mixed")
        page.get_by_label("Key").fill(KEY)
        page.keyboard.press("Enter")
        see(page, "48 of 60 episodes scored")
        assert page.evaluate("document.cookie + localStorage.length") == "0"
        [cookie] = page.context.cookies()
        assert cookie["path"] == "/viewer"
        assert KEY not in "".join(page.fetched)

        second = stack.enter_context(service(portal, page, runs=runs))
        assert all(page.request.get(f"{each}api/runs").ok for each in (f"{first.url}/viewer/", second))
        page.goto(f"{first.url}/viewer/#/play")
        see(page, "Watch a policy think")
        click(page, "Sign out")
        see(page, "Sign in")
        page.context.add_cookies([cookie])
        assert page.request.get(f"{first.url}/viewer/api/runs").status == 401
