import json
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.heavy


def test_the_wheel_and_the_git_url_each_work_outside_the_checkout(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", ROOT)
    run(sys.executable, "-m", "venv", "venv")
    for source in (*tmp_path.glob("dist/*.whl"), f"git+{ROOT.as_uri()}"):
        run("venv/bin/pip", "install", "--quiet", source)
        assert json.loads(run("venv/bin/episodes", "run", "sokoban", "--json"))["success"]["mean"] == 1
        run("venv/bin/episodes", "init", "--examples")
        run("venv/bin/episodes", "suite", "examples/suite.toml", "--out", "suite")
        run("venv/bin/episodes", "report", "suite", "--out", "suite/report.html")
        for folder in ("examples", "suite"):
            shutil.rmtree(tmp_path / folder)
        run("venv/bin/pip", "uninstall", "--quiet", "--yes", "episode-actors")
