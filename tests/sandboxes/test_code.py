"""The code scorer: layouts, finding the code, and what does not pass."""

import json
from dataclasses import replace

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
WRONG = "def twice(n): return 0"
CASE = """import unittest
class T(unittest.TestCase):
    def test_it(self):
        self.assertEqual(twice(2), 4)
"""


def with_script(script):
    return {"question": "Write it.", "test": script}


def calls(arguments, result):
    return CALLS | {
        "input_output": json.dumps({"fn_name": "add", "inputs": [arguments], "outputs": [result]})
    }


def fenced(*blocks):
    return "\nAnd:\n".join(f"```python\n{block}\n```" for block in blocks)


PASSING = [
    (COMPLETION, BODY),
    (COMPLETION, f"Here:\n```python\ndef area(d):\n{BODY}```\nUse it as:\n```python\nprint(area(1))\n```"),
    (COMPLETION, f"```\n{OPENING}{BODY}\nif __name__ == '__main__':\n    area(input())\n```"),
    (ASSERTIONS, f"<think>```python\ndef twice(n): pass\n```</think>```py\n{TWICE}\nprint('x' * 10**7)\n```"),
    (ASSERTIONS, f"```python\ndef twice(n): return 0\n```\nNo, rather:\r\n```Python\r\n{TWICE}\r\n```"),
    (CASES, "```python\nprint(sum(map(int, input().split())), '')\n```"),
    (CALLS, "class Solution:\n    def add(self, a: int, b: Optional[int]):\n        return a + b"),
    (CALLS, "def add(a, b):\n    return len(Counter(range(a + b)))"),
    (calls([10**25 + 1], {1: 10**25 + 1}), "def add(n): return {1: n}"),
    (with_script(f"{CASE}unittest.main()"), TWICE),
    (
        with_script(
            f"{CASE}if __name__ == '__main__':\n    # Run.\n    unittest.main(\n        verbosity=2)"
        ),
        TWICE,
    ),
    (ASSERTIONS | {"test_setup_code": "FACTOR = 2"}, "def twice(n): return FACTOR * n"),
    *(
        (ASSERTIONS, fenced(scrap, TWICE))
        for scrap in ("    return n", "def helper(x):", "@cache", "from a import twice")
    ),
    (ASSERTIONS, fenced("import operator", "def twice(n): return plus(n, n)", "plus = operator.add")),
    (ASSERTIONS, fenced(TWICE, "def twice(n):")),
    (
        CASES,
        fenced(
            "print(len(input()))  # A draft that is longer than the answer.",
            "print(eval(input().replace(' ', '+')))",
        ),
    ),
    (
        ASSERTIONS | {"test_list": ["assert abs(2) == 4"]},
        fenced("def abs(n): return 2 * n", "print(abs(10) + abs(20) + abs(1 / 0))"),
    ),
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
    (calls([1], 10**25), "def add(n): return 10**25 + n", "case 1 returned"),
    (
        ASSERTIONS,
        "from functools import cache\nfrom unittest.mock import ANY\ntwice = cache(lambda n: ANY)",
        "equals anything",
    ),
    (with_script(CASE), "def twice(n): raise __import__('unittest').SkipTest", "tried to skip"),
    (
        with_script("class TestTwice:\n    def test_it(self):\n        assert twice(2) == 4"),
        WRONG,
        "AssertionError",
    ),
    (with_script("async def test_it():\n    assert twice(2) == 4"), WRONG, "AssertionError"),
    (with_script("def run(f):\n    assert f(2) == 4") | {"entry_point": "twice"}, WRONG, "AssertionError"),
    (CASES, "while True: pass", "ran for over 2 s"),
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
    rows = [
        ASSERTIONS | {"test_imports": ["import no_such_module"]},
        COMPLETION | {"prompt": f"import no_such_module\n{OPENING}"},
        with_script("def test_it():\n    import no_such_module\n    assert twice(2) == 4"),
    ]
    for episode in await graded([(row, TWICE) for row in rows], bubblewrap, 30):
        assert (episode.reward, "No module named 'no_such_module'" in episode.error.message) == (None, True)


async def test_time_in_which_the_code_gets_no_cpu_costs_no_points(backend):
    [episode] = await graded([(ASSERTIONS, f"import time; time.sleep(1)\n{TWICE}")], backend, 0.5)
    assert episode.reward == 1


@pytest.mark.heavy
async def test_a_missing_image_is_refused_before_any_call(podman):
    with pytest.raises(ConfigError, match="there is no image localhost/missing:1"):
        await graded([(ASSERTIONS, TWICE)], replace(podman, image="localhost/missing:1"), 30)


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
        ({"test": "def test_it(capsys):\n    assert f(1)\ndef test_more(): pass"}, "fixtures or parameters"),
        ({"test": "def verify():\n    assert f(1)"}, "nothing calls its tests"),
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
