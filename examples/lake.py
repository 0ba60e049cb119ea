"""A Gymnasium environment (pip install gymnasium): FrozenLake, with a new map for each task.

drillyard play examples/lake.py:Lake
"""

from itertools import count
from typing import Literal, get_args
from zlib import crc32

import gymnasium
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from drillyard import Env, Task, tool

Direction = Literal["left", "down", "right", "up"]


class Lake(Env):
    max_turns = 12

    def reset(self, task: Task) -> str:
        # There are few small maps, so each belongs to one split: a fifth are held out.
        maps = (generate_random_map(size=4, seed=seed) for seed in count(task.seed * 1000))
        rows = next(rows for rows in maps if (crc32("".join(rows).encode()) % 5 == 0) == (task.split == "eval"))
        self.gym, self.total = gymnasium.make("FrozenLake-v1", desc=rows, is_slippery=False), 0.0
        self.gym.reset(seed=task.seed)
        return "\n".join(["Walk from S to G, and avoid each H.", *rows])

    @tool
    def move(self, direction: Direction) -> str:
        """Take one step."""
        place, reward, ended, cut, _ = self.gym.step(get_args(Direction).index(direction))
        self.total, self.done, self.solved = self.total + reward, ended or cut, reward > 0
        return f"You are in row {place // 4 + 1}, column {place % 4 + 1}."

    def reward(self) -> float:
        return self.total
