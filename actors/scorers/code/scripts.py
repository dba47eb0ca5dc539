"""Making a script of tests ready for the harness. One whose tests would not all run is refused."""

import ast
import builtins
import re
import sys
import warnings
from contextlib import suppress
from typing import NamedTuple

from protocol.errors import ConfigError

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_RUNNER = re.compile(r"(?:(?:sys\.)?exit\()?(?:unittest|pytest)\.main\(")
_IMPORT = re.compile(r"(?m)^[ \t]*(?:from +(\w+)[\w.]* +import\b|import +(\w+)[\w., ]*(?:#.*)?$)")


class Script(NamedTuple):
    source: str
    names: list[str]
    """Those that the tests call, and that the reply is to define."""
    defined_tests: list[str]


def read_script(source: str, entry: str) -> Script:
    """`entry` is the row's `entry_point`, or empty. Raises ConfigError."""
    if (tree := parsed(source)) is None:
        raise ConfigError("its tests are not Python that can be read; the code scorer runs only Python")
    if not re.search(r"\bassert|\braise\b", source):
        raise ConfigError("its tests assert nothing, so any code would pass; add an assertion")
    defined = {node.name: node for node in tree.body if isinstance(node, _Function | ast.ClassDef)}
    loose = [node for each in tree.body if each not in defined.values() for node in ast.walk(each)]
    used = {node.id for node in loose if isinstance(node, ast.Name)}
    tests = [name for name, node in defined.items() if name not in used and _is_test(node)]
    source = _without_runners(source, loose)

    checkers = [
        name for name, node in defined.items() if isinstance(node, _Function) and _parameters(node) == 1
    ]
    is_idle = not (
        tests or used & defined.keys() or any(isinstance(n, ast.Assert | ast.Raise) for n in loose)
    )
    if ("check" in defined and "check" not in used) or (is_idle and len(checkers) == 1):
        checker = "check" if "check" in defined else checkers[0]
        if not entry or parsed(entry) is None:
            raise ConfigError(f"its tests define {checker}(), so it needs `entry_point`, the function's name")
        source, tests = f"{source}\n{checker}(_guarded({entry}))", [name for name in tests if name != checker]
    elif is_idle:
        raise ConfigError("nothing calls its tests, so any code would pass; call them, or name them test_...")
    for name in tests:
        _refuse_fixtures(defined[name])
    return Script(source, [entry] if entry.isidentifier() else _names_called(tree, source), tests)


def _is_test(node: _Function | ast.ClassDef) -> bool:
    if isinstance(node, ast.ClassDef):
        return any(isinstance(each, _Function) and each.name.startswith("test") for each in node.body)
    return node.name.startswith("test")


def _parameters(function: _Function) -> int:
    """Those that have no default."""
    return len(function.args.posonlyargs) + len(function.args.args) - len(function.args.defaults)


def _refuse_fixtures(test: _Function | ast.ClassDef) -> None:
    is_class = isinstance(test, ast.ClassDef)
    for each in test.body if is_class else [test]:
        if not (isinstance(each, _Function) and each.name.startswith("test")):
            continue
        if _parameters(each) > is_class and not any(
            "patch" in ast.unparse(one) for one in each.decorator_list
        ):
            raise ConfigError(f"{each.name} needs pytest's fixtures or parameters; write it without them")


def _without_runners(source: str, loose: list[ast.AST]) -> str:
    """The harness finds the tests itself. It is not `__main__`, for which a script may wait."""
    lines = source.split("\n")
    for node in loose:
        if isinstance(node, ast.Expr) and _RUNNER.match(ast.unparse(node)):
            first, last = node.lineno - 1, node.end_lineno or node.lineno
            lines[first:last] = [lines[first][: node.col_offset] + "pass", *[""] * (last - first - 1)]
    return re.sub(r"""(?m)^if __name__ == ["']__main__["']:""", "if True:", "\n".join(lines))


def _names_called(tree: ast.Module, source: str) -> list[str]:
    """A built-in's name counts only if there is no other, as where the task is to write `sum`."""
    own = set(re.findall(r"(?m)^\s*(?:async +def|def|class) +(\w+)", source))
    called = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    names = [*dict.fromkeys(each.id for each in called if isinstance(each, ast.Name) and each.id not in own)]
    return [name for name in names if not hasattr(builtins, name)] or names


def packages_in(source: str) -> list[str]:
    """Those that it imports beyond Python's own. With a handler for a missing one, none is sure."""
    names = (
        {first or second for first, second in _IMPORT.findall(source)}
        if "ImportError" not in source
        else set()
    )
    return sorted(names - sys.stdlib_module_names - {"solution"})


def parsed(source: str) -> ast.Module | None:
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        warnings.simplefilter("ignore")  # Of escapes that Python no longer likes.
        return ast.parse(source)
    return None
