"""The `env_args` of `mcp`."""

import os
import shlex
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from drillyard.core.settings import Settings


class McpSettings(Settings):
    url: str | None = None
    command: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    isolate: bool = False
    system: str = ""
    max_turns: int = Field(10, ge=1)
    timeout: float = Field(60.0, gt=0)

    @field_validator("command", "variables", "tools", mode="before")
    @classmethod
    def _words(cls, value: Any) -> Any:
        return shlex.split(value, posix=os.name == "posix") if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_server(self) -> Self:
        if bool(self.url) == bool(self.command):
            raise ValueError("give either the server's `url` or the `command` that starts it")
        if unset := [name for name in self.variables if name not in os.environ]:
            raise ValueError(f"entry {self.variables.index(unset[0]) + 1} of `variables` names no variable that is set")
        return self
