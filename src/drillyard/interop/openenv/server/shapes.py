"""The actions and observations that existing clients of environments like the built-ins expect."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter

from drillyard.core.episode import ToolCall

# The texts of some messages, in order.
Heard = Sequence[str]


class OpsAction(BaseModel):
    action_type: str = Field(description="namespace.tool, such as meta.read_runbook. Any namespace will do.")
    args: Any = Field(default_factory=dict)

    def call(self) -> ToolCall:
        return ToolCall(name=self.action_type.rpartition(".")[2], arguments={} if self.args is None else self.args)


class SqlAction(BaseModel):
    action_type: str = Field(description="DESCRIBE, SAMPLE, QUERY or ANSWER.")
    argument: Any

    def call(self) -> ToolCall:
        name = self.action_type.strip().lower()
        return ToolCall(name=name, arguments={{"query": "sql", "answer": "value"}.get(name, "table"): self.argument})


class WordleAction(BaseModel):
    message: str = Field(description="The guess in square brackets, such as [crane].")

    def call(self) -> ToolCall:
        words = re.findall(r"\[([^\[\]]*)\]", self.message)
        return ToolCall(name="guess", arguments={"word": (words[-1] if words else self.message).strip()})


class CodeAction(BaseModel):
    proposed_fix: str

    def call(self) -> ToolCall:
        return ToolCall(name="submit", arguments={"code": self.proposed_fix})


@dataclass(frozen=True, kw_only=True)
class Shape:
    """`action` validates into something with `call()`. `fields` get the environment, the opening and the results.

    Clients of a `stateless` one send an action with no reset.
    """

    action: TypeAdapter[Any] | None = None
    fields: Mapping[str, Callable[[Any, Heard, Heard], Any]] = field(default_factory=dict)
    stateless: bool = False


def _attributes(*names: str) -> dict[str, Callable[[Any, Heard, Heard], Any]]:
    def reader(name: str) -> Callable[[Any, Heard, Heard], Any]:
        return lambda env, opening, results: getattr(env, name)

    return {name: reader(name) for name in names}


def _transcript(env: Any, opening: Heard, results: Heard) -> list[dict[str, Any]]:
    return [{"sender_id": -1, "category": "MESSAGE", "content": "\n".join([*opening, *results])}]


SHAPES = {
    "ops": Shape(action=TypeAdapter(OpsAction), fields={"task_brief": lambda env, opening, results: opening[-1]}),
    "sql": Shape(action=TypeAdapter(SqlAction), fields=_attributes("question", "schema_info")),
    "wordle": Shape(
        action=TypeAdapter(WordleAction),
        fields={"prompt": lambda env, opening, results: "\n".join(opening), "messages": _transcript},
    ),
    "code": Shape(
        action=TypeAdapter(CodeAction), fields=_attributes("buggy_code", "error_log", "test_results"), stateless=True
    ),
}
