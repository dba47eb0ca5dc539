"""The bodies that start and resume a run, and their conversion to the engine's policy and options."""

from collections.abc import Sized
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from actors.engine.config import RunOptions
from actors.models.chat_model import ChatModel
from actors.policies.chat import ActionMode, ChatPolicy
from actors.service.budgets import BudgetRequest
from actors.service.caps import Caps
from actors.service.catalogue import Catalogue
from actors.service.errors import NotAllowed
from protocol.interfaces import Environment, Policy

Name = Annotated[str, Field(max_length=256)]
Count = Annotated[int, Field(ge=1, le=2**31)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Temperature = Annotated[float, Field(ge=0, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]


class ModelChoice(BaseModel):
    """A model at one of the service's providers."""

    model_config = ConfigDict(extra="forbid")

    provider: Name
    name: Name | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    max_tokens: Count | None = None
    action_mode: ActionMode = "auto"
    history: Annotated[int, Field(ge=0, le=2**31)] | None = Field(None, description="By default all turns.")

    def model(self, catalogue: Catalogue, caps: Caps) -> ChatModel:
        caps.check("reply_tokens", "max_tokens", self.max_tokens or 0)
        return catalogue.provider(self.provider).model(
            self.name, temperature=self.temperature, top_p=self.top_p, max_tokens=self.max_tokens
        )

    def policy(self, catalogue: Catalogue, caps: Caps) -> ChatPolicy:
        return ChatPolicy(self.model(catalogue, caps), action_mode=self.action_mode, history=self.history)


class RunRequest(BaseModel):
    """`GET /v1/catalogue` lists the names and arguments that may be used."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"tasks": 2}]})

    env: Name | None = Field(None, description="By default the service's first.")
    args: dict[str, Any] = {}
    policy: Name | None = Field(None, description="By default the environment's first.")
    model: ModelChoice | None = None
    agent: Name | None = Field(None, description="One of the service's agents, which plays on `model`.")
    tasks: Count | None = Field(None, description="By default the environment's own number.")
    samples: Count = 1
    seed: Seed = 0
    max_turns: Count | None = Field(None, description="By default the service's cap.")
    max_invalid: Count = 3
    retries: Annotated[int, Field(ge=0, le=10)] = 0
    max_failures: Annotated[float, Field(ge=0)] | None = None
    budget: BudgetRequest | None = Field(None, description="Stops the run, which can be resumed.")
    episode_budget: BudgetRequest | None = Field(None, description="Truncates an episode, which is scored.")

    def resolve_policy(self, env: Environment, catalogue: Catalogue, caps: Caps) -> Policy:
        if self.agent is not None:
            choice = self.model
            if self.policy is not None or (choice and (choice.action_mode, choice.history) != ("auto", None)):
                raise NotAllowed(
                    "an `agent` asks the model in its own way; drop policy, action_mode and history"
                )
            return catalogue.agent(self.agent, choice.model(catalogue, caps) if choice else None)
        if self.model is not None:
            if self.policy is not None:
                raise NotAllowed("`policy` and `model` cannot both be given; keep one")
            return self.model.policy(catalogue, caps)
        if (name := self.policy or next(iter(catalogue.policies_of(env)), None)) is None:
            raise NotAllowed(f"{env.name} has no policy of its own; give a `model`")
        return catalogue.policy(env, name)

    def options(self, env: Environment, caps: Caps) -> RunOptions:
        tasks = self.tasks or env.default_tasks
        if isinstance(env.tasks, Sized):
            tasks = min(tasks or len(env.tasks), len(env.tasks))
        if tasks is None:
            raise NotAllowed(f"{env.name} does not say how many tasks it has; give a number as `tasks`")
        caps.check("run_episodes", "tasks times samples", tasks * self.samples)
        caps.check("steps", "max_turns", self.max_turns or 0)
        return RunOptions(
            max_tasks=tasks,
            samples=self.samples,
            seed=self.seed,
            max_turns=self.max_turns or caps.steps,
            max_invalid=self.max_invalid,
            retries=self.retries,
            max_failures=self.max_failures,
        )


class ResumeRequest(BaseModel):
    """What a resume may change."""

    model_config = ConfigDict(extra="forbid")

    budget: BudgetRequest | None = Field(
        None, description="Replaces the run's budget. Its tokens and cost include what was spent before."
    )
