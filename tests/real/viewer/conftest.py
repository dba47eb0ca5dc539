import pytest
from anyio.from_thread import start_blocking_portal

from actors import load_environment, run_episodes
from bench.browser import chromium, find_chromium, viewing
from tests.real.viewer.support import DRAWN
from tests.service.support import ROOM
from tests.viewer import support


@pytest.fixture(scope="package")
def portal():
    """An event loop on another thread, because Playwright owns this thread's."""
    with start_blocking_portal() as started:
        yield started


@pytest.fixture(scope="package")
def runs(tmp_path_factory, portal):
    root = tmp_path_factory.mktemp("runs")
    (root / "room.txt").write_text(ROOM)
    (root / "drawn.py").write_text(DRAWN)

    async def play():
        env = await load_environment("sokoban", {"levels": root / "room.txt", "max_actions": 1})
        await run_episodes(env=env, policy="solver", out=root / "boxes")
        await support.rescued_neon(root / "neon")
        await support.mixed(root / "mixed", 60)
        await support.forked(root / "branch")
        await support.suite(root / "suite")
        await support.failing(root / "failing")
        await support.workshop(root / "workshop")
        await support.restarted_feed(root / "feed")

    portal.call(play)
    return root


@pytest.fixture(scope="package")
def url(runs):
    with viewing(runs, "--env", runs / "drawn.py", "-a", f"sokoban.levels={runs / 'room.txt'}") as address:
        yield address


@pytest.fixture(scope="package")
def browser():
    if not find_chromium():
        pytest.fail("these tests need Chromium on PATH, as from `apt-get install chromium`")
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """A test that cuts the connection on purpose sets `page.may_be_offline`."""
    problems, fetched = [], []
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        context.set_default_timeout(8_000)
        context.on("console", lambda said: said.type in ("error", "warning") and problems.append(said.text))
        context.on("weberror", lambda error: problems.append(str(error.error)))
        context.on("request", lambda request: fetched.append(request.url))
        opened = context.new_page()
        opened.fetched, opened.may_be_offline = fetched, False
        yield opened
        assert opened.evaluate("window.hacked") is None
        assert opened.locator("[role=alert]").all_inner_texts() == []
    assert [each for each in problems if not (opened.may_be_offline and "net::ERR_" in each)] == []
    assert [each for each in fetched if not each.startswith(("http://127.0.0.1:", "data:", "file:"))] == []
    assert [each for each in fetched if each.startswith("http://127.0.0.1:9/")] == []
