"""Any task of reasoning-gym (pip install reasoning-gym), with its own questions and its own scorer.

drillyard train examples/reasoning.toml
"""

import reasoning_gym

from drillyard import Env, Task, tool


class Gym(Env):
    max_turns = 1

    def __init__(self, name: str = "chain_sum", **config: object) -> None:
        self.name, self.config = name, config

    def reset(self, task: Task) -> str:
        self.dataset = reasoning_gym.create_dataset(self.name, size=1, seed=task.seed, **self.config)
        self.entry, self.given = self.dataset[0], None
        return self.entry["question"]

    @tool
    def answer(self, text: str) -> str:
        """Give the final answer."""
        self.given, self.done = text, True
        return "Noted."

    def reward(self) -> float:
        score = self.dataset.score_answer(self.given, self.entry)
        self.solved = score == 1
        return score
