"""Paying only for what changed, and noticing edited code."""

import json
from collections import Counter
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal

from actors import Budget, ChatPolicy, RunStopped, Score, Task, open_run, run_episodes_sync
from actors.envs.datasets.chat import ask
from tests.agents.support import model_at
from tests.cli.conftest import episodes, scratch, start
from tests.providers import Says, provider
from tests.toys import one, walk

__all__ = ["episodes", "scratch", "start"]


@pytest.fixture
def server():
    """It repeats the question, with a number that no other reply has."""

    def repeat(body):
        return Says(f"{body['messages'][-1]['content']} reply{serving.turns}")

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(provider(repeat)) as serving:
        serving.flags = f"--model m --base-url {serving.url}"
        yield serving


def write(name, rows):
    Path(name).write_text(
        "question,answer\n" + "".join(f"{question},{answer}\n" for question, answer in rows)
    )


def counts(run):
    return tuple(open_run(run).summary.reuse.values())


ROWS = [(f"word{number}", f"word{number}") for number in range(60)]


def test_editing_10_of_60_prompts_makes_40_calls(episodes, server):
    write("q.csv", ROWS)
    line = f"run q.csv -k 4 --scorer contains {server.flags}"
    episodes(f"{line} --out a")
    before = {path: path.read_bytes() for path in Path("a").iterdir()}
    write("q.csv", [(f"other{question}", answer) for question, answer in ROWS[:10]] + ROWS[10:])
    assert "--reuse a" in episodes(f"{line} --out a --resume").err
    ran, summary = episodes(f"{line} --out b --reuse a"), open_run("b").summary

    assert (ran.code, server.turns - 240, summary.spend.calls, summary.scored) == (0, 40, 40, 240)
    assert "200 taken over, 0 scored again, 40 played" in ran.out
    assert (counts("b"), summary.reward.mean, summary.warnings) == ((200, 0, 40), 50 / 60, [])
    assert {path: path.read_bytes() for path in Path("a").iterdir()} == before
    assert episodes("export b chats.jsonl").code == episodes("show b 20").code == 0
    assert len(Path("chats.jsonl").read_text().splitlines()) == 240


def test_rows_may_move_and_repeat_and_a_new_target_or_scorer_is_only_scored(episodes, server):
    write("q.csv", [("same", "same"), ("same", "same"), ("b", "b"), ("c", "c")])
    episodes(f"run q.csv --scorer contains {server.flags} --out a")
    write("v2.csv", [("c", "wrong"), ("b", "b"), *[("same", "same")] * 3])
    episodes(f"run v2.csv --scorer contains {server.flags} --out b --reuse a")
    played = open_run("b").episodes
    assert (counts("b"), [each.reward for each in played]) == ((3, 1, 1), [0, 1, 1, 1, 1])
    assert len({each.steps[0].action["content"] for each in played}) == server.turns == 5

    episodes(f"run v2.csv --scorer exact -k 2 {server.flags} --out c --reuse b")
    assert (counts("c"), open_run("c").summary.reward.mean, server.turns) == ((0, 5, 5), 0, 10)


@pytest.mark.parametrize("flag", ["--temperature 0.5", "--system Hi", "--seed 1", "--max-turns 5"])
def test_with_another_setting_nothing_is_taken_over(episodes, server, flag):
    write("q.csv", ROWS[:2])
    episodes(f"run q.csv {server.flags} --out a")
    ran = episodes(f"run q.csv {server.flags} --out b --reuse a {flag}")
    assert (counts("b"), "Nothing is taken over" in ran.out, "Nothing is taken over" in ran.err) == (
        (0, 0, 2),
        True,
        True,
    )


def test_an_environment_that_may_read_the_target_is_played_again_and_so_is_a_failure():
    async def fails_at_2(turn):
        assert turn.task_id != "2" or is_mended
        return 1

    options, is_mended = {"env": walk, "policy": fails_at_2}, False
    run_episodes_sync([Task(name, 1, "old") for name in "123"], **options, out="a")
    is_mended = True
    result = run_episodes_sync(
        [Task("1", 1, "old"), Task("2", 1, "old"), Task("3", 1, "new")], **options, reuse="a"
    )
    assert [each.lineage and each.lineage.kind for each in result.episodes] == ["reuse", None, None]


def test_a_group_is_scored_again_only_if_it_is_not_whole():
    calls = Counter()

    async def score(episode):
        calls["score"] += 1
        return 10

    async def rank(group):
        calls["rank"] += 1
        return [Score(each.reward + len(group)) for each in group]

    options = {"tasks": [Task("1", 1)], "env": walk, "policy": one, "scorer": score, "group_scorer": rank}
    run_episodes_sync(**options, samples=2, out="a")
    same, more = (run_episodes_sync(**options, samples=samples, reuse="a") for samples in (2, 3))
    assert [each.reward for result in (same, more) for each in result.episodes] == [12, 12, 13, 13, 13]
    assert calls == {"score": 3, "rank": 2}


def test_a_resume_goes_on_reusing(server):
    given = [Task(str(number), f"Question {number}.") for number in range(600)]
    options = {"env": ask, "policy": ChatPolicy(model_at(server))}
    run_episodes_sync(given[300:], **options, out="a")
    with pytest.raises(RunStopped):
        run_episodes_sync(given, **options, out="b", reuse="a", budget=Budget(tokens=1))
    summary = run_episodes_sync(given, **options, out="b", resume=True).summary
    assert (counts("b"), summary.spend.calls, server.turns) == ((300, 0, 300), 300, 600)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [("--reuse nowhere", "not a run directory"), ("--reuse a --out a/b", "never changed")],
)
def test_a_bad_source_is_refused(episodes, flags, problem):
    episodes("run game.py -n 1 --out a")
    ran = episodes(f"run game.py -n 1 {flags}")
    assert (ran.code, problem in ran.err) == (2, True), ran.err


@pytest.mark.parametrize("flags", ["--out a --resume", "--out b --reuse a"])
@pytest.mark.parametrize("edited", [None, "game.py", "grading.py", "reused_helper.py"])
def test_edited_source_files_are_warned_of(start, flags, edited):
    Path("reused_helper.py").write_text("VALUE = 1\n")
    Path("grading.py").write_text("from reused_helper import VALUE\ndef score(episode):\n    return VALUE\n")
    line = "run game.py -n 2 --scorer grading.py:score --json"
    start(f"{line} --out a").communicate()
    if edited:
        Path(edited).write_text(Path(edited).read_text() + "# Edited.\n")
    warnings = json.loads(start(f"{line} {flags}").communicate()[0])["warnings"]
    assert [each.split()[:2] for each in warnings] == [[edited, "changed"]] * bool(edited)
    if "--reuse" in flags:
        assert counts("b") == ((2, 0, 0) if edited in (None, "game.py") else (0, 2, 0))
        assert json.loads(start(f"{line} --out c --reuse b").communicate()[0])["warnings"] == warnings


TOOLS = """
from actors import Task, tool_environment
async def act(turn):
    return "Done."
def load_environment(db="old"):
    def look() -> str:
        return db
    return tool_environment([look], tasks=[Task("1", "Look.")])
"""


@pytest.mark.parametrize(
    ("flags", "taken"),
    [("--policy v1.py:act", 1), ("--policy v2.py:act", 0), ("--policy v1.py:act -a db=new", 0)],
)
def test_a_namesake_in_another_file_or_another_argument_is_played_again(episodes, flags, taken):
    for name in ("v1.py", "v2.py"):
        Path(name).write_text(TOOLS)
    episodes("run v1.py --policy v1.py:act -a db=old --out a")
    episodes(f"run v1.py {flags} {'' if 'db=' in flags else '-a db=old'} --out b --reuse a")
    assert counts("b") == (taken, 0, 1 - taken)


def test_another_address_or_a_source_that_is_gone_is_warned_of(episodes, server):
    write("q.csv", ROWS[:2])
    episodes(f"run q.csv {server.flags} --out a")
    line = f"run q.csv {server.flags.replace('127.0.0.1', 'localhost')} --out b"
    assert "at another address" in episodes(f"{line} --reuse a").out
    Path("a").rename("moved")
    assert "is gone" in episodes(f"{line} --resume").err


def test_a_simulated_users_episode_is_played_again_for_a_new_system_message(episodes, server):
    line = f"run q.jsonl {server.flags} --user-model u --user-base-url {server.url} --user-turns 1"
    for system, flags in (("Old.", "--out a"), ("Old.", "--out b --reuse a"), ("New.", "--out c --reuse a")):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Goal."}]
        Path("q.jsonl").write_text(json.dumps({"messages": messages}))
        episodes(f"{line} {flags}")
    assert (counts("b"), counts("c")) == ((1, 0, 0), (0, 0, 1))


def test_two_tasks_that_had_one_position_in_different_legs_are_not_confused():
    async def echo(turn):
        assert turn.task_id != "new" or is_mended
        return turn.initial[0]["content"]

    options, is_mended = {"env": ask, "policy": echo}, False
    both = [Task("new", "New."), Task("old", "Old.")]
    run_episodes_sync(both[1:], **options, out="a")
    run_episodes_sync(both, **options, out="a", resume=True)
    is_mended = True
    result = run_episodes_sync(both, **options, reuse="a")
    assert [each.steps[0].action for each in result.episodes] == ["New.", "Old."]
    assert tuple(result.summary.reuse.values()) == (1, 0, 1)
