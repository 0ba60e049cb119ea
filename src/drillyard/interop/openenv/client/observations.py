"""From another server's observations to the text that the model reads."""

import json
from collections.abc import Mapping, Set
from typing import Any

from drillyard.core.images import is_encoded, is_image, mark

_BOOKKEEPING = {"metadata", "reward", "done", "solved", "episode_id"}
_TRANSCRIPTS = {"messages", "history", "transcript"}
_REMARKS = ("error", "message")  # Of the metadata, which is otherwise not for the model.
# A shorter text is shown whole: "10" after "1" is a new value, not a longer transcript.
_LONG = 40


class ObservationReader:
    """Tells one episode's observations, leaving out what the model has read already."""

    def __init__(self, hidden: Set[str] = frozenset()) -> None:
        self._hidden = hidden
        self._opening: dict[str, str] | None = None
        self._last: dict[str, str] = {}

    def visible(self, value: Any) -> Any:
        """Without the hidden fields, at any depth, and with images as their marks."""
        if is_image(value) or is_encoded(value):
            return mark(value)
        if isinstance(value, Mapping):
            return {name: self.visible(item) for name, item in value.items() if name not in self._hidden}
        return list(map(self.visible, value)) if isinstance(value, list) else value

    def tell(self, observation: Mapping[str, Any]) -> str:
        fields = _fields(observation := self.visible(observation))
        if isinstance(observation.get("metadata"), dict):
            extra = _fields(observation["metadata"])
            fields = {name: extra[name] for name in _REMARKS if name in extra} | fields if fields else extra
        news = {name: self._new_part(name, text) for name, text in fields.items()}
        answered = any(isinstance(value, str) and 0 < len(value) < _LONG for value in observation.values())
        unmoved = fields == self._last and not answered and any(len(text) >= _LONG for text in fields.values())
        for name in sorted(news, key=lambda name: len(news[name])):  # A transcript repeats the other fields.
            holders = (other for other, text in news.items() if other != name and news[name] in text)
            if any(len(fields[name]) >= _LONG or (other in _TRANSCRIPTS and len(news[name]) > 4) for other in holders):
                news[name] = ""
        self._last = fields
        if self._opening is None:
            self._opening = fields
        if len(fields) == 1:
            return next(iter(news.values()))
        lines = [f"{name}: {text}" for name, text in news.items() if text]
        return "\n".join(["Nothing changed: the action had no effect."] * unmoved + lines)

    def _new_part(self, name: str, text: str) -> str:
        before = self._last.get(name, "")
        if text == before:  # The task, said again, is left out. The same answer to two moves is news.
            return "" if len(text) >= _LONG and text == (self._opening or {}).get(name) else text
        added = text.removeprefix(before)
        if before and added != text and (len(before) >= _LONG or "\n" in (before[-1], added[0])):
            return added.strip()
        return text


def tool_text(result: Any) -> str:
    """An MCP tool's result: its text blocks, or else its data."""
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        found = (block.get("text") if isinstance(block, dict) else block for block in result["content"])
        blocks = [text for text in found if isinstance(text, str)]
        result = "\n".join(blocks) if blocks else result.get("data")
    return "" if result is None else _text(result)


def _fields(observation: Mapping[str, Any]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for name, value in observation.items():
        if name in _BOOKKEEPING or value in (None, "", [], {}):
            continue
        if isinstance(value, list) and (name in _TRANSCRIPTS or all(map(_is_message, value))):
            value = "\n".join(_text(item["content"] if _is_message(item) else item) for item in value)
        text = _text(value)
        if len(text) < _LONG or text not in fields.values():
            fields[name] = text
    return fields


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and "content" in item and ("role" in item or "sender_id" in item)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
