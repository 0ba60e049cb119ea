"""Questions from a Spider folder or a user's file."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from drillyard.core.episode import Split
from drillyard.core.errors import InputError
from drillyard.envs.rows import SPLITS, field, read_rows

_SPIDER_FILES: dict[str, Split] = {"train_spider.json": "train", "dev.json": "eval"}
_FIELDS = {
    "question": ("question", "question_text"),
    "sql": ("sql", "gold_sql", "query", "gold"),
    "database": ("database", "db_id", "db", "database_name"),
}
_SUFFIXES = (".sqlite", ".db", ".sqlite3")


@dataclass(frozen=True, kw_only=True)
class Question:
    """`database` names it, and `source` is what `Database` opens: None if it was not found.

    A `split` of None is still to be chosen.
    """

    origin: str
    text: str
    sql: str
    database: str
    source: Path | str | None
    split: Split | None = None


def question_files(data: Path) -> dict[Path, Split | None]:
    """The files that `data` stands for, and the split that each gives its rows."""
    if not data.is_dir():
        if data.suffix.lower() in _SUFFIXES:
            raise InputError(f"data: {data} is a database. Give the JSON, JSONL or CSV file of questions about it.")
        return {data: None}
    found = {data / name: split for name, split in _SPIDER_FILES.items() if (data / name).exists()}
    if not found:
        raise InputError(
            f"data: {data} has neither {' nor '.join(_SPIDER_FILES)}. "
            "Give a Spider folder, or a JSON, JSONL or CSV file of questions."
        )
    return {file: split if "eval" in found.values() else None for file, split in found.items()}


def read_questions(data: Path) -> list[Question]:
    questions = []
    for file, split in question_files(data).items():
        find = cache(partial(_find_database, file.parent))
        for origin, row in read_rows(file):
            text, sql, named = (_text(origin, row, name) for name in _FIELDS)
            database, source = find(named)
            chosen = split or _split(origin, row)
            questions.append(
                Question(origin=origin, text=text, sql=sql, database=database, source=source, split=chosen)
            )
    if not questions:
        raise InputError(f"data: {data} holds no questions. Each row needs a question, its sql and its database.")
    return questions


def _text(origin: str, row: dict[str, Any], name: str) -> str:
    for key in _FIELDS[name]:
        value = field(row, key)
        # Spider's own `sql` is a parse tree, beside the text in `query`.
        if isinstance(value, str) or (name == "database" and isinstance(value, int)):
            return str(value).strip().encode(errors="replace").decode()
    raise InputError(f"{origin}: this row has no {name}. Give it as text, under one of: {', '.join(_FIELDS[name])}.")


def _split(origin: str, row: dict[str, Any]) -> Split | None:
    value = field(row, "split")
    if value is not None and str(value).strip().lower() not in SPLITS:
        raise InputError(f"{origin}: split is {value!r:.40}. Write train or eval, or leave it empty.")
    return SPLITS.get(str(value).strip().lower())


def _find_database(folder: Path, name: str) -> tuple[str, Path | None]:
    """The file's path from `folder`, which is the same however a row spelled it, and its full path."""
    name = name.replace("\\", "/")
    stems = (f"database/{name}/{name}", name, f"database/{name}", f"{name}/{name}")
    # Here and below, pathlib would raise for an unknown user or a name that is too long.
    paths = [folder / os.path.expanduser(stem + end) for stem in stems for end in ("", *_SUFFIXES)]  # noqa: PTH111
    for path in chain(paths, map(_in_any_case, paths)):
        if os.path.isfile(path):  # noqa: PTH113
            return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix(), path.resolve()
    return name, None


def _in_any_case(path: Path) -> Path:
    """`path` as it is spelled on disk, where letter case alone differs and only one entry fits."""
    found = Path()
    with suppress(OSError, ValueError):
        for part in path.parts:
            if (found / part).exists():
                found /= part
            else:
                [found] = [entry for entry in found.iterdir() if entry.name.casefold() == part.casefold()]
        return found
    return path
