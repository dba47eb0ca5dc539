"""Writes `docs/api.md` from the public names' docstrings: `python -m tools.api_reference`.

`tests/test_docs.py` checks that the page is up to date, that no docstring lacks anything, and that the
examples run.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"

SECTIONS = {
    "Running episodes": "run_episodes run_episodes_sync RunOptions Runtime EpisodeStream Limits Budget Price "
    "Workers",
    "Environments": "Task Env Step Prompt Environment load_environment tool_environment Tool isolated_env "
    "mix with_simulated_user check_environment Finding GitHub",
    "Policies": "Policy Turn Decision ChatPolicy Agent AgentContext ScriptedPolicy with_fallback "
    "guarded batched",
    "Models": "ChatModel LocalModel Model model_role record_call image_part Message Reply ToolCall",
    "Scorers": "Scorer Score Matcher CodeScorer Judge Rubric final_answer isolated_scorer",
    "Sandboxes": "SandboxSpec SandboxOptions Sandbox sandbox_tools current_sandbox open_sandbox "
    "CommandResult Command",
    "Results": "open_run RunResult Summary Estimate Spend StageFailures Pace Bottleneck Meter",
    "Records": "Episode StepRecord LiveStep Failure Lineage ModelCall Usage Attempt Trace "
    "Conversation Exchange ProgramRun",
    "Analysis": "compare_runs Comparison break_down Breakdown rescore_run replay_run Replay fork_episode",
    "Suites": "run_suite SuiteResult SuiteRow",
    "Training": "export_run export_targets load_export ExportReport",
    "Reinforcement learning": "TokenModel Sampled Feed Group VersionStats TokenRow VersionSpan token_rows "
    "GRPORollouts AsyncGRPORollouts VerlRollouts",
    "Serving": "create_service",
    "Errors": "ActorsError ConfigError ContractError InvalidAction ModelError ContextOverflow FatalError "
    "SandboxError RunStopped GitHubUnavailable GitHubRateLimited",
}
NOT_EXPORTED = {
    "actors.analysis.suite_table": "SuiteRow",
    "protocol.chat": "Attempt ToolCall",
    "protocol.records": "Failure Lineage",
    "protocol.traces": "Conversation Exchange ProgramRun Trace",
    "actors.runs.estimates": "Estimate",
    "actors.runs.feeds": "VersionStats",
    "actors.runs.token_rows": "VersionSpan",
    "actors.runs.pace": "Bottleneck Meter Pace",
    "actors.runs.summary": "Spend StageFailures",
}
"""Types that users only receive inside other values."""

_SPELT_OUT = {
    "EnvFactory": "Callable[[Task], Env]",
    "ExecutorSpec": "Workers",
    "GroupScorer": "Callable[[Sequence[Episode]], Sequence[Score | float | None]]",
    "Picture": "Callable[[Any, Mapping, Task], str]",
    "Source": "str",
    "Status": "str",
    "Stop": "str",
    "Tasks": "Iterable[Task] | AsyncIterable[Task]",
    "Verdict": "Score | float | None",
}
"""Internal aliases that annotations mention, as the page shows them."""

_INTRODUCTION = """\
# API reference

`python -m tools.api_reference` generates this page from the docstrings. Import every name from `actors`;
nothing else in the package is public. A type marked *read only* is one that you receive and do not import."""


def public_objects() -> dict[str, griffe.Object]:
    """Each documented name, with its definition."""
    stub = ast.parse((ROOT / "actors" / "__init__.pyi").read_bytes())
    imports = (statement for statement in stub.body if isinstance(statement, ast.ImportFrom))
    homes = {alias.name: statement.module for statement in imports for alias in statement.names}
    homes |= {name: module for module, names in NOT_EXPORTED.items() for name in names.split()}
    del homes["__version__"]
    loader = griffe.GriffeLoader(search_paths=[ROOT], docstring_parser="google", allow_inspection=False)
    for package in ("protocol", "actors"):
        loader.load(package)
    return {name: loader.modules_collection[f"{module}.{name}"] for name, module in homes.items()}


def public_members(kind: griffe.Object) -> list[griffe.Object]:
    """The attributes and methods of a class that `tests/public_surface.txt` pins."""
    pinned = (ROOT / "tests" / "public_surface.txt").read_text(encoding="utf-8").splitlines()
    names = {line.split()[0].partition("(")[0] for line in pinned}
    is_options = kind.name == "RunOptions"
    return [
        member
        for name, member in _members(kind).items()
        if isinstance(member, griffe.Object) and (is_options or f"{kind.name}.{name}" in names)
    ]


def _members(kind: griffe.Object) -> dict[str, griffe.Object | griffe.Alias]:
    """With those of a base class that is not public itself."""
    bases = [base for base in getattr(kind, "resolved_bases", ()) if base.name == "Rollouts"]
    return {name: member for each in (*bases, kind) for name, member in each.members.items()}


def gaps(objects: dict[str, griffe.Object]) -> Iterator[str]:
    """Says what the docstrings lack: a public name, a member or an argument that is not described."""
    listed = {name for names in SECTIONS.values() for name in names.split()}
    yield from (f"{name} is in no section of the page" for name in objects.keys() - listed)
    for name, found in objects.items():
        for each in (found, *public_members(found)):
            label = name if each is found else f"{name}.{each.name}"
            if each.docstring is None:
                yield f"{label} has no docstring"
            elif found.name not in ("Env", "Model"):  # These describe the methods that users write.
                described = {item.name.lstrip("*") for item in _items(each, "parameters")}
                missing = [argument.name for argument in _arguments(each) if argument.name not in described]
                yield from (f"{label} does not describe `{argument}`" for argument in missing)


def render(objects: dict[str, griffe.Object]) -> str:
    blocks = [_INTRODUCTION]
    blocks.append(
        "\n".join(
            f"- **{title}:** " + ", ".join(f"[`{name}`](#{name.lower()})" for name in names.split())
            for title, names in SECTIONS.items()
        )
    )
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            blocks += [f"### {name}", *_describe(objects[name])]
    return "\n\n".join(blocks) + "\n"


def _describe(found: griffe.Object) -> Iterator[str]:
    if found.name in NOT_EXPORTED.get(found.module.path, "").split():
        yield "*Read only.*"
    if found.is_function or _arguments(found):
        yield f"```text\n{_signature(found)}\n```"
    members = public_members(found)
    examples = []
    for section in found.docstring.parsed if found.docstring else ():
        if section.kind.value == "text":
            yield section.value
        elif section.kind.value == "admonition":
            examples.append(section.value.contents)
    yield from _lists(found)
    if attributes := [member for member in members if isinstance(member, griffe.Attribute)]:
        rows = (f"| `{each.name}` | {_type_of(each)} | {_cell(_text(each))} |" for each in attributes)
        yield "\n".join(["| Attribute | Type | Meaning |", "|---|---|---|", *rows])
    yield from examples
    for method in (member for member in members if member.is_function):
        yield f"#### {found.name}.{method.name}"
        yield from _describe(method)


def _lists(found: griffe.Object) -> Iterator[str]:
    if parameters := _items(found, "parameters"):
        yield "\n".join(f"- `{item.name}`: {_one_line(item.description)}" for item in parameters)
    for item in _items(found, "returns"):
        yield f"**Returns** {_one_line(item.description[0].lower() + item.description[1:])}"
    for item in _items(found, "raises"):
        yield f"**Raises** `{item.annotation}`: {_one_line(item.description)}"


def _items(found: griffe.Object, kind: str) -> list[griffe.DocstringParameter]:
    sections = found.docstring.parse(returns_multiple_items=False, warnings=False) if found.docstring else []
    return [item for section in sections if section.kind.value == kind for item in section.value]


def _arguments(found: griffe.Object) -> list[griffe.Parameter]:
    """A dataclass has none here, as its attributes describe them, and users make no stream or feed."""
    function = _members(found).get("__init__") if found.is_class else found
    if (
        not isinstance(function, griffe.Function)
        or "dataclass" in found.labels
        or found.name in ("EpisodeStream", "Feed")
    ):
        return []
    return [parameter for parameter in function.parameters if parameter.name not in ("self", "cls", "_")]


def _signature(found: griffe.Object) -> str:
    parts = []
    for parameter in _arguments(found):
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parts:
            parts.append("*")
        if parameter.kind is griffe.ParameterKind.var_keyword:
            parts.append(f"**{parameter.name}")
        else:
            parts.append(parameter.name + ("" if parameter.default is None else f"={parameter.default}"))
    is_block = any("asynccontextmanager" in str(each.value) for each in getattr(found, "decorators", ()))
    start = ("async with " if is_block else "await " if "async" in found.labels else "") + found.name
    returns = f" -> {found.returns}" if isinstance(found, griffe.Function) and not is_block else ""
    if len(line := f"{start}({', '.join(parts)}){returns}") <= 100:
        return line
    return f"{start}(\n" + "".join(f"    {part},\n" for part in parts) + f"){returns}"


def _type_of(attribute: griffe.Attribute) -> str:
    has_default = attribute.value is not None and "field(" not in str(attribute.value)
    shown = [
        re.sub(r"\w+", lambda name: _SPELT_OUT.get(name[0], name[0]), str(attribute.annotation or "")),
        f"= {attribute.value}" if has_default else "",
    ]
    return _cell(f"`{' '.join(filter(None, shown))}`")


def _text(found: griffe.Object) -> str:
    return found.docstring.value if found.docstring else ""


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _cell(text: str) -> str:
    return _one_line(text).replace("|", "\\|")


if __name__ == "__main__":
    documented = public_objects()
    PAGE.write_text(render(documented), encoding="utf-8")
    sys.exit("\n".join(gaps(documented)) or None)
