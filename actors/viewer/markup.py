"""Markdown and code as trees of plain data, from which the page builds elements.

No HTML is made or parsed, so no text can become a script, a link or an image. A node is a string, or
`[tag, detail, children]`, whose detail is the kind of a piece of text, such as a keyword or an item's marker.

Nothing that a model wrote may be lost. So each block's characters are counted, and unless every one is either
shown or the sign of an element, the block stays as it was written.
"""

import functools
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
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
_COLOURING_SECONDS = 0.5
"""Of processor time, for one text. Some lexers take quadratic time on repetitive code."""
_SIGN_OF_MARKDOWN = re.compile(
    r"^ {0,3}(?:```|~~~|#{2,6} \w|[-*] \S|\|.*\| *$)|(?<![\w)])\*\*\w|`[^`\n]+`", re.M
)
_DEFINITION = re.compile(r"^(?:(?:async )?def \w+\(|class \w+[:(])", re.M)
_IMPORT = re.compile(r"^from [\w.]+ import (?:[(*]|\w+(?:(?:, ?| as )\w+)*\s*(?:#|$))", re.M)
_PROSE = re.compile(r"^(?:\*\*\w|[A-Z][a-z']*[,:.!]? [\w*`])", re.M)
_LINE_END = re.compile(r"\r\n?|\n")
_QUOTE_SIGNS = re.compile(r"(?: *>(?= (?!\d)|$))*")
"""In `>>> x`, `>= y` and `> 5` they are text."""
_ENDS_OPERAND = re.compile(r"[\w)\]/*]")
_BEGINS_OPERAND = re.compile(r"[\w/*]")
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
    deadline = time.thread_time() + _COLOURING_SECONDS
    if language != MARKDOWN:
        return [_code_block(text, language, deadline)]
    if "```" not in text:  # Markdown would take a program's comments for headings.
        has_definition = _DEFINITION.search(text)
        if (has_definition or _IMPORT.search(text)) and not _PROSE.search(text):
            return [_code_block(text, "python", deadline)]
        if has_definition:
            return None
    if len(text) > _LONGEST_MARKDOWN or not _SIGN_OF_MARKDOWN.search(text):
        return None
    try:
        renderer = _Renderer(text, deadline)
        blocks = SyntaxTreeNode(_parser().parse(text)).children
        return [node for block in blocks for node in renderer.render(block)]
    except (_TooDeep, RecursionError):
        return None


class _TooDeep(Exception):
    """The parser drops what is nested past its limit, so such a text is not rendered."""


@functools.cache
def _parser() -> MarkdownIt:
    """Without the rules that hide characters of a reply: links, escapes as in `\\(x\\)`, and indentation."""
    hiding = ["link", "image", "autolink", "reference", "escape", "entity", "newline", "lheading"]
    return MarkdownIt("commonmark", {"html": False}).enable("table").disable(hiding)


class _Renderer:
    """Renders the blocks of one text."""

    def __init__(self, text: str, deadline: float) -> None:
        self._lines, self._deadline = _LINE_END.split(text), deadline
        self._signs: list[str] = []
        """The characters of the current block for which its elements stand."""

    def render(self, block: SyntaxTreeNode) -> list[Node]:
        lines = self._lines_of(block)
        self._signs = [match[0] for line in lines if (match := _QUOTE_SIGNS.match(line))]
        nodes, written = list(self._nodes([block], 0)), "\n".join(lines).rstrip()
        lost = Counter("".join(written.split())) - Counter("".join([*_texts_of(nodes), *self._signs]))
        return [["p", "verbatim", [written]]] if lost else nodes

    def _lines_of(self, block: SyntaxTreeNode) -> list[str]:
        start, end = block.map or (0, 0)
        return self._lines[start:end]

    def _nodes(self, siblings: Sequence[SyntaxTreeNode], depth: int) -> Iterator[Node]:
        if depth > _DEEPEST:
            raise _TooDeep
        for at, node in enumerate(siblings):
            children = list(self._nodes(node.children, depth + 1))
            if node.type == "text":
                yield node.content
            elif node.type in ("fence", "code_block"):
                yield from self._code(node)
            elif node.type in ("em", "strong") and not _is_bold(siblings, at, children):
                yield from (node.markup, *children, node.markup)
            elif node.type == "inline":
                yield from children
            elif node.type == "list_item":  # A bullet in place of its sign would turn `- 5` into 5.
                yield ["li", None, [["span", "marker", [node.info + node.markup]], *children]]
            else:
                self._signs.append(self._signs_of(node))
                yield [node.tag, None, [node.content] if node.type == "code_inline" else children]

    def _code(self, node: SyntaxTreeNode) -> Iterator[Node]:
        label = node.info.strip()
        if node.type == "fence":
            self._signs += [node.markup, *re.findall(r"^[ >]*([`~]+) *$", self._lines_of(node)[-1])]
        if label.lower() in _LANGUAGES:
            self._signs.append(label)
        elif label:
            yield ["span", "label", [label]]
        yield _code_block(node.content.removesuffix("\n"), label.partition(" ")[0], self._deadline)

    def _signs_of(self, node: SyntaxTreeNode) -> str:
        if node.type in ("strong", "code_inline"):
            return node.markup * 2
        if node.type == "table":
            head, rule, *rows = (line.lstrip(" >").rstrip() for line in self._lines_of(node))
            columns = len(node.children[0].children[0].children)
            return rule + "".join(_dividers(row, columns) for row in (head, *rows))
        if node.type == "heading":  # In `#### 18` and `# of apples` the sign is text.
            title = node.children[0].content
            is_title = any(map(str.isalpha, title)) and not (node.markup == "#" and title[0].islower())
            return node.markup * is_title
        return node.markup if node.type == "hr" else ""


def _dividers(row: str, columns: int) -> str:
    """The bars that divide a table's row. It has none if some are text, as in `|x|` or in a code span."""
    cells = row.removeprefix("|").removesuffix("|").split("|")
    is_divided = len(cells) <= columns and not any(cell.count("`") % 2 for cell in cells)
    return "|" * row.count("|") * is_divided


def _is_bold(siblings: Sequence[SyntaxTreeNode], at: int, children: Sequence[Node]) -> bool:
    """In `2 *3* 4`, `x**2 + y**2`, `__init__` and `**/*.py` the signs are text, and a reader must see them.

    Nothing tells italics from a product, so a single asterisk always stays.
    """
    # By index, because a node's `previous_sibling` searches all its siblings.
    before, after = (
        siblings[to].content if 0 <= to < len(siblings) and siblings[to].type == "text" else ""
        for to in (at - 1, at + 1)
    )
    inside = "".join(_texts_of(children))
    return siblings[at].markup == "**" and not (
        _ENDS_OPERAND.match(before[-1:])
        or _BEGINS_OPERAND.match(after)
        or inside.startswith(("/", ",", ")"))
        or inside.endswith(("/", "("))
        or (before.rstrip()[-1:].isdigit() and inside[:1].isdigit() and after.lstrip(" ")[:1].isdigit())
    )


def _texts_of(nodes: Sequence[Node]) -> Iterator[str]:
    for node in nodes:
        yield from [node] if isinstance(node, str) else _texts_of(node[2])


def _code_block(code: str, language: str, deadline: float) -> Node:
    language, plain = language.lower(), ["pre", None, [code]]
    if language not in _LANGUAGES or len(code) > _LONGEST_CODE:
        return plain
    tokens = takewhile(lambda _: time.thread_time() < deadline, _lexer(language).get_tokens(code))
    pieces: list[Node] = []
    for kind, alike in groupby(tokens, lambda token: _kind_of(token[0])):
        text = "".join(text for _, text in alike)
        pieces.append(["span", kind, [text]] if kind else text)
    # Time may have run out, and some lexers drop a last line that has no line end.
    return ["pre", None, pieces] if "".join(_texts_of(pieces)) == _LINE_END.sub("\n", code) else plain


@functools.cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, stripnl=False, ensurenl=False)


@functools.cache
def _kind_of(token_type: Any) -> str | None:
    return next((kind for kind, family in _KINDS.items() if token_type in family), None)
