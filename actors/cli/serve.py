"""`episodes serve`."""

import re
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any

from actors.cli.http_server import listen, make_server, serve_until_signal
from actors.cli.options import Args, Repeated, parse_scoped_pairs, parse_untyped_pairs
from actors.cli.options.agent import find_agent
from actors.cli.options.model import import_policy
from actors.cli.options.run import BudgetOptions, LimitOptions
from actors.cli.process import LogLevel, set_up_process
from actors.cli.terminal import ExitCode, echo
from actors.engine.runtime import Runtime, block_on
from actors.envs.arguments import CliValue
from actors.service import create_service
from actors.usercode.importing import names_code
from actors.usercode.plugins import plugin_reference
from protocol.errors import ConfigError
from protocol.interfaces import Policy


def serve(
    *envs: str,
    host: str = "127.0.0.1",
    port: int = 8001,
    runs: Path = Path("runs"),
    arg: Args = None,
    allow: Repeated = None,
    policy: Repeated = None,
    agent: Repeated = None,
    agent_command: Repeated = None,
    provider: Repeated = None,
    provider_key_env: Repeated = None,
    cors_origin: Repeated = None,
    cap: Repeated = None,
    price: Repeated = None,
    log_level: LogLevel = "warning",
    limits: LimitOptions = LimitOptions(),
) -> int:
    """Serve rollouts, runs and interactive environments over HTTP, and to OpenEnv's client.

    Callers need the key in ENVIRONMENT_API_KEY. Without one, a key is made and printed once.

    Parameters
    ----------
    envs
        Names from `episodes list`, file.py or module:factory. By default sokoban.
    host
        The address to listen on.
    port
        The port to listen on. 0 picks a free one.
    runs
        Where submitted runs are kept.
    arg
        KEY=VALUE that is fixed for the first environment, or ENV.KEY=VALUE for another.
    allow
        Values that a request may choose: KEY=A,B or ENV.KEY=1..9, or PROVIDER.model=A,B.
    policy
        A policy of your own to offer, as file.py:name or a plugin's name.
    agent
        An agent to offer: file.py:function, mini-swe-agent, codex or opencode.
    agent_command
        A program to offer as an agent, as 'NAME=PROGRAM {prompt}'.
    provider
        A model endpoint to offer: a preset such as openai or anthropic, or NAME=URL.
    provider_key_env
        NAME=VARIABLE, the environment variable that holds a provider's key.
    cors_origin
        A web origin whose pages may call the service.
    cap
        A service limit as NAME=VALUE, such as rollouts=500, run_tokens=1e6 or disk_bytes=5e9.
    price
        The price of a million tokens, as IN,OUT[,CACHED[,WRITTEN]]. Prefix MODEL= to price one model.
    log_level
        Log events to stderr.
    """
    from actors.service.auth import keys_from_environment
    from actors.service.catalogue import name_of

    set_up_process(log_level)
    envs = envs or ("sokoban",)
    made_key = None if keys_from_environment() else secrets.token_urlsafe(32)

    async def main() -> None:
        async with Runtime(limits.limits()) as runtime:
            allowed = parse_scoped_pairs(allow, "--allow", name_of(envs[0]))
            service = create_service(
                runtime,
                envs,
                args=parse_scoped_pairs(arg, "-a", name_of(envs[0])),
                allow={
                    owner: {name: _choices(values) for name, values in named.items()}
                    for owner, named in allowed.items()
                },
                policies={name_of(reference): _policy(reference) for reference in policy or ()},
                agents=_agents(agent or [], agent_command or []),
                providers=_providers(provider or [], provider_key_env or []),
                keys=[made_key] if made_key else None,
                runs=runs,
                cors_origins=cors_origin or (),
                caps=parse_untyped_pairs(cap, "--cap"),
                prices=BudgetOptions(price=price).run_options()["prices"],
            )
            server = make_server(service)
            async with service:
                with listen(host, port) as listener:
                    if made_key:
                        echo(f"ENVIRONMENT_API_KEY is not set, so this start's key is {made_key}")
                    address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
                    banner = f"Serving {', '.join(map(name_of, envs))} at http://{address}"
                    await serve_until_signal(server, listener, lambda: echo(banner), service.drain)

    block_on(main)
    return ExitCode.OK


def _choices(text: str) -> Collection[Any]:
    if bounds := re.fullmatch(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})", text.strip()):
        return range(int(bounds[1]), int(bounds[2]) + 1)
    return [CliValue(value.strip()) for value in text.split(",") if value.strip()]


def _policy(reference: str) -> Policy:
    if not (code := reference if names_code(reference) else plugin_reference("policy", reference)):
        raise ConfigError(
            "an environment's own policies are always offered; --policy takes file.py:name or a plugin's name"
        )
    return import_policy(code)


def _agents(references: list[str], commands: list[str]) -> dict[str, Any]:
    from actors.service.catalogue import name_of

    agents = {name_of(reference): find_agent(reference) for reference in references}
    for name, _, command in (each.partition("=") for each in commands):
        if not re.fullmatch(r"[\w-]+", name) or not command:
            raise ConfigError(
                "--agent-command takes a name for requests to use, as in 'mine=my-agent {prompt}'"
            )
        agents[name.casefold()] = command
    if len(agents) < len(references) + len(commands):
        raise ConfigError("two agents have the same name; give each its own")
    return agents


def _providers(providers: list[str], keys: list[str]) -> dict[str, dict[str, Any]]:
    settings = {
        name: {"base_url": url or None} for name, _, url in (each.partition("=") for each in providers)
    }
    if len(settings) < len(providers):
        raise ConfigError("--provider gives one NAME twice; give each its own")
    for name, _, variable in (each.partition("=") for each in keys):
        if name not in settings or not variable:
            raise ConfigError("--provider-key-env takes NAME=VARIABLE, with a NAME given to --provider")
        settings[name]["api_key_env"] = variable
    return settings
