"""The recipe's `[eval]` table."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from drillyard.core.settings import Settings


class EvalSettings(Settings):
    episodes: NonNegativeInt | Literal["all"] = Field(
        48, description='Held-out episodes, or "all". 0 skips evaluation.'
    )
    every: int = Field(0, ge=0, description="Also evaluate after this many steps. 0 means only after each stage.")
    temperature: float | None = Field(None, ge=0, description="0 is greedy. Default: `grpo.temperature`.")
