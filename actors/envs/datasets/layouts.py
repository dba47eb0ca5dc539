"""The layouts of public benchmarks, and the column names that mean the same thing in any file."""

from dataclasses import dataclass

INPUTS = ("input", "prompt", "question", "messages")
TARGETS = ("output", "answer", "target")
CONTEXTS = ("context", "contexts", "passage", "passages")
"""Columns that the prompt is about. They are shown ahead of it, in this order."""
QUESTION_CONTEXTS = (
    *("background", "scenario", "paragraph", "article", "document", "story", "narrative", "stimulus"),
    *("premise", "body"),
)
"""Further such columns, for a `question` only. Beside a `prompt`, a `story` may well be the wanted reply."""
OPTION_TARGETS = (
    *("answerkey", "answer_key", "label", "correct", "correct_answer", "correct_option", "correct_choice"),
    *("gold", "answer_idx", "answer_index", "correct_index", "cop", "correct_answer_num"),
    *("answer_letter", "correct_answer_id", "gold_label"),
)
"""Further names for the target of a row that has options. In other rows they could mean anything."""


@dataclass(frozen=True, slots=True)
class Layout:
    """How one family of files is read. Names are normalised columns, or dotted paths.

    A layout gives only what the usual names do not find, and whatever the user names overrides it.
    """

    name: str
    needs: tuple[str, ...] = ()
    """The fields that a row must have to be in this layout."""
    prompt: str | None = None
    context: tuple[str, ...] = ()
    """Fields that are shown ahead of the prompt, besides `CONTEXTS`."""
    joiner: str = "\n\n"
    """What goes between the context and the prompt."""
    appended: tuple[str, str] | None = None
    """A field that is shown after the prompt, and the line that introduces it."""
    prompt_may_be_empty: bool = False
    options: tuple[str, ...] = ()
    """A field that holds the options, or a field for each."""
    counts_from_0: bool = False
    """Whether a target counts the options from 0, though their columns are numbered from 1."""
    targets: tuple[str, ...] = ()
    """Fields that may hold the target. The first that is filled in counts."""
    separator: str | None = None
    """What separates several right answers in the target."""
    wrong_answers: tuple[str, ...] = ()
    """Fields whose values are shuffled with the target's to make the options."""


PLAIN = Layout("plain columns")
NO_HEADER = Layout("a prompt and a target, with no header")
MMLU_WITHOUT_HEADER = Layout("MMLU with no header")
_ASSERTIONS = ("test_list", "Your code should pass these tests:")
_STARTER_CODE = ("starter_code", "Begin with this code:")

LAYOUTS = (
    Layout(
        "ARC or CommonsenseQA",
        ("question.stem", "question.choices"),
        prompt="question.stem",
        options=("question.choices",),
    ),
    Layout("ARC or CommonsenseQA", ("question", "choices", "answerkey")),
    Layout("OpenBookQA", ("question_stem", "choices"), prompt="question_stem"),
    Layout(
        "HellaSwag",
        ("ctx", "endings"),
        prompt="ctx",
        context=("activity_label",),
        joiner=": ",
        options=("endings",),
    ),
    Layout(
        "GPQA",
        ("correct_answer", "incorrect_answer_1"),
        targets=("correct_answer",),
        wrong_answers=tuple(f"incorrect_answer_{number}" for number in range(1, 26)),
    ),
    Layout(
        "SciQ",
        ("correct_answer", "distractor1"),
        targets=("correct_answer",),
        wrong_answers=tuple(f"distractor{number}" for number in range(1, 26)),
    ),
    Layout("BIG-bench", ("input", "target", "task_prefix"), context=("task_prefix",)),
    Layout("BIG-bench", ("input", "target", "target_scores")),
    Layout("BIG-bench", ("input", "target_scores"), context=("task_prefix",), options=("target_scores",)),
    Layout("AGIEval", ("passage", "question", "options", "label")),
    Layout("BBQ", ("context", "question", "ans0", "ans1", "label")),
    Layout("MMLU", ("question", "choices", "answer", "subject")),
    Layout("SVAMP", ("body", "question"), joiner=" "),
    Layout(
        "Alpaca",
        ("instruction", "input"),
        prompt="input",
        context=("instruction",),
        prompt_may_be_empty=True,
        targets=("answer", "output", "response"),
    ),
    Layout("Alpaca", ("instruction",), prompt="instruction", targets=("answer", "output", "response")),
    Layout("ShareGPT", ("conversations",), prompt="conversations"),
    Layout("ShareGPT", ("conversation",), prompt="conversation"),
    Layout("MT-Bench", ("turns",), prompt="turns", targets=("reference",)),
    Layout("SQuAD", ("question", "answers.text"), targets=("answers",)),
    # These have SQuAD's columns, but their `answers`, three or more, are options and mostly wrong.
    *(
        Layout("ReClor or QuAIL", ("context", "question", "answers.2", mark), options=("answers",))
        for mark in ("label", "id_string", "correct_answer_id", "correct_index", "answer_idx", "answer_index")
    ),
    Layout("SQuAD", ("context", "question", "answers"), targets=("answers",)),
    Layout("TriviaQA", ("question", "answer.aliases")),
    Layout("TruthfulQA", ("question", "correct_answers"), targets=("correct_answers",), separator=";"),
    Layout("DROP", ("context", "ref_text"), prompt="context", targets=("ref_text",), separator="|"),
    Layout("DROP", ("question", "answers_spans.spans"), targets=("answers_spans",)),
    Layout("WinoGrande", ("sentence", "option1", "option2"), prompt="sentence"),
    Layout("PIQA", ("goal", "sol1", "sol2"), prompt="goal", options=("sol1", "sol2"), counts_from_0=True),
    Layout("a query with options", ("query", "choices"), prompt="query"),
    Layout("a query with options", ("query", "options"), prompt="query"),
    Layout("openai/evals", ("input", "ideal"), targets=("ideal",)),
    Layout("verl", ("prompt", "reward_model.ground_truth"), targets=("reward_model.ground_truth",)),
    Layout("promptfoo", ("__expected",), targets=("__expected",)),
    Layout("promptfoo", ("__expected1",), targets=("__expected1",)),
    Layout("OlympiadBench", ("question", "final_answer"), targets=("final_answer",)),
    # Only MBPP's assertions give the function's name.
    Layout("MBPP", ("text", "test_list"), prompt="text", appended=_ASSERTIONS),
    Layout("MBPP", ("prompt", "test_list"), appended=_ASSERTIONS),
    Layout("HumanEval", ("prompt", "test", "entry_point")),
    Layout("APPS", ("question", "input_output"), appended=_STARTER_CODE),
    Layout(
        "LiveCodeBench",
        ("question_content", "public_test_cases"),
        prompt="question_content",
        appended=_STARTER_CODE,
    ),
    Layout("CodeContests", ("description", "public_tests"), prompt="description"),
    Layout("a persona and a goal, for --user-model", ("goal", "persona"), prompt="goal"),
    Layout("MATH", ("problem",), prompt="problem"),
)
"""The first layout that fits a row is used."""

SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "bard", "bing", "bot", "model"), "assistant"),
    "system": "system",
}
"""The role for each `from` in ShareGPT's messages."""

NESTED_ROWS = ("paragraphs", "qas")
"""SQuAD's lists, from the outside in. Each innermost item is a row, with the fields of those around it."""
