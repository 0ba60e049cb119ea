"""Response templates: a tokenizer's own reads any other call syntax, and ours ships with an export."""

import json
import re
from collections.abc import Sequence
from typing import Any

from drillyard.core.episode import Reply, ToolCall, ToolSchema
from drillyard.engine.chat.compact import COMPACT
from drillyard.engine.chat.syntax import END_THINK, THINK, Syntax
from drillyard.engine.chat.values import from_json


def response_syntax(tokenizer: Any) -> Syntax:
    """transformers reads a turn whole or not at all, so one broken call loses those beside it."""

    def parse(text: str, prompt: str, tools: Sequence[ToolSchema]) -> Reply:
        try:
            message = tokenizer.parse_response(text, prefix=prompt, tools=list(tools))
            functions = from_json(json.dumps([call["function"] for call in message.get("tool_calls") or ()]))
            calls = tuple(ToolCall(name=str(f["name"]), arguments=f.get("arguments") or {}) for f in functions)
        except Exception:  # The text is the model's, and the parser documents no one kind of failure.
            return Reply(calls=(ToolCall(error="the call cannot be read"),))
        reasoning = message.get("reasoning_content") or message.get("thinking") or ""
        return Reply(text=(message.get("content") or "").strip(), calls=calls, reasoning=reasoning.strip())

    return Syntax(name="response template's", start="(?!)", read=lambda start, _: (None, start.end()), parse=parse)


def response_template_for(syntax: Syntax, anchor: str, end: str) -> dict[str, Any]:
    """For compact or Hermes calls. `anchor` opens the model's turn, and `end` closes it."""
    value = r"""(?:"(?:[^"\\]|\\.)*"|[^"])+?(?=, [\w.-]+=|$)"""
    calls: dict[str, Any] = {
        "open_pattern": r"(?:\n|(?<![^\n>]))(?P<name>[\w.-]+)\((?=\)|[\w.-]+=)",
        "close_pattern": rf"\)(?=\n|{re.escape(end)}|$)",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": rf"(?P<key>[\w.-]+)=(?P<value>{value})",
            "value_parser": {"name": "json", "args": {"allow_non_json": True}},
        },
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    if syntax is not COMPACT:
        calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
        calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {
        "reasoning_content": {"open": THINK, "close": END_THINK, "content": "text"},
        "tool_calls": calls,
        "content": {"close": end, "content": "text"},
    }
    return {"defaults": {"role": "assistant"}, "start_anchor": anchor, "fields": fields}
