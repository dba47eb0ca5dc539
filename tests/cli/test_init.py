import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import records
from tests.conftest import ROOT


@pytest.mark.parametrize("name", ["maze", "sokoban", "my envs/l'été"])
def test_the_printed_commands_run_and_check_the_new_environment(episodes, name):
    run, check, _ = (shlex.split(line)[1:] for line in episodes("init", name).out.splitlines()[1:])
    assert episodes("", *run, "--out", "out").code == 0
    assert [record["reward"] for record in records("out")] == [1] * 40
    assert [line.split()[0] for line in episodes("", *check).out.splitlines()] == ["passed"] * 4


def test_the_new_environment_passes_its_own_test(episodes):
    episodes("init maze")
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "maze"],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert "2 passed" in ran.stdout


def test_init_writes_nothing_if_any_file_exists(episodes):
    Path("maze").mkdir()
    Path("maze/run.toml").write_text("mine")
    ran = episodes("init maze")
    assert (ran.code, "run.toml exists" in ran.err) == (2, True)
    assert [path.read_text() for path in Path("maze").iterdir()] == ["mine"]
    assert "cannot write to game.py" in episodes("init game.py").err


def test_init_needs_a_name(episodes):
    ran = episodes("init")
    assert (ran.code, "episodes init maze" in ran.err) == (2, True)


def test_the_examples_are_written_once_and_the_printed_command_runs(episodes):
    (command,) = (shlex.split(line)[1:] for line in episodes("init --examples").out.splitlines()[1:])
    for name in ("questions.csv", "terminal_tasks/fix-script/tests/test.sh"):
        assert Path("examples", name).read_bytes() == (ROOT / "examples" / name).read_bytes()
    assert episodes("", *command).code == 0
    again = episodes("init --examples")
    assert (again.code, "exists, so nothing was written" in again.err) == (2, True)
    assert episodes("init elsewhere --examples").code == 0
    assert Path("elsewhere/suite.toml").is_file()
