"""The code scorer: layouts, finding the code, and what does not pass."""

import json

import pytest

from actors import CodeScorer, ConfigError, Task, load_environment, run_episodes
from actors.envs.datasets.chat import ask

pytestmark = pytest.mark.anyio

OPENING = (
    'import math\n\n\ndef half(n):\n    return n / 2\n\n\ndef area(d):\n    """Of a circle, rounded."""\n'
)
BODY = "    radius = half(d)\n    return round(math.pi * radius**2)\n"
COMPLETION = {"prompt": OPENING, "entry_point": "area", "test": "def check(f):\n    assert f(4) == 13\n"}
ASSERTIONS = {"text": "Write a function to double a number.", "test_list": ["assert twice(2) == 4"]}
CASES = {
    "question": "Add them.",
    "test_cases": [{"input": "1 2\n", "output": "3"}, {"input": "4 5", "output": "9\n"}],
}
CALLS = {
    "question": "Add them.",
    "input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]}),
}
TWICE = "def twice(n):\n    return 2 * n"

PASSING = [
    (COMPLETION, BODY),
    (COMPLETION, f"Here:\n```python\ndef area(d):\n{BODY}```\nUse it as:\n```python\nprint(area(1))\n```"),
    (COMPLETION, f"```\n{OPENING}{BODY}\nif __name__ == '__main__':\n    area(input())\n```"),
    (ASSERTIONS, f"<think>```python\ndef twice(n): pass\n```</think>```py\n{TWICE}\nprint('x' * 10**7)\n```"),
    (ASSERTIONS, f"```python\ndef twice(n): return 0\n```\nNo, rather:\r\n```Python\r\n{TWICE}\r\n```"),
    (CASES, "```python\nprint(sum(map(int, input().split())), '')\n```"),
    (CALLS, "class Solution:\n    def add(self, a: int, b: Optional[int]):\n        return a + b"),
]
FAILING = [
    (COMPLETION, "", "no answer"),
    (COMPLETION, "    pass", "AssertionError, at `assert f(4) == 13`"),
    (COMPLETION, "    exit(0)", "SystemExit"),
    (COMPLETION, "    import os; print('passed', flush=True); os._exit(0)", "before its tests had"),
    (COMPLETION, "    while True: pass", "ran for over 2 s"),
    (COMPLETION, "    return type('Any', (), {'__eq__': lambda *_: True})()", "equals anything"),
    (COMPLETION, "    import no_such_module", "ModuleNotFoundError"),
    (ASSERTIONS, f"import sys; sys.exit(0)\n{TWICE}", "SystemExit"),
    (ASSERTIONS, "I cannot do that.", "SyntaxError"),
    (CASES, "print(3)", "case 2 of 2: it printed '3\\n'"),
    (CASES, "print(sum(map(int, input().split()))); 1 / 0", "ZeroDivisionError"),
    (CALLS, "def add(a, b): return a - b", "case 1 returned -1"),
]


async def graded(rows_and_replies, backend, seconds):
    async def reply(turn):
        return {"role": "assistant", "content": rows_and_replies[int(turn.task_id) - 1][1]}

    env = await load_environment([row for row, *_ in rows_and_replies])
    result = await run_episodes(env=env, policy=reply, scorer=CodeScorer(timeout=seconds), sandbox=backend)
    return result.episodes


async def test_right_code_passes_however_it_is_written(backend):
    assert {(each.reward, each.explanation) for each in await graded(PASSING, backend, 30)} == {
        (1, "every test passed")
    }


async def test_wrong_code_gets_0_and_the_reason(backend):
    endless = [case for case in FAILING if "while" in case[1]]
    others = [case for case in FAILING if case not in endless]
    episodes = await graded(others, backend, 30) + await graded(endless, backend, 2)
    for (_, reply, reason), episode in zip(others + endless, episodes, strict=True):
        assert (reply, episode.reward, reason in episode.explanation) == (reply, 0, True), episode.explanation


async def test_tests_that_cannot_run_fail_the_episode(bubblewrap):
    row = ASSERTIONS | {"test_imports": ["import no_such_module"]}
    [episode] = await graded([(row, TWICE)], bubblewrap, 30)
    assert (episode.reward, "install that" in episode.error.message) == (None, True)


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (
            ASSERTIONS,
            "a number.\n\nYour code should pass these tests:\n\nassert twice(2) == 4",
        ),
        ({"prompt": "Double.", "test_list": "['assert a', 'assert b']"}, "tests:\n\nassert a\nassert b"),
        (CALLS | {"starter_code": "def add(a, b):"}, "Add them.\n\nBegin with this code:\n\ndef add(a, b):"),
        (CALLS | {"starter_code": ""}, "Add them."),
        ({"description": "Add them.", "public_tests": {"input": ["1 2"], "output": ["3"]}}, "Add them."),
    ],
)
async def test_a_prompt_shows_what_the_code_must_be_called(row, prompt):
    [task] = [task async for task in (await load_environment([row])).tasks]
    assert task.input.endswith(prompt)
    CodeScorer().check_task(task)


@pytest.mark.parametrize(
    ("metadata", "problem"),
    [
        ({}, "needs tests"),
        ({"test": "print(f(1))"}, "assert nothing"),
        ({"test": "def check(f):\n    assert f(1)"}, "needs `entry_point`"),
        ({"test": "assert.equal(f(1), 2);"}, "only Python"),
        ({"test_cases": [{"input": "1"}]}, "an `input` and an `output`"),
    ],
)
def test_a_row_with_no_usable_tests_is_refused(metadata, problem):
    with pytest.raises(ConfigError, match=problem):
        CodeScorer().check_task(Task("1", "Write it.", metadata=metadata))


async def test_with_no_sandbox_nothing_is_played(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(ConfigError, match="--sandbox none"):
        await run_episodes([Task("1", "Hi.", metadata=ASSERTIONS)], env=ask, policy=str, scorer=CodeScorer())


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("body", "seconds", "passed"),
    [(None, 30, 164), ("    pass", 30, 0), ("    import os; os._exit(0)", 30, 0), ("    while 1: 1", 0.5, 0)],
)
async def test_humaneval(bubblewrap, conformance, body, seconds, passed):
    rows = map(json.loads, (conformance / "humaneval" / "HumanEval.jsonl").read_text().splitlines())
    episodes = await graded([(row, body or row["canonical_solution"]) for row in rows], bubblewrap, seconds)
    assert (len(episodes), sum(each.reward for each in episodes)) == (164, passed)
