"""Messages and tools, between the form that OpenAI's API gives them and ours. What is wrong raises `ValueError`."""

import base64
import io
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from PIL import Image

from drillyard.core.episode import Message, ToolSchema, text_of
from drillyard.core.errors import RunError
from drillyard.core.images import MAX_PIXELS, data_url, pieces
from drillyard.envs.content import joined

# In all of a request's images. A few kilobytes of PNG can hold enough to take seconds to decode.
MOST_PIXELS = 2 * MAX_PIXELS

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


def read_messages(messages: Sequence[Message]) -> list[Message]:
    """Content becomes text, a result gets its tool's name, and the older form of a call becomes the newer."""
    contents = [_parts(message) for message in messages]
    pixels = sum(_pixels(part) for parts in contents for part in parts if part["type"] == "image_url")
    if pixels > MOST_PIXELS:
        raise ValueError(f"their images have {pixels:,} pixels, and a request may have at most {MOST_PIXELS:,}")
    read: list[Message] = []
    names: dict[str, str] = {}
    for message, parts in zip(messages, contents, strict=True):
        if (role := message.get("role")) not in _ROLES:
            raise ValueError(f"a role is one of {', '.join(_ROLES)}, not {role!r:.40}")
        own: Message = {"role": "tool" if role == "function" else role, "content": _text(parts)}
        own |= {key: message[key] for key in ("name", "tool_call_id", "reasoning_content") if message.get(key)}
        if not all(isinstance(value, str) for value in own.values()):
            raise ValueError("name, tool_call_id and reasoning_content must be text")
        if calls := _calls(message):
            own["tool_calls"] = calls
            names |= {call["id"]: call["function"]["name"] for call in calls if call.get("id")}
        if own.get("tool_call_id") in names:
            own["name"] = names[own["tool_call_id"]]
        read.append(own)
    return read


def read_tools(tools: Sequence[ToolSchema]) -> list[ToolSchema]:
    functions: dict[str, Any] = {}
    for tool in tools:
        if (kind := tool.get("type", "function")) != "function":
            raise ValueError(f"a tool of type {kind!r:.40} is not supported: only functions are")
        function = tool.get("function")
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name):
            raise ValueError("each needs a function with a name")
        if name in functions:
            raise ValueError(f"two are named {name:.40}")
        if not isinstance(function.get("strict"), bool | None):
            raise ValueError(f"`strict`, in {name:.40}, must be true or false")
        parameters = function.get("parameters") or {}
        if not (isinstance(parameters, dict) and isinstance(parameters.get("properties", {}), dict)):
            raise ValueError(f"the parameters of {name:.40} must be a JSON schema of an object")
        if parameters.get("required", []) is None:
            del parameters["required"]
        if not isinstance(parameters.get("required", []), list):
            raise ValueError(f"`required`, in the parameters of {name:.40}, must be a list of names")
        functions[name] = function
    return [{"type": "function", "function": function} for function in functions.values()]


def with_images(history: Sequence[Message]) -> Iterator[Message]:
    """In OpenAI's form. A tool's message can hold only text, so its images follow the turn's results as the user's."""
    waiting: list[Message] = []
    for message, following in pairwise([*history, {"role": ""}]):
        parts = [
            {"type": "text", "text": piece}
            if isinstance(piece, str)
            else {"type": "image_url", "image_url": {"url": data_url(piece)}}
            for piece in pieces(text_of(message))
        ]
        images = [part for part in parts if "image_url" in part and message["role"] != "assistant"]
        if message["role"] == "tool":
            waiting += images
        yield message | {"content": parts} if images and message["role"] != "tool" else message
        if waiting and following["role"] != "tool":
            yield {"role": "user", "content": waiting}
            waiting = []


def _parts(message: Message) -> list[dict[str, str]]:
    content = message.get("content") or message.get("refusal") or ""
    return [_part(part) for part in (content if isinstance(content, list) else [content])]


def _part(part: Any) -> dict[str, str]:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return {"type": "image_url", "image_url": url}
    raise ValueError(f"content must be text, or parts of type text or image_url, not {part!r:.60}")


def _pixels(part: dict[str, str]) -> int:
    """From the image's header, which is quick to read."""
    if not (url := part["image_url"]).startswith("data:image/"):
        raise ValueError(f"an image is never fetched, so give its data in a data: URL, not {url!r:.60}")
    try:
        data = io.BytesIO(base64.b64decode(url.rpartition(",")[2]))
        width, height = Image.open(data, formats=("PNG", "JPEG", "WEBP", "GIF")).size
    except (OSError, ValueError, Image.DecompressionBombError):
        raise ValueError(f"an image must be PNG, JPEG, WebP or GIF, of at most {MAX_PIXELS:,} pixels") from None
    return width * height


def _text(parts: list[dict[str, str]]) -> str:
    try:
        return joined(parts, files=False)
    except RunError as error:
        raise ValueError(str(error)) from None


def _calls(message: Message) -> list[dict[str, Any]]:
    older = [{"function": message["function_call"]}] if message.get("function_call") else []
    calls = message.get("tool_calls") or older
    for call in calls if isinstance(calls, list) else [None]:
        match call:
            case {"function": {"name": str()}, **rest} if isinstance(rest.get("id") or "", str):
                continue
        raise ValueError("tool_calls must be a list of calls, each of a function with a name")
    return calls
