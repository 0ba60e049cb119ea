"""The arguments that the URL of another OpenEnv server takes."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from drillyard.core.errors import InputError, suggest


class Options(BaseModel):
    """The `-e` keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    system: str | None = None
    prompt: str = ""
    hide: str | tuple[str, ...] = ()
    max_turns: int = Field(10, ge=1)
    timeout: float = Field(60.0, gt=0)
    reward: Literal["sum", "last"] = "sum"
    unfinished_reward: float | None = None
    reset: dict[str, Any] = {}

    def hidden(self) -> set[str]:
        names = self.hide.split(",") if isinstance(self.hide, str) else self.hide
        return {name.strip() for name in names}


def read_options(arguments: Mapping[str, Any]) -> Options:
    for key in arguments:
        if key not in Options.model_fields:
            raise InputError(
                f"An OpenEnv URL has no argument {key!r}. {suggest(key, Options.model_fields)} "
                f"To send it to the server's reset, write reset.{key}."
            )
    try:
        options = Options.model_validate(arguments)
    except ValidationError as error:
        raise InputError(f"Argument {error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None
    if "seed" in options.reset:
        raise InputError("reset.seed would make every task the same. Each task sends its own seed.")
    return options
