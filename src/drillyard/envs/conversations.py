"""Messages as OpenAI, Anthropic, ShareGPT and `datasets` write them, in transformers' form.

A part that is not understood raises `ValueError`: to drop it would teach something else than its author meant.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from drillyard.core.episode import Message
from drillyard.envs.pictures import part_as_text
from drillyard.envs.schemas import decoded

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "ai", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_TAGGED = re.compile(r"<tool_call>\s*(\{.*?)</tool_call>", re.DOTALL)
_TEXTS = ("text", "input_text", "output_text")
_ITEMS = ("function_call", "function_call_output", "reasoning")  # Those of OpenAI's Responses API that have no role.
_REASONING = ("reasoning_content", "reasoning", "thinking")
_KEYS = {"role", "from", "content", "value", "refusal", "name", "weight", "tool_calls", "function_call", "tool_call_id"}
_BOOKKEEPING = {"id", "type", "status", "model", "usage", "timestamp", "created_at", "metadata", "annotations"}
_BOOKKEEPING |= {"stop_reason", "stop_sequence", "finish_reason", "index", "cache_control", "logprobs", "prefix"}
_BOOKKEEPING |= {"provider_specific_fields", "reasoning_details", "parsed"}
_UNDERSTOOD = {*_KEYS, *_REASONING, *_BOOKKEEPING}


def messages_of(given: Sequence[Any], folder: Path) -> list[Message]:
    """Each has text as its content, and a tool's result has the tool's name. Images' files count from `folder`."""
    messages: list[Message] = []
    called: dict[Any, str] = {}
    for message in (message for each in given for message in _converted(each, folder)):
        called |= {str(call["id"]): call["function"]["name"] for call in message.get("tool_calls", ())}
        if "tool_call_id" in message and (name := called.get(str(message["tool_call_id"]))):
            message.setdefault("name", name)
        if messages and _is_one_turn(messages[-1], message):
            earlier = messages.pop()
            calls = [*earlier.get("tool_calls", ()), *message.get("tool_calls", ())]
            message = earlier | message | {"content": earlier["content"] + message["content"]}
            message |= {"tool_calls": calls} if calls else {}
        messages.append(message)
    return messages


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value or value.get("type") in _ITEMS)


def role_of(message: Any) -> str | None:
    """That of a message in any of the forms, or None."""
    given = _with_role(message) if isinstance(message, dict) else {}
    return _ROLES.get(str(given.get("role") or given.get("from")).lower())


def _is_one_turn(first: Message, second: Message) -> bool:
    """Some logs list a turn's reasoning, its text and each of its calls as messages of their own."""
    if not (first["role"] == second["role"] == "assistant" and first.get("weight") == second.get("weight")):
        return False
    only_thought = "reasoning_content" in first and not (first["content"] or "tool_calls" in first)
    return "reasoning_content" not in second and (only_thought or ("tool_calls" in second and not second["content"]))


def _with_role(given: dict[str, Any]) -> dict[str, Any]:
    match None if given.get("role") else given.get("type"):
        case "function_call":
            return {"role": "assistant", "tool_calls": [given | {"id": given.get("call_id")}]}
        case "function_call_output":
            return {"role": "tool", "content": given.get("output"), "tool_call_id": given.get("call_id")}
        case "reasoning":
            parts = _listed(given.get("content") or given.get("summary") or [])
            thought = "\n".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in parts)
            return {"role": "assistant", "reasoning_content": thought}
    return given


def _converted(given: Any, folder: Path) -> Iterator[Message]:
    if not (role := role_of(given)):
        raise ValueError(f"each message needs a role: system, user, assistant or tool (got {given!r:.60})")
    is_thought, given = given.get("type") == "reasoning", _with_role(given)
    content = next((given[key] for key in ("content", "value", "refusal") if given.get(key) is not None), "")
    given = {key: value for key, value in given.items() if value not in (None, [], {}, "")}
    if unknown := given.keys() - _UNDERSTOOD:
        raise ValueError(f"a message has {min(map(str, unknown))!r:.40}, which is not understood. Remove it")
    if given.get("weight", 1) not in (0, 1):
        raise ValueError(f"a message's weight is 0 or 1, not {given['weight']!r:.40}")
    calls = [call for key in ("tool_calls", "function_call") if key in given for call in _listed(given[key])]
    if str(given.get("role", given.get("from"))).lower() in ("function_call", "tool_call"):
        calls, content = _listed(content), ""
    texts, thoughts, results = [], [str(given[key]) for key in _REASONING if key in given][:1], False
    if role == "tool" and not (isinstance(content, str) or _is_parts(content)):
        content = json.dumps(content, ensure_ascii=False)
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str():
                texts.append(part)
            case {"type": kind, "text": str(text)} if kind in _TEXTS:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "tool_use"}:
                calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")})
            case {"type": "tool_result"}:
                result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
                results = True
                yield from _converted(result, folder)
            case _ if picture := part_as_text(part, folder):
                texts.append(picture)
            case _:
                raise ValueError(
                    f"a {role} message has the part {part!r:.60}, which is not text, an image, a call or a result"
                )
    if role == "assistant" and "<tool_call>" in (text := "".join(texts)):
        calls, texts = [*calls, *map(decoded, _TAGGED.findall(text))], [_TAGGED.sub("", text).strip()]
    if calls and role != "assistant":
        raise ValueError(f"a {role} message has a tool call")
    if (texts or not results) and (thoughts or not is_thought):
        message = {key: given[key] for key in ("name", "tool_call_id", "weight") if key in given}
        extra = {"reasoning_content": "\n".join(thoughts), "tool_calls": [_call(call) for call in calls]}
        yield {"role": role, "content": "".join(texts)} | message | {k: v for k, v in extra.items() if v}


def _call(given: Any) -> dict[str, Any]:
    function = (given.get("function") or given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"a tool call must be valid JSON with a name, not {given!r:.60}")
    arguments = decoded(next(filter(None, map(function.get, ("arguments", "parameters", "args", "input"))), {}))
    return {"type": "function", "id": given.get("id"), "function": {"name": function["name"], "arguments": arguments}}


def _is_parts(value: Any) -> bool:
    """Whether a tool's result is content parts, and not data of its own that has a `type`."""
    kinds = (*_TEXTS, "image", "image_url", "input_image")
    return (
        bool(value)
        and isinstance(value, list)
        and all(isinstance(p, Mapping) and p.get("type") in kinds for p in value)
    )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value := decoded(value), list) else [value]
