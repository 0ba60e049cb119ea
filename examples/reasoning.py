"""Any task of reasoning-gym (pip install reasoning-gym), with its own questions and its own scorer.

drillyard train examples/reasoning.toml
"""

from zlib import crc32

import reasoning_gym

from drillyard import Env, Task, tool


class Gym(Env):
    max_turns = 1

    def __init__(self, name: str = "chain_sum", **config: object) -> None:
        self.name, self.config = name, config

    def reset(self, task: Task) -> str:
        self.dataset = reasoning_gym.create_dataset(self.name, size=1000, seed=task.seed * 1000, **self.config)
        # Two seeds may give the same question, so each question belongs to one split: a fifth are held out.
        own = (e for e in self.dataset if (crc32(e["question"].encode()) % 5 == 0) == (task.split == "eval"))
        self.entry, self.given = next(own), None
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
