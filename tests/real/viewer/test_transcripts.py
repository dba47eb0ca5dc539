import json
import shutil
from functools import partial

import pytest

from actors import Agent, ChatPolicy, load_environment, run_episodes, with_simulated_user
from tests.agents.support import model_at, user
from tests.conftest import ROOT
from tests.providers import Call, Says, provider
from tests.real.viewer.support import click, is_drawn, is_in_view, report_of, see, texts, whole_transcript
from tests.viewer.support import ARABIC, pictured, sums, tool_says, workshop

pytestmark = pytest.mark.heavy

SCROLLERS = """() => [...document.querySelectorAll('.transcript *')].filter(node =>
    ['auto', 'scroll'].includes(getComputedStyle(node).overflowY)).length"""
TEXT_IS_AT_THE_RIGHT = """node => {
    const range = new Range(), box = node.getBoundingClientRect();
    range.selectNodeContents(node);
    return range.getBoundingClientRect().left > box.left + box.width / 2;
}"""


def test_each_result_is_under_its_call_and_an_error_stands_out(page, url):
    page.goto(f"{url}#/episode?run=workshop&task=count")
    whole_transcript(page)
    assert texts(page, ".tool-call dd")[:4] == ["nut", "gear", "bolt", "washer"]
    assert texts(page, ".tool-call .result")[:4] == [
        "3 nuts",
        "Error: KeyError: 'gear'",
        "5 bolts",
        "8 washers",
    ]
    assert texts(page, ".tool-call.failed dd") == ["gear"]
    assert texts(page, ".tool-call .tag") == ["error"]
    assert all(each.startswith("call_") for each in texts(page, ".call-name .dim"))


def test_a_chat_reads_as_one_column(page, url):
    page.goto(f"{url}#/episode?run=workshop&task=count")
    whole_transcript(page)
    assert texts(page, ".markup strong") == ["add", "add"]
    see(page, "3*4 + 5*6 is not __bold__")
    assert texts(page, ".markup [data-code=keyword]") == ["def", "return"] * 2 + ["for"]
    assert page.locator(".tool-call dd pre").last.text_content() == "for n in range(1):\n    print(n)"
    assert page.evaluate(SCROLLERS) == 0
    click(page, "Show all")
    assert page.locator(".shortened").count() == 0

    assert page.get_by_text("The store knows.").is_hidden()
    page.get_by_text("Reasoning").click()
    see(page, "The store knows.")
    page.get_by_text("2 tools: ").click()
    see(page, "Counts an item in the store.")
    arabic = page.locator(".transcript .text", has_text=ARABIC)
    arabic.scroll_into_view_if_needed()
    assert arabic.evaluate(TEXT_IS_AT_THE_RIGHT)
    see(page, "test_total PASSED", ".verdict")
    page.get_by_label("Raw text").check()
    see(page, "I will **add** them")


def test_a_json_result_keeps_its_lines(page, url, runs, portal):
    portal.call(tool_says, runs / "results", written := json.dumps({"returncode": 0, "output": "a\nb"}))
    page.goto(f"{url}#/episode?run=results&task=a")
    whole_transcript(page)
    assert page.locator(".result dd").all_text_contents() == ["0", "a\nb"]
    page.get_by_label("Raw text").check()
    see(page, written, ".result")


def test_a_huge_line_comes_in_pieces_that_split_no_character(page, url, runs, portal):
    huge = "x " * 49_999 + "y😀" + " x" * 60_000
    portal.call(partial(run_episodes, env=portal.call(sums, 1), policy=lambda turn: huge, out=runs / "huge"))
    page.goto(f"{url}#/episode?run=huge&task=1")
    whole_transcript(page)
    assert len(page.locator("main").text_content()) < 110_000
    page.get_by_text("Show more of 220,001 characters").click()
    for _ in range(2):
        page.locator(".pieces > button").click()
    pieces = page.locator(".pieces > *").all_text_contents()
    assert ("".join(pieces) == huge, pieces[1][0]) == (True, "😀")


def test_a_long_episode_shows_its_start_before_the_rest_has_come(page, url, runs, portal):
    portal.call(workshop, runs / "long", 500)
    held = []
    page.route(
        lambda address: "transcript" in address and "start=0" not in address, lambda route: held.append(route)
    )
    with page.expect_request(lambda request: "transcript" in request.url and "start=0" not in request.url):
        page.goto(f"{url}#/episode?run=long&task=count")
    see(page, "3 nuts")
    assert 0 < page.locator(".step-heading").count() < 50
    page.unroute_all(behavior="ignoreErrors")
    page.goto(f"{url}#/episode?run=long&task=count&step=400")
    whole_transcript(page)
    assert page.locator(".step-heading").count() == 500
    assert is_in_view(page, "[data-step='400']")


def test_an_agents_conversations_commands_and_grading_are_all_there(page, url, runs, portal):
    async def solve(context):
        await context.model.complete([user("Give this a title.")])
        messages = [*context.messages, (asked := await context.model.complete(context.messages)).message]
        [call] = asked.tool_calls
        ran = await context.sandbox.run(call.arguments["command"])
        messages.append({"role": "tool", "tool_call_id": call.id, "content": ran.stdout})
        return await context.model.complete(messages)

    async def play():
        env = await load_environment(f"harbor:{ROOT / 'examples' / 'terminal_tasks' / 'count-errors'}")
        script = Says("A title"), Says(calls=[Call("bash", {"command": "ls /app"})]), Says("Done.")
        async with provider(*script) as server:
            policy = Agent(solve, model=model_at(server))
            await run_episodes(env=env, policy=policy, sandbox="bubblewrap", out=runs / "agent")

    portal.call(play)
    page.goto(f"{url}#/episode?run=agent&task=count-errors")
    see(page, "server.log", ".conversation[open] .tool-call:has-text('ls /app') .result")
    see(page, "Grading output", ".verdict")
    see(page, "count.txt", ".verdict pre")
    assert page.get_by_text("A title", exact=True).is_hidden()
    page.get_by_text("Conversation 1: 1 call to m").click()
    see(page, "Give this a title.")


def test_the_timeline_shows_each_roles_time_and_tokens_and_leads_to_a_step(page, url, runs, portal):
    async def play():
        async with (
            provider(Says("Hello."), Says("More."), Says("###STOP###")) as people,
            provider(Says("Yes.")) as desk,
        ):
            env = with_simulated_user(
                await load_environment([{"persona": "A guest.", "goal": "Book a room."}]), model_at(people)
            )
            await run_episodes(env=env, policy=ChatPolicy(model_at(desk)), out=runs / "roles")

    portal.call(play)
    page.goto(f"{url}#/run?run=roles")
    see(page, "user", ".spend")
    page.locator("td.task a").click()
    whole_transcript(page)
    assert [each for each in texts(page, ".speaker") if "user" in each] == ["simulated user"] * 3
    cells = texts(page, ".spend td")
    assert (cells[:4], cells[6:10]) == (["policy", "2", "20", "4"], ["user", "3", "30", "6"])
    assert {"policy", "environment", "policy requests", "user requests"} <= set(
        texts(page, ".timeline > span")
    )
    page.locator(".track [title^='Step 2']").first.click()
    assert "step=2" in page.url


def test_a_reward_curve_is_drawn_only_if_it_ends_at_the_reward(page, url):
    for address, curves in {
        "run=suite/sums/weak&task=1": 0,
        "run=workshop&task=count": 0,
        "run=mixed&task=t4": 0,
        "run=boxes&task=level-1": 1,
    }.items():
        page.goto(f"{url}#/episode?{address}")
        see(page, address.rpartition("=")[2] + " #0", "h1")
        assert page.get_by_label("Reward by step").count() == curves


def test_a_game_steps_by_keyboard_at_an_address_that_can_be_shared(page, url):
    page.goto(url)
    click(page, "boxes", "link")
    see(page, "1 of 1 episode scored", ".tiles")
    see(page, "100% native", ".tiles")
    click(page, "level-1", "link")
    see(page, "Step 1 of 2")
    boards = []
    for key, step in (("Home", 0), ("ArrowRight", 1), ("End", 2), ("ArrowLeft", 1)):
        page.keyboard.press(key)
        see(page, f"Step {step} of 2")
        assert is_drawn(page)
        boards.append(page.get_attribute("img.picture", "src"))
    assert [boards.index(board) for board in boards] == [0, 1, 2, 1]
    page.locator(".entry").first.click()
    page.keyboard.press("Space")
    see(page, "Step 2 of 2")
    page.reload()
    see(page, "Step 2 of 2")


def test_the_decision_panel_shows_what_a_guardrail_replaced(page, url):
    page.goto(f"{url}#/episode?run=neon&task=task_easy_data_spire_broker&step=2")
    panel = page.locator(".card", has_text="Model's mind")
    panel.get_by_text("Prompt", exact=True).click()
    for part in ("guardrail", " ms", "An ally comes first.", "Raw reply", "Parsed", "Proposed", "system"):
        assert part in panel.text_content()
    assert is_drawn(page)
    click(page, "Transcript", "link")
    see(page, "played instead", ".speaker")


def test_inherited_steps_are_marked(page, url):
    page.goto(f"{url}#/episode?run=branch&task=0")
    see(page, "inherited its first 2 steps")
    see(page, "Who made the 1 new move")
    assert texts(page, ".entry > :nth-child(3)") == ["inherited", "inherited", ""]
    assert "inherited" in page.locator(".card", has_text="Decision").inner_text()


@pytest.mark.parametrize("where", ["viewer", "report"])
def test_stored_images_are_drawn_and_a_link_or_an_svg_is_only_named(page, url, runs, portal, tmp_path, where):
    def widths_after_opening():
        page.goto("about:blank")
        start = (
            f"{report_of(tmp_path, run)}#/episode?run=."
            if where == "report"
            else f"{url}#/episode?run={run.name}"
        )
        page.goto(f"{start}&task=b")
        see(page, "An image, not loaded: http://127.0.0.1:9/far.png", ".transcript")
        return page.locator(".transcript img").evaluate_all(
            "images => Promise.all(images.map(image => image.decode().then(() => image.naturalWidth)))"
        )

    portal.call(partial(pictured, run := runs / f"images-{where}"))
    assert widths_after_opening() == [3, 5]
    see(page, "An image of a kind that is not shown.", ".transcript")
    assert "iVBOR" not in page.locator("main").text_content()
    shutil.rmtree(run / "images")
    assert widths_after_opening() == []
    see(page, "is missing or damaged", ".transcript")
