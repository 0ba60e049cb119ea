"""Code as people write it for TRL."""

from random import Random

from drillyard.interop.datasets import load_data_sets
from drillyard.pipeline.load import load_recipe
from tests.engine.chat.kit import load
from tests.scripted import play, scripted_rollout


class Lock:
    def __init__(self, digits=10):
        self.digits = digits
        self.closed = False

    def reset(self, seed, **row):
        self.code, self.reward, self.done = row.get("code", Random(seed).randrange(self.digits)), 0.0, False
        return f"The code is near {self.code}."

    def turn(self, digit: int) -> dict:
        """Try a digit.

        Args:
            digit: From 0 to 9.
        """
        if digit > 9:
            raise ValueError("one digit only")
        self.done = self.solved = digit == self.code
        self.reward = float(self.done)
        return {"open": self.done}

    def close(self):
        self.closed = True

    def _peek(self):
        return self.code


def length(completions, **kwargs):
    return [len(completion) for completion in completions]


def source_of(**keys):
    return load_recipe({"model": "m"}, keys).source()


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def played(source, *turns, **options):
    """The first training task, played by a model that writes `turns`."""
    script = [f"{turn}<|im_end|>" for turn in turns]
    return play(scripted_rollout(source.make_env, load("qwen3")[1], script, **options), source.tasks("train")[0])


def results(episode):
    return [message["content"] for turn in episode.turns for message in turn.results]


def load_rows(key, source, *, need_prompt):
    return load_data_sets({key: source}, need_prompt=need_prompt)[key]
