"""What some families write by habit, whatever syntax their prompt asks for, put into ours."""

import json
import re

from drillyard.engine.chat.compact import COMPACT
from drillyard.engine.chat.syntax import END_THINK, THINK, Signatures, Syntax, read_reply
from drillyard.engine.chat.values import from_json

_REASONING = (
    ("<|channel>thought", "<channel|>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)

_GEMMA = re.compile(r"<\|tool_call>call:([\w.-]+)(\{(?>(?:(?!<\|?tool_call).)*))<tool_call\|>", re.DOTALL)
_GEMMA_PIECE = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])\s*([\w.-]++)(?=:)', re.DOTALL)
_HARMONY = re.compile(
    r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?"
    r"to=functions\.([\w.-]+)(?:(?!<\|message\|>).){0,80}<\|message\|>(.*)",
    re.DOTALL,
)
_LFM = re.compile(r"<\|tool_call_start\|>\s*\[((?:(?!<\|tool_call_).)*)\]\s*<\|tool_call_end\|>", re.DOTALL)
_LFM_PIECE = re.compile(r""""(?>(?:[^"\\]|\\.)*)"?|'(?>(?:[^'\\]|\\.)*)'?|(?<=\))(,\s*)(?=[\w.-]+\()""")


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


def with_our_calls(text: str, syntax: Syntax, tools: Signatures) -> str:
    """The calls of Gemma 4, gpt-oss and LFM2, rewritten in a fallback `syntax`: compact or Hermes."""

    def rewritten(compact: str) -> str:
        if syntax is COMPACT:
            return compact
        calls = read_reply(compact, COMPACT, tools).calls
        bodies = ("?" if call.error else json.dumps({"name": call.name, "arguments": call.arguments}) for call in calls)
        return "".join(f"<tool_call>{body}</tool_call>" for body in bodies) or "<tool_call>"

    def lines(calls: str) -> str:
        return "\n" + _LFM_PIECE.sub(lambda piece: "\n" if piece[1] else piece[0], calls) + "\n"

    text = _GEMMA.sub(lambda call: rewritten(_compact(call[1], _GEMMA_PIECE.sub(_as_json, call[2]))), text)
    text = _HARMONY.sub(lambda call: rewritten(_compact(call[1], call[2].partition("<|call|>")[0])), text)
    return _LFM.sub(lambda calls: rewritten(lines(calls[1])), text)


def _as_json(piece: re.Match[str]) -> str:
    return json.dumps(piece[2] if piece[1] is None else piece[1])


def _compact(name: str, arguments: str) -> str:
    try:
        written = ", ".join(f"{key}={json.dumps(value)}" for key, value in from_json(arguments).items())
    except (ValueError, AttributeError):
        written = "?"  # Which the reader refuses.
    return f"\n{name}({written})\n"
