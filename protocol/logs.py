"""Log events, all of which go through structlog.

If the host program has configured structlog, events take its processors and its output. Otherwise they are
rendered as `key=value` pairs and handed to the standard `actors` logger, because unconfigured structlog
prints every level to stdout, which a library must not cause. Neither way changes any global setting.
"""

import functools
import logging
import re
from typing import Any

import structlog
from structlog.typing import EventDict

from protocol.context import EpisodeContext
from protocol.json_data import dumps

WATCH_LOG = "actors.watch"
"""The logger for the warnings that the command prints even without --log-level."""
LOADING_LOG = "actors.loading"
"""The logger for warnings about what is being loaded, which the command always shows."""

_NEEDS_NO_QUOTES = re.compile(r"[\w.#:/+-]+")


def log(
    level: int, event: str, context: EpisodeContext | None = None, *, logger: str = "actors", **fields: Any
) -> None:
    """Logs `event` with `fields`. Given a `context`, it adds the run, the episode and the stage."""
    if structlog.is_configured():
        bound = structlog.get_logger(logger)
    elif not (bound := _to_standard_logger(logger)).isEnabledFor(level):
        return
    if context is not None:
        fields = {"run": context.run, "episode": context.episode, "stage": context.stage, **fields}
    getattr(bound, logging.getLevelName(level).lower())(event, **fields)


@functools.cache
def _to_standard_logger(name: str) -> structlog.stdlib.BoundLogger:
    return structlog.stdlib.BoundLogger(logging.getLogger(name), [_render], {})


def _render(_logger: object, _level: str, fields: EventDict) -> str:
    """Quotes values as JSON. structlog's logfmt renderer would let a model's control characters through."""
    texts = {name: str(value) for name, value in {"event": fields["event"], **fields}.items()}
    return " ".join(
        f"{name}={text if _NEEDS_NO_QUOTES.fullmatch(text) else dumps(text).decode()}"
        for name, text in texts.items()
    )
