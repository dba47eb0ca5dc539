"""`episodes view`."""

import importlib.util
import os
import sys
import threading
import webbrowser
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from actors.cli.http_server import listen, make_server, serve_until_signal
from actors.cli.options import Args, Repeated, parse_scoped_pairs
from actors.cli.options.model import CHAT_POLICY_NAME, ModelOptions, choose_policies
from actors.cli.process import LogLevel, set_up_process
from actors.cli.terminal import ExitCode, echo
from actors.engine.runtime import Runtime, block_on
from actors.envs.built_in import BUILT_IN
from actors.envs.remote.references import ENTRY_FILE
from actors.runs.files import EPISODES, HEADER
from protocol.errors import ConfigError, missing_extra
from protocol.interfaces import Environment, Policy

DEFAULT_DIRECTORY = Path("runs")


def view(
    directory: Path = DEFAULT_DIRECTORY,
    /,
    *,
    port: int = 8002,
    browser: bool = True,
    env: Repeated = None,
    arg: Args = None,
    policy: Repeated = None,
    log_level: LogLevel = "error",
    model: ModelOptions = ModelOptions(),
) -> int:
    """Browse runs and episodes in a web page, and watch or join live games.

    Parameters
    ----------
    directory
        A run, a suite, or a folder of them.
    port
        The port to listen on, at 127.0.0.1. 0 picks a free one.
    browser
        Open the page in a browser.
    env
        An environment of your own, to play it and to see its picture: file.py or module:factory.
    arg
        KEY=VALUE for the first --env, or ENV.KEY=VALUE for any.
    policy
        A policy of your own to offer, as file.py:name.
    log_level
        Log events to stderr.
    """
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn", "websockets"))):
        raise ConfigError(f"{missing_extra('the viewer', 'serve')}. `episodes report RUN` needs none")
    from actors.service.auth import ApiKeys
    from actors.service.caps import Caps
    from actors.service.catalogue import Catalogue
    from actors.service.state import ServiceState
    from actors.service.viewer import local_viewer

    set_up_process(log_level)
    if directory.is_file() and directory.name in (HEADER, EPISODES):
        directory = directory.parent
    if directory != DEFAULT_DIRECTORY and not directory.is_dir():
        raise ConfigError(f"{directory} is not a directory; name a run, or a folder of runs")
    envs = _by_name(env or [])
    envs |= {name: name for name in BUILT_IN if name not in envs}
    args, caps = parse_scoped_pairs(arg, "-a", next(iter(envs))), Caps()
    levels = {"neon": {"level": range(1, 6)}} if envs["neon"] == "neon" and "neon" not in args else {}

    async def main() -> None:
        async with Runtime() as runtime:
            catalogue = Catalogue(envs, args, levels, {}, {}, caps)
            loaded = [await served.load({}) for served in catalogue.environments.values()]
            players = _players_by_game(loaded, policy or [], model)
            state = ServiceState(runtime, ApiKeys([]), catalogue, caps, directory)
            server = make_server(local_viewer(state, lambda each: players[each.name]))

            async def end_matches() -> None:
                state.runs.capacity.closed = True
                state.runs.capacity.cancel_all()

            with listen("127.0.0.1", port, remedy="change --port") as listener:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
                await serve_until_signal(
                    server, listener, lambda: _announce(directory, url, browser), end_matches
                )

    block_on(main)
    return ExitCode.OK


def _by_name(references: Sequence[str]) -> dict[str, str]:
    """Names each environment as the service does, or by its folder if several are called environment.py."""
    from actors.service.catalogue import name_of

    names = [name_of(each) for each in references]
    named: dict[str, str] = {}
    for name, reference in zip(names, references, strict=True):
        if names.count(name) > 1 and Path(reference).name == ENTRY_FILE:
            name = name_of(str(Path(reference).parent))
        if name in named:
            raise ConfigError(f"{named[name]} and {reference} would both be called {name}; rename one")
        named[name] = reference
    return named


def _players_by_game(
    games: Sequence[Environment], own: list[str], model: ModelOptions
) -> dict[str, Mapping[str, Policy]]:
    """--fallback and --guardrails apply to the games that have them, of which there must be one."""
    fallback = (model.fallback or "").casefold()
    with_fallback = [game.name for game in games if fallback in map(str.casefold, game.baselines)]
    players: dict[str, Mapping[str, Policy]] = {}
    for game in games:
        if game.name in players:
            raise ConfigError(f"two environments record their runs as {game.name}; rename one")
        options = model
        if with_fallback and game.name not in with_fallback:
            echo(f"{game.name} has no policy {model.fallback}, so it has no fallback.", to_stderr=True)
            options = replace(options, fallback=None, fallback_if_fatal=False)
        if model.guardrails and game.guard is None and any(each.guard for each in games):
            echo(f"{game.name} has no guardrails, so it is played without.", to_stderr=True)
            options = replace(options, guardrails=False)
        players[game.name] = _players(game, own, options)
    return players


def _players(env: Environment, own: list[str], model: ModelOptions) -> Mapping[str, Policy]:
    with_model = [*env.model_policies, CHAT_POLICY_NAME] if model.model else []
    names = dict.fromkeys(name.casefold() for name in (*env.baselines, *with_model))
    return choose_policies(env, [*names, *own], model)


def _announce(directory: Path, url: str, browser: bool) -> None:
    echo(f"Viewing {directory} at {url}")
    # Without a screen, `webbrowser` would start a text browser in this terminal.
    has_screen = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()
    if browser and has_screen:
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
