"""Terminals for text that has no quotes around it: a plain reply, and a string in an XML call."""

import re
from functools import lru_cache

from llguidance import LLMatcher, regex_to_lark

from drillyard.core.call_shapes import Shapes
from drillyard.engine.chat.native import VALUE_END
from drillyard.engine.chat.schemas import Branch

ANY_TEXT = "/(?s:.*)/"
# Any bytes at all. llguidance sees at once that nothing is outside these, where for any text it has to search.
_BYTES = r"(~/[^\s\S]/)"

_ESCAPES_AND_CLASSES = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]")


def plain_reply(shapes: Shapes) -> list[str]:
    """The definitions of TEXT, in which no call can be read, and of LINES, which is such text up to a line's start.

    A line in fenced code may begin like a call. A fence is three backticks, and must be closed.
    """
    opening = rf"(?:.*</think>)?[\s\x1c-\x1f]*(?:{shapes.line}|```|~~~)"
    return [
        f"NO_CALL: ~{_containing(shapes.anywhere)}",
        f"LINE: /.*/ & ~({_regex(opening)} {_BYTES})",
        rf"CODE: /.*/ & ~(/[ \t]*```/ {_BYTES})",
        rf'FENCED: (/[ \t]*```[^`\n]*\n/ (CODE "\n")* /[ \t]*``` */) & ~{_containing("</?think>")}',
        r'BLOCKS: ((LINE | FENCED) "\n")*',
        "TEXT: (BLOCKS (LINE | FENCED)) & NO_CALL",
        r"LINES: (BLOCKS /[ \t]*/) & NO_CALL",
    ]


def bare_string(branch: Branch) -> str:
    """An expression for the strings that `branch` allows, by their length and pattern."""
    limits = [ANY_TEXT, f"~{_containing(VALUE_END)}"]
    for part in branch:
        if "minLength" in part or "maxLength" in part:
            limits.append(f"/(?s:.{{{int(part.get('minLength', 0))},{part.get('maxLength', '')}}})/")
        if "pattern" in part:
            limits.append(_matching(part["pattern"]))
    return f"({' & '.join(limits)})"


@lru_cache(maxsize=256)
def _matching(pattern: str) -> str:
    """JSON Schema searches for a pattern, where Lark matches the whole text. So an end with no anchor is left open."""
    marks = _ESCAPES_AND_CLASSES.sub("", pattern)
    expression = f"({ANY_TEXT * ('^' not in marks)} /{regex_to_lark(pattern, 'dw')}/ {ANY_TEXT * ('$' not in marks)})"
    return ANY_TEXT if LLMatcher.validate_grammar(f"start: VALUE\nVALUE: {expression}") else expression


def _containing(pattern: str) -> str:
    return f"({_BYTES} {_regex(pattern)} {_BYTES})"


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/"
