"""The chats that every contender plays. The peers' venvs import this too, so it needs no other package."""

from typing import NamedTuple

TURNS = 8
USER = ("The environment has looked at your move, and here is what it has to tell you. " * 3)[:200]
REPLY = ("I have thought about it, and this is the move that I would like to make next. " * 3)[:200]
CHUNKS = [f" {number}" for number in range(500)]
_FUNCTION = '''def read_settings(path, defaults=None):
    """Returns the file's settings, over the defaults."""
    settings = dict(defaults or {})
    for number, line in enumerate(open(path, encoding="utf-8"), 1):
        name, found, value = line.partition("=")
        if not found:
            raise ValueError(f"line {number} has no value: {line!r}")
        settings[name.strip()] = value.strip().strip('"')
    return settings


'''
CODE = (_FUNCTION * 20)[:6_700]


class Workload(NamedTuple):
    turns: int
    text: str
    reply: str = REPLY
    streams: bool = False

    def message(self, turn: int) -> str:
        """What the model is told on a turn. It is a new string each time, as an environment's output is."""
        return f"{turn:03}{self.text[3:]}"

    @property
    def least_bytes(self) -> int:
        """What the server gets of an episode whose every request holds its whole history."""
        return len(self.text) * self.turns * (self.turns + 1) // 2


WORKLOADS = {
    "short": Workload(TURNS, USER),
    "long": Workload(60, CODE),
    "streamed": Workload(TURNS, USER, "".join(CHUNKS), streams=True),
}
