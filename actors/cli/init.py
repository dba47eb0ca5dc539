"""`episodes init`."""

import os.path
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from actors.cli.options import Switch
from actors.cli.terminal import command_line, echo
from actors.paths import expanded
from protocol.errors import ConfigError

_ENVIRONMENT = '''\
"""Guess a hidden number from hints. Replace the rules with your own, and keep the methods."""

from random import Random

from actors import Environment, InvalidAction, Prompt, Step, Task, Turn


class Game:
    """Each episode gets its own instance, so keep all state on self."""

    def __init__(self, task: Task) -> None:
        self.low, self.high = 1, task.input
        self.secret = Random(task.seed).randint(self.low, self.high)
        self.guesses_left = self.high.bit_length()

    async def reset(self) -> dict[str, int]:
        return self.observe()

    async def step(self, guess: int) -> Step[dict[str, int]]:
        if type(guess) is not int or not self.low <= guess <= self.high:
            raise InvalidAction(f"guess a whole number from {self.low} to {self.high}")
        self.guesses_left -= 1
        if guess < self.secret:
            self.low = guess + 1
        elif guess > self.secret:
            self.high = guess - 1
        won = guess == self.secret
        over = won or not self.guesses_left
        return Step(self.observe(), reward=float(won), terminated=over, info={"success": won})

    def observe(self) -> dict[str, int]:
        return {"low": self.low, "high": self.high, "guesses_left": self.guesses_left}


async def halve(turn: Turn) -> int:
    return (turn.observation["low"] + turn.observation["high"]) // 2


async def random(turn: Turn) -> int:
    return turn.rng.randint(turn.observation["low"], turn.observation["high"])


# How the game is shown to a model, and how the model's tool call becomes an action.
PROMPT = Prompt(
    system="Find the hidden number before your guesses run out.",
    show=lambda seen: "It is from {low} to {high}. Guesses left: {guesses_left}.".format(**seen),
    schema={"type": "object", "properties": {"guess": {"type": "integer"}}, "required": ["guess"]},
    read=lambda arguments: arguments["guess"],
)


def load_environment(largest: int = 100, games: int = 20) -> Environment:
    """Builds the environment. `-a KEY=VALUE` sets these parameters."""
    return Environment(
        factory=Game,
        tasks=[Task(id=f"game-{number}", input=largest) for number in range(games)],
        prompt=PROMPT,
        baselines={"halve": halve, "random": random},
    )
'''

_TEST = """\
import asyncio
from pathlib import Path

from actors import check_environment, load_environment, run_episodes_sync

ENV = asyncio.run(load_environment(Path(__file__).parent))


def test_halving_always_wins():
    summary = run_episodes_sync(env=ENV, policy="halve").summary
    assert not summary.failed
    assert summary.success.mean == 1


def test_it_keeps_the_contract_and_is_deterministic():
    for finding in asyncio.run(check_environment(ENV)):
        assert finding.outcome == "passed", finding.detail
"""

_RUN_FILE = """\
# The keys are the flags of `episodes run`, and a flag on the command line wins.
env = "environment.py"
samples = 2
# model = "my-model"
# base_url = "http://127.0.0.1:8000/v1"

[arg]
largest = 100
"""


def init(name: str | None = None, /, *, examples: Switch = False) -> None:
    """Write a working environment, its test and a run file into a folder. Nothing is overwritten.

    Parameters
    ----------
    name
        The folder, which is created if it does not exist.
    examples
        Write the examples that the docs use instead, by default into examples/.
    """
    if examples:
        _copy_examples(expanded(name or "examples"))
        return
    if name is None or not name.strip():
        raise ConfigError("the environment needs a name; try `episodes init maze`")
    folder = expanded(name)
    # The test is named after the folder, because pytest refuses two test files with the same name.
    test = f"test_{re.sub(r'[^0-9A-Za-z]+', '_', folder.resolve().name)}.py"
    files = {folder / "environment.py": _ENVIRONMENT, folder / test: _TEST, folder / "run.toml": _RUN_FILE}
    _write_new(folder, {path: text.encode() for path, text in files.items()})

    place = os.path.join(".", folder)  # noqa: PTH118 - the ./ keeps it from being taken for a built-in.
    echo(f"Wrote {', '.join(map(str, files))}. Next:")
    echo(f"  {command_line('run', f'{place}/run.toml')}")
    echo(f"  {command_line('check', place)}")
    echo(f"  pytest {shlex.quote(place)}")


def _copy_examples(folder: Path) -> None:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, and a checkout beside it.
    source = package / "examples" if (package / "examples").is_dir() else package.with_name("examples")
    found = (path for path in source.rglob("*") if path.is_file() and path.suffix != ".pyc")
    _write_new(folder, {folder / path.relative_to(source): path.read_bytes() for path in sorted(found)})
    echo(f"Wrote the examples to {folder}. Next:")
    echo(f"  {command_line('suite', str(folder / 'suite.toml'))}")


def _write_new(folder: Path, files: Mapping[Path, bytes]) -> None:
    """Writes nothing if any of the files exists."""
    if taken := next(filter(os.path.lexists, files), None):
        raise ConfigError(f"{taken} exists, so nothing was written; choose another name")
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}; choose another name") from None
