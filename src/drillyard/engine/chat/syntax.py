"""One pass over a model's text that tells reasoning, calls and prose apart, for any way of writing a call."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from drillyard.core.episode import Reply, ToolCall, ToolSchema

THINK, END_THINK = "<think>", "</think>"

# A line starts after reasoning too.
LINE_START = rf"(?:^|(?<={END_THINK}))"

# Each offered tool's arguments in order: {tool: {argument: its JSON schema}}.
Signatures = Mapping[str, Mapping[str, Any]]
# The key, last in a signature, for arguments of any other name.
OTHERS = "**"


@dataclass(frozen=True, kw_only=True)
class Syntax:
    """A way of writing calls.

    `start` is a pattern for where one may begin. `read` gets its match and returns the call, or None for prose, and
    the position after it. Reading goes on from there, which keeps the pass linear.
    `begins` and `begins_line` are patterns, with no look-around, for how a call may begin anywhere and at the start of
    a line, beyond the shapes that are a call in every syntax.
    `separator` joins calls where the model's template can write only one in a turn.
    `parse` reads a whole turn instead, from its text with the stop token, the prompt before it and the tools.
    """

    name: str
    start: str
    read: Callable[[re.Match[str], Signatures], tuple[ToolCall | None, int]]
    begins: str | None = None
    begins_line: str | None = None
    separator: str | None = None
    parse: Callable[[str, str, Sequence[ToolSchema]], Reply] | None = None


def read_reply(text: str, syntax: Syntax, tools: Signatures) -> Reply:
    """Tags inside a call are part of the call, and calls inside reasoning are part of the reasoning."""
    landmarks = re.compile("|".join([THINK, END_THINK, *([syntax.start] if tools else [])]), re.MULTILINE)
    prose: list[str] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    position = 0
    while match := landmarks.search(text, position):
        prose.append(text[position : match.start()])
        position = match.end()
        if match[0] == THINK:
            end = text.find(END_THINK, position)
            thoughts.append(text[position:] if end < 0 else text[position:end])
            position = len(text) if end < 0 else end + len(END_THINK)
        elif match[0] == END_THINK:
            if not thoughts:  # Some models leave out the opening tag.
                prose, thoughts, calls = [], [text[: match.start()]], []
        else:
            call, position = syntax.read(match, tools)
            if call is None:
                prose.append(text[match.start() : position])
            else:
                calls.append(call)
    prose.append(text[position:])
    reasoning = "\n".join(thought.strip() for thought in thoughts).strip()
    return Reply(text="".join(prose).strip(), calls=tuple(calls), reasoning=reasoning)
