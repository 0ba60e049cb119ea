"""Writing files so that a kill or a full disk leaves the old version whole."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed


def replace_file(path: Path, text: str) -> None:
    with new_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a place to write, which takes `path`'s when the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        sync(partial)
        move(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `path` when the block ends well. `path` is absent or empty."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            sync(file)
        if path.exists():
            path.rmdir()
        move(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def copy_file(source: Path, target: Path) -> bool:
    """Say whether there was anything new to copy."""
    if not source.exists() or (target.exists() and stamp(target) == stamp(source)):
        return False
    with new_file(target) as partial:
        shutil.copy2(source, partial)
    return True


def stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


@retry(retry=retry_if_exception_type(PermissionError), stop=stop_after_delay(3), wait=wait_fixed(0.1), reraise=True)
def move(source: Path, target: Path) -> None:
    """Windows refuses while another process, such as a virus scanner, has either open."""
    source.replace(target)


def sync(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON in ASCII, whatever a model put in its arguments. A number that is not finite becomes null."""
    return json.dumps(_plain(value, depth=32), indent=indent, allow_nan=False)


def to_jsonl(rows: Iterable[Any]) -> str:
    return "".join(to_json(row) + "\n" for row in rows)


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, int) and value.bit_length() > 4096:  # Python refuses to print these in decimal.
        return hex(value)
    if value is None or isinstance(value, str | int):
        return value
    if not depth:
        return "..."
    if isinstance(value, Mapping):
        return {str(key): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    return repr(value)
