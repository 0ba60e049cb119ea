"""What an environment returns, as the text that a model reads."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from drillyard.core.episode import Message
from drillyard.core.errors import RunError
from drillyard.core.images import MOST_IN_A_MESSAGE, is_image, mark

MAX_RESULT_CHARACTERS = 1_000_000

_OTHER_MEDIA = ("audio", "input_audio", "video")


def as_text(result: Any) -> str:
    """Text as it is, images as their marks, and anything else as JSON."""
    if is_content(result):
        result = joined(result, files=True)
    elif not isinstance(result, str):
        try:
            result = json.dumps(result, ensure_ascii=False, default=_plain)
        except TypeError:  # Keys that are neither text nor numbers.
            result = json.dumps(to_jsonable_python(result, fallback=_plain), ensure_ascii=False)
    if (extra := len(result) - MAX_RESULT_CHARACTERS) > 0:
        result = f"{result[:MAX_RESULT_CHARACTERS]}\n[{extra:,} more characters are cut]"
    return result.encode(errors="replace").decode()  # A lone surrogate would stop the tokenizer.


def as_opening(opening: Any) -> tuple[Message, ...]:
    """What `reset` returned."""
    if isinstance(opening, str) or has_media(opening):
        return ({"role": "user", "content": joined(opening, files=True)},)
    messages = [with_marks(item, files=True) for item in opening] if isinstance(opening, list | tuple) else []
    if not (messages and all(map(_is_message, messages))):
        raise RunError(f"reset must return text or a list of messages with role and text content, not {opening!r:.60}")
    return tuple(messages)


def has_media(content: Any) -> bool:
    """Whether it is an image or another part that is not text, or a list with one."""

    def other(item: Any) -> bool:
        return isinstance(item, Mapping) and item.get("type") in _OTHER_MEDIA and item.get(item["type"]) is not None

    return any(is_image(item) or other(item) for item in (content if isinstance(content, list | tuple) else [content]))


def joined(content: Any, *, files: bool) -> str:
    """Text, images and content parts, in order."""
    items = content if isinstance(content, list | tuple) else [content]
    if sum(map(is_image, items)) > MOST_IN_A_MESSAGE:
        raise RunError(f"a message has more than {MOST_IN_A_MESSAGE} images, which is the limit")
    texts = [mark(i, files=files) if is_image(i) else i.get("text") if isinstance(i, Mapping) else i for i in items]
    if not all(isinstance(text, str) for text in texts):
        raise RunError(f"a model reads only text and images, not {content!r:.60}")
    return "".join(map(str, texts))


def with_marks(message: Any, *, files: bool) -> Any:
    media = isinstance(message, dict) and has_media(message.get("content"))
    return message | {"content": joined(message["content"], files=files)} if media else message


def is_content(result: Any) -> bool:
    """Whether a result is images and text, and not data that only speaks of an image, such as a list of files."""
    items = result if isinstance(result, list | tuple) else [result]
    held = [is_image(i) and not (isinstance(i, Mapping) and i.keys() & {"path", "url"}) for i in items]
    texts = [isinstance(i, str) or (isinstance(i, Mapping) and "text" in i) for i in items]
    return any(held) and all(map(max, held, texts))


def _is_message(item: Any) -> bool:
    if not (isinstance(item, dict) and "role" in item and "content" in item):
        return False
    if isinstance(content := item["content"], list | tuple):
        return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str | None)


def _plain(value: Any) -> Any:
    def unknown(item: Any) -> Any:
        return mark(item) if is_image(item) else item.tolist() if hasattr(item, "tolist") else str(item)

    return str(value) if isinstance(value, bytes) else to_jsonable_python(value, fallback=unknown)
