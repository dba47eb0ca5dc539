"""Text that tries to be markup, in every field that a model, a task or a run's author can fill."""

import json
from dataclasses import replace
from urllib.parse import urlencode

import pytest

from actors import (
    ChatPolicy,
    Decision,
    Environment,
    InvalidAction,
    Price,
    Prompt,
    Score,
    Step,
    Task,
    Tool,
    run_episodes,
    run_suite,
    tool_environment,
)
from actors.runs.files import read_header
from protocol.json_data import dumps
from tests.agents.support import PROGRAM, model_at, run
from tests.providers import Call, Says, provider
from tests.real.viewer.support import click, report_of, see, service, texts, whole_transcript
from tests.viewer.support import HOSTILE, HOSTILE_MARKDOWN

pytestmark = pytest.mark.heavy

FIELDS = {HOSTILE: HOSTILE, "__proto__": HOSTILE, "constructor": {"onclick": HOSTILE}}
TASKS = [Task(name, HOSTILE_MARKDOWN, FIELDS, FIELDS) for name in (HOSTILE, "__proto__", "fails")]


class Game:
    def __init__(self, task):
        self.task = task

    async def reset(self):
        return FIELDS

    async def step(self, action):
        if self.task.id == "fails":
            raise RuntimeError(HOSTILE)
        if action == "refused":
            raise InvalidAction(HOSTILE)
        return Step(FIELDS, 1, terminated=True, info=FIELDS | {"reason": HOSTILE})


async def player(turn):
    said = [{"role": HOSTILE, "content": HOSTILE_MARKDOWN}]
    return Decision(
        FIELDS if turn.history else "refused", notes=[HOSTILE], prompt=said, reply=said[0], parsed=FIELDS
    )


GAME = Environment(
    factory=Game,
    tasks=TASKS,
    name=HOSTILE,
    args=FIELDS,
    prompt=Prompt(system=HOSTILE, show=lambda seen: HOSTILE),
    baselines={HOSTILE.casefold(): player},
    picture=lambda observation, info, task: HOSTILE,
)


@pytest.fixture(scope="module")
def hostile(runs, portal):
    async def echo(arguments):
        raise RuntimeError(HOSTILE)

    def scorer(episode):
        has_won = next(episode.model_calls()).model == "a"
        return Score(has_won, has_won, {HOSTILE: 1}, HOSTILE_MARKDOWN)

    def answer(body):
        calls = (
            [] if len(body["messages"]) > 2 else [Call("echo", FIELDS, id=HOSTILE), Call(HOSTILE, HOSTILE)]
        )
        return Says(HOSTILE_MARKDOWN, reasoning=HOSTILE_MARKDOWN, calls=calls)

    async def play():
        tool = Tool(name="echo", description=HOSTILE, parameters=FIELDS, call=echo)
        chat = replace(tool_environment([tool], tasks=TASKS, scorer=scorer, system=HOSTILE), name=HOSTILE)
        async with provider(answer) as server:
            policies = {f"{name} {HOSTILE}": ChatPolicy(model_at(server, name)) for name in "ab"}
            prices = {name: Price(1, 1) for name in "ab"}
            await run_suite({HOSTILE: chat}, policies, by=HOSTILE, prices=prices, out=runs / "hostile")
        async with provider(Says(HOSTILE, reasoning=HOSTILE)) as server:
            await run([*PROGRAM, "chat", HOSTILE, "2"], model_at(server), out=runs / "hostile-program")
        await run_episodes(env=GAME, policy=player, out=runs / "hostile-game")
        header = read_header(runs / "hostile-game")
        header.settings["feed"] = True  # No real feed has such reasons, but a file from elsewhere may.
        (runs / "hostile-game" / "run.json").write_bytes(dumps(header))
        line = {"version": 0, "time": 0, "dropped": {HOSTILE: 1, "__proto__": 1}}
        (runs / "hostile-game" / "feed.jsonl").write_text(json.dumps(line) + "\n")

    portal.call(play)


def assert_only_text(page):
    see(page, HOSTILE)
    page.locator("details").evaluate_all("folds => folds.forEach(fold => { fold.open = true; })")
    assert (
        page.locator("main :is(script, img, iframe, [onerror], [onclick]), main b:text-is('bold')").count()
        == 0
    )
    assert page.locator("main a[href]:not([href^='#/'])").count() == 0


@pytest.mark.parametrize("where", ["viewer", "report"])
def test_a_suite_its_comparison_and_its_chats_show_it_as_text(page, url, runs, hostile, tmp_path, where):
    page.goto(report_of(tmp_path, runs / "hostile") if where == "report" else f"{url}#/suite?suite=hostile")
    page.locator(".point-label").first.wait_for()
    assert_only_text(page)
    click(page, "Compare with the highest", "link")
    page.get_by_label("Break down by").select_option(HOSTILE)
    see(page, "over groups")
    assert_only_text(page)
    click(page, "__proto__", "link")
    whole_transcript(page)
    assert_only_text(page)
    see(page, "![a](http://127.0.0.1:9/a.png) [b](javascript:window.hacked=1)", ".markup")

    page.locator(".run-name a").first.click()
    page.locator(".reading .transcript[data-whole]").wait_for()
    assert_only_text(page)
    page.keyboard.press("Escape")
    page.get_by_label("Break down by").select_option("__proto__")
    see(page, "over groups")
    page.locator(".column-choice button", has_text="constructor").click()
    see(page, "onclick", "td[data-label=constructor]")
    page.get_by_label("search").fill("no such words")
    see(page, "0 of 3 episodes", ".found")
    page.get_by_label("search").fill("<SCRIPT>")
    see(page, "3 of 3 episodes", ".found")
    assert_only_text(page)
    assert where == "viewer" or not any(each.startswith("http") for each in page.fetched)


@pytest.mark.parametrize("where", ["viewer", "report"])
def test_a_game_its_failures_and_a_feed_show_it_as_text(page, url, runs, hostile, tmp_path, where):
    start, name = (
        (report_of(tmp_path, runs / "hostile-game"), ".") if where == "report" else (url, "hostile-game")
    )
    for address, params, text in (
        ("run", {}, "RuntimeError in env"),
        ("episode", {"task": HOSTILE, "step": 2}, "Step 2 of 2"),
        ("episode", {"task": HOSTILE, "view": "transcript"}, "Unusable"),
        ("episode", {"task": "fails"}, "Traceback"),
        ("run", {"cause": HOSTILE, "outcome": HOSTILE, "columns": HOSTILE}, "0 of 3 episodes"),
        *[("runs", {}, "hostile-game")] * (where == "viewer"),
    ):
        page.goto(f"{start}#/{address}?{urlencode({'run': name, **params})}")
        see(page, text)
        assert_only_text(page)


@pytest.mark.parametrize("where", ["viewer", "report"])
def test_an_agents_conversations_and_its_programs_output_show_it_as_text(
    page, url, runs, hostile, tmp_path, where
):
    run = runs / "hostile-program"
    start = (
        f"{report_of(tmp_path, run)}#/episode?run=."
        if where == "report"
        else f"{url}#/episode?run={run.name}"
    )
    page.goto(f"{start}&task=0")
    see(page, "Conversation 1: 2 calls to m")
    assert texts(page, ".conversation .message > .text") == [HOSTILE, HOSTILE, "Go on.", HOSTILE]
    page.get_by_text("In step 1, the program exited with status 0").click()
    see(page, HOSTILE, ".program")
    assert_only_text(page)


def test_a_match_shows_it_as_text(page, portal):
    with service(portal, page, {"game": replace(GAME, args={})}) as address:
        page.goto(f"{address}#/race?pause=0")
        click(page, "Start")
        see(page, "It is your turn")
        assert_only_text(page)
        page.get_by_label("Your move").fill(HOSTILE)
        page.keyboard.press("Enter")
        see(page, "Result")
        assert_only_text(page)
