"""The public API. `__init__.py` reads this file to learn where each name lives."""

from actors.agents.agent import Agent
from actors.agents.context import AgentContext
from actors.analysis.breakdowns import Breakdown, break_down
from actors.analysis.compare import Comparison, compare_runs
from actors.analysis.fork import fork_episode
from actors.analysis.replay import Replay, replay_run
from actors.analysis.rescore import rescore_run
from actors.analysis.suite_table import SuiteResult
from actors.analysis.suites import run_suite
from actors.checking import Finding, check_environment
from actors.cluster import Workers
from actors.engine.budgets import Budget
from actors.engine.config import RunOptions
from actors.engine.feed.feed import Feed, Group
from actors.engine.limits import Limits
from actors.engine.run import EpisodeStream
from actors.engine.runtime import Runtime, run_episodes, run_episodes_sync
from actors.envs.loading import load_environment
from actors.envs.mixing import mix
from actors.envs.remote.errors import GitHubRateLimited, GitHubUnavailable
from actors.envs.remote.github import GitHub
from actors.envs.simulated_user import with_simulated_user
from actors.envs.tools.env import tool_environment
from actors.envs.tools.in_sandbox import sandbox_tools
from actors.envs.tools.tool import Tool
from actors.isolation import isolated_env, isolated_scorer
from actors.models.chat_model import ChatModel
from actors.models.custom import record_call
from actors.models.local import LocalModel
from actors.models.tokens.model import TokenModel
from actors.models.tokens.samplers import Sampled
from actors.policies.batching import batched
from actors.policies.chat import ChatPolicy
from actors.policies.fallback import with_fallback
from actors.policies.guardrails import guarded
from actors.policies.scripted import ScriptedPolicy
from actors.runs.prices import Price
from actors.runs.reading import RunResult, open_run
from actors.runs.summary import Summary
from actors.runs.token_rows import TokenRow
from actors.sandboxes.base import Sandbox
from actors.sandboxes.opening import current_sandbox, open_sandbox
from actors.scorers.answers import final_answer
from actors.scorers.code import CodeScorer
from actors.scorers.judge import Judge
from actors.scorers.matchers import Matcher
from actors.scorers.rubric import Rubric
from actors.service import create_service
from actors.training.export import export_run, export_targets
from actors.training.loading import load_export
from actors.training.report import ExportReport
from actors.training.tokens import token_rows
from actors.training.trainers.async_grpo import AsyncGRPORollouts
from actors.training.trainers.grpo import GRPORollouts
from actors.training.trainers.verl import VerlRollouts
from protocol import __version__
from protocol.chat import Message, ModelCall, Reply, Usage
from protocol.context import model_role
from protocol.errors import (
    ActorsError,
    ConfigError,
    ContextOverflow,
    ContractError,
    FatalError,
    InvalidAction,
    ModelError,
    RunStopped,
    SandboxError,
)
from protocol.images import image_part
from protocol.interfaces import Decision, Env, Environment, Model, Policy, Prompt, Score, Scorer, Step, Turn
from protocol.records import Episode, LiveStep, StepRecord, Task
from protocol.sandboxes import Command, CommandResult, SandboxOptions, SandboxSpec

__all__ = [
    "ActorsError",
    "Agent",
    "AgentContext",
    "AsyncGRPORollouts",
    "Breakdown",
    "Budget",
    "ChatModel",
    "ChatPolicy",
    "CodeScorer",
    "Command",
    "CommandResult",
    "Comparison",
    "ConfigError",
    "ContextOverflow",
    "ContractError",
    "Decision",
    "Env",
    "Environment",
    "Episode",
    "EpisodeStream",
    "ExportReport",
    "FatalError",
    "Feed",
    "Finding",
    "GRPORollouts",
    "GitHub",
    "GitHubRateLimited",
    "GitHubUnavailable",
    "Group",
    "InvalidAction",
    "Judge",
    "Limits",
    "LiveStep",
    "LocalModel",
    "Matcher",
    "Message",
    "Model",
    "ModelCall",
    "ModelError",
    "Policy",
    "Price",
    "Prompt",
    "Replay",
    "Reply",
    "Rubric",
    "RunOptions",
    "RunResult",
    "RunStopped",
    "Runtime",
    "Sampled",
    "Sandbox",
    "SandboxError",
    "SandboxOptions",
    "SandboxSpec",
    "Score",
    "Scorer",
    "ScriptedPolicy",
    "Step",
    "StepRecord",
    "SuiteResult",
    "Summary",
    "Task",
    "TokenModel",
    "TokenRow",
    "Tool",
    "Turn",
    "Usage",
    "VerlRollouts",
    "Workers",
    "__version__",
    "batched",
    "break_down",
    "check_environment",
    "compare_runs",
    "create_service",
    "current_sandbox",
    "export_run",
    "export_targets",
    "final_answer",
    "fork_episode",
    "guarded",
    "image_part",
    "isolated_env",
    "isolated_scorer",
    "load_environment",
    "load_export",
    "mix",
    "model_role",
    "open_run",
    "open_sandbox",
    "record_call",
    "replay_run",
    "rescore_run",
    "run_episodes",
    "run_episodes_sync",
    "run_suite",
    "sandbox_tools",
    "token_rows",
    "tool_environment",
    "with_fallback",
    "with_simulated_user",
]
