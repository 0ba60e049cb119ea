"""Conversations as OpenAI, Anthropic, ShareGPT and `datasets` log them, in transformers' form.

A part that is not understood raises `ValueError`: to drop it would teach something else than its author meant.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from drillyard.core.episode import Message
from drillyard.core.errors import RunError
from drillyard.core.images import is_image, mark
from drillyard.envs.schemas import decoded
from drillyard.envs.schemas import tools_of as tools_of

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response"), "tool"),
}
_TAGGED = re.compile(r"<tool_call>\s*(\{.*?)</tool_call>", re.DOTALL)
_TEXTS = ("text", "input_text", "output_text")
_KEYS = {"role", "from", "content", "value", "name", "weight", "tool_calls", "function_call", "tool_call_id"}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_BOOKKEEPING = {"id", "type", "status", "model", "usage", "timestamp", "created_at", "metadata", "annotations"}
_BOOKKEEPING |= {"stop_reason", "stop_sequence", "finish_reason", "index", "cache_control", "logprobs", "prefix"}


def messages_of(row: Mapping[str, Any], *, may_be_empty: bool = False) -> list[Message]:
    """`may_be_empty` lets an assistant's turn have neither text nor a call."""
    given = row.get("messages") or row.get("conversations") or row.get("conversation")
    if not given and row.get("prompt"):
        given = _turns("user", row["prompt"])
    given = decoded(given)
    if not (isinstance(given, list) and all(isinstance(message, dict) for message in given)):
        raise ValueError("expected `messages`, a list in which each has a role")
    system, answer = row.get("system") or row.get("system_prompt"), row.get("completion") or row.get("response")
    messages = [message for each in given for message in _converted(each)]
    lead = (
        [{"role": "system", "content": system}] if system and not any(m["role"] == "system" for m in messages) else []
    )
    tail = _turns("assistant", answer) if answer and messages and messages[-1]["role"] != "assistant" else []
    messages = [
        *(m for each in lead for m in _converted(each)),
        *messages,
        *(m for each in tail for m in _converted(each)),
    ]
    taught = (m for m in messages if m["role"] == "assistant" and m.get("weight") != 0)
    if not (may_be_empty or all(message["content"] or "tool_calls" in message for message in taught)):
        raise ValueError("an assistant message has neither text nor a call")
    names = {call.get("id"): call["function"]["name"] for m in messages for call in m.get("tool_calls", ())}
    return [{"name": names[m["tool_call_id"]]} | m if m.get("tool_call_id", ...) in names else m for m in messages]


def _converted(given: Mapping[str, Any]) -> Iterator[Message]:
    given = {key: value for key, value in given.items() if value not in (None, [], "")}
    speaker, content = str(given.get("role", given.get("from"))).lower(), given.get("content", given.get("value", ""))
    if speaker not in _ROLES:
        raise ValueError(f"each message needs a role: system, user, assistant or tool (got {speaker:.40})")
    if unknown := given.keys() - {*_KEYS, *_REASONING, *_BOOKKEEPING}:
        raise ValueError(f"a message has {min(unknown)!r:.40}, which is not understood. Remove it")
    if given.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message's weight is 0 or 1, not {given['weight']!r:.40}")
    calls = [*_listed(given.get("tool_calls", [])), *_listed(given.get("function_call", []))]
    if speaker in ("function_call", "tool_call"):
        calls, content = _listed(content), ""
    texts, thoughts, results = [], [str(given[key]) for key in _REASONING if key in given][:1], False
    if _ROLES[speaker] == "tool" and not (isinstance(content, str) or _is_parts(content)):
        content = json.dumps(content, ensure_ascii=False)
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str():
                texts.append(part)
            case {"type": kind, "text": str(text)} if kind in _TEXTS:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "tool_use"}:
                calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")})
            case {"type": "tool_result"}:
                results = True
                yield from _converted(
                    {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
                )
            case _ if is_image(part):
                try:
                    texts.append(mark(part, files=True))
                except RunError as error:
                    raise ValueError(str(error)) from None
            case _:
                raise ValueError(
                    f"a message has the part {part!r:.60}, which is not text, an image, a call or a result"
                )
    if _ROLES[speaker] == "assistant" and "<tool_call>" in (text := "".join(texts)):
        calls, texts = [*calls, *map(decoded, _TAGGED.findall(text))], [_TAGGED.sub("", text).strip()]
    if calls and _ROLES[speaker] != "assistant":
        raise ValueError(f"a {speaker} message has a tool call")
    if texts or not results:
        message = {key: given[key] for key in ("name", "tool_call_id", "weight") if key in given}
        extra = {"reasoning_content": "\n".join(thoughts), "tool_calls": [_call(call) for call in calls]}
        yield message | {"role": _ROLES[speaker], "content": "".join(texts)} | {k: v for k, v in extra.items() if v}


def _call(given: Any) -> dict[str, Any]:
    function = (given.get("function") or given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"a tool call must be valid JSON with a name, not {given!r:.60}")
    arguments = decoded(next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), {}))
    return {"type": "function", "id": given.get("id"), "function": {"name": function["name"], "arguments": arguments}}


def _turns(role: str, content: Any) -> list[Any]:
    whole = isinstance(content, list) and all(isinstance(message, dict) for message in content)
    return content if whole else [{"role": role, "content": content}]


def _is_parts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value := decoded(value), list) else [value]
