"""Reading the run that a question is asked of. Nothing here writes to it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from actors.runs.files import EPISODES, Header, parse_episode, read_header, read_lines, run_directory
from actors.runs.reading import RunResult
from protocol.errors import ConfigError
from protocol.records import Episode

RunLike = RunResult | str | os.PathLike[str]


class Source:
    """A run directory."""

    def __init__(self, run: RunLike) -> None:
        path = run.path if isinstance(run, RunResult) else run
        if path is None:
            raise ConfigError("this run was kept in memory only; play it with out=DIR")
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"a run is a directory or the result of one, not {run!r:.80}")
        self.path = run_directory(Path(os.path.expanduser(path)))  # noqa: PTH111 - Path's may raise.
        self.header: Header = read_header(self.path)
        self.settings = self.header.settings
        self.damaged = 0

    @property
    def reference(self) -> str | None:
        """What loads its environment. None if Python code handed that over ready made."""
        references = (leg.options.get("env") for leg in reversed(self.header.legs))
        return next((reference for reference in references if isinstance(reference, str)), None)

    def episodes(self) -> Iterator[tuple[int, Episode]]:
        """Each with its offset, in the order they finished. Afterwards `damaged` counts the other lines."""
        self.damaged = 0
        for offset, line in read_lines(self.path / EPISODES):
            if episode := parse_episode(line):
                yield offset, episode
            elif line.endswith(b"\n"):  # Without a line end it is still being written.
                self.damaged += 1

    def lineage(self) -> dict[str, Any]:
        return {"run": self.header.id, "source_path": str(self.path.absolute())}

    def refuse_as_output(self, out: str | os.PathLike[str] | None) -> None:
        if out is not None and Path(out).resolve().is_relative_to(self.path.resolve()):
            raise ConfigError(
                f"{self.path} is the source, which is never changed; name a directory outside it"
            )
