"""The sections of `--help`, in the order in which they are shown."""

from cyclopts import Group, Parameter

ARGUMENTS = Group.create_ordered("Arguments")
MAIN = Group.create_ordered("Main flags")
"""A command's own flags, and the few shared ones that most people need. For `run` they fit on one screen."""
MODEL = Group.create_ordered("Model")
REQUESTS = Group.create_ordered("Requests and batches")
AGENTS = Group.create_ordered("Agents")
ENVIRONMENT = Group.create_ordered("Environment")
DATA = Group.create_ordered("Data file")
SCORER = Group.create_ordered("Scorer")
USER = Group.create_ordered("Simulated user")
EPISODES = Group.create_ordered("Episodes")
RECORDING = Group.create_ordered("Recording and failures")
BUDGETS = Group.create_ordered("Budgets")
LIMITS = Group.create_ordered("Limits")
SANDBOXES = Group.create_ordered("Sandboxes")
FALLBACKS = Group.create_ordered("Fallbacks and guardrails")
WORKERS = Group.create_ordered("Workers")
REMOTE = Group.create_ordered("Remote environments")

IN_MAIN = Parameter(group=MAIN)
IN_EPISODES = Parameter(group=EPISODES)
IN_RECORDING = Parameter(group=RECORDING)
