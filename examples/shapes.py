"""An environment whose answer is only in the picture. With `-e blank=true` the picture is empty, as a control.

drillyard train examples/shapes.toml
"""

from random import Random
from typing import Literal, get_args

from PIL import Image, ImageDraw

from drillyard import Env, Task, tool

Colour = Literal["red", "green", "blue", "yellow"]


class Shapes(Env):
    max_turns = 1

    def __init__(self, blank: bool = False) -> None:
        self.blank = blank

    def reset(self, task: Task) -> list:
        rng, picture = Random(task.seed), Image.new("RGB", (256, 256), "white")
        self.colour, size = rng.choice(get_args(Colour)), rng.randint(50, 120)
        x, y = rng.randrange(256 - size), rng.randrange(256 - size)
        if not self.blank:
            draw = ImageDraw.Draw(picture)
            rng.choice([draw.ellipse, draw.rectangle])((x, y, x + size, y + size), fill=self.colour)
        return [picture, "Put this shape in its bin."]

    @tool
    def put(self, colour: Colour) -> str:
        """Put the shape in the bin of this colour."""
        self.done, self.solved = True, colour == self.colour
        return "Done."

    def reward(self) -> float:
        return float(self.solved)
