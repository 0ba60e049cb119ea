"""Any other call syntax, read by the response template that a tokenizer ships with."""

import json
from collections.abc import Sequence
from typing import Any

from drillyard.core.episode import Reply, ToolCall, ToolSchema
from drillyard.engine.chat.syntax import Syntax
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
