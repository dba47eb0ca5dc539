import json
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal

from tests.cli.conftest import records
from tests.conftest import ROOT
from tests.standin import completion, refusal, stand_in

COUNTDOWN = ROOT / "examples" / "countdown.py"


@contextmanager
def model_server(*script):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(stand_in(*script)) as server:
        yield server


def test_a_run_is_recorded_and_summarised_in_plain_lines(episodes):
    ran = episodes("run sokoban -n 3 -k 2")
    [directory] = Path("runs").iterdir()
    assert ran.code == 0
    assert "6: 6 scored" in ran.out
    assert str(directory) in ran.out
    assert "\x1b" not in ran.out + ran.err
    assert [record["success"] for record in records(directory)] == [True] * 6


def test_runs_of_the_same_second_get_directories_of_their_own(episodes, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    assert [episodes("run game.py -n 1").code for _ in range(2)] == [0, 0]
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize("verb", ["run", "check"])
def test_json_is_alone_on_stdout_whatever_the_environment_prints(episodes, verb):
    with Path("game.py").open("a") as file:
        file.write("print('from Python'); os.system('echo from a child')")
    ran = episodes(f"{verb} game.py --json")
    assert json.loads(ran.out)
    assert "from Python" in ran.err
    assert "from a child" in ran.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run", "ENV"),
        ("rn sokoban", 'Did you mean "run"'),
        ("run sokoban -n x", "-n"),
        ("run sokoban -n 0", "from 1 up"),
        ("run sokoban --\x1b[31m[bold]", r"\x1b[31m[bold]"),
        ("run sokobn", "name one of sokoban"),
        ("run game", "write game.py"),
        ("run sokoban -a levels", "KEY=VALUE"),
        ("run sokoban -a level=x", "it takes difficulty, levels"),
        ("run sokoban -a levels=absent.txt", "absent.txt"),
        ("run sokoban --policy best", "choose one of solver"),
        ("run sokoban --policy game.py:Game", "name a function or an instance"),
        ("run sokoban --policy game.py", "FILE.py:FUNCTION"),
        ("run sokoban --resume", "add --out"),
        ("run sokoban --concurrency 0", "--concurrency must be a whole number from 1 up"),
        ("run sokoban --temperature 1", "add --model"),
        ("run sokoban --model m", "--base-url"),
        ("run sokoban --model m --base-url http://127.0.0.1:1/v1 --policy solver", "keep one"),
        ("run sokoban --model m --history some", "all, none or a number"),
        ("run sokoban --out game.py", "is a file"),
        ("show absent", "not a run directory"),
        ("check absent.py", "there is no file absent.py"),
    ],
)
def test_bad_input_is_explained_before_anything_is_written(episodes, line, message):
    ran = episodes(line)
    assert (ran.code, ran.out) == (2, "")
    assert ran.err.startswith("error: ")
    assert message in ran.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "flag",
    [
        *("-k", "--max-turns", "--max-invalid", "--retries", "--enough-groups", "--max-failures"),
        *("--max-tokens", "--temperature", "--request-timeout", "--silence-timeout", "--request-retries"),
    ],
)
def test_a_number_out_of_range_is_refused_by_its_flags_name(episodes, flag):
    ran = episodes(f"run sokoban --model m --base-url http://127.0.0.1:9/v1 {flag} -1")
    assert (ran.code, f"({flag}) must be" in ran.err) == (2, True), ran.err


def test_failures_exit_with_1_and_the_printed_commands_show_and_redo_them(episodes):
    ran = episodes("run game.py -n 3 -a trouble=raise --out r")
    show, redo = (shlex.split(line)[1:] for line in ran.err.splitlines() if line.startswith("  "))
    assert ran.code == 1
    assert "raise RuntimeError(self.text)" in episodes("", *show).out
    Path("trouble").unlink()
    assert episodes("", *redo).code == 0
    assert [record["reward"] for record in records("r")] == [1.0] * 3


def test_too_many_failures_exit_with_3(episodes):
    ran = episodes("run game.py -a trouble=raise --max-failures 1")
    assert ran.code == 3
    assert "max_failures" in ran.err


def test_an_existing_directory_is_never_overwritten(episodes):
    episodes("run game.py -n 2 --out r")
    Path("mine").mkdir()
    Path("mine/episodes.jsonl").write_text("precious")
    before = {path: path.read_bytes() for path in Path().glob("*/*")}
    for flags in ("--out r", "--out mine", "--out mine --resume"):
        assert episodes(f"run game.py {flags}").code == 2
    assert {path: path.read_bytes() for path in Path().glob("*/*")} == before


def test_resume_names_changed_settings_and_extends_a_run(episodes):
    assert "from the beginning" in episodes("run game.py -n 2 -a text=a --out r --resume").err
    changed = episodes("run game.py -a text=b --seed 7 --out r --resume")
    assert changed.code == 2
    assert "args.text was a and is now b" in changed.err
    assert "seed was 0 and is now 7" in changed.err
    assert "after 2 episodes" in episodes("run game.py -n 3 -a text=a --out r --resume").err
    assert sorted(record["task_id"] for record in records("r")) == ["0", "1", "2"]


def test_an_environment_and_a_policy_from_one_file_share_one_import(episodes):
    with Path("game.py").open("a") as file:
        file.write("print('imported')")
    ran = episodes("run game.py --policy game.py:play -n 1")
    assert (ran.code, ran.out.count("imported")) == (0, 1)


def test_a_model_plays_with_the_given_flags(episodes, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sesame-sesame")
    with model_server(completion(tool="act", arguments={"take": 1})) as server:
        flags = f"--model m --base-url {server.url} --api-key-env MY_KEY --temperature 0.5 --param top_p=0.9"
        ran = episodes(f"run -n 2 --json --out r {flags}", COUNTDOWN)
    summary = json.loads(ran.out)
    assert (ran.code, summary["success"]["mean"], summary["spend"]["calls"]) == (0, 1, 3)
    assert {(body["temperature"], body["top_p"]) for body in server.bodies} == {(0.5, 0.9)}
    assert server.requests[0].headers["Authorization"] == "Bearer sesame-sesame"
    assert "sesame" not in ran.out + ran.err + Path("r/run.json").read_text()
    transcript = episodes("show r pile-2").out
    assert "The pile has 2." in transcript
    assert "act(" in transcript


def test_a_refused_key_stops_the_run_with_3(episodes):
    with model_server(refusal(401, "bad key")) as server:
        ran = episodes(f"run --model m --base-url {server.url} --concurrency 1", COUNTDOWN)
    assert (ran.code, len(server.bodies)) == (3, 1)
    assert "401" in ran.err
    assert "--resume --retry-failed" in ran.err


def test_the_example_runs_as_a_script_and_passes_its_check(episodes):
    script = subprocess.run([sys.executable, COUNTDOWN], capture_output=True, text=True, check=True)
    assert "80: 80 scored" in script.stdout
    assert json.loads(episodes("run --json -a largest=30", COUNTDOWN).out)["success"]["count"] == 30
    assert {finding["outcome"] for finding in json.loads(episodes("check --json", COUNTDOWN).out)} == {
        "passed"
    }


@pytest.mark.parametrize("name", ["hard.txt", "medium-valid.txt", "unfiltered-test.txt"])
def test_the_solver_wins_every_boxoban_level(episodes, conformance, name):
    levels = conformance / "sokoban" / "boxoban" / name
    ran = episodes("run sokoban --policy solver --json -a", f"levels={levels}")
    success = json.loads(ran.out)["success"]
    assert (ran.code, success["count"], success["mean"]) == (0, 100, 1)


def test_check_exits_with_1_for_a_fault(episodes):
    ran = episodes("check game.py -a trouble=raise")
    assert ran.code == 1
    assert "game.py" in ran.out
    assert "passed" not in ran.out
