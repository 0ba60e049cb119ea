"""A row's images, put in their places in its messages. A file's name counts from the data's own folder."""

import re
from collections.abc import Mapping, Sequence
from mimetypes import guess_type
from os.path import isfile
from pathlib import Path
from typing import Any

from drillyard.core.episode import Message
from drillyard.core.images import MOST_IN_A_MESSAGE, is_encoded, is_image, mark

_EMPTY_PART = "<image:>"  # Stands for the part {"type": "image"} until its picture is known.
_PLACE = re.compile("<image:?>")


def part_as_text(part: Any, folder: Path) -> str | None:
    """An image's mark, or None for another part."""
    filled = {key: value for key, value in part.items() if value} if isinstance(part, Mapping) else part
    if isinstance(filled, dict) and filled.keys() <= {"type", "index"} and filled.get("type") == "image":
        return _EMPTY_PART
    if not is_image(filled):
        return None
    name = filled.get("path") or filled.get("image") if isinstance(filled, dict) else None
    return _marked(name if isinstance(name, str) else filled, folder)


def marks_of(cell: Any, folder: Path) -> list[str]:
    """Those of an `image` or `images` cell. None if it holds something else, such as the text `python:3.11`."""
    given = [item for item in (cell if isinstance(cell, list) else [cell]) if item is not None and item != ""]
    if not any(_is_picture(item, folder) for item in given):
        return []
    if len(given) > MOST_IN_A_MESSAGE:
        raise ValueError(f"it has {len(given)} images, and the limit is {MOST_IN_A_MESSAGE}")
    return [_marked(item, folder) for item in given]


def with_pictures(messages: Sequence[Message], marks: Sequence[str], *, expected: bool) -> list[Message]:
    """`marks` go to each `<image>` or empty image part in turn, or else before the user's first words.

    Unless pictures are `expected`, `<image>` is just text.
    """
    if not (expected or any(_EMPTY_PART in message["content"] for message in messages)):
        return list(messages)
    places, left = sum(len(_PLACE.findall(message["content"])) for message in messages), iter(marks)
    if places and places != len(marks):
        raise ValueError(f"the messages have {places} places for an image, and the row has {len(marks)} images")
    if places or not marks:
        return [message | {"content": _PLACE.sub(lambda _: next(left), message["content"])} for message in messages]
    asked = next((message for message in messages if message["role"] == "user"), None)
    if asked is None:
        raise ValueError("there is an image, and no user's message to show it in")
    return [m | {"content": "".join(marks) + m["content"]} if m is asked else m for m in messages]


def _is_picture(item: Any, folder: Path) -> bool:
    if not isinstance(item, str):
        return not isinstance(item, int | float)
    by_name = (guess_type(item[-255:].partition("?")[0])[0] or "").startswith("image/") or item.endswith(".webp")
    return by_name or is_encoded(item) or item.startswith(("http://", "https://")) or isfile(folder / item)  # noqa: PTH113


def _marked(image: Any, folder: Path) -> str:
    beside = isinstance(image, str) and isfile(folder / image)  # noqa: PTH113 (`Path.is_file` raises for a long name.)
    return mark(folder / image if beside else image, files=True)
