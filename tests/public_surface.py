"""Lists all that is public, a fact to a line. `python -m tests.public_surface` adds new lines to the pin."""

import dataclasses
import inspect
import tempfile
from pathlib import Path

import anyio
import httpx

import actors
from actors.analysis import suite_table
from actors.cli import COMMANDS, make_app
from actors.engine.config import RunConfig, RunOptions
from actors.runs import estimates, feeds, pace, summary, token_rows
from protocol import chat, records, traces

PIN = Path(__file__).with_suffix(".txt")
# Never imported by name, but handed to users inside public values.
REACHABLE = (
    *(
        chat.Attempt,
        chat.ModelCall,
        chat.ToolCall,
        chat.Usage,
        records.LiveStep,
        records.Failure,
        records.Lineage,
    ),
    suite_table.SuiteRow,
    *(feeds.VersionStats, token_rows.VersionSpan),
    *(traces.Trace, traces.Exchange, traces.Conversation, traces.ProgramRun),
    *(estimates.Estimate, pace.Bottleneck, pace.Meter, pace.Pace, summary.Spend, summary.StageFailures),
)
# Users read these and never make them, so their constructors are free to change.
ONLY_READ = {
    actors.AgentContext,
    actors.Breakdown,
    actors.SuiteResult,
    actors.Command,
    actors.EpisodeStream,
    actors.Turn,
    actors.Summary,
    actors.RunResult,
    actors.Finding,
    actors.Reply,
}
ONLY_READ |= {actors.Episode, actors.StepRecord, actors.Comparison, actors.Replay, actors.ExportReport}
ONLY_READ |= {actors.Feed, actors.Group, actors.TokenRow}
ONLY_READ |= {*REACHABLE} - {actors.Usage}
# Types for annotations, which nobody calls.
ONLY_READ |= {actors.Env, actors.Model, actors.RunOptions}
ALIASES = {"Message", "Policy", "Scorer"}
# Public in spelling only, because other modules of ours use them.
INTERNAL = {"add", "check_task", "ignores_tools", "make_executor", "needs_seed", "of_checkpoint", "retriable"}
INTERNAL |= {"leave_out", "warn", "with_params", "without_tokens"}
INTERNAL |= {"how_it_ended", "finish_run", "is_policys", "new_positions", "prepare_run", "with_model"}
INTERNAL |= {"body", "positions", "adapt_sandbox", "prepare_for", "sandbox_specs", "has_image", "sizes"}
INTERNAL |= {
    "is_taken_over",
    "known_role",
    "user_code",
    "gather",
    "generate_row",
    "load_tokenizer",
    "prompts_and_calls",
}
INTERNAL |= {"attach", "mark_closed", "require_unbroken", "run_command", "run_python", "shares_loopback"}
INTERNAL |= {"leaves_history_alone"}


def signature(name, function):
    yield f"{name}()" + (" async" if inspect.iscoroutinefunction(function) else "")
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"{name}({'**' if parameter.kind is parameter.VAR_KEYWORD else '*'})"
            continue
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {position}"
        shown = getattr(parameter.default, "__name__", None) or repr(parameter.default)
        default = "required" if parameter.default is parameter.empty else f"= {shown}"
        yield f"{name}({parameter.name}) {place} {default}"


def members(kind):
    name = kind.__name__
    yield name
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-3])
    elif kind not in ONLY_READ:
        yield from signature(name, kind.__init__)
    found = {member for base in kind.__mro__ if base.__module__ != "builtins" for member in vars(base)}
    found |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for member in found:
        if not member.startswith("_") and member not in INTERNAL:
            value = inspect.getattr_static(kind, member, None)
            yield from (
                signature(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]
            )
            if isinstance(value, classmethod):
                yield from signature(f"{name}.{member}", getattr(kind, member))


def python_names():
    for name in actors.__all__:
        value = getattr(actors, name)
        if isinstance(value, type):
            yield from members(value)
        else:
            yield from signature(name, value) if callable(value) and name not in ALIASES else [name]
    for kind in REACHABLE:
        yield from members(kind)
    defaults = {field.name: field.default for field in dataclasses.fields(RunConfig)}
    for option in RunOptions.__annotations__:
        default = None if defaults[option] is dataclasses.MISSING else defaults[option]
        yield f"run option {option} = {default!r}"


def flags():
    for command in COMMANDS:
        yield f"episodes {command}"
        for argument in make_app(command)[command].assemble_argument_collection():
            if not argument.children:
                yield from (f"episodes {command} {name}" for name in argument.names if name.startswith("-"))


async def routes():
    key = "long-enough-to-be-a-key"
    with tempfile.TemporaryDirectory() as runs:
        async with (
            actors.Runtime() as runtime,
            actors.create_service(runtime, keys=[key], runs=runs) as service,
            httpx.AsyncClient(transport=httpx.ASGITransport(service), base_url="http://localhost") as client,
        ):
            paths = (await client.get("/openapi.json", headers={"X-API-Key": key})).json()["paths"]
    return [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]


def surface():
    return {*python_names(), *flags(), *anyio.run(routes)}


def pinned():
    return set(PIN.read_text(encoding="utf-8").splitlines()) if PIN.exists() else set()


if __name__ == "__main__":
    PIN.write_text("".join(f"{line}\n" for line in sorted(surface() | pinned())), encoding="utf-8")
