"""What the command, unlike the library, may set for the whole process."""

import logging
import resource
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

import anyio

from actors.cli.terminal import inert
from protocol.errors import ActorsError

LogLevel = Literal["off", "debug", "info", "warning", "error"]
_ENOUGH_FILES = 65_536


class _CurrentStderr(logging.Handler):
    """Looks stderr up for each line, because the live display replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(inert(self.format(record)), file=sys.stderr)


def set_up_process(log_level: LogLevel) -> None:
    logger = logging.getLogger("actors")
    logger.propagate = False
    logger.setLevel(logging.CRITICAL if log_level == "off" else log_level.upper())
    handler = _CurrentStderr()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.handlers = [handler]

    # Each model call in flight is a socket, and the usual soft limit is 256 or 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _ENOUGH_FILES:
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(hard, _ENOUGH_FILES) if hard > 0 else _ENOUGH_FILES, hard)
            )


async def until_signalled(work: Callable[[], Awaitable[None]]) -> int | None:
    """Runs `work`. Ctrl-C or SIGTERM cancels it and is returned; a second one kills the process."""
    received: int | None = None
    failure: ActorsError | None = None

    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:

        async def cancel_on_signal() -> None:
            nonlocal received
            received = await anext(signals)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_signal)
            try:
                await work()
            except ActorsError as error:  # Raised here, it would leave inside an exception group.
                failure = error
            tasks.cancel_scope.cancel()
    if failure is not None:
        raise failure
    return received
