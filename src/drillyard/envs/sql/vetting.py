"""Which gold queries make a task. Finding out means running and parsing each, so the verdicts are kept on disk."""

import json
import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import astuple, dataclass
from hashlib import sha256
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

from drillyard.core.textfile import stamp
from drillyard.envs.sql.database import Database, QueryError, TooSlow, log_of
from drillyard.envs.sql.display import fits
from drillyard.envs.sql.questions import Question


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_rows: int
    query_seconds: float


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """`skipped` is the reason, and is empty for a question that makes a task."""

    skipped: str = ""
    difficulty: str = ""
    ordered: bool = False


def vet(questions: Sequence[Question], limits: Limits) -> list[Verdict]:
    verdicts: list[Verdict] = []
    for source, run in groupby(questions, key=lambda question: question.source):
        queries = [question.sql for question in run]
        found = dict.fromkeys(queries, Verdict(skipped="no database" if source is None else "unreadable database"))
        if source is not None:
            # Half the time, so that a gold query that loads is not then too slow in an episode.
            with suppress(QueryError), closing(Database(source, limits.query_seconds / 2)) as database:
                database.tables()
                found = {sql: _verdict(database, sql, limits.max_rows) for sql in found}
        verdicts += [found[sql] for sql in queries]
    return verdicts


def vet_cached(data: Path, questions: Sequence[Question], limits: Limits) -> list[Verdict]:
    """`vet`, through a cache file for `data`. A file that is stale, damaged or cannot be written is only slower."""
    key = _key(questions, limits)
    with suppress(OSError, ValueError, RuntimeError):
        seal, _, body = _cache_file(data, limits).read_text("ascii").partition("\n")
        if seal == _digest(key, body):
            return [Verdict(skipped=why, difficulty=level, ordered=ordered) for why, level, ordered in json.loads(body)]
    verdicts = vet(questions, limits)
    body = json.dumps([astuple(verdict) for verdict in verdicts])
    with suppress(OSError, RuntimeError):
        file = _cache_file(data, limits)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{_digest(key, body)}\n{body}", "ascii")  # A torn write fails the seal.
    return verdicts


def _verdict(database: Database, sql: str, max_rows: int) -> Verdict:
    from drillyard.envs.sql.hardness import analyse  # sqlglot is slow to import, and a cached load does not need it.

    try:
        gold = database.run(sql, max_rows, count=False)
    except QueryError as error:
        return Verdict(skipped="gold query over query_seconds" if isinstance(error, TooSlow) else "gold query fails")
    if gold.total > max_rows:
        return Verdict(skipped=f"more than {max_rows} rows")
    if all(cell is None for row in gold.rows for cell in row):
        return Verdict(skipped="only NULL" if gold.rows else "no rows")
    if not fits(gold, max_rows):
        return Verdict(skipped="answer too long to show")
    if (analysis := analyse(sql)) is None:
        return Verdict(skipped="gold query cannot be parsed")
    return Verdict(difficulty=analysis[0], ordered=analysis[1])


def _key(questions: Sequence[Question], limits: Limits) -> str:
    """Everything that a verdict depends on, this package's own code included."""
    files = sorted(source for source in {question.source for question in questions} if isinstance(source, Path))
    return _digest(
        limits,
        (sqlite3.sqlite_version, version("sqlglot")),
        [stamp(module) for module in sorted(Path(__file__).parent.glob("*.py"))],
        [(str(file), stamp(file), stamp(log_of(file))) for file in files],
        [(question.sql, str(question.source)) for question in questions],
    )


def _cache_file(data: Path, limits: Limits) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (folder if folder.is_absolute() else Path.home() / ".cache") / "drillyard" / "sql" / _digest(data, limits)


def _digest(*parts: object) -> str:
    return sha256(ascii(parts).encode()).hexdigest()[:32]
