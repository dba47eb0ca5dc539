"""The pages in a real Chromium. Any console error, and any request to another host, fails a test."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anyio
import pytest

from actors import load_environment, run_episodes
from bench.browser import chromium, find_chromium, viewing
from tests.agents.support import PROGRAM, model_at, run
from tests.providers import Says, provider
from tests.service.support import KEY, ROOM, serve_command
from tests.viewer.support import HOSTILE, forked, hostile_chat, mixed, pictured, rescued_neon

pytestmark = pytest.mark.heavy

DRAWN = """
from actors import Step

class Drawn:
    def __init__(self, task): ...
    def reset(self): return 1
    def step(self, action): return Step(2, reward=action, terminated=True)

    @staticmethod
    def picture(observation, info, task):
        attack = "top.hacked = 1; console.error('ran')"
        return f'<svg width="9" height="9" onload="{attack}"><script>{attack}</script></svg>'
"""


def run_on_a_thread(work):
    """Runs an async function on another thread, because Playwright owns this thread's event loop."""
    with ThreadPoolExecutor() as pool:
        pool.submit(anyio.run, work).result()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    (root / "room.txt").write_text(ROOM)
    (root / "drawn.py").write_text(DRAWN)

    async def play():
        env = await load_environment("sokoban", {"levels": root / "room.txt", "max_actions": 1})
        await run_episodes(env=env, policy="solver", out=root / "boxes")
        await hostile_chat(root / "chat")
        await rescued_neon(root / "neon")
        await mixed(root / "mixed", 60)
        await forked(root / "branch")

    run_on_a_thread(play)
    return root


@pytest.fixture(scope="module")
def url(runs):
    with viewing(runs, "--env", runs / "drawn.py", "-a", f"sokoban.levels={runs / 'room.txt'}") as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        pytest.fail("these tests need Chromium on PATH, as from `apt-get install chromium`")
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    problems, fetched = [], []
    with browser.new_page() as opened:
        opened.set_default_timeout(20_000)
        opened.on("console", lambda said: said.type in ("error", "warning") and problems.append(said.text))
        opened.on("pageerror", lambda error: problems.append(str(error)))
        opened.on("request", lambda request: fetched.append(request.url))
        opened.fetched = fetched
        yield opened
        assert opened.evaluate("window.hacked") is None
        assert opened.locator("[role=alert]").all_inner_texts() == []
    assert problems == []
    assert [each for each in fetched if not each.startswith(("http://127.0.0.1:", "data:", "file:"))] == []


def see(page, text, within="main"):
    page.locator(within).get_by_text(text).first.wait_for()


def is_drawn(page):
    return page.locator("img.picture").first.evaluate("image => image.decode().then(() => true)")


def test_a_run_opens_and_its_episode_steps_by_keyboard_at_an_address_that_can_be_shared(page, url):
    page.goto(url)
    page.get_by_role("link", name="boxes").click()
    see(page, "1 of 1 episode scored", ".tiles")
    see(page, "100% native", ".tiles")
    page.get_by_role("link", name="level-1").click()
    see(page, "Step 1 of 2")
    boards = []
    for key, step in (("Home", 0), ("ArrowRight", 1), ("End", 2), ("ArrowLeft", 1)):
        page.keyboard.press(key)
        see(page, f"Step {step} of 2")
        assert is_drawn(page)
        boards.append(page.get_attribute("img.picture", "src"))
    assert [boards.index(board) for board in boards] == [0, 1, 2, 1]
    page.keyboard.press("Space")
    see(page, "Step 2 of 2")
    page.reload()
    see(page, "Step 2 of 2")


def test_the_decision_panel_shows_what_a_guardrail_replaced(page, url):
    page.goto(f"{url}#/episode?run=neon&task=task_easy_data_spire_broker&step=2")
    panel = page.locator(".card", has_text="Model's mind")
    panel.get_by_text("Prompt", exact=True).click()
    for part in ("guardrail", " ms", "An ally comes first.", "Raw reply", "Parsed", "Proposed", "system"):
        assert part in panel.inner_text()
    assert is_drawn(page)


def test_inherited_steps_are_marked(page, url):
    page.goto(f"{url}#/episode?run=branch&task=0")
    see(page, "inherited its first 2 steps")
    see(page, "Who made the 1 new move")
    assert page.locator(".entry .tag").all_inner_texts() == ["inherited", "inherited", "native"]
    assert "inherited" in page.locator(".card", has_text="Model's mind").inner_text()


def test_filters_narrow_the_list_and_warnings_come_first(page, url):
    page.goto(f"{url}#/run?run=mixed")
    see(page, "only the 48 of 60", ".warning:has(+ .tiles)")
    page.get_by_role("button", name="Next").click()
    see(page, "t59", "tbody")
    page.get_by_label("error").select_option("KeyError in env")
    see(page, "12 of 60 episodes", ".found")
    assert set(page.locator("tbody td:nth-child(3)").all_inner_texts()) == {"no reward"}
    page.get_by_label("text").fill("straße 5")
    see(page, "2 of 60 episodes", ".found:not(:has-text('12'))")
    page.reload()
    see(page, "t54", "tbody")
    assert page.locator("tbody a").all_inner_texts() == ["t54", "t59"]


def test_a_run_under_way_updates_by_itself(page, url, runs):
    (runs / "gated.py").write_text(
        "import anyio\n"
        "async def policy(turn):\n"
        "    while turn.task_id != 'easy-0' and not await anyio.Path('go').exists():\n"
        "        await anyio.sleep(0.05)\n"
        "    return ['up'] * 80\n"
    )
    words = ["run", "sokoban", "-n", "3", "--policy", "gated.py:policy", "--out", "live"]
    with subprocess.Popen([sys.executable, "-m", "actors", *words], cwd=runs) as process:
        try:
            page.goto(url)
            page.get_by_role("link", name="live").click()
            see(page, "1 of 1 episode scored")
            see(page, "still going")
            page.get_by_role("img", name="Load of the policy stage").wait_for()
            (runs / "go").touch()
            see(page, "3 of 3 episodes scored")
            see(page, "complete")
        finally:
            process.kill()


@pytest.mark.parametrize("where", ["viewer", "report"])
def test_a_transcript_full_of_script_tags_shows_as_text(page, url, runs, tmp_path, where):
    if where == "report":
        file = tmp_path / "chat.html"
        subprocess.run([sys.executable, "-m", "actors", "report", runs / "chat", "-o", file], check=True)
    page.goto(file.as_uri() if where == "report" else f"{url}#/run?run=chat")
    page.get_by_label("text").fill("no such words")
    see(page, "0 of 1 episode", ".found")
    page.get_by_label("text").fill("<SCRIPT>")
    page.get_by_role("link", name=HOSTILE).click()
    see(page, "look_up", ".chat")
    assert page.locator(".chat .text").all_inner_texts() == [HOSTILE, f"{HOSTILE} costs 4", HOSTILE]
    assert page.locator("main script, main img, main b:text('bold')").count() == 0
    assert where == "viewer" or not any(each.startswith("http") for each in page.fetched)


@pytest.mark.parametrize("where", ["viewer", "report"])
def test_an_agents_conversations_and_its_programs_output_show_as_text(page, tmp_path, where):
    async def play():
        async with provider(Says(HOSTILE, reasoning=HOSTILE)) as server:
            await run([*PROGRAM, "chat", HOSTILE, "2"], model_at(server), out=tmp_path / "run")

    run_on_a_thread(play)
    file = tmp_path / "run.html"
    subprocess.run([sys.executable, "-m", "actors", "report", tmp_path / "run", "-o", file], check=True)
    with viewing(tmp_path / "run") as address:
        page.goto((file.as_uri() if where == "report" else address) + "#/episode?task=0")
        see(page, "Conversation 1: 2 calls to m")
        assert page.locator(".conversation .bubble .text").all_inner_texts() == [
            HOSTILE,
            HOSTILE,
            "Go on.",
            HOSTILE,
        ]
        page.get_by_text("In step 1, the program exited with status 0").click()
        assert page.locator("details[open] pre").last.inner_text().strip() == HOSTILE
        assert page.locator("main script, main img").count() == 0


def test_a_race_is_watched_to_its_end_card(page, url):
    page.goto(f"{url}#/race?game=neon&pause=0")
    page.get_by_label("expert").check()
    page.get_by_role("button", name="Start").click()
    see(page, "Result")
    rows = page.locator("tbody tr").all_inner_texts()
    assert [row.split()[1] for row in rows] == ["expert", "heuristic", "trained", "random"]
    assert "won" in rows[0]
    assert "made no move of its own" in rows[2]
    assert "100% fallback" in rows[2]
    assert is_drawn(page)


def test_a_person_wins_a_race_with_the_arrow_keys(page, url):
    page.goto(f"{url}#/race?game=sokoban&lanes=you|solver&pause=0")
    page.get_by_role("button", name="Start").click()
    see(page, "It is your turn")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    see(page, "Result")
    assert page.locator("tbody tr", has_text="you").inner_text().split()[:4] == ["1", "you", "won", "0.98"]


def test_a_person_plays_a_move_in_a_form_made_from_the_schema(page, url):
    page.goto(f"{url}#/play?game=neon&lanes=you")
    page.get_by_role("button", name="Start").click()
    page.get_by_role("combobox", name="sector", exact=True).select_option(label="undergrid")
    page.get_by_role("button", name="Move").click()
    see(page, "scouted undergrid", ".log")


def test_an_environments_own_picture_is_shown_and_runs_no_script(page, url):
    page.goto(f"{url}#/play?game=drawn")
    page.get_by_role("button", name="Start").click()
    assert is_drawn(page)
    page.get_by_role("textbox").fill("3")
    page.keyboard.press("Enter")
    see(page, "finished")
    assert page.inner_text(".lane .big") == "3"


def test_the_services_viewer_opens_with_its_key_which_no_script_or_address_keeps(page, runs):
    with serve_command("--runs", str(runs), cwd=runs, ENVIRONMENT_API_KEY=KEY) as service:
        page.goto(f"{service.url}/viewer/#/run?run=mixed")
        page.get_by_label("Key").fill(KEY)
        page.keyboard.press("Enter")
        see(page, "48 of 60 episodes scored")
        assert page.evaluate("document.cookie + localStorage.length") == "0"
        assert [cookie["path"] for cookie in page.context.cookies()] == ["/viewer"]
        assert KEY not in "".join(page.fetched)
        page.get_by_role("button", name="Sign out").click()
        see(page, "Sign in")


@pytest.mark.parametrize("as_report", [False, True])
def test_stored_images_are_drawn_and_a_link_or_an_svg_is_only_named(page, tmp_path, as_report):
    def widths():
        return page.locator(".chat img").evaluate_all(
            "images => Promise.all(images.map(image => image.decode().then(() => image.naturalWidth)))"
        )

    def visit(stack, name):
        if as_report:
            file = tmp_path / f"{name}.html"
            subprocess.run([sys.executable, "-m", "actors", "report", run, "-o", file], check=True)
        page.goto(
            f"{file.as_uri() if as_report else stack.enter_context(viewing(run))}#/episode?run=.&task=b"
        )
        see(page, "An image, not loaded: http://127.0.0.1:9/far.png")

    run = tmp_path / "run"
    run_on_a_thread(lambda: pictured(run))
    with ExitStack() as stack:
        visit(stack, "whole")
        see(page, "An image of a kind that is not shown.")
        assert widths() == [3, 5]
        assert "base64" not in page.locator("main").text_content()
        shutil.rmtree(run / "images")
        visit(stack, "damaged")
        see(page, "is missing or damaged")
        assert widths() == []
    assert not [each for each in page.fetched if "far.png" in each]
