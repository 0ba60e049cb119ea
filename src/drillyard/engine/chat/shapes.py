"""Text that is shaped like a call, in any syntax. It is never a plain reply.

The reader reports it as a call that cannot be read, and the grammar keeps it out of plain replies. So the patterns
here are in what Python's regular expressions and llguidance's have in common.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from drillyard.core.episode import Reply, ToolCall
from drillyard.engine.chat.syntax import FENCE, fence_end

_SPACE = r"[ \t\r\n]*"
_TAGS = r"</?tool_call|<\|tool_call|<function=|<\|python_tag\|>|\[TOOL_CALLS\]|to=functions\."
_QUOTE, _WORD = "[\"']", "[A-Za-z0-9_.-]+"


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """Patterns for how a call begins: `anywhere` in a text, or at the start of a `line` that is not in fenced code."""

    anywhere: str
    line: str


def call_shapes(tools: Iterable[str]) -> Shapes:
    """A call's tags, a JSON object that names a tool or has arguments, and `name(...)` as in Python."""
    offered = f"(?:{'|'.join(map(re.escape, tools))})"
    arguments = f"{_QUOTE}{_SPACE},{_SPACE}{_QUOTE}(?:arguments|parameters)"
    named = f"name{_QUOTE}{_SPACE}:{_SPACE}{_QUOTE}(?:{offered}|{_WORD}{arguments})"
    return Shapes(
        anywhere=rf"{_TAGS}|\{{{_SPACE}{_QUOTE}(?:{named}|arguments){_QUOTE}",
        line=rf"[ \t]*\[?{offered}\(|\[?[A-Za-z_]{_WORD}\({_WORD}=",
    )


def with_misshapen_call(reply: Reply, shapes: Shapes) -> Reply:
    """`reply`, where the text from the first of `shapes` on has become a call with an error."""
    text, fenced_until = reply.text, 0
    for found in re.finditer(rf"{shapes.anywhere}|^[ \t]*+(?P<fence>{FENCE})|^(?P<line>{shapes.line})", text, re.M):
        if (found["fence"] or found["line"]) and found.start() < fenced_until:
            continue
        if found["fence"]:
            fenced_until = fence_end(found)
            continue
        call = ToolCall(error="write the call in the form that the prompt shows")
        return replace(reply, text=text[: found.start()].strip(), calls=(*reply.calls, call))
    return reply
