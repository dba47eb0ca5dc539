"""Deciding which of a row's columns make its prompt, options, target and id."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Literal

from actors.envs.datasets.fields import (
    Field,
    Row,
    describe_columns,
    find_column,
    find_field,
    is_empty,
    normalise_name,
    value_at,
)
from actors.envs.datasets.indices import Meaning
from actors.envs.datasets.layouts import (
    CONTEXTS,
    INPUTS,
    LAYOUTS,
    MMLU_WITHOUT_HEADER,
    NO_HEADER,
    OPTION_TARGETS,
    PLAIN,
    QUESTION_CONTEXTS,
    TARGETS,
    Layout,
)
from actors.envs.datasets.options import other_option_columns, points_at_one_of, usual_option_columns
from actors.envs.datasets.prompts import placeholders_in
from actors.scorers.choices import OPTION_COLUMNS
from protocol.errors import ConfigError

_LAYOUT_PROMPTS = frozenset(layout.prompt for layout in LAYOUTS if layout.prompt)
_ANY_TARGET = frozenset((*TARGETS, *OPTION_TARGETS, *(name for each in LAYOUTS for name in each.targets)))


class NoPromptColumn(ValueError):
    """No column has a name that a prompt's could have. In a table, the header may be missing."""


@dataclass(frozen=True, kw_only=True)
class Columns:
    """What the user said about reading a file. `load_environment` in this package has the same names."""

    input_column: str | None = None
    target_column: str | None = None
    id_column: str | None = None
    choices_column: str | None = None
    image_columns: tuple[str, ...] = ()
    image_folder: Path | None = None
    template: str | None = None
    target_separator: str | None = None
    target_is: Meaning | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    no_header: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.template is not None and not self.placeholders:
            raise ConfigError(
                "the template names no column, so all prompts would be alike; put {input} in it"
            )

    @cached_property
    def placeholders(self) -> list[str]:
        return placeholders_in(self.template or "")

    @cached_property
    def prompt_names(self) -> set[str]:
        """The normalised names of the columns that the prompt would come from, were there no layouts."""
        paths = [*([self.input_column] if self.input_column else INPUTS), *self.placeholders]
        return {normalise_name(name) for path in paths for name in (path, path.partition(".")[0])}

    def may_hold_images(self, column: str, *, is_list: bool) -> bool:
        """Whether a reader must keep a column's bytes: it is named as an image's, or may hold the chat."""
        if is_list and self.template is None and normalise_name(column) in self.prompt_names:
            return True
        return any(
            _matches(column, name) or _matches(column, name.partition(".")[0]) for name in self.image_columns
        )

    def could_be_header(self, names: set[str]) -> bool:
        """Whether a table's line has a prompt's column among its normalised cells."""
        return bool(names & self.prompt_names or (names & _LAYOUT_PROMPTS and names & _ANY_TARGET))


@dataclass(frozen=True, slots=True)
class Roles:
    """What each column is for, in rows that have one particular set of columns."""

    layout: Layout
    prompt: Field | None
    context: tuple[Field, ...]
    appended: tuple[Field, ...]
    placeholders: tuple[tuple[str, Field | None], ...]
    """Each of the template's names, with its field. None stands for the lettered options."""
    options: tuple[Field, ...]
    has_usual_options: bool
    """Whether the `choice` scorer finds the options in the metadata by itself."""
    wrong_answers: tuple[Field, ...]
    targets: tuple[Field, ...]
    id: Field | None
    metadata: tuple[str, ...]
    images: tuple[Field, ...]

    @property
    def prompt_fields(self) -> list[Field]:
        if self.placeholders:
            return [field for _, field in self.placeholders if field]
        return [*self.context, *filter(None, [self.prompt]), *self.appended]

    @property
    def shows_options(self) -> bool:
        """Whether the prompt has a place for lettered options."""
        return not self.placeholders or any(field is None for _, field in self.placeholders)

    @property
    def unused(self) -> list[str]:
        """The columns that reach neither the model nor the target."""
        options = self.options if self.shows_options else ()
        fields = (*self.prompt_fields, *options, *self.wrong_answers, *self.targets, *self.images, self.id)
        used = {field[0] for field in fields if field}
        return [name for name in self.metadata if name not in used]


def find_roles(row: Row, columns: Columns) -> Roles:
    """Raises ValueError if a column that is needed is missing, or if several could be meant."""
    layout = _layout_without_header(row, columns) if columns.no_header else _layout_of(row, columns)
    prompt = _prompt_field(row, columns, layout)
    target = _named_or_usual_target(row, columns, layout, prompt)
    # A target that only a layout finds stays in the metadata, where a user's scorer may be looking for it.
    taken = {target} | ({prompt} if columns.template is None else set())
    metadata = tuple(name for name in row if (name,) not in taken)
    images = tuple(
        dict.fromkeys(field for name in columns.image_columns for field in image_fields(row, name))
    )
    if both := next((field for field in images if field in (prompt, target)), None):
        raise ValueError(
            f"{'.'.join(both)!r} cannot be both an image and the {'prompt' if both == prompt else 'target'}; "
            "to ask the same of every image, use --template 'Describe it. {COLUMN}'"
        )
    free = [name for name in metadata if (name,) != prompt and (name,) not in images]

    targets: tuple[Field, ...] = (target,) if target else ()
    further = () if columns.target_column else _present(row, (*layout.targets, *OPTION_TARGETS))
    sample = next(
        (value for field in (*targets, *further) if not is_empty(value := value_at(row, field))), None
    )
    usual = () if columns.choices_column else usual_option_columns(free)
    options, wrong_answers = usual, tuple[Field, ...]()
    # A user who names the prompt's column has said what to ask. Other options get a warning instead.
    if not usual and (columns.choices_column or columns.no_header or prompt != _named_prompt(row, columns)):
        options = _option_fields(row, columns, layout, free, sample)
        wrong_answers = () if target or options else _present(row, layout.wrong_answers)

    placeholders = _placeholder_fields(
        row, columns, prompt, target, has_options=bool(options or wrong_answers)
    )
    if placeholders and all(field for _, field in placeholders) and not columns.choices_column:
        options, wrong_answers = usual, ()  # The template shows the row in its own way.
    if not columns.target_column:
        shown = [field for _, field in placeholders]
        found = _present(row, layout.targets if not target else ())
        found += _present(row, OPTION_TARGETS if options else ())[:1]
        targets += tuple(field for field in found if field not in (*shown, prompt, *options))

    context = appended = tuple[Field, ...]()
    if prompt and not columns.input_column and columns.template is None:
        is_question = normalise_name(prompt[0]).startswith("question")
        context = _present(row, (*layout.context, *(QUESTION_CONTEXTS if is_question else ()), *CONTEXTS))
        appended = _present(row, layout.appended[:1] if layout.appended else ())
    return Roles(
        layout=layout,
        prompt=prompt,
        context=tuple(field for field in context if field not in (prompt, *targets, *options, *images)),
        appended=tuple(field for field in appended if field not in targets),
        placeholders=placeholders,
        options=options,
        has_usual_options=bool(usual),
        wrong_answers=wrong_answers,
        targets=targets,
        id=_require(row, columns.id_column, "--id-column") if columns.id_column else None,
        metadata=metadata,
        images=images,
    )


def image_fields(row: Row, name: str) -> list[Field]:
    """The field that `name` names, or the columns that its `*` matches: `image_2` before `image_10`."""
    if field := find_field(row, name):
        return [field]
    matched = [column for column in row if "*" in name and _matches(column, name)]
    return [(column,) for column in sorted(matched, key=lambda column: (len(column), column))]


def _matches(column: str, pattern: str) -> bool:
    return fnmatchcase(normalise_name(column), normalise_name(pattern).replace("[", "[[]"))


def _layout_of(row: Row, columns: Columns) -> Layout:
    usual_prompts = {normalise_name(name) for name in row}.intersection(INPUTS)
    for layout in LAYOUTS:
        # A layout's own prompt never displaces a column with one of the usual names.
        displaces = layout.prompt and usual_prompts - {layout.prompt.partition(".")[0]}
        if not displaces and all(find_field(row, path) for path in layout.needs):
            return layout
    return PLAIN


def _layout_without_header(row: Row, columns: Columns) -> Layout:
    """The first column is the prompt and the last is the target, with nothing or options between them."""
    first, *rest = row
    named = ((columns.input_column, first), (columns.target_column, [first, *rest][-1]))
    if any(name and normalise_name(name) != usual for name, usual in named):
        return replace(PLAIN, prompt=first if columns.target_column != first else None)
    if len(rest) <= 1:
        return replace(NO_HEADER, prompt=first, targets=tuple(rest))
    *options, last = rest
    if len(options) > 1 and (points_at_one_of(row[last], len(options)) or row[last] in map(row.get, options)):
        return replace(MMLU_WITHOUT_HEADER, prompt=first, options=tuple(options), targets=(last,))
    return replace(PLAIN, prompt=first) if columns.target_column else PLAIN


def _prompt_field(row: Row, columns: Columns, layout: Layout) -> Field | None:
    of_layout = find_field(row, layout.prompt) if layout.prompt else None
    if columns.input_column:
        named = _require(row, columns.input_column, "--input-column")
        return of_layout if of_layout and of_layout[:1] == named else named
    if columns.template is not None and ("input" not in columns.placeholders or find_field(row, "input")):
        return None
    if of_layout:
        return of_layout
    if column := find_column(row, INPUTS):
        return (column,)
    problem = ValueError if _present(row, INPUTS) or columns.no_header else NoPromptColumn
    raise problem(
        f"cannot tell which of {describe_columns(row)} holds the prompt; name it with --input-column"
    )


def _named_prompt(row: Row, columns: Columns) -> Field:
    """Empty if the user named none."""
    return (find_field(row, columns.input_column) or ()) if columns.input_column else ()


def _named_or_usual_target(row: Row, columns: Columns, layout: Layout, prompt: Field | None) -> Field | None:
    others = {name: value for name, value in row.items() if (name,) != prompt}
    if columns.target_column:
        return _require(others, columns.target_column, "--target-column")
    usual = [(name,) for name in others if normalise_name(name) in TARGETS]
    if len(usual) <= 1:
        return usual[0] if usual else None
    if preferred := [field for field in _present(others, layout.targets) if field in usual]:
        return preferred[0]
    raise ValueError(
        f"cannot tell which of {describe_columns(others)} holds the target; name it with --target-column"
    )


def _option_fields(
    row: Row, columns: Columns, layout: Layout, free: list[str], target: object
) -> tuple[Field, ...]:
    if named := columns.choices_column:
        names = [named] if find_field(row, named) else named.split(",")
        return tuple(_require(row, name.strip(), "--choices-column") for name in names)
    if layout.options:
        return tuple(field for field in _present(row, layout.options) if field[0] in free or field[1:])
    return other_option_columns(row, free, target)


def _placeholder_fields(
    row: Row, columns: Columns, prompt: Field | None, target: Field | None, *, has_options: bool
) -> tuple[tuple[str, Field | None], ...]:
    fields: dict[str, Field | None] = {}
    for name in columns.placeholders:
        literal = f"for the text {{{name}}} itself, double its braces"
        field = prompt if name == "input" and prompt else find_field(row, name)
        if field and target and field == target[: len(field)]:
            raise ValueError(f"the template's {{{name}}} would show the model its target; {literal}")
        if has_options and normalise_name(name) in OPTION_COLUMNS:
            fields[name] = None
        elif field:
            fields[name] = field
        elif "." not in name or isinstance(row.get(name.partition(".")[0]), dict):
            raise ValueError(f"the template's {{{name}}} is none of {describe_columns(row)}; {literal}")
    if columns.placeholders and not fields:
        raise ValueError(f"the template names none of {describe_columns(row)}; put one in braces")
    return tuple(fields.items())


def _present(row: Row, paths: Iterable[str]) -> tuple[Field, ...]:
    return tuple(field for path in paths if (field := find_field(row, path)))


def _require(row: Row, path: str, flag: str) -> Field:
    if field := find_field(row, path):
        return field
    raise ValueError(f"{flag} {path!r} is none of {describe_columns(row)}")
