"""Text that is shaped like a call, in any syntax. It is never a plain reply.

The reader reports it as a call that cannot be read, and the grammar keeps it out of plain replies. So the patterns
of `Shapes` are in what Python's regular expressions and llguidance's have in common.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from drillyard.core.episode import Reply, ToolCall

FENCE = r"`{3,}+(?![^\n`]*+`)|~{3,}+"

_SPACE = r"[ \t\r\n]*"
_TAGS = r"</?tool_call|<\|tool_call|<function=|<\|python_tag\|>|\[TOOL_CALLS\]|to=functions\."
_QUOTE, _WORD = "[\"']", "[A-Za-z0-9_.-]+"
# Other tags, and JSON that has arguments after any other text.
_LOOSE_ANYWHERE = re.compile(
    r"""<\|?/?(tool_?call|function|invoke)\b|["']\s*,\s*["'](arguments|parameters|args)["']\s*:"""
)
# name(argument= in the middle of a line, or a line that is only name(...), of any name.
_LOOSE_OUTSIDE_CODE = re.compile(r"\w\w\(\s*\w+\s*=|^[ \t\[`]*[A-Za-z_][\w.]+\(.*\)[ \t\]`]*$", re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """Patterns for how a call begins: `anywhere` in a text, or at the start of a `line` that is not in fenced code."""

    anywhere: str
    line: str


def call_shapes(tools: Iterable[str]) -> Shapes:
    """A call's tags, a JSON object that names a tool or has arguments, and `name(...)` as in Python."""
    offered = _any_of(tools)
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


def attempts_a_call(text: str, tools: Collection[str]) -> bool:
    """Whether a reply has one of the `call_shapes`, or a looser one. It then does not count as declining to call.

    The looser shapes also occur in honest prose and code, so the reader and the grammar leave them alone.
    """
    if not tools:
        return bool(re.search(_TAGS, text) or _LOOSE_ANYWHERE.search(text))
    name = _any_of(tools)
    called = rf"""(?:<|Action: *|": *"){name}\b|\b{name}(?:\(|\s*\{{)"""
    return bool(
        with_misshapen_call(Reply(text=text), call_shapes(tools)).calls
        or _LOOSE_ANYWHERE.search(text)
        or _LOOSE_OUTSIDE_CODE.search(re.sub(r"(?s)```.*?(```|\Z)", "", text))
        or re.search(called, text)
    )


def fence_end(opening: re.Match[str]) -> int:
    """The position after a block of code, from a match whose group `fence` opens it."""
    closing = re.compile(rf"^[ \t]*+{opening['fence']}[`~]*+[ \t\r]*+$", re.MULTILINE)
    return found.end() if (found := closing.search(opening.string, opening.end())) else len(opening.string)


def _any_of(names: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, names))})"
