"""The environment of the stored runs. Editing it would make them refuse to resume."""

from drillyard import Env, Task, tool


class Digits(Env):
    max_turns = 1

    def tasks(self, split):
        return [Task(id=f"{split}-{n}", seed=n + 100 * (split == "eval"), split=split) for n in range(20)]

    def reset(self, task):
        self.number, self.text, self.solved = task.seed, "", False
        return f"End of {task.seed}?"

    @tool
    def say(self, digit: int) -> str:
        """Answer."""
        self.done, self.solved = True, digit == self.number % 10
        return "Noted"

    def reply(self, text):
        self.text = text

    def reward(self):
        return float(self.solved) or sum(map(str.isalpha, self.text)) / 100

    def oracle(self):
        yield "say", {"digit": self.number % 10}
