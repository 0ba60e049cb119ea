"""Rows that need the datasets extra: a Parquet file, a data set's folder, or a data set on the Hub."""

import re
from collections.abc import Mapping
from typing import Any

from drillyard.core.errors import InputError, describe
from drillyard.core.textfile import user_path

HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/([\w.-]+))?(?::\w+)?")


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
