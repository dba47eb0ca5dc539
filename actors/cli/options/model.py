"""The flags that choose the model and the policy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from actors.cli.headers import parse_headers
from actors.cli.options import Repeated, Switch, groups, history_window, parse_untyped_pairs
from actors.cli.options.agent import AGENT_NAME, find_agent, make_agent, parse_roles, parse_variables
from actors.engine.config import find_baseline
from actors.models.batcher import BATCH_SIZE, BATCH_WAIT
from actors.models.chat_model import ChatModel
from actors.models.dialects import Api
from actors.models.endpoint import split_preset
from actors.models.local import PREFIX, LocalModel
from actors.models.tokens.model import TokenModel
from actors.policies.chat import ActionMode, ChatPolicy
from actors.policies.fallback import with_fallback
from actors.usercode.importing import describe_error, import_reference, names_code
from actors.usercode.plugins import plugin_reference
from protocol.errors import ConfigError, with_flags_of
from protocol.interfaces import Environment, Model, Policy

CHAT_POLICY_NAME = "model"
"""The policy name that stands for --model played through `ChatPolicy`."""

_FALLBACK_GROUP = Parameter(group=groups.FALLBACKS)
_REQUEST_GROUP = Parameter(group=groups.REQUESTS)
_AGENT_GROUP = Parameter(group=groups.AGENTS)
_AGENT_SETTINGS = ("agent_role", "agent_env", "agent_cwd", "agent_mount")


@Parameter(name="*", group=groups.MODEL)
@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: Annotated[str | None, groups.IN_MAIN] = None
    """Its name on your server, hf:NAME_OR_DIR, or PRESET:NAME with openai, anthropic, gemini, deepseek,
    groq, openrouter, azure, ollama or litellm."""
    base_url: Annotated[Repeated, groups.IN_MAIN] = None
    """The model's endpoint, such as http://127.0.0.1:8000/v1. Repeat it for more."""
    api_key_env: str | None = None
    """The environment variable that holds the endpoint's key."""
    api: Api | None = None
    """The API to speak: chat completions, Responses or Messages. By default the preset's, or else chat."""
    header: Repeated = None
    """An HTTP header for every request, as 'NAME: VALUE'. Repeat it for more."""
    stream: Annotated[bool | None, Parameter(negative="--no-stream")] = None
    """Stream replies. By default only hosted providers' are streamed."""
    temperature: float | None = None
    """The sampling temperature. By default the server's own."""
    max_tokens: int | None = None
    """The most tokens in one reply."""
    stop: Repeated = None
    """End a reply where this text would come. A backslash and n is a line break. Repeat it for more."""
    param: Repeated = None
    """KEY=VALUE for every request, such as top_p=0.9 or logprobs=true. Repeat it for more."""
    action_mode: ActionMode = "auto"
    """How the model is asked for a game's action."""
    history: str = "all"
    """The earlier turns that the model sees: all, none, or a number."""
    send_seed: Switch = False
    """Send a seed with each request."""
    exact_tokens: Switch = False
    """Send and record token ids, for training. It needs vLLM, SGLang, llama.cpp or an hf: model."""
    tokenizer: str | None = None
    """The tokenizer for --exact-tokens, as a Hugging Face name or a directory. By default --model."""
    request_timeout: Annotated[float, _REQUEST_GROUP] = 600
    """The timeout for one request, in seconds."""
    silence_timeout: Annotated[float | None, _REQUEST_GROUP] = None
    """Seconds that a stream may be silent. By default 300, or half of a longer --request-timeout."""
    request_retries: Annotated[int, _REQUEST_GROUP] = 5
    """How many times to retry a request after a transient error."""
    max_in_flight: Annotated[int | None, _REQUEST_GROUP] = None
    """The most concurrent requests to each endpoint. Concurrency adapts below that."""
    requests_per_minute: Annotated[float | None, _REQUEST_GROUP] = None
    """The request rate limit for each endpoint."""
    tokens_per_minute: Annotated[float | None, _REQUEST_GROUP] = None
    """The token rate limit for each endpoint, counting input and output."""
    batch_size: Annotated[int, _REQUEST_GROUP] = BATCH_SIZE
    """The most turns in one batch of an hf: model."""
    batch_wait: Annotated[float, _REQUEST_GROUP] = BATCH_WAIT
    """Seconds that an hf: model waits for a batch to fill."""
    agent: Annotated[str | None, _AGENT_GROUP] = None
    """An agent to run on --model: file.py:function, mini-swe-agent, codex or opencode."""
    agent_command: Annotated[str | None, _AGENT_GROUP] = None
    """A program to run as the agent, as in 'my-agent --task {prompt}'. Its standard output is the answer."""
    agent_role: Annotated[Repeated, _AGENT_GROUP] = None
    """NAME=MODEL sends the agent's requests for the model NAME to another model. Repeat it for more."""
    agent_env: Annotated[Repeated, _AGENT_GROUP] = None
    """A variable for the agent's program, as NAME=VALUE, or NAME to pass on a secret. Repeat it for more."""
    agent_cwd: Annotated[Path | None, _AGENT_GROUP] = None
    """The program's working directory. By default this one, or for a preset a new empty folder."""
    agent_mount: Annotated[list[Path] | None, _AGENT_GROUP, Parameter(negative=())] = None
    """A file or folder that the program needs in a sandbox, where it is read-only. Repeat it for more."""
    fallback: Annotated[str | None, _FALLBACK_GROUP] = None
    """A policy that plays when a reply is unusable, a call fails or an hf: model does not load."""
    fallback_if_fatal: Annotated[Switch, _FALLBACK_GROUP] = False
    """Fall back even on an error that would stop the run, such as a refused key."""
    guardrails: Annotated[Switch, _FALLBACK_GROUP] = False
    """Let the environment's guardrails replace bad moves."""

    def make_model(self) -> Model | None:
        """Returns the model that the flags describe, or None without --model."""
        history_window(self.history)  # Report a bad --history before any other mistake.
        if self.model is None:
            policy_flags = ("fallback", "fallback_if_fatal", "guardrails", "agent", "agent_command")
            if any(
                getattr(self, name) != value
                for name, value in vars(ModelOptions()).items()
                if name not in (*policy_flags, *_AGENT_SETTINGS)
            ):
                raise ConfigError("the model flags need a model; add --model NAME")
            return None
        if not self.exact_tokens:
            self.refuse("tokenizer", because="there is no --exact-tokens")
            return self._make_chat_model(self.model)
        self.refuse(
            "api", "stream", "silence_timeout", because="--exact-tokens uses the server's route for ids"
        )
        return TokenModel(self._make_chat_model(self.model), tokenizer=self.tokenizer)

    def _make_chat_model(self, name: str) -> ChatModel | LocalModel:
        sampling: dict[str, Any] = {
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            "params": parse_untyped_pairs(self.param, "--param"),
        }
        if self.stop:
            if "stop" in sampling["params"] or "" in self.stop:
                raise ConfigError("--stop takes text that is not empty, and replaces --param stop; keep one")
            sampling["params"]["stop"] = [text.replace("\\n", "\n") for text in self.stop]
        # Some servers' model names also begin with "hf:", so --base-url decides.
        if name.startswith(PREFIX) and not self.base_url:
            for_requests = ("api_key_env", "request_timeout", "request_retries", "max_in_flight")
            rates = ("requests_per_minute", "tokens_per_minute")
            for_http = ("api", "header", "stream", "silence_timeout")
            self.refuse(*for_requests, *rates, *for_http, because="an hf: model makes no requests")
            return LocalModel(name, batch_size=self.batch_size, batch_wait=self.batch_wait, **sampling)
        self.refuse("batch_size", "batch_wait", because="a server does its own batching")
        return ChatModel(
            name,
            base_url=self.base_url,
            api_key_env=self.api_key_env,
            api=self.api,
            headers=parse_headers(self.header),
            stream=self.stream,
            timeout=self.request_timeout,
            silence_timeout=self.silence_timeout,
            retries=self.request_retries,
            max_in_flight=self.max_in_flight,
            requests_per_minute=self.requests_per_minute,
            tokens_per_minute=self.tokens_per_minute,
            **sampling,
        )

    def chat_policy(self, model: Model) -> ChatPolicy:
        history = history_window(self.history)
        return ChatPolicy(model, action_mode=self.action_mode, history=history, send_seed=self.send_seed)

    @property
    def has_agent(self) -> bool:
        return self.agent is not None or self.agent_command is not None

    def agent_policy(self, model: Model | None) -> Policy:
        if self.agent is not None:
            self.refuse("agent_command", because="--agent is the agent")
        return make_agent(
            self.agent_command if self.agent is None else find_agent(self.agent),
            model,
            roles=parse_roles(self.agent_role, self._other_model),
            env=parse_variables(self.agent_env),
            cwd=self.agent_cwd,
            mounts=self.agent_mount,
        )

    def _other_model(self, name: str) -> Model:
        """One with a preset of its own takes none of the flags. Any other is on --model's server."""
        options = ModelOptions(model=name)
        if not (split_preset(name, None)[0] or name.startswith(PREFIX)):
            preset = split_preset(self.model or "", self.base_url[0] if self.base_url else None)[0]
            sampling: dict[str, Any] = dict.fromkeys(("temperature", "max_tokens", "stop", "param"))
            sampling |= {"exact_tokens": False, "tokenizer": None}
            options = replace(self, model=f"{preset}:{name}" if preset else name, **sampling)
        model = options.make_model()
        assert model is not None
        return model

    def with_fallback_and_guardrails(self, env: Environment, policy: Policy) -> Policy:
        if self.fallback is None:
            self.refuse("fallback_if_fatal", because="there is no --fallback")
        else:
            policy = with_fallback(
                policy, resolve_policy(env, self.fallback), even_if_fatal=self.fallback_if_fatal
            )
        if not self.guardrails:
            return policy
        if env.guard is None:
            raise ConfigError(f"{env.name} has no guardrails; leave --guardrails out")
        return env.guard(policy)

    def refuse(self, *flags: str, because: str) -> None:
        """Raises if any of `flags` is set. Ignoring one would let the user believe that it had worked."""
        for flag in flags:
            if getattr(self, flag) != getattr(ModelOptions, flag):
                raise ConfigError(f"--{flag.replace('_', '-')} does not apply, as {because}; leave it out")


def model_for_role(
    role: str,
    name: str,
    *,
    base_url: str | None,
    api_key_env: str | None,
    api: Api | None,
    header: list[str] | None,
    param: list[str] | None,
) -> ChatModel:
    """The judge's or the user's model, from that role's flags, which its errors name."""
    params = parse_untyped_pairs(param, f"--{role}-param")
    try:
        return ChatModel(
            name,
            base_url=base_url,
            api_key_env=api_key_env,
            params=params,
            api=api,
            headers=parse_headers(header),
        )
    except ConfigError as error:
        raise ConfigError(with_flags_of(role, error)) from None


def choose_policy(env: Environment, name: str | None, options: ModelOptions) -> tuple[str, Policy]:
    """Returns the policy's display name and the policy."""
    if options.has_agent:
        if name is not None and name.casefold() != AGENT_NAME:
            raise ConfigError(f"--policy {name} and the agent both choose the policy; keep one")
        shown = options.agent or "the agent's command"
        policy = choose_policies(env, [], options)[AGENT_NAME]
        return f"{shown} and {options.model}" if options.model else shown, policy
    if options.model is None:
        name = name or next(iter(env.baselines), None)
    elif name is not None and not _uses_model(env, name):
        others = f", or choose {' or '.join(env.model_policies)}" if env.model_policies else ""
        others += ", or run code that calls the model itself with --agent" * names_code(name)
        raise ConfigError(f"--policy {name} and --model both choose the policy; keep one{others}")
    policies = choose_policies(env, [name] if name else [], options)
    if not policies:
        raise ConfigError(
            f"{env.name} has no policy of its own; add --model NAME --base-url URL, or --policy file.py:name"
        )
    name, policy = policies.popitem()
    if options.model is None:
        return f"the {name} policy", policy
    return options.model if name == CHAT_POLICY_NAME else f"the {name} policy and {options.model}", policy


def choose_policies(env: Environment, names: Sequence[str], options: ModelOptions) -> dict[str, Policy]:
    """Returns the policies by name. They share one model, which is added as a policy if none uses it."""
    model = options.make_model()
    names = [name if names_code(name) else name.casefold() for name in names]
    if options.has_agent:
        names += [AGENT_NAME] * (AGENT_NAME not in names)
    else:
        options.refuse(*_AGENT_SETTINGS, because="there is no --agent or --agent-command")
        if model is not None and not any(_uses_model(env, name) for name in names):
            names.append(CHAT_POLICY_NAME)
    if CHAT_POLICY_NAME not in names:
        options.refuse(
            "action_mode", "history", "send_seed", because="this policy asks the model in its own way"
        )
    factories = {name.casefold(): make for name, make in env.model_policies.items()}
    factories[CHAT_POLICY_NAME] = options.chat_policy

    policies: dict[str, Policy] = {}
    for name in names:
        if name in policies:
            raise ConfigError(f"--policy {name} is given twice; keep one")
        if name == AGENT_NAME and options.has_agent:
            policies[name] = options.agent_policy(model)
        elif model is not None and name in factories:
            policies[name] = factories[name](model)
        elif name in factories and name not in map(str.casefold, env.baselines):
            raise ConfigError(f"--policy {name} needs a model; add --model NAME")
        else:
            policies[name] = resolve_policy(env, name)
    return {name: options.with_fallback_and_guardrails(env, policy) for name, policy in policies.items()}


def _uses_model(env: Environment, name: str) -> bool:
    return name.casefold() in (CHAT_POLICY_NAME, *map(str.casefold, env.model_policies))


def resolve_policy(env: Environment, name: str) -> Policy:
    """Finds a policy by name: a baseline of `env`, a plugin, `file.py:name` or `module:name`."""
    if name.casefold() not in map(str.casefold, env.baselines):
        name = plugin_reference("policy", name) or name
    return import_policy(name) if names_code(name) else find_baseline(env, name)


def import_policy(name: str) -> Policy:
    """Imports the policy that `name` refers to. A class is instantiated with no arguments."""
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
