"""TextWorldExpress's games, with a calculator and a sorter. They need Java, and `pip install textworld-express`.

drillyard train examples/arithmetic.toml
drillyard train examples/sorting.toml

For another game, give each of its verbs a tool that calls `send`. For another engine, rewrite `play`.
"""

import operator
import re
from functools import cache, lru_cache
from threading import Lock
from typing import Literal

from textworld_express import TextWorldExpressEnv

from drillyard import Env, Task, tool

FOLDS = {"train": range(1000), "dev": range(10_000, 10_100), "test": range(20_000, 20_100)}
OPERATIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}
UNITS = {"": 1, "mg": 0.001, "g": 1, "kg": 1000, "ml": 0.001, "l": 1, "mm": 0.001, "cm": 0.01, "m": 1}

engine, one_at_a_time = cache(TextWorldExpressEnv), Lock()


@lru_cache(maxsize=20_000)
def play(game: str, fold: str, seed: int, commands: tuple[str, ...]) -> dict:
    """The game's state after `commands`. Games are deterministic, so one Java process replays them for all episodes."""
    with one_at_a_time:
        if engine().gameName != game:
            engine().load(game, "")
        _, state = engine().reset(seed=seed, gameFold=fold)
        for command in commands:
            *_, state = engine().step(command)
        return state


class TextGame(Env):
    """The reward is the game's own score. `held_out` is the fold to evaluate on."""

    game: str
    max_turns = 20
    solved = False

    def __init__(self, held_out: Literal["dev", "test"] = "test") -> None:
        self.held_out = held_out

    def tasks(self, split: str) -> list[Task]:
        fold = "train" if split == "train" else self.held_out
        return [Task(id=f"{fold}-{seed}", seed=seed, split=split) for seed in FOLDS[fold]]

    def reset(self, task: Task) -> str:
        self.start = self.game, "train" if task.split == "train" else self.held_out, task.seed
        self.commands: tuple[str, ...] = ()
        self.state = play(*self.start, self.commands)
        return f"{self.state['taskDescription']}\n{self.state['observation'].strip()}"

    def send(self, command: str) -> str:
        if command not in self.state["validActions"]:
            return "You cannot do that."
        self.commands += (command,)
        self.state = play(*self.start, self.commands)
        self.done, self.solved = self.state["done"], self.state["tasksuccess"]
        return self.state["observation"].strip()

    def malformed(self, error: str) -> None:
        self.done = True  # An untrained model would otherwise ramble through all of its turns.

    def reward(self) -> float:
        return self.state["score"]

    @tool
    def take(self, item: str) -> str:
        """Pick up an item."""
        return self.send(f"take {item}")

    @tool
    def put(self, item: str) -> str:
        """Put an item that you hold in the box."""
        return self.send(f"put {item} in box")


class Arithmetic(TextGame):
    game = "arithmetic"

    @tool
    def read(self, item: str) -> str:
        """Read an item that you hold."""
        return self.send(f"read {item}")

    @tool
    def calculate(self, operation: Literal["add", "subtract", "multiply", "divide"], a: float, b: float) -> str:
        """Work out a + b, a - b, a * b or a / b."""
        return "Undefined." if operation == "divide" and not b else f"{OPERATIONS[operation](a, b):.12g}"


class Sorting(TextGame):
    game = "sorting"

    @tool
    def sort(self) -> str:
        """List the items in view, from the smallest quantity to the largest."""
        items = re.findall(r"((\d+)(?:([a-z]+) of)? \w+)", self.state["look"])
        return "\n".join(name for name, _, _ in sorted(items, key=lambda item: int(item[1]) * UNITS[item[2]]))
