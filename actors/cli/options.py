"""What the flags of every command have in common."""

import os.path
from pathlib import Path
from typing import Annotated, Any, get_args

from cyclopts import Argument, ArgumentCollection, Parameter, Token

from protocol.errors import ConfigError

Switch = Annotated[bool, Parameter(negative="", show_default=False)]
Repeated = Annotated[list[str] | None, Parameter(negative="")]
Args = Annotated[list[str] | None, Parameter(name=["--arg", "-a"], negative="")]
Tasks = Annotated[int | None, Parameter(name=["--tasks", "-n"])]
Samples = Annotated[int, Parameter(name=["--samples", "-k"])]
Out = Annotated[Path | None, Parameter(name=["--out", "-o"])]


def tidy_words(_app: object, _commands: object, arguments: ArgumentCollection) -> None:
    """Runs before cyclopts converts the words, as it would round 2.5 and keep the ~ of --out=~/x."""
    for flag in arguments:
        if int in types_of(flag):
            for token in flag.tokens:
                _refuse_fraction(token)
        elif Path in types_of(flag):
            # Not Path's own, which raises for an unknown user.
            flag.tokens[:] = [t.evolve(value=os.path.expanduser(t.value)) for t in flag.tokens]  # noqa: PTH111


def types_of(flag: Argument) -> tuple[Any, ...]:
    return flag.hint, *get_args(flag.hint)


def _refuse_fraction(token: Token) -> None:
    try:
        number = float(token.value)
    except ValueError:
        return  # It is either 0x10 or the like, or cyclopts refuses it.
    if not number.is_integer():
        where = "" if token.source == "cli" else f"{token.source}: "
        raise ConfigError(f"{where}{token.keyword} takes a whole number, not {token.value:.80}")


def history_window(history: str) -> int | None:
    """--history as `ChatPolicy` takes it."""
    if history.isdecimal():
        return int(history)
    if history.lower() not in ("all", "none"):
        raise ConfigError(f"--history is all, none or a number of turns, not {history!r}")
    return None if history.lower() == "all" else 0
