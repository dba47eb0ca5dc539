"""A multi-turn Freesolo environment: find a number from hints, within each row's budget of turns."""

import rules
from freesolo.datasets import TaskExample
from freesolo.environments import (
    EnvironmentEpisode,
    EnvironmentMultiTurn,
    EnvironmentStepResult,
    RewardMetric,
    RewardResult,
)


class Guess(EnvironmentMultiTurn):
    def start_episode(self, example: TaskExample, prompt_text: str) -> list[dict[str, str]]:
        example.metadata["hints"] = []
        return [{"role": "user", "content": f"{example.input} Reply with one guess at a time."}]

    def max_episode_turns(self, example: TaskExample) -> int:
        return example.record["turns"]

    def step_episode(
        self, example: TaskExample, messages: list[dict[str, str]], assistant_response: str
    ) -> EnvironmentStepResult:
        hint = rules.hint(assistant_response, example.output)
        example.metadata["hints"].append(hint)
        return EnvironmentStepResult(done=hint == rules.RIGHT, messages=({"role": "user", "content": hint},))

    def score_episode(self, example: TaskExample, episode: EnvironmentEpisode) -> RewardResult:
        hints = example.metadata.get("hints", [])
        return RewardResult(
            score=float(rules.RIGHT in hints), metrics=(RewardMetric("guesses", score=len(hints)),)
        )


def load_environment() -> Guess:
    return Guess()
