"""What an environment returns, as the text that a model reads."""

import json
from typing import Any

from pydantic_core import to_jsonable_python

from drillyard.core.episode import Message
from drillyard.core.errors import RunError

MAX_RESULT_CHARACTERS = 1_000_000

_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video")


def as_text(result: Any) -> str:
    """Text as it is, and anything else as JSON."""
    if not isinstance(result, str):
        refuse_media(result)
        try:
            result = json.dumps(result, ensure_ascii=False, default=_plain)
        except TypeError:  # Keys that are neither text nor numbers.
            result = json.dumps(to_jsonable_python(result, fallback=_plain), ensure_ascii=False)
    if (extra := len(result) - MAX_RESULT_CHARACTERS) > 0:
        result = f"{result[:MAX_RESULT_CHARACTERS]}\n[{extra:,} more characters are cut]"
    return result.encode(errors="replace").decode()  # A lone surrogate would stop the tokenizer.


def as_opening(opening: Any) -> tuple[Message, ...]:
    """What `reset` returned."""
    refuse_media(opening)
    if isinstance(opening, str):
        return ({"role": "user", "content": opening},)
    if not (opening and isinstance(opening, list | tuple) and all(map(_is_message, opening))):
        raise RunError(f"reset must return text or a list of messages with role and text content, not {opening!r:.60}")
    return tuple(opening)


def refuse_media(value: Any) -> None:
    """For an image, a content part, a message, or a list of those."""
    for item in value if isinstance(value, list | tuple) else [value]:
        part = isinstance(item, dict) and item.get("type") in _MEDIA and item.keys() & {*_MEDIA, "source", "data"}
        if part or type(item).__module__.startswith("PIL."):
            raise RunError(f"the environment returned {item['type'] if part else 'an image'}: a model reads only text")
        if isinstance(item, dict) and "role" in item:
            refuse_media(item.get("content"))


def _is_message(item: Any) -> bool:
    if not (isinstance(item, dict) and "role" in item and "content" in item):
        return False
    if isinstance(content := item["content"], list | tuple):
        return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str | None)


def _plain(value: Any) -> Any:
    def unknown(item: Any) -> Any:
        refuse_media(item)
        return item.tolist() if hasattr(item, "tolist") else str(item)

    refuse_media(value)
    return str(value) if isinstance(value, bytes) else to_jsonable_python(value, fallback=unknown)
