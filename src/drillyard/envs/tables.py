"""Rows from wherever the user keeps them. Parquet, a data set's folder and the Hub need the datasets extra."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from drillyard.core.errors import InputError, describe
from drillyard.core.textfile import text_suffix, user_path
from drillyard.envs.rows import TEXT_FILES, file_values

HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/([\w.-]+))?(?::\w+)?")


def rows_of(key: str, source: Any, split: str) -> Iterator[tuple[str, Any]]:
    """(origin, row) from a file, a Hub name with `split` as its default, or rows in Python."""
    if not isinstance(source, str | Path):
        return iter(numbered(key, source))
    path = user_path(source)
    suffix = text_suffix(path)
    if suffix in TEXT_FILES or (suffix != ".parquet" and path.is_file()):
        return file_values(path)
    (rows,) = read_tables(key, str(source), split).values()
    return iter(numbered(str(source), rows))


def numbered(key: str, rows: Any) -> list[tuple[str, dict[str, Any]]]:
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


def read_tables(key: str, name: str, default_split: str | None = None) -> Mapping[str, Any]:
    """Rows by split, for the option `key`. `name` is `FILE.parquet`, `FOLDER[:SPLIT]` or `OWNER/NAME[/CONFIG][:SPLIT]`.

    With no split named and no default, all are given. A file has one, called "".
    """
    try:
        path = user_path(name)
        if path.suffix.lower() == ".parquet":
            from pyarrow.parquet import read_table

            return {"": read_table(path).to_pylist()}
        from datasets import load_dataset

        place, _, named = (name, "", "") if path.exists() else name.partition(":")
        config, split = None, named or default_split
        if (folder := user_path(place)).exists():
            place = str(folder)
        elif hub := HUB_NAME.fullmatch(place):
            place, config = hub.groups()
        found = load_dataset(place, config, split=split)
        return {split: found} if split else found
    except ImportError as error:
        raise InputError(f"{key}: {name} needs the datasets extra: pip install 'drillyard[datasets]'.") from error
    except Exception as error:
        raise InputError(f"{key}: cannot load {name}. {describe(error):.300}") from error
