import json
import logging
from pathlib import Path

import pytest

from actors import Matcher, Rubric, Score, load_environment, run_episodes
from actors.envs.datasets import self_check
from tests.datasets import test_command as command
from tests.datasets.support import report_of, saved

episodes, scratch, server = command.episodes, command.scratch, command.server

ROWS = [{"question": f"{n}+{n}?", "answer": 2 * n, "topic": "sums"} for n in range(1, 31)]
CHAT = [{"role": "user", "content": "Which?"}]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("row", "args", "warning"),
    [
        ({"question": "Who?", "source_text": "Al ran."}, {}, "'source_text', which may be context"),
        ({"question": "Who?", "context": "Al ran."}, {"input_column": "question"}, "'context', which may"),
        ({"question": "Who?", "context": {"text": "Al ran."}}, {}, "'context', which may be context"),
        ({"question": "Who?", "picks": ["Al", "Bo"], "answer": "B"}, {}, "'picks', which may be options"),
        (
            {"question": "Who?", "choices": ["Al", "Bo"]},
            {"template": "{input}"},
            "'choices', which may be op",
        ),
        ({"messages": CHAT, "choices": ["Al", "Bo"]}, {}, "'choices', which may be options"),
        ({"question": "Who?", "file_name": "al.JPG"}, {}, "'file_name', which may be an image"),
        ({"question": "Who?", "x": {"bytes": b"\xff", "path": None}}, {}, "'x', which may be an image"),
        ({"question": "Who?", "a b": "1.png", "c": "iVBORw0KGgoAAAA"}, {}, "add --image-column 'a b,c'"),
        ({"question": "Who?", "answer": {"name": "Al"}}, {}, "--target-column answer.FIELD"),
        ({"question": {"words": "Who?"}}, {}, "--input-column question.FIELD"),
        ({"question": "Who?", "answer": "Al|Alan"}, {}, "--target-separator '|'"),
        ({"question": "Who?", "choices": ["Al", "Bo"], "answer": ["A", "B"]}, {}, "names several options"),
        (
            {"question": "Who?", "__expected": "equals:Al"},
            {"scorer": Matcher("exact")},
            "replaces the assert",
        ),
    ],
)
async def test_what_may_have_been_misread_is_warned_of(row, args, warning):
    [said] = (await report_of([row], **args)).warnings
    assert warning in said


@pytest.mark.anyio
async def test_a_warning_needs_only_one_row_and_a_sound_file_has_none():
    rows = [row | {"image": None, "problem": row["question"], "solution": "Add."} for row in ROWS]
    assert not (await report_of(rows)).warnings
    assert (await report_of([*rows, rows[0] | {"image": "x"}])).warnings


@pytest.mark.anyio
async def test_a_program_is_warned_through_the_log(caplog):
    env = await load_environment([{"question": "Who?", "hint": "Not Bo."}])
    with caplog.at_level(logging.WARNING, "actors"):
        await run_episodes(env=env, policy=lambda _: "Al")
    assert "event=data_warning" in caplog.text


@pytest.fixture
def scorer_that_misses_six(monkeypatch):
    monkeypatch.setattr(self_check, "score_reply", lambda _, __, task: Score(float(task.target != 6)))


@pytest.mark.anyio
async def test_matchers_are_tried_on_each_rows_own_target():
    report = await report_of(ROWS, Rubric({"a": (Matcher("numeric"), 1), "b": (Matcher("text"), 1)}))
    assert [text[-43:] for label, text in report.lines if label == "scorer"] == [
        "ves 1 to 30 of 30 targets, tried as replies"
    ] * 2


def test_a_target_that_would_not_score_is_reported_by_its_line(episodes, tmp_path, scorer_that_misses_six):
    saved(tmp_path, "q.jsonl", ROWS)
    ran = episodes("check q.jsonl --scorer numeric")
    assert (ran.code, "would not score 1" in ran.out, "q.jsonl, line 3" in ran.err) == (1, True, True)


def test_a_run_starts_by_saying_how_its_file_was_read(episodes, server, tmp_path):
    saved(tmp_path, "q.jsonl", [ROWS[0] | {"[red]\x1b[2J\nwarning": 1}])
    lines = episodes(f"run q.jsonl --scorer numeric --model m --base-url {server.url}").err.splitlines()
    assert lines[:5] == [
        "Reading q.jsonl",
        "  layout   plain columns",
        "  prompt   question",
        "  target   answer",
        r"  unused   topic, [red]\x1b[2J\nwarning (kept as metadata)",
    ]


def test_a_missing_target_lists_the_columns_that_could_be_it(episodes, tmp_path):
    saved(tmp_path, "q.jsonl", [{"question": "Who?", "truth": "Al"}])
    assert "columns are 'truth'" in episodes("run q.jsonl --scorer exact --dry-run").err


@pytest.mark.parametrize("env", ["q.jsonl --scorer numeric --shuffle --system Hi", "sokoban --max-turns 1"])
def test_a_dry_run_shows_the_very_requests_that_a_run_sends_and_calls_nothing(
    episodes, server, tmp_path, env
):
    saved(tmp_path, "q.jsonl", ROWS)
    line = (
        f"run {env} -n 3 --seed 4 --model m --base-url {server.url} --send-seed --stop \\n\\n --out r --json"
    )
    seen = json.loads(episodes(f"{line} --dry-run").out)
    assert (server.bodies, Path("r").exists(), seen["episodes"]) == ([], False, 3)
    episodes(f"{line} --concurrency 1")
    assert [each["request"] for each in seen["first"]] == server.bodies
    assert server.bodies[0]["stop"] == ["\n\n"]


def test_a_dry_run_gives_targets_a_count_and_a_cost_in_the_providers_own_format(episodes, tmp_path):
    saved(tmp_path, "q.jsonl", ROWS)
    line = "run q.jsonl --dry-run -k 2 --model anthropic:m --base-url http://127.0.0.1:9/v1 --stop END"
    out = episodes(f"{line} --max-tokens 1000 --price 0,100").out
    for part in ('"stop_sequences"', "Target: 6\n", "60 episodes of 30 tasks", "Rough cost: 6.0000"):
        assert part in out
    assert '"content": "1+1?"' in episodes("run q.jsonl --dry-run").out


def test_the_seed_is_recorded_with_the_arguments_only_if_it_shuffles(episodes, server, tmp_path):
    saved(tmp_path, "q.jsonl", ROWS)
    saved(tmp_path, "mixed.jsonl", [{"input": "Who?", "target_scores": {"Al": 1, "Bo": 0}}])
    cases = {"q.jsonl": {}, "q.jsonl --shuffle": {"shuffle": True, "seed": 3}, "mixed.jsonl": {"seed": 3}}
    for number, (env, args) in enumerate(cases.items()):
        episodes(f"run {env} -n 1 --seed 3 --model m --base-url {server.url} --out {number}")
        assert json.loads(Path(f"{number}/run.json").read_text())["settings"]["args"] == args
        assert episodes(f"replay {number}").code == 0


def test_a_run_file_finds_its_data_from_its_own_folder(episodes, tmp_path):
    saved(tmp_path, "job/set/a.csv", "1+1?,2\n2+2?,4")
    saved(tmp_path, "job/dev.csv", "3+3?,6")
    saved(
        tmp_path,
        "job/run.toml",
        'env = "set"\nno_header = true\nfew_shot = "dev.csv"\nwhere = ["column_2=4"]',
    )
    [first] = json.loads(episodes("run job/run.toml --dry-run --json").out)["first"]
    assert [message["content"] for message in first["observation"]] == ["3+3?", "6", "2+2?"]


def test_a_dry_run_refuses_a_scorers_sandbox_as_a_run_does(episodes, tmp_path):
    saved(tmp_path, "code.jsonl", [{"prompt": "Write f.", "test_list": ["assert f() == 1"]}])
    line = "run code.jsonl --scorer code --model m --base-url http://127.0.0.1:9/v1"
    line += " --sandbox none --sandbox-image x"
    dry, real = episodes(f"{line} --dry-run"), episodes(line)
    assert (dry.code, real.code) == (2, 2)
    assert dry.err.splitlines()[-1] == real.err.splitlines()[-1]
