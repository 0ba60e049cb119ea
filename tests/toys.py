"""Small environments. Tests also name them as `tests.toys:Name`."""

import asyncio
from random import Random

from drillyard import Env, Task, tool


class Letters(Env):
    """One reply, scored by its share of lower-case letters: something a tiny model learns in seconds."""

    def __init__(self, prompt="Go"):
        self.prompt = prompt
        self.text = ""

    def tasks(self, split):
        return [Task(id=f"{split}-{n}", seed=n + (1000 if split == "eval" else 1), split=split) for n in range(40)]

    def reset(self, task):
        return f"{self.prompt} {task.seed}"

    def reply(self, text):
        self.text = text

    def reward(self):
        share = sum("a" <= letter <= "z" for letter in self.text) / max(len(self.text), 1)
        self.solved = share > 0.7
        return share

    def oracle(self):
        yield "abc"


class Guess(Env):
    system = "Guess the digit."
    max_turns = 3

    def reset(self, task):
        self.secret = Random(task.seed).randrange(10)
        return f"It is near {self.secret}."

    @tool
    async def echo(self, text: str, delay: float = 0.0) -> str:
        """Say it back."""
        await asyncio.sleep(delay)
        return text

    @tool
    def answer(self, digit: int) -> str:
        """Give the final answer."""
        self.done, self.solved = True, digit == self.secret
        return "Noted"

    def reward(self):
        return {"right": float(self.solved), "answered": 0.1 * self.done}

    def oracle(self):
        yield "echo", {"text": "hm"}
        yield "answer", {"digit": self.secret}


class BrokenGrader(Letters):
    def reward(self):
        raise ConnectionError("the grader is down")
