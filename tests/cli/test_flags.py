"""Rules that the flags of every command follow."""

import json
import re
from pathlib import Path

import pytest

from actors import ConfigError
from actors.cli import COMMANDS, make_app
from actors.cli.options import types_of


def flags_of(command):
    return [each for each in make_app(command)[command].assemble_argument_collection() if not each.children]


def names_of(command):
    return {name for flag in flags_of(command) for name in flag.names if name.startswith("-")}


@pytest.mark.parametrize(
    "command", ["run", "race", "view", "report", "rescore", "replay", "fork", "export", "serve"]
)
def test_no_whole_number_is_rounded(command):
    whole = [flag.name for flag in flags_of(command) if int in types_of(flag)]
    assert whole
    app = make_app(command)
    for name in whole:
        with pytest.raises(ConfigError, match=f"^{name} takes a whole number, not 2.5"):
            app.parse_args([command, name, "2.5"], exit_on_error=False, print_error=False)


def test_a_whole_number_may_have_an_exponent(episodes):
    assert json.loads(episodes("run game.py -n 2e0 --budget-tokens 1.5e6 --json").out)["episodes"] == 2


def test_a_tilde_that_the_shell_left_alone_is_the_home_folder(episodes, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    lines = "run game.py -n 1 --out=~/r", "show ~/r", "report ~/r --out=~/r.html"
    assert [episodes(line).code for line in lines] == [0, 0, 0]
    assert sorted(path.name for path in Path("home").iterdir()) == ["r", "r.html"]


def test_a_flag_has_the_same_short_name_everywhere():
    spellings = {flag.names for command in COMMANDS for flag in flags_of(command) if flag.name[:2] == "--"}
    assert len(spellings) == len({names[0] for names in spellings})


def test_a_race_takes_the_flags_of_a_run():
    assert names_of("run") - names_of("race") == {
        "--workers",
        "--ray",
        "--enough-groups",
        "--dry-run",
        "--reuse",
    }


@pytest.mark.parametrize("line", ["race game.py", "serve", "replay r"])
def test_a_command_that_stays_in_one_process_refuses_workers(episodes, line):
    ran = episodes(line, "--workers", 2)
    assert (ran.code, "--workers" in ran.err) == (2, True)


def test_a_report_hands_its_arguments_to_the_environment(episodes):
    Path("drawn.py").write_text(
        "from actors import Environment\n"
        "def load_environment(mark: str):\n"
        "    return Environment(factory=object, picture=lambda *_: print(mark) or mark)\n"
    )
    episodes("run game.py -n 1 -o r")
    ran = episodes("report r --env drawn.py -a mark=a-drawn-mark")
    assert (ran.code, "a-drawn-mark" in ran.out) == (0, True)


def test_runs_help_opens_with_the_main_flags_on_one_screen(episodes, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    before, _, _ = episodes("run --help").out.partition("─ Model ─")
    assert len(before.splitlines()) <= 28
    assert set(re.findall(r"^│ (--[\w-]+)", before, re.MULTILINE)) == {
        *("--model", "--base-url", "--scorer", "--policy", "--arg"),
        *("--tasks", "--samples", "--out", "--resume", "--dry-run"),
    }


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_lists_every_flag(episodes, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "200")
    assert names_of(command) <= set(episodes(f"{command} --help").out.split())


@pytest.mark.parametrize(
    "line",
    [
        "run game.py --env-timeout",
        "run game.py --sandbox-timeout",
        "run game.py --sandbox-memory",
        "suite s.toml --tasks",
    ],
)
def test_a_value_that_is_too_low_is_refused_by_its_flags_name(episodes, line):
    ran = episodes(line, 0)
    assert (ran.code, f"error: {line.split()[-1]} must be" in ran.err) == (2, True)
