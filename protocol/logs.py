"""Log events. They go through the host's structlog set-up if it has one, and otherwise to `logging`."""

import logging
import re
import sys
from typing import Any

from protocol.plain import dumps
from protocol.site import Site

_BARE = re.compile(r"[\w.#:/+-]+")
_standard = logging.getLogger("actors")


def log(level: int, event: str, site: Site | None = None, *, logger: str = "actors", **fields: Any) -> None:
    # Unconfigured structlog prints every level to stdout, which a library must not cause.
    structlog = sys.modules.get("structlog")
    configured = getattr(structlog, "is_configured", bool)()
    standard = _standard if logger == "actors" else logging.getLogger(logger)
    if not configured and not standard.isEnabledFor(level):
        return
    if site is not None:
        fields = {"run": site.run, "episode": site.episode, "stage": site.stage, **fields}
    if structlog is not None and configured:
        getattr(structlog.get_logger(logger), logging.getLevelName(level).lower())(event, **fields)
    else:
        # Not structlog's renderer: importing it takes a descriptor, and the event may be that none is left.
        pairs = (f"{name}={_quoted(str(value))}" for name, value in {"event": event, **fields}.items())
        standard.log(level, " ".join(pairs))


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else dumps(text).decode()
