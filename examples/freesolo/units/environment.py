"""A single-turn Freesolo environment: convert a quantity, and end with the number."""

import rules
from freesolo.datasets import TaskExample
from freesolo.environments import EnvironmentSingleTurn, RewardMetric, RewardResult


class Units(EnvironmentSingleTurn):
    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance

    def build_prompt_messages(self, example: TaskExample, prompt_text: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": example.input}]

    def score_response(self, example: TaskExample, response_text: str) -> RewardResult:
        answer, expected = rules.last_number(response_text), float(example.output)
        is_right = answer is not None and abs(answer - expected) <= self.tolerance * expected
        return RewardResult(
            score=float(is_right),
            reason=f"read {answer}, expected {expected}",
            metrics=(RewardMetric("gave_a_number", score=float(answer is not None)),),
        )


def load_environment(tolerance: float = 0.01) -> Units:
    return Units(tolerance)
