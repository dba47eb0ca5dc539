"""Converting one file's rows to tasks."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from actors.envs.datasets import indices
from actors.envs.datasets.assertions import EXPECTED_COLUMN, parse_assertion
from actors.envs.datasets.cells import collection_in, json_in
from actors.envs.datasets.chat import LATER_TURNS, REFERENCE_REPLY
from actors.envs.datasets.columns import Columns, Roles, find_roles, image_fields
from actors.envs.datasets.fields import Row, describe_columns, is_empty, normalise_name, value_at
from actors.envs.datasets.image_cells import without_content
from actors.envs.datasets.images import RowImages, has_image_parts
from actors.envs.datasets.options import (
    NO_OPTIONS,
    Options,
    are_listed_in,
    from_answers,
    from_scores,
    read_options,
    shuffled,
    without_letters,
)
from actors.envs.datasets.prompts import (
    context_text,
    could_be_context,
    fill_template,
    parse_messages,
    with_ending,
)
from actors.envs.datasets.targets import (
    answers_in_cell,
    split_answers,
    with_decimal_point,
)
from actors.scorers.choices import OPTION_COLUMNS, format_options, letter_alone, options_in, target_letter
from actors.scorers.code.tests import code_lines
from actors.scorers.targets import UNANSWERABLE, answers_in_object
from protocol.chat import Message, text_of
from protocol.errors import ConfigError
from protocol.json_data import as_text
from protocol.records import Task

_MAX_COLUMN_SETS = 256
_ROWS_TO_DECIDE = 1_000
_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")

Prompt = str | list[Message]


class RowConverter:
    """Converts the rows of one file, and remembers what it has decided for the whole file.

    A bad row raises ValueError. The caller puts the file and line in front of the message.
    """

    def __init__(
        self,
        columns: Columns,
        read_again: Callable[[], Iterator[Row]],
        *,
        has_cells: bool,
        folder: Path | None,
    ) -> None:
        """`has_cells` says that every value is text, as in a CSV file, and so may spell out a list."""
        self.columns = columns
        self.notes: dict[str, None] = {}
        """What the user should be told about how the rows were read, in order and without repeats."""
        self.shuffles_options = False
        self._read_again, self._has_cells = read_again, has_cells
        self._roles: dict[tuple[str, ...], Roles] = {}  # JSON rows need not all have the same fields.
        self._meaning = columns.target_is
        self._image_folders = [*dict.fromkeys(filter(None, (columns.image_folder, folder)))]
        self._unseen_image_columns = list(columns.image_columns)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def roles(self, row: Row) -> Roles:
        if (roles := self._roles.get(names := tuple(row))) is None:
            if len(self._roles) >= _MAX_COLUMN_SETS:
                self._roles.clear()
            roles = self._roles[names] = find_roles(row, self.columns)
        return roles

    def task(self, task_id: str, row: Row, roles: Roles) -> Task:
        metadata = {name: row[name] for name in roles.metadata}
        images = self._images(row, roles, metadata) if self.columns.image_columns else None
        target = self._target(row, roles, metadata)
        prompt = "" if roles.placeholders else self._prompt(row, roles, metadata)
        reply = prompt.pop() if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" else None
        options = NO_OPTIONS
        if roles.options or roles.wrong_answers:
            options, target = self._offer_options(row, roles, prompt, target, metadata)
        if self.columns.template is not None:
            values = {
                name: value_at(row, field) if field else self._placed_options(row, roles, options)
                for name, field in roles.placeholders
            }
            if images:
                values |= {
                    name: images.marks(field) for name, field in roles.placeholders if field in roles.images
                }
            prompt = fill_template(self.columns.template, values)
        elif prompt and options.texts:
            prompt = with_ending(prompt, format_options(options.texts))
        if reply is not None:  # Training data ends with the wanted reply, which the model must not be shown.
            metadata[REFERENCE_REPLY] = reply
            self.note("a closing assistant message is not shown, and is the target if the row has no other")
            target = text_of(reply.get("content")) if target is None else target
        if not prompt:
            filled = as_text([value for value in (row | metadata).values() if not is_empty(value)])
            raise ValueError(
                f"its prompt is empty, and it has only {filled:.80}; "
                "fill it in, or remove the row if it is no task but a total, units or a note"
            )
        if images or has_image_parts(prompt):
            prompt = (images or RowImages(row, (), self._image_folders)).add_to(prompt, self.note)
        return Task(task_id, prompt, target, metadata)

    def id_of(self, row: Row) -> str:
        """The id in the column that the user named."""
        field = self.roles(row).id
        assert field is not None
        if (value := value_at(row, field)) in (None, ""):
            raise ValueError(f"its {'.'.join(field)!r} is empty; give it an id")
        return as_text(value)

    def unchecked_target(self, row: Row) -> str:
        """A CSV row's target, to check for an ambiguous decimal mark. Empty if the user named the mark."""
        target = None if self.columns.decimal else _raw_target(row, self.roles(row))
        return target if isinstance(target, str) else ""

    def _images(self, row: Row, roles: Roles, metadata: Row) -> RowImages:
        for name in self._unseen_image_columns:
            # A JSON row that has no image may lack the column too, but not every row.
            if not any(image_fields(each, name) for each in chain([row], self._read_again())):
                raise ValueError(f"--image-column {name!r} is none of {describe_columns(row)}")
        self._unseen_image_columns = []
        for name in metadata.keys() & {field[0] for field in roles.images}:
            metadata[name] = without_content(row[name])
        return RowImages(row, roles.images, self._image_folders)

    def _prompt(self, row: Row, roles: Roles, metadata: Row) -> Prompt:
        assert roles.prompt is not None
        value, name = value_at(row, roles.prompt), roles.prompt[-1].casefold()
        if name == "turns" and (turns := _turns_in(value)):
            value = turns[0]
            if turns[1:]:
                metadata[LATER_TURNS] = turns[1:]
                self.note(
                    "each turn is asked after the reply to the one before, and the last reply is scored"
                )
        elif isinstance(value, list) or (value and name == "messages"):
            return parse_messages(value)
        elif name in _MESSAGE_COLUMNS and isinstance(value, str) and value.startswith("[{"):
            with suppress(ValueError):
                return parse_messages(value)
        text = "" if value is None else as_text(value).strip()
        for field in roles.appended if text else ():
            if roles.layout.appended and (code := code_lines(value_at(row, field))) not in text:
                text += f"\n\n{roles.layout.appended[1]}\n\n{code}"
        if not roles.context or not (text or roles.layout.prompt_may_be_empty):
            return text
        parts = []
        for field in roles.context:
            context = context_text(value_at(row, field))
            is_sure = normalise_name(field[0]) in roles.layout.context
            if context not in text and (is_sure or could_be_context(context, text)):
                parts.append(context)
        return roles.layout.joiner.join(filter(None, [*parts, text]))

    def _target(self, row: Row, roles: Roles, metadata: Row) -> Any:
        target, separator = _raw_target(row, roles), self.columns.target_separator
        if not roles.targets:
            return None
        column = roles.targets[0][0]
        if column.startswith("__") and EXPECTED_COLUMN.fullmatch(column) and not is_empty(target):
            if (answers := parse_assertion(target).answers) != target:
                metadata[column] = target
            return answers or target
        if (
            roles.layout.name == "MT-Bench"
            and not self.columns.target_column
            and (turns := _turns_in(target))
        ):
            return turns[-1] or None
        if separator is None and not self.columns.target_column and column in metadata:
            separator = roles.layout.separator
        if not isinstance(target, str):
            listed = answers_in_object(target)
        else:
            listed = answers_in_cell(target) if self._has_cells and separator != "" else None
        if listed == [] or (target == [] and roles.layout.name == "SQuAD"):
            self.note(
                f"a question with no answer has the target {UNANSWERABLE!r}; ask for that with --system"
            )
            listed = [UNANSWERABLE]
        if listed is not None:
            if target and not isinstance(target, str) and column not in metadata:
                return target  # A user's scorer may read the object's fields, and the matchers know them too.
            target = listed
        elif separator:
            target = split_answers(target, separator)
        if isinstance(target, list) and len(target) > 1:
            self.note("a target that lists several answers is met by any one of them")
        if self.columns.decimal != ",":
            return target
        is_split = isinstance(target, list) and self._has_cells
        return [*map(with_decimal_point, target)] if is_split else with_decimal_point(target)

    def _options(self, row: Row, roles: Roles) -> Options:
        if roles.wrong_answers:
            return from_answers(
                _raw_target(row, roles), (value_at(row, each) for each in roles.wrong_answers)
            )
        first = roles.options[0]
        if not roles.has_usual_options:
            scores = from_scores(first[-1], value_at(row, first)) if len(roles.options) == 1 else None
            is_target = scores and self.columns.target_column == first[0]
            return NO_OPTIONS if is_target else scores or without_letters(read_options(row, roles.options))
        if normalise_name(first[0]) not in OPTION_COLUMNS:
            return without_letters(read_options(row, roles.options)) if roles.shows_options else NO_OPTIONS
        for field in roles.options:
            cell = row[field[0]]
            # In a template, the user may have meant the cell's own text.
            is_only_text = roles.placeholders and isinstance(cell, str) and json_in(cell) is None
            if not is_only_text and (options := read_options(row, [field])).texts:
                return without_letters(options) if roles.shows_options else options
        return Options(options_in({name: row[name] for name in roles.metadata if len(name.strip()) == 1}))

    def _offer_options(
        self, row: Row, roles: Roles, prompt: Prompt, target: Any, metadata: Row
    ) -> tuple[Options, Any]:
        """Returns the options to add to the prompt, and the target. The scorer gets them in `metadata`."""
        for name, cell in metadata.items():
            if isinstance(cell, str) and normalise_name(name) in OPTION_COLUMNS:
                metadata[name] = cell if (parsed := json_in(cell)) is None else parsed
        if not (options := self._options(row, roles)).texts:
            return options, target
        is_shown = roles.shows_options
        if not self.columns.choices_column and not options.right and prompt:
            is_shown = isinstance(prompt, str) and (
                roles.has_usual_options or not are_listed_in(prompt, options.texts)
            )
        if options.right and not self.columns.target_column:
            # Such files tend to list the right option first.
            options = shuffled(options, self.columns.seed, prompt)
            self.shuffles_options = True
            self.note(f"the options are shuffled by the seed, {self.columns.seed}")
            if not roles.wrong_answers:
                self.note("the target is the option that has the highest score")
            letters = [ascii_uppercase[index % len(ascii_uppercase)] for index in options.right]
            target = letters if letters[1:] else letters[0]
        elif is_shown or self.columns.choices_column or type(target) is int:
            letter = self._letter_of_text(target, options, row, roles)
            target = letter or self._option_target(target, options, roles)
        else:
            return NO_OPTIONS, target
        if options_in(metadata) != options.texts:
            if "choices" in metadata and ("choices",) not in roles.options:
                metadata["choices_in_file"] = metadata["choices"]
            metadata["choices"] = options.texts
        return options if is_shown else NO_OPTIONS, target

    def _letter_of_text(self, target: Any, options: Options, row: Row, roles: Roles) -> str | None:
        """The letter of a target that is an option's text, if the scorer would not find that option.

        The text may be a letter itself, as a blood group is, or two options may have it.
        """
        if not isinstance(target, str) or target not in options.texts:
            return None
        letters = [each for each, text in zip(ascii_uppercase, options.texts, strict=False) if text == target]
        as_it_is = target_letter(target, options.texts)
        if not letters or as_it_is in letters or indices.whole_number(target) is not None:
            return None
        for field in roles.targets[1:]:  # MedQA gives the letter too, in `answer_idx`.
            if (letter := value_at(row, field)) in letters:
                return str(letter)
        return letters[0] if len(letters) == 1 and self._targets_are_texts else None

    @cached_property
    def _targets_are_texts(self) -> bool:
        """Whether more of the file's targets can only be an option's text than can only be a letter."""
        balance = 0
        for target, options in islice(self._targets_with_options(), _ROWS_TO_DECIDE):
            if isinstance(target, str):
                balance += (target in options.texts) - bool(letter_alone(target, ascii_uppercase))
        return balance > 0

    def _option_target(self, target: Any, options: Options, roles: Roles) -> Any:
        """Returns the target in a form that the `choice` scorer reads rightly, unchanged if possible."""
        if isinstance(target, list):
            return [
                each if isinstance(each, list) else self._option_target(each, options, roles)
                for each in target
            ]
        if (letter := _letter_of_label(target, options)) is not None:
            return letter
        if indices.whole_number(target) is None:
            return target
        if self._meaning is None:
            numbered_from_1 = len(roles.options) > 1 and roles.options[0][-1].endswith("1")
            numbered_from_1 &= not roles.layout.counts_from_0
            unlabelled = (
                (each, listed.texts)
                for each, listed in self._targets_with_options()
                if _letter_of_label(each, listed) is None
            )
            self._meaning = indices.decide(unlabelled, numbered_from_1=numbered_from_1)
        self.note(f"a target that is a number is {indices.DESCRIPTIONS[self._meaning]}")
        return indices.for_scorer(target, options.texts, self._meaning)

    def _targets_with_options(self) -> Iterator[tuple[Any, Options]]:
        """Goes through the whole file. A bad row is reported only if a run reaches it."""
        with suppress(ConfigError):
            for row in self._read_again():
                with suppress(ValueError, TypeError):
                    roles = self.roles(row)
                    if roles.options and (options := self._options(row, roles)).texts:
                        target = self._target(row, roles, {})
                        for each in target if isinstance(target, list) else [target]:
                            yield each, options

    def _placed_options(self, row: Row, roles: Roles, options: Options) -> Any:
        """What a template's `{choices}` stands for."""
        if options.texts:
            return format_options(options.texts)
        return value_at(row, roles.options[0]) if len(roles.options) == 1 else None


def _raw_target(row: Row, roles: Roles) -> Any:
    for field in roles.targets:
        if not is_empty(value := value_at(row, field)):
            return value
    return value_at(row, roles.targets[0]) if roles.targets else None


def _letter_of_label(target: Any, options: Options) -> Any:
    """The letter of the option that the file itself calls `target`, as ARC calls some 1 to 4."""
    if is_empty(target) or not options.labels:
        return None
    wanted = as_text(target).strip().casefold()
    for letter, label in zip(ascii_uppercase[: len(options.texts)], options.labels, strict=False):
        if label is not None and as_text(label).strip().casefold() == wanted:
            return target if wanted == letter.lower() else letter
    return None


def _turns_in(value: Any) -> list[str]:
    turns = collection_in(value) if isinstance(value, str) else value
    return turns if isinstance(turns, list) and all(isinstance(turn, str) for turn in turns) else []
