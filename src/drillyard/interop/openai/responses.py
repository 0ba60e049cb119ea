"""The Responses API, as a translation: its request becomes a `ChatRequest`, and the model's turn its response."""

import json
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from time import time
from typing import Any, Literal

from drillyard.core.episode import Message, Turn
from drillyard.interop.openai.chat import new_id, usage_of
from drillyard.interop.openai.errors import ApiError
from drillyard.interop.openai.request import ChatRequest, CommonKeys, Keys

MOST_STORED_BYTES = 64 * 2**20


class TextOptions(Keys):
    neutral = {"verbosity": ("medium", "low")}  # noqa: RUF012

    format: dict[str, Any] = {"type": "text"}  # noqa: RUF012


class ResponsesRequest(CommonKeys):
    neutral = {  # noqa: RUF012
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "reasoning": ({}, {"effort": "none"}),
        "service_tier": ("auto", "default"),
        "stream_options": ({}, {"include_obfuscation": False}),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: str | list[dict[str, Any]] = []  # noqa: RUF012
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[dict[str, Any]] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    text: TextOptions = TextOptions()
    max_output_tokens: int | None = None

    def as_chat(self, earlier: Sequence[Message]) -> ChatRequest:
        """`earlier` is the conversation up to `previous_response_id`, without its instructions."""
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list):
            choice = choice | {"tools": [_nested(tool) for tool in choice["tools"]]}
        return ChatRequest.model_validate(
            self.model_dump(include=set(CommonKeys.model_fields))
            | {
                "messages": [*instructions, *earlier, *_messages(items)],
                "tools": [_nested(tool) for tool in self.tools],
                "tool_choice": _nested(choice),
                "response_format": _nested(self.text.format),
                "max_tokens": self.max_output_tokens,
            }
        )


class Conversations:
    """Those that `previous_response_id` can name. They are held in memory, and the oldest make room."""

    def __init__(self) -> None:
        self._held: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._bytes = 0

    def add(self, place: str, response_id: str, messages: Sequence[Message]) -> None:
        self._held[place, response_id] = text = json.dumps(messages)
        self._bytes += len(text)
        while self._bytes > MOST_STORED_BYTES:
            self._bytes -= len(self._held.popitem(last=False)[1])

    def get(self, place: str, response_id: str | None) -> list[Message]:
        if response_id is None:
            return []
        if (place, response_id) not in self._held:
            why = "previous_response_id names no response that is still stored. Send the whole conversation as input."
            raise ApiError(why, code="previous_response_not_found")
        return json.loads(self._held[place, response_id])


def response(turn: Turn, message: Message, request: ResponsesRequest) -> dict[str, Any]:
    """`message` is the turn as the assistant's."""
    status, output = "incomplete" if turn.cut else "completed", list[dict[str, Any]]()
    if reasoning := message.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": reasoning}]
        output.append({"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": content})
    if message["content"] is not None:
        content = [{"type": "output_text", "text": message["content"], "annotations": []}]
        output.append({"type": "message", "id": new_id("msg_"), "role": "assistant", "content": content})
    for call in message.get("tool_calls", ()):
        output.append({"type": "function_call", "id": new_id("fc_"), "call_id": call["id"]} | call["function"])
    read, written = usage_of([turn])
    return request.model_dump(exclude={"input", "stream"}) | {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time()),
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if turn.cut else None,
        "output": [item | {"status": status} for item in output],
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        },
    }


def events(answer: dict[str, Any]) -> Iterator[str]:
    """A whole response as a stream, each item in one piece."""
    begun: dict[str, Any] = answer | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    steps: list[tuple[str, dict[str, Any]]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(answer["output"]):
        steps += [(name, {"output_index": index} | fields) for name, fields in _item_steps(item)]
    for number, (name, fields) in enumerate([*steps, (answer["status"], {"response": answer})]):
        event = {"type": f"response.{name}", "sequence_number": number} | fields
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _item_steps(item: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    where, is_call = {"item_id": item["id"]}, item["type"] == "function_call"
    empty: dict[str, Any] = {"arguments": ""} if is_call else {"content": []}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if is_call:
        yield "function_call_arguments.delta", where | {"delta": item["arguments"]}
        yield "function_call_arguments.done", where | {"arguments": item["arguments"], "name": item["name"]}
    else:
        part, where = item["content"][0], where | {"content_index": 0}
        yield "content_part.added", where | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", where | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", where | {"text": part["text"], "logprobs": []}
        yield "content_part.done", where | {"part": part}
    yield "output_item.done", {"item": item}


def _nested(value: Any) -> Any:
    """The Responses API writes `{"type": T, ...}` where chat completions write `{"type": T, T: {...}}`."""
    if not (isinstance(value, dict) and isinstance(kind := value.get("type"), str)):
        return value
    return {"type": kind, kind: {key: part for key, part in value.items() if key != "type" and part is not None}}


def _messages(items: Sequence[dict[str, Any]]) -> list[Message]:
    """The items of one turn of the model's, which are its reasoning, its text and its calls, make one message."""
    messages: list[Message] = []
    for item in items:
        own = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
        match {"type": "message"} | item:
            case {"type": "reasoning"}:
                parts = item.get("content") if isinstance(item.get("content"), list) else []
                text = "".join(str(part.get("text", "")) for part in parts or () if isinstance(part, dict))
                messages.append({"role": "assistant", "reasoning_content": text})
            case {"type": "message", "role": "assistant", "content": content} if own and "content" not in own:
                own["content"] = _content(content)
            case {"type": "message", "role": role, "content": content}:
                messages.append({"role": role, "content": _content(content)})
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                if own is None:
                    messages.append(own := {"role": "assistant"})
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                own.setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output)})
            case {"type": kind}:
                raise ApiError(f"input: an item of type {kind!r:.40} is not supported, or lacks one of its fields.")
    return messages


def _content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [p | {"type": "image_url"} if isinstance(p, dict) and p.get("type") == "input_image" else p for p in content]
