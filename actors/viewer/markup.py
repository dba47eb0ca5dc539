"""Markdown and code as trees of plain data, from which the page builds elements.

No HTML is made or parsed, so no text can become a script, a link or an image. A node is a string, or
`[tag, detail, children]`, whose detail is a list item's number or the kind of a piece of code.
"""

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token

Node = str | list[Any]
MARKDOWN = "markdown"

# Longer texts stay plain, because parsing them would hold up the page.
_LONGEST_MARKDOWN = 100_000
_LONGEST_CODE = 20_000
_DEEPEST = 16
_SIGN_OF_MARKDOWN = re.compile(
    r"^ {0,3}(?:```|~~~|#{2,6} \w|[-*] \S|\|.*\| *$)|(?<![\w)])\*\*\w|`[^`\n]+`", re.M
)
_PYTHON_PROGRAM = re.compile(r"^(?:(?:async )?def \w+\(|class \w+[:(]|from [\w.]+ import )", re.M)
_LANGUAGES = {
    *(
        "bash",
        "sh",
        "shell",
        "console",
        "c",
        "cpp",
        "c++",
        "csharp",
        "css",
        "diff",
        "dockerfile",
        "go",
        "html",
    ),
    *("java", "javascript", "js", "json", "kotlin", "php", "python", "python3", "py", "r", "ruby", "rust"),
    *("sql", "swift", "toml", "ts", "typescript", "xml", "yaml"),
}
"""A model names the language, so it may choose only among Pygments' best-tried lexers."""
_KINDS = {
    "comment": Token.Comment,
    "keyword": Token.Keyword,
    "string": Token.Literal.String,
    "number": Token.Literal.Number,
    "name": Token.Name.Function,
    "builtin": Token.Name.Builtin,
    "key": Token.Name.Tag,
    "added": Token.Generic.Inserted,
    "removed": Token.Generic.Deleted,
}


def tree_of(text: str, language: str) -> list[Node] | None:
    """The tree of Markdown, or of code in another language. None if the text is best shown as it is."""
    if language != MARKDOWN:
        return [_code_block(text, language)]
    if "```" not in text and _PYTHON_PROGRAM.search(text):  # Markdown would take its comments for headings.
        return [_code_block(text, "python")]
    if len(text) > _LONGEST_MARKDOWN or not _SIGN_OF_MARKDOWN.search(text):
        return None
    try:
        return list(_nodes(SyntaxTreeNode(_parser().parse(text)).children))
    except (_TooDeep, RecursionError):
        return None


class _TooDeep(Exception):
    """The parser drops what is nested past its limit, so such a text is not rendered."""


@functools.cache
def _parser() -> MarkdownIt:
    """Without the rules that hide characters of a reply: links, escapes as in `\\(x\\)`, and indentation."""
    hiding = ["link", "image", "autolink", "reference", "escape", "entity", "newline", "lheading"]
    return MarkdownIt("commonmark", {"html": False}).enable("table").disable(hiding)


def _nodes(siblings: Sequence[SyntaxTreeNode], depth: int = 0) -> Iterator[Node]:
    if depth > _DEEPEST:
        raise _TooDeep
    for node in siblings:
        children = list(_nodes(node.children, depth + 1))
        if node.type == "text":
            yield node.content
        elif node.type in ("fence", "code_block"):
            yield _code_block(node.content.removesuffix("\n"), node.info.strip().partition(" ")[0])
        elif node.type == "code_inline":
            yield ["code", None, [node.content]]
        elif node.type in ("em", "strong") and _is_not_emphasis(node):
            yield from (node.markup, *children, node.markup)
        elif node.type == "inline":
            yield from children
        else:
            yield [node.tag, node.info if node.type == "list_item" and node.info else None, children]


def _is_not_emphasis(node: SyntaxTreeNode) -> bool:
    """In `3*4 + 5*6` and `__init__` the signs are the text itself, and a reader must see them."""
    before = node.previous_sibling
    follows_operand = (
        before is not None and before.type == "text" and re.search(r"[\w)\]]\Z", before.content[-1:])
    )
    return bool(follows_operand) or node.markup.startswith("_")


def _code_block(code: str, language: str) -> Node:
    language = language.lower()
    if language not in _LANGUAGES or len(code) > _LONGEST_CODE:
        return ["pre", None, [code]]
    pieces: list[Node] = []
    for kind, tokens in groupby(_lexer(language).get_tokens(code), lambda token: _kind_of(token[0])):
        text = "".join(text for _, text in tokens)
        pieces.append(["span", kind, [text]] if kind else text)
    return ["pre", None, pieces]


@functools.cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, stripnl=False, ensurenl=False)


@functools.cache
def _kind_of(token_type: Any) -> str | None:
    return next((kind for kind, family in _KINDS.items() if token_type in family), None)
