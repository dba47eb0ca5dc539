import subprocess
import sys
import threading

import pytest

from actors import ChatModel, ChatPolicy, Limits, run_episodes
from tests.providers import Refused, Says, provider
from tests.real.viewer.support import click, column, see
from tests.viewer.support import sums

pytestmark = pytest.mark.heavy

GATED = """
import anyio

async def policy(turn):
    number = int(turn.task_id.removeprefix("easy-"))
    while number >= (5 if await anyio.Path("go").exists() else 2):
        await anyio.sleep(0.05)
    return ["up"] * 80
"""


def test_a_run_shows_its_progress_and_then_that_it_was_killed(page, url, runs):
    (runs / "gated.py").write_text(GATED)
    words = ["run", "sokoban", "-n", "8", "--policy", "gated.py:policy", "--out", "live"]
    with subprocess.Popen([sys.executable, "-m", "actors", *words], cwd=runs) as process:
        try:
            page.goto(url)
            row = "tr:has(a:text-is('live'))"
            see(page, "2 of 8 episodes done", row)
            see(page, "2 of 2 episodes scored", row)
            click(page, "live", "link")
            see(page, "running", ".tag")
            page.get_by_role("img", name="Load of the policy stage").wait_for()
            click(page, "no success 2")
            (runs / "go").touch()
            see(page, "5 of 8 episodes done")
            see(page, "no success 5", ":focus")
        finally:
            process.kill()
    see(page, "This run's process is gone")
    see(page, "dead", ".tag")
    see(page, "5 of 8 episodes done")


def test_an_outage_is_shown_for_what_it_is_until_it_ends(page, url, runs, portal):
    is_back, answered = threading.Event(), []

    def answer(body):
        if answered and not is_back.is_set():
            raise Refused(503, "The model is loading")
        answered.append(body)
        return Says("2")

    async def play():
        async with provider(answer) as server:
            policy = ChatPolicy(ChatModel("m", base_url=server.url, retries=0))
            await run_episodes(
                env=await sums(3), policy=policy, limits=Limits(episodes=1), out=runs / "outage"
            )

    playing = portal.start_task_soon(play)
    try:
        page.goto(url)
        click(page, "outage", "link")
        see(page, "outage", "h1")
        see(page, "waiting", ".tag")
        see(page, "The model is loading", ".warning:has-text('Waiting for m')")
        is_back.set()
        see(page, "complete", ".tag")
        assert page.locator(".warning").count() == 0
    finally:
        playing.cancel()


def test_a_page_reconnects_by_itself(page, url):
    page.may_be_offline = True
    page.goto(f"{url}#/run?run=mixed")
    see(page, "60 of 60 episodes", ".found")
    page.context.set_offline(True)
    click(page, "error 12")
    see(page, "Reconnecting", "#connection")
    page.context.set_offline(False)
    see(page, "12 of 60 episodes", ".found")
    assert (page.inner_text("#connection"), len(column(page, "Task"))) == ("", 12)
