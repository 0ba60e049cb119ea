"""Reading users' text files, however their editor saved them."""

import gzip
import json
import os
import zlib
from pathlib import Path
from typing import IO

from drillyard.core.errors import InputError

MAX_UNPACKED_BYTES = 2**30


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` spelled out. `Path.expanduser` raises where the name after it is nobody's."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def text_suffix(path: Path) -> str:
    """In lower case, and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, gzipped if its name says so. Line ends become `\\n`."""
    try:
        if path.suffix.lower() == ".gz":
            with gzip.open(user_path(path)) as file:
                data = file.read(MAX_UNPACKED_BYTES + 1)
            if len(data) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to more than 1 GiB, the limit. Unpack it first.")
        else:
            data = user_path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    # Files that were joined keep the byte order mark of each.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def last_printed(log: IO[bytes]) -> str:
    """A sentence with the end of a program's output, if it has any."""
    log.seek(max(log.seek(0, os.SEEK_END) - 300, 0))
    words = log.read().decode(errors="replace").split()
    return f"It last printed: {' '.join(words)}" if words else ""


def stamp(path: Path) -> tuple[int, ...]:
    """Changes when the file does. Empty if there is no such file."""
    try:
        status = user_path(path).stat()
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
