"""What some families write by habit, whatever syntax their prompt asks for, put into ours."""

import json
import re

from drillyard.engine.chat.syntax import END_THINK, THINK
from drillyard.engine.chat.values import from_json

_REASONING = (
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)

_GEMMA = re.compile(r"<\|tool_call>call:([\w.-]+)(\{(?:(?!<\|?tool_call).)*+)<tool_call\|>", re.DOTALL)
_GEMMA_PIECE = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([\w.-]++)(?=:)', re.DOTALL)
_HARMONY = re.compile(
    r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?"
    r"to=functions\.([\w.-]+)(?:(?!<\|message\|>).){0,80}<\|message\|>(.*)",
    re.DOTALL,
)
_LFM = re.compile(r"<\|tool_call_start\|>\s*\[((?:(?!<\|tool_call_).)*)\]\s*<\|tool_call_end\|>", re.DOTALL)
_LFM_PIECE = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|(?<=\))(,\s*)(?=[\w.-]+\()""")


def reasoning_tags(template: str) -> list[tuple[str, str]]:
    """The pairs of delimiters, other than ours, that a chat template writes."""
    return [(start, end) for start, end in _REASONING if end in template and start.partition(">")[0] in template]


def with_our_tags(text: str, tags: list[tuple[str, str]]) -> str:
    for start, end in tags:
        text = re.sub(
            f"{re.escape(start)}(.*?)({re.escape(end)}|\\Z)",
            lambda found: THINK + found[1] + END_THINK * bool(found[2]),
            text,
            flags=re.DOTALL,
        )
    return text


def with_compact_calls(text: str) -> str:
    """The calls of Gemma 4, gpt-oss and LFM2, each on a line of its own."""
    text = _GEMMA.sub(lambda call: _compact(call[1], _GEMMA_PIECE.sub(_as_json, call[2])), text)
    text = _HARMONY.sub(lambda call: _compact(call[1], call[2].partition("<|call|>")[0]), text)
    return _LFM.sub(lambda calls: "\n" + _LFM_PIECE.sub(lambda p: "\n" if p[1] else p[0], calls[1]) + "\n", text)


def _as_json(piece: re.Match[str]) -> str:
    return json.dumps(piece[2] if piece[1] is None else piece[1])


def _compact(name: str, arguments: str) -> str:
    try:
        written = ", ".join(f"{key}={json.dumps(value)}" for key, value in from_json(arguments).items())
    except (ValueError, AttributeError):
        written = "?"  # Which the reader refuses.
    return f"\n{name}({written})\n"
