"""Log events. They go through the host's structlog set-up if it has one, and otherwise to `logging`."""

import logging
import sys
from typing import Any

from protocol.site import Site

_standard = logging.getLogger("actors")


def log(level: int, event: str, site: Site | None = None, **fields: Any) -> None:
    # Unconfigured structlog prints every level to stdout, which a library must not cause.
    configured = "structlog" in sys.modules and sys.modules["structlog"].is_configured()
    if not configured and not _standard.isEnabledFor(level):
        return

    import structlog

    if configured:
        logger = structlog.get_logger("actors")
    else:
        logger = structlog.wrap_logger(_standard, [structlog.processors.LogfmtRenderer(key_order=["event"])])
    if site is not None:
        fields = {"run": site.run, "episode": site.episode, "stage": site.stage, **fields}
    getattr(logger, logging.getLevelName(level).lower())(event, **fields)
