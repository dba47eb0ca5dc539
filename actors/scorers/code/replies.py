"""Finding the code in a reply, and joining it to the prompt that it may continue."""

import ast
import re
import textwrap
from collections.abc import Sequence
from itertools import chain

from actors.scorers.code.scripts import parsed

_FENCE = re.compile(
    r"^(?P<indent>[ \t]*)(?P<fence>`{3,}|~{3,})[ \t]*(?P<language>[\w+#-]*)[^`\n]*$", re.MULTILINE
)
_FENCE_AFTER_TEXT = re.compile(r"(?<=[^`\s])[ \t]*(```(?:python3?|py)?[ \t]*)$", re.MULTILINE | re.IGNORECASE)
_MAX_HELPERS = 20
_PYTHON = ("python", "python3", "py")
_READS_INPUT = re.compile(r"\binput\(|\bstdin\b|\bopen\(0")


def code_in(reply: str, names: Sequence[str]) -> str:
    """The last block that defines one of `names`, or with none that reads input. Or else the longest.

    Blocks marked as Python go before unmarked ones. A reply with no block is all code.
    """
    reply = reply.replace("\r\n", "\n")
    blocks = _blocks(reply if reply.count("```") < 2 else _FENCE_AFTER_TEXT.sub(r"\n\1", reply))
    marked = [text for language, text in blocks if language in _PYTHON]
    if not (texts := marked or [text for language, text in blocks if not language]):
        return "" if blocks else reply
    whole = [text for text in texts if parsed(textwrap.dedent(text))]
    if names:
        fitting = [text for text in whole or texts if any(_defines(text, name) for name in names)]
    else:
        fitting = [text for text in whole if _READS_INPUT.search(text)]
    if not fitting:
        return max(reversed(texts), key=len)
    return _with_helpers(fitting[-1], [text for text in whole if text is not fitting[-1]])


def _with_helpers(code: str, others: Sequence[str]) -> str:
    """Adds the definitions and imports, from other blocks, of the names that `code` uses and lacks."""
    statements = [node for text in others if (tree := parsed(text)) for node in tree.body]
    for _ in statements[:_MAX_HELPERS]:  # A helper may need another.
        if (tree := parsed(code)) is None:
            break
        nodes = [*ast.walk(tree)]
        lacking = {node.id for node in nodes if isinstance(node, ast.Name)} - {*chain(*map(_bound_by, nodes))}
        wanted = (node for node in reversed(statements) if lacking.intersection(_declared_by(node)))
        if (helper := next(wanted, None)) is None:
            break
        code = f"{ast.unparse(helper)}\n\n{code}"
    return code


def _declared_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [*chain(*map(_bound_by, statement.names))]
    return (
        [*chain(*map(_bound_by, statement.targets))]
        if isinstance(statement, ast.Assign)
        else _bound_by(statement)
    )


def _bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    if isinstance(node, ast.arg):
        return [node.arg]
    return [node.id] if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else []


def _blocks(reply: str) -> list[tuple[str, str]]:
    """Each block's language and text. The last may be unclosed."""
    blocks, opening = [], None
    for line in _FENCE.finditer(reply):
        if opening is None:
            opening = line
        elif len(line["indent"]) >= len(opening["indent"]) + 4:  # It is in a docstring.
            continue
        elif not line["language"] and line["fence"].startswith(opening["fence"]):
            blocks.append(_block(opening, reply[opening.end() : line.start()]))
            opening = None
    if opening is not None and not blocks and not opening["language"] and opening.start():
        # A reply that goes on from an open block in its prompt only closes it.
        after = reply[opening.end() :]
        return [
            ("", after if re.search(r"(?m)^(def|class|import|from) ", after) else reply[: opening.start()])
        ]
    return [*blocks, _block(opening, reply[opening.end() :])] if opening else blocks


def _block(opening: re.Match[str], text: str) -> tuple[str, str]:
    return opening["language"].lower(), re.sub(rf"(?m)^{opening['indent']}", "", text).strip("\n")


def _defines(code: str, name: str) -> bool:
    return bool(re.search(rf"(?m)^\s*(async def|def|class) +{re.escape(name)}\b|^{re.escape(name)} *=", code))


def ways_to_complete(opening: str, code: str, names: Sequence[str]) -> list[list[str]]:
    """The sources to run, in each of the ways that `code` may be meant. The first way that compiles is taken.

    `opening` is a prompt that ends inside a function. It is kept even if the reply repeats the function,
    since it may import names or define another.
    """
    if not opening:
        return [[code], [textwrap.dedent(code)]]
    opening = opening.rstrip() + "\n"
    if any(_defines(code, name) for name in names):
        return [[f"{opening}    pass\n", each] for each in (code, textwrap.dedent(code))]
    # A body may have lost its first line's indentation, as answers are stripped, or may never have had any.
    bodies = [code] if code[:1] in " \t" else [f"    {code}", textwrap.indent(code, "    "), f"\t{code}"]
    return [[opening + body] for body in bodies]
