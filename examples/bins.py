"""A picture goes into bin A, B or C, and only the reward says which. With `-e blank=true` it is empty, as a control.

drillyard train examples/bins.toml
"""

from random import Random
from typing import Literal

from PIL import Image, ImageDraw

from drillyard import Env, Task, tool

BIN_OF = {"green": "A", "red": "B", "blue": "C"}


class Bins(Env):
    """A shape's colour decides its bin. Its kind, size and position do not matter."""

    max_turns = 1
    solved = False

    def __init__(self, blank: bool = False) -> None:
        self.blank = blank

    def reset(self, task: Task) -> list:
        rng, picture = Random(task.seed), Image.new("RGB", (256, 256), "white")
        colour = rng.choice(list(BIN_OF))
        size = rng.randrange(50 + (task.split == "eval"), 120, 2)  # The odd sizes are held out.
        x, y = rng.randrange(256 - size), rng.randrange(256 - size)
        if not self.blank:
            draw = ImageDraw.Draw(picture)
            rng.choice([draw.ellipse, draw.rectangle])((x, y, x + size, y + size), fill=colour)
        self.bin = BIN_OF[colour]
        return [picture, "Put this shape in its bin."]

    @tool
    def put(self, bin: Literal["A", "B", "C"]) -> str:
        """Put the shape in a bin."""
        self.done, self.solved = True, bin == self.bin
        return "Done."

    def reward(self) -> float:
        return float(self.solved)
