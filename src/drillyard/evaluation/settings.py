"""The recipe's `[eval]` table."""

from typing import Any, Literal

from pydantic import Field, field_validator

from drillyard.core.settings import Settings


class EvalSettings(Settings):
    episodes: int | Literal["all"] = Field(48, description='Held-out episodes, or "all". 0 skips evaluation.')
    every: int = Field(0, ge=0, description="Also evaluate after this many steps. 0 means only after each stage.")
    temperature: float = Field(0.0, ge=0, description="Of the reported figures and of the export. 0 is greedy.")
    also: tuple[Literal["sampled", "grammar"], ...] = Field(
        ("sampled", "grammar"),
        description="Also play each stage as in training, and with the run's grammar. `[]` saves that time.",
    )
    by: str | None = Field(None, min_length=1, description="A key of the tasks' data: each value gets its own figure.")

    @field_validator("episodes", mode="before")
    @classmethod
    def _a_count(cls, value: Any) -> Any:
        if value != "all" and not str(value).isdecimal():
            raise ValueError(f'must be a whole number from 0, or "all" (got {value!r:.40})')
        return value

    @field_validator("temperature", mode="before")
    @classmethod
    def _greedy_unless_given(cls, value: Any) -> Any:
        return 0.0 if value is None else value
