"""The model's turns as a chat completion, whole or as a stream."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import time
from typing import Any
from uuid import uuid4

from drillyard.core.episode import Message, ToolCall, Turn
from drillyard.engine.chat.schemas import checker
from drillyard.envs.requests import Answer
from drillyard.interop.openai.errors import ApiError
from drillyard.interop.openai.request import ChatRequest


def is_runnable(turn: Turn, request: ChatRequest) -> bool:
    """Whether each call that the client would get can be read, is of a tool that it offered, and fits a strict one.

    A grammar sees to the last, but some rules are beyond it, and some players have none.
    """
    functions = {tool["function"]["name"]: tool["function"] for tool in request.offered()}

    def runnable(call: ToolCall) -> bool:
        if call.error or call.name not in functions or not isinstance(call.arguments, dict):
            return False
        function = functions[call.name]
        return not function.get("strict") or checker(function.get("parameters") or {})(call.arguments)

    return all(map(runnable, request.options().trim(turn.reply).calls))


def assistant_message(turn: Turn, request: ChatRequest) -> Message:
    """A turn with a call that cannot be run is passed on as its text."""
    reply = (
        turn.reply if is_runnable(turn, request) else replace(turn.reply, text=turn.raw or turn.reply.text, calls=())
    )
    message = request.options().trim(reply).message()
    for call in message.get("tool_calls", ()):
        call["id"] = new_id("call_")
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        message["content"] = message["content"] or None
    return message


def flagged(turn: Turn, request: ChatRequest) -> dict[str, bool]:
    """A key that OpenAI's answers lack, so that a client can tell such a turn from a plain reply."""
    return {} if is_runnable(turn, request) else {"malformed": True}


def usage_of(turns: Sequence[Turn]) -> tuple[int, int]:
    """The tokens of the prompt, which all choices share, and of the replies. A scripted player has none."""
    answers = [turn for turn in turns if isinstance(turn, Answer)]
    return max((a.prompt_tokens for a in answers), default=0), sum(a.completion_tokens for a in answers)


def new_id(prefix: str) -> str:
    return prefix + uuid4().hex[:24]


def completion(turns: Sequence[Turn], request: ChatRequest) -> dict[str, Any]:
    read, written = usage_of(turns)
    return {
        "id": new_id("chatcmpl-"),
        "object": "chat.completion",
        "created": int(time()),
        "model": request.model,
        "choices": [{"index": index} | _choice(turn, request) for index, turn in enumerate(turns)],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def events(answer: dict[str, Any], request: ChatRequest) -> Iterator[str]:
    """A whole completion as a stream. A turn is read for calls only once it has ended, so it comes in one piece."""
    head = {key: answer[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks: list[dict[str, Any]] = []
    for choice in answer["choices"]:
        delta, index = dict(choice["message"]), choice["index"]
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": place} | call for place, call in enumerate(delta["tool_calls"])]
        chunks += [
            {"choices": [{"index": index, "delta": delta, "logprobs": choice["logprobs"], "finish_reason": None}]},
            {"choices": [{"delta": {}} | {key: choice[key] for key in choice if key not in ("message", "logprobs")}]},
        ]
    if request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": answer["usage"]})
    yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"


def _choice(turn: Turn, request: ChatRequest) -> dict[str, Any]:
    message = assistant_message(turn, request)
    if request.functions and "tool_calls" in message:
        message["function_call"] = message.pop("tool_calls")[0]["function"]
    reason = "length" if turn.cut else next((key for key in ("tool_calls", "function_call") if key in message), "stop")
    logprobs = _logprobs(turn) if request.logprobs else None
    return {"message": message, "finish_reason": reason, "logprobs": logprobs} | flagged(turn, request)


def _logprobs(turn: Turn) -> dict[str, Any]:
    pairs = turn.logprobs if isinstance(turn, Answer) else ()
    if not all(math.isfinite(logprob) for _, logprob in pairs):
        raise ApiError("logprobs is not supported with this run's sampling settings. Leave it out.")
    content = [{"token": t, "logprob": logprob, "bytes": list(t.encode()), "top_logprobs": []} for t, logprob in pairs]
    return {"content": content, "refusal": None}
