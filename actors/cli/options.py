"""Flags that several commands share."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from cyclopts import Parameter

from actors.engine.limits import Limits
from actors.engine.plan import find_baseline
from actors.envs.arguments import parse_pairs
from actors.envs.importing import describe_error, import_reference, names_code
from actors.models.chat_model import ChatModel
from actors.policies.chat import ActionMode, ChatPolicy
from protocol.errors import ConfigError
from protocol.interfaces import Environment, Policy

Switch = Annotated[bool, Parameter(negative="", show_default=False)]
EnvArgs = Annotated[list[str] | None, Parameter(name=["--arg", "-a"], negative="")]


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


_DEFAULT = Limits()


@Parameter(name="*", group="Limits")
@dataclass(frozen=True, kw_only=True)
class LimitOptions:
    concurrency: int | None = None
    """Episodes in play at once (256), and policy calls too (64) unless --policy-limit is given."""
    policy_limit: int | None = None
    """Policy calls at once."""
    env_limit: int = _DEFAULT.env
    """Environment calls at once."""
    scorer_limit: int = _DEFAULT.scorer
    """Scorer calls at once."""
    policy_timeout: float = _DEFAULT.policy_timeout
    """Seconds for one decision, retries included."""
    env_timeout: float = _DEFAULT.env_timeout
    """Seconds for one reset or step."""
    scorer_timeout: float = _DEFAULT.scorer_timeout
    """Seconds for one score."""

    def limits(self, samples: int = 1) -> Limits:
        for flag in ("concurrency", "policy_limit", "env_limit", "scorer_limit"):
            if (value := getattr(self, flag)) is not None and value < 1:
                raise ConfigError(f"--{flag.replace('_', '-')} must be 1 or more, not {value}")
        policy = self.policy_limit or self.concurrency or _DEFAULT.policy
        return Limits(
            episodes=max(self.concurrency or max(_DEFAULT.episodes, policy), samples),
            policy=policy,
            env=self.env_limit,
            scorer=self.scorer_limit,
            policy_timeout=self.policy_timeout,
            env_timeout=self.env_timeout,
            scorer_timeout=self.scorer_timeout,
        )


def named_policy(env: Environment, name: str) -> Policy:
    """One of the environment's baselines, or a user's own as `file.py:name` or `module:name`."""
    if not names_code(name):
        return find_baseline(env, name)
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
