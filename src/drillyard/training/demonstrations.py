"""Conversations for warm-up to imitate: played by a teacher, or read from a JSONL file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drillyard.core.episode import Episode, Message, ToolSchema
from drillyard.envs.layouts import report_unread
from drillyard.envs.logs import read_log


@dataclass(frozen=True, kw_only=True)
class Demonstration:
    """`origin` names it in an error."""

    origin: str
    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    template_kwargs: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, episode: Episode) -> "Demonstration":
        task = episode.task
        return cls(
            origin=f"task {task.id}",
            messages=episode.messages(),
            tools=episode.tools,
            template_kwargs=task.data.get("chat_template_kwargs"),
        )


def read_demonstrations(path: Path, tools: Sequence[ToolSchema], system: str) -> list[Demonstration]:
    """A row without `tools` or a system prompt gets those given."""
    found, rows = [], read_log(path, tools)
    report_unread("warmup.data", (row.columns for row in rows))
    for row in rows:
        messages, kwargs = row.messages, row.columns.get("chat_template_kwargs")
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        found.append(Demonstration(origin=row.origin, messages=messages, tools=row.tools, template_kwargs=kwargs))
    return found
