"""Reading users' text files, however their editor saved them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drillyard.core.errors import InputError


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16. Line ends become `\\n`."""
    try:
        data = path.expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_jsonl(path: Path) -> Iterator[tuple[str, Any]]:
    """("file, line N", value) for each line that is not blank."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            origin = f"{path}, line {number}"
            try:
                yield origin, json.loads(line)
            except (ValueError, RecursionError) as error:
                why = getattr(error, "msg", "too large")
                raise InputError(f"{origin}: not valid JSON ({why}). Write one JSON value on each line.") from error


def stamp(path: Path) -> tuple[int, ...]:
    """Changes when the file does. Empty if there is no such file."""
    try:
        status = path.expanduser().stat()
    except (OSError, ValueError, RuntimeError):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
