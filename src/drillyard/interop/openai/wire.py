"""A chat completion's request and answer, as a server reads and writes them."""

import json
from collections.abc import Iterator, Sequence
from time import time
from typing import Any, Literal
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field, field_validator

from drillyard.core.episode import Message, ToolSchema, Turn
from drillyard.core.errors import RunError
from drillyard.envs.content import with_marks


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, code: str = "invalid_request_error") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class ChatRequest(BaseModel):
    """Keys that it does not name are ignored, as other servers ignore them."""

    model_config = ConfigDict(allow_inf_nan=False)

    model: str = ""
    messages: list[Message] = Field(min_length=1)
    tools: list[ToolSchema] | None = Field(None, max_length=128)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    seed: int | None = None
    stop: str | list[str] | None = None
    n: Literal[1] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    @field_validator("messages")
    @classmethod
    def _readable(cls, messages: list[Message]) -> list[Message]:
        try:
            messages = [with_marks(message, files=False) for message in messages]
        except RunError as error:
            raise ValueError(str(error)) from None
        for message in messages:
            parts = content if isinstance(content := message.get("content") or "", list) else [{"text": content}]
            texts = all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts)
            if not (isinstance(message.get("role"), str) and texts):
                raise ValueError("each needs a role, and text as its content")
        return messages

    @field_validator("temperature")
    @classmethod
    def _usable(cls, temperature: float | None) -> float | None:
        return 0.0 if temperature and temperature < 1e-3 else temperature  # Logits would overflow.

    @field_validator("tools")
    @classmethod
    def _functions(cls, tools: list[ToolSchema] | None) -> list[ToolSchema] | None:
        for function in (tool.get("function") for tool in tools or ()):
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ValueError("each needs a function with a name")
            parameters = function.get("parameters") or {}
            if not (isinstance(parameters, dict) and isinstance(parameters.get("properties", {}), dict)):
                raise ValueError(f"the parameters of {function['name']:.40} must be a JSON schema of an object")
            if not isinstance(parameters.get("required", []), list):
                del parameters["required"]
        return tools

    def offered(self) -> list[ToolSchema]:
        return [] if self.tool_choice == "none" else self.tools or []

    def before_stop(self, text: str) -> str:
        for stop in filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()):
            text = text.partition(stop)[0]
        return text

    def stops(self, turn: Turn) -> bool:
        """Whether the model wrote on past a stop string."""
        return self.before_stop(turn.reply.text) != turn.reply.text

    def required(self) -> list[str]:
        """The tools of which one must be called. None are, if a plain reply will do."""
        names = [tool["function"]["name"] for tool in self.offered()]
        if not isinstance(self.tool_choice, dict):
            return names if self.tool_choice == "required" else []
        function = self.tool_choice.get("function")
        if not isinstance(function, dict) or function.get("name") not in names:
            raise ApiError("tool_choice must name one of the tools.")
        return [function["name"]]


def assistant_message(turn: Turn, request: ChatRequest) -> Message:
    """A turn with a call that cannot be run is passed on as its text."""
    reply, names = turn.reply, {tool["function"]["name"] for tool in request.offered()}
    sound = all(not call.error and call.name in names and isinstance(call.arguments, dict) for call in reply.calls)
    text = request.before_stop(reply.text if sound else turn.raw)
    message: Message = {"role": "assistant", "content": text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if sound and reply.calls:
        functions = ({"name": call.name, "arguments": json.dumps(call.arguments)} for call in reply.calls)
        calls = [{"id": f"call_{uuid4().hex[:24]}", "type": "function", "function": each} for each in functions]
        message |= {"content": text or None, "tool_calls": calls}
    return message


def completion(message: Message, request: ChatRequest, *, cut: bool, usage: Sequence[int] = (0, 0)) -> dict[str, Any]:
    """`usage` counts the tokens of the prompt and of the reply."""
    reason = "length" if cut else "tool_calls" if "tool_calls" in message else "stop"
    return {
        "id": f"chatcmpl-{uuid4().hex}",
        "object": "chat.completion",
        "created": int(time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)},
    }


def events(answer: dict[str, Any], request: ChatRequest) -> Iterator[str]:
    """A whole completion as a stream. A turn is read for calls only once it has ended, so it comes in one piece."""
    head = {key: answer[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    (choice,) = answer["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(delta["tool_calls"])]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": answer["usage"]})
    yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
