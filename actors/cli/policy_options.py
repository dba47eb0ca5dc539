"""The flags that say who plays."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from cyclopts import Parameter

from actors.cli.options import Switch
from actors.engine.plan import find_baseline
from actors.envs.arguments import parse_pairs
from actors.envs.importing import describe_error, import_reference, names_code
from actors.models.chat_model import ChatModel
from actors.policies.chat import ActionMode, ChatPolicy
from protocol.errors import ConfigError
from protocol.interfaces import Environment, Policy


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str | None = None
    """The model that plays: its name on your server, or openai:NAME, groq:NAME or anthropic:NAME."""
    base_url: str | None = None
    """An OpenAI-compatible endpoint, such as http://127.0.0.1:8000/v1."""
    api_key_env: str | None = None
    """The environment variable that holds the endpoint's key."""
    temperature: float | None = None
    """By default the server's own."""
    max_tokens: int | None = None
    """The longest reply."""
    param: Annotated[list[str], Parameter(negative="", show_default=False)] = field(default_factory=list)
    """KEY=VALUE for every request, such as top_p=0.9 or logprobs=true."""
    action_mode: ActionMode = "auto"
    """How a game's action is asked for."""
    history: str = "all"
    """The earlier turns that the model sees: all, none, or a number."""
    send_seed: Switch = False
    """Send a seed with each request."""
    request_timeout: float = 600
    """Seconds for one request."""
    request_retries: int = 5
    """Further tries for a request that failed in passing."""

    def policy(self) -> ChatPolicy | None:
        if self.model is None:
            if self != ModelOptions():
                raise ConfigError("the model flags need a model; add --model NAME")
            return None
        window = {"all": None, "none": 0}.get(self.history.lower(), self.history)
        if isinstance(window, str) and not window.isdecimal():
            raise ConfigError(f"--history is all, none or a number of turns, not {window!r}")
        model = ChatModel(
            self.model,
            base_url=self.base_url,
            api_key_env=self.api_key_env,
            temperature=self.temperature,
            max_tokens=self.max_tokens,
            params={name: value.guess() for name, value in parse_pairs(self.param, "--param").items()},
            timeout=self.request_timeout,
            retries=self.request_retries,
        )
        history = int(window) if isinstance(window, str) else window
        return ChatPolicy(model, action_mode=self.action_mode, history=history, send_seed=self.send_seed)


def choose_policy(env: Environment, name: str | None, model: ModelOptions) -> tuple[str, Policy]:
    """Who plays, in words and in person."""
    if (model_policy := model.policy()) is not None:
        if name is not None:
            raise ConfigError(f"--policy {name} and --model both say who plays; keep one")
        return str(model.model), model_policy
    name = name or next(iter(env.baselines), None)
    if name is None:
        raise ConfigError(
            f"{env.name} has no policy of its own; add --model NAME --base-url URL, or --policy file.py:name"
        )
    return f"the {name} policy", named_policy(env, name)


def named_policy(env: Environment, name: str) -> Policy:
    """One of the environment's baselines, or a user's own as `file.py:name` or `module:name`."""
    return imported_policy(name) if names_code(name) else find_baseline(env, name)


def imported_policy(name: str) -> Policy:
    module, found = import_reference(name)
    policy: Any = getattr(module, "policy", None) if found is None else found
    if isinstance(policy, type):
        try:
            policy = policy()
        except Exception as error:
            raise ConfigError(
                f"cannot make the policy {name}: {describe_error(error)}; name a function or an instance"
            ) from error
    if not callable(policy):
        raise ConfigError(f"{name} names no policy; write FILE.py:FUNCTION")
    chosen: Policy = policy
    return chosen
