"""Rows as the model sees them, and the way back from that text to cells."""

import json
import re
from contextlib import suppress

from drillyard.envs.sql.database import Cell, Result

GLIMPSE = 5
"""Rows shown of a result that is too long to be an answer."""

_CELL_CHARACTERS = 300
_CHARACTERS_PER_ROW = 100
_LEAST_CHARACTERS = 5_000
_QUOTED = r'"(?>(?:[^"\\]|\\.)*)"'


def show(result: Result, max_rows: int) -> str:
    """A line of column names, then a line a row. A last line in brackets says what was cut, if anything was."""
    lines, note = _lay_out(result, max_rows)
    return "\n".join([*lines, f"({note})"] if note else lines)


def fits(result: Result, max_rows: int) -> bool:
    """Whether `show` gives every value in full."""
    return not _lay_out(result, max_rows)[1]


def show_cell(cell: Cell) -> str:
    """Text is put in JSON's quotes where it could be misread without them."""
    if cell is None:
        return "NULL"
    if isinstance(cell, float):
        return repr(float(f"{cell:.15g}"))
    text = str(cell)
    bare = text.isprintable() and text == text.strip() and "|" not in text and text.lower() != "null"
    return text if bare and text[:1] not in ("", '"', "`") else json.dumps(text, ensure_ascii=False)


def read_line(line: str, separator: str = "|") -> list[str | None]:
    """The cells of one shown row."""
    cells: list[str | None] = []
    pattern = rf"(?:^|[{separator}])\s*+(?:({_QUOTED})\s*+(?=[{separator}]|$)|([^{separator}]*+))"
    for match in re.finditer(pattern, f" {line}"):
        text = match[1] or match[2].strip()
        if match[1]:
            with suppress(ValueError):
                text = json.loads(text, strict=False)
        cells.append(None if not match[1] and text == "NULL" else text)
    return cells


def _lay_out(result: Result, max_rows: int) -> tuple[list[str], str]:
    room = max(_LEAST_CHARACTERS, _CHARACTERS_PER_ROW * max_rows)
    header = " | ".join(show_cell(name[:60]) for name in result.columns)
    lines, cut = [header[:_LEAST_CHARACTERS]], len(header) > _LEAST_CHARACTERS
    for row in result.rows[: max_rows if result.total <= max_rows else GLIMPSE]:
        cells = [show_cell(cell) for cell in row]
        line = " | ".join(cell if len(cell) <= _CELL_CHARACTERS else f"{cell[:_CELL_CHARACTERS]}..." for cell in cells)
        if len(line) > room and len(lines) > 1:
            break
        cut |= len(line) > room or any(len(cell) > _CELL_CHARACTERS for cell in cells)
        lines.append(line if len(line) <= room else f"{line[:room]}...")
        room -= len(line)
    notes = ["long values cut"] if cut else []
    if len(lines) - 1 < result.total:
        notes.insert(0, f"cut to {len(lines) - 1} of {result.total} rows")
    return lines, "; ".join(notes) if result.total else "no rows"
