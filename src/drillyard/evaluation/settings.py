"""The recipe's `[eval]` table."""

from typing import Literal

from pydantic import Field, NonNegativeInt

from drillyard.settings import Settings


class EvalSettings(Settings):
    episodes: NonNegativeInt | Literal["all"] = Field(
        48, description='Held-out episodes, or "all". 0 skips evaluation.'
    )
    temperature: float | None = Field(None, ge=0, description="0 is greedy. Default: `grpo.temperature`.")
