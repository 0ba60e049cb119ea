"""The reader for compact calls, `name(argument="value")` on a line of its own. `compact.jinja` writes them."""

import re
from collections.abc import Iterable

from drillyard.core.call_shapes import FENCE, fence_end
from drillyard.core.episode import ToolCall
from drillyard.engine.chat.syntax import LINE_START, OTHERS, Signatures, Syntax
from drillyard.engine.chat.values import from_literal

_NAME = r"\w[\w.-]*+"

# A string that never closes still matches, up to where it had to end. So no text is scanned twice.
_STRINGS = [rf"{q * 3}(?>(?:[^{q}\\]|\\[\s\S]|{q}(?!{q}{q}))*)(?:{q * 3})?" for q in "\"'"] + [
    rf"{q}(?>(?:[^{q}\\\n]|\\.)*){q}?" for q in "\"'"
]
_PIECE = re.compile("|".join([*_STRINGS, r"[][(){},]", rf"\n(?=[ \t]*+(?:{FENCE}|{_NAME}\(|<think>))"]))
_KEYWORD = re.compile(r"\s*+([\w$@][\w$@.-]*+)\s*=")
_REST_OF_LINE = re.compile(r".*")


def _read(start: re.Match[str], tools: Signatures) -> tuple[ToolCall | None, int]:
    text, name = start.string, start["name"]
    if start["fence"]:
        return None, fence_end(start)
    pieces, end = _split(text, start.end())
    try:
        if pieces is None:
            raise ValueError("the call does not end with )")
        if rest := _REST_OF_LINE.match(text, end):
            end = rest.end()
            if rest[0].strip() not in ("", ";"):
                raise ValueError("put each call on its own line")
        return ToolCall(name=name, arguments=_bind(pieces, tools.get(name))), end
    except ValueError as error:
        return ToolCall(name=name, error=str(error)) if name in tools else None, end


def _split(text: str, position: int) -> tuple[list[str] | None, int]:
    """Each argument's text and the position after `)`. An unclosed call gives None, and ends before the next one."""
    pieces, depth = [], 1
    for mark in _PIECE.finditer(text, position):
        if mark[0] == "\n":
            return None, mark.start()
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth == 0 or (depth == 1 and mark[0] == ","):
            pieces.append(text[position : mark.start()])
            position = mark.end()
        if depth == 0:
            return (pieces if pieces[-1].strip() else pieces[:-1]) if mark[0] == ")" else None, position
    return None, len(text)


def _bind(pieces: list[str], parameters: Iterable[str] | None) -> dict[str, object]:
    """Arguments by name. An unknown tool's are numbered, so that the model hears about the tool and not about them."""
    names = iter(map(str, range(len(pieces))) if parameters is None else (p for p in parameters if p != OTHERS))
    arguments: dict[str, object] = {}
    for piece in pieces:
        keyword = _KEYWORD.match(piece)
        name = keyword[1] if keyword else next(names, None)
        if name is None:
            raise ValueError("too many arguments")
        if name in arguments:
            raise ValueError(f"{name[:40]} is given twice")
        try:
            arguments[name] = from_literal(piece[keyword.end() :] if keyword else piece)
        except ValueError:
            raise ValueError(f"cannot read {name[:40]}; put text in quotes") from None
    return arguments


COMPACT = Syntax(
    name="compact",
    start=rf"{LINE_START}[ \t]*+(?:(?P<fence>{FENCE})|(?P<name>{_NAME})\()",
    read=_read,
    begins_line=r"\w[\w.-]*\(",
)
