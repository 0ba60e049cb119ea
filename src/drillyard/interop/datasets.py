"""A data set, from wherever the user keeps it, as checked rows."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from drillyard.core.episode import text_of
from drillyard.core.errors import InputError, RunError, suggest
from drillyard.core.images import MOST_IN_A_MESSAGE, is_image, mark
from drillyard.core.textfile import text_suffix
from drillyard.envs.content import with_marks
from drillyard.envs.rows import TEXT_FILES, read_rows
from drillyard.envs.tables import read_tables

Row = dict[str, Any]

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?(e[-+]\d\d)?", re.ASCII)
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_MISSING = ("n/a", "#n/a", "na", "nan", "null")


def load_rows(key: str, source: Any, *, need_prompt: bool) -> list[Row]:
    """The rows of the recipe's `key`. Each has every column, with None where the source left it out."""
    found = (
        named_rows(key, source, "train" if key == "train_dataset" else "test")
        if isinstance(source, str)
        else numbered(key, source)
    )
    if not found:
        raise InputError(f"{key} has no rows." + (f" Check {source}." if isinstance(source, str) else ""))
    columns = dict.fromkeys(column for _, row in found for column in row)
    misspelled = next((column for column in columns if column.strip().lower() == "prompt"), None)
    if "prompt" not in columns and (need_prompt or misspelled):
        hint = suggest("prompt", columns) if not misspelled else f"Did you mean {misspelled!r}?"
        raise InputError(f"{found[0][0]}: {key} has no column 'prompt'. {hint} Rename the one that holds the prompts.")
    for origin, row in found:
        place_images(origin, row, source)
        if need_prompt or row.get("prompt") is not None:
            _check_prompt(origin, row.get("prompt"), may_be_empty=not need_prompt)
    return [columns | row for _, row in found]


def place_images(origin: str, row: Row, source: Any, column: str = "prompt") -> None:
    """Put those of the `image` or `images` column in the prompt: at its empty image parts, or else before its text.

    A file's name counts from the data's own folder.
    """
    folder = Path(source).parent if isinstance(source, str) else Path()

    def kept(image: Any) -> str:
        return mark(
            folder / image if isinstance(image, str) and (folder / image[:255]).is_file() else image, files=True
        )

    def filled(part: Any) -> Any:
        empty = (
            isinstance(part, dict)
            and part.get("type") == "image"
            and not any(v for k, v in part.items() if k != "type")
        )
        if is_image(part) and isinstance(part, dict) and isinstance(name := part.get("path") or part.get("image"), str):
            return {"type": "text", "text": kept(name)}
        return {"type": "text", "text": left.pop(0)} if empty and left else part

    try:
        key = "images" if row.get("images") else "image"
        given = [] if row.get(key) is None else row[key] if isinstance(row[key], list) else [row[key]]
        if len(given) > MOST_IN_A_MESSAGE:
            raise RunError(f"it has {len(given)} images, and the limit is {MOST_IN_A_MESSAGE}")
        if left := [kept(image) for image in given if image != ""]:
            row[key] = list(left) if key == "images" else left[0]
        if isinstance(prompt := row.get(column), list) and all(isinstance(message, dict) for message in prompt):
            parted = (
                m | {"content": list(map(filled, c))} if isinstance(c := m.get("content"), list) else m for m in prompt
            )
            row[column] = prompt = [with_marks(message, files=True) for message in parted]
            if left and (asked := next((n for n, m in enumerate(prompt) if m.get("role") == "user"), None)) is not None:
                prompt[asked] = prompt[asked] | {"content": "".join(left) + text_of(prompt[asked])}
        elif left and isinstance(prompt, str | None):
            row[column] = "".join(left) + (prompt or "")
    except RunError as error:
        raise InputError(f"{origin}: {error}.") from None


def numbered(key: str, rows: Any) -> list[tuple[str, Row]]:
    """("key, row N", row) for a list of dicts or a `datasets.Dataset`."""
    if isinstance(rows, Mapping) or not (isinstance(rows, Sized) and isinstance(rows, Iterable)):
        raise InputError(
            f"{key} must be a file, a Hub name, a list of dicts or one split of a data set that is not streamed "
            f"(got a {type(rows).__name__})."
        )
    found = []
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, Mapping) and all(isinstance(column, str) for column in row)):
            raise InputError(f"{key}, row {number}: a row must be a dict with named columns, not {row!r:.40}.")
        found.append((f"{key}, row {number}", dict(row)))
    return found


def canonical(value: Any) -> str:
    """The same text for equal values, in every process."""

    def other(item: Any) -> Any:
        return sorted(map(canonical, item)) if isinstance(item, set | frozenset) else _without_address(repr(item))

    try:
        return json.dumps(value, sort_keys=True, default=other)
    except TypeError:  # Keys that JSON cannot hold or sort.
        return _without_address(repr(value))


def _without_address(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def named_rows(key: str, name: str, split: str, *, typed: bool = True) -> list[tuple[str, Row]]:
    """`split` is the default on the Hub. Unless `typed`, a CSV's cells are all text or messages."""
    path = Path(name)
    suffix = text_suffix(path)
    if suffix in TEXT_FILES or (suffix != ".parquet" and path.is_file()):
        found = read_rows(path)
        if suffix in (".csv", ".tsv"):
            _type_columns(found, numbers=typed)
        return found
    (rows,) = read_tables(key, name, split).values()
    return numbered(name, rows)


def _type_columns(found: list[tuple[str, Row]], *, numbers: bool) -> None:
    """An empty cell is None. A column holds numbers or booleans if all its cells are those, and none loses anything."""
    for column in {column for _, row in found for column in row}:
        cells = {text: text.strip().lower() for _, row in found if (text := row.get(column, "")).strip()}
        known = {text: plain for text, plain in cells.items() if plain not in _MISSING}
        uniform = all(map(_is_number, known)) or set(known.values()) <= {"true", "false"}
        if typed := numbers and column != "prompt" and bool(known) and uniform:
            cells = known
        for origin, row in found:
            text = row.get(column, "")
            row[column] = None if text not in cells else json.loads(cells[text]) if typed else text
            if column in ("prompt", "chosen", "rejected") and _MESSAGES.match(text):
                row[column] = _messages(origin, column, text)


def _is_number(text: str) -> bool:
    """Whether it reads back the same, as `3.10`, `007` and `12e4` do not."""
    return bool(_NUMBER.fullmatch(text.strip())) and str(json.loads(text.strip())) == text.strip()


def _messages(origin: str, column: str, text: str) -> Any:
    """From JSON, or from how pandas prints a list or an array. A line break there is always between two items."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return ast.literal_eval(re.sub(r"\}\s*\n\s*\{|(?<=')\} \{(?=')", "}, {", text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"{origin}: {column!r} looks like messages, but cannot be read. Save the rows as JSONL."
        ) from None


def _check_prompt(origin: str, prompt: Any, *, may_be_empty: bool) -> None:
    if isinstance(prompt, str) and (may_be_empty or prompt.strip()):
        return
    if not (prompt and isinstance(prompt, list) and all(map(_is_text_message, prompt))):
        raise InputError(
            f"{origin}: 'prompt' must be text, or a list of messages with a role and text content, not {prompt!r:.60}."
        )
    if prompt[-1]["role"] == "assistant":
        raise InputError(f"{origin}: 'prompt' ends with an assistant message. End it with the one to be answered.")


def _is_text_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    if isinstance(content, list):
        return all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content)
    return isinstance(content, str) or bool(message.get("tool_calls"))
