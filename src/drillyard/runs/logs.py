"""Files of JSON lines that only grow, but for a resume, which cuts them back to a checkpoint."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from drillyard.core.errors import InputError
from drillyard.runs.files import copy_file, to_jsonl

_COMPARED_BYTES = 65536


def append(path: Path, rows: Iterable[Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(to_jsonl(rows).encode())


def read(path: Path) -> Iterator[Any]:
    """Whole lines only: the last may still be being written."""
    if path.exists():
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield from [json.loads(line)] if line.endswith(b"\n") else []
                except ValueError:
                    raise InputError(f"{path}, line {number} is damaged. Delete that line.") from None


def cut(path: Path, size: int) -> bool:
    """Keep the whole lines within `size` bytes. Say whether that dropped a torn one."""
    os.truncate(path, size := min(path.stat().st_size, size))
    with path.open("rb") as file:
        whole = sum(len(line) for line in file if line.endswith(b"\n"))
    os.truncate(path, whole)
    return whole < size


def copy(source: Path, target: Path) -> None:
    """Add only what `target` lacks, unless `source` has since been cut and written again."""
    if source.exists() and target.exists():
        with source.open("rb") as new, target.open("r+b") as old:
            new.seek(old.seek(max(0, target.stat().st_size - _COMPARED_BYTES)))
            if new.read(len(tail := old.read())) == tail:
                shutil.copyfileobj(new, old)
                old.flush()
                os.fsync(old.fileno())
                return
    copy_file(source, target)
