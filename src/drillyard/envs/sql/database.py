"""A SQLite database that a model can only read, and only within limits.

As a script it answers the queries of `isolated`, so it imports the standard library alone.
"""

import pickle
import re
import signal
import sqlite3
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

Cell = int | float | str | None
Row = tuple[Cell, ...]

MAX_ROWS = 10_000
MAX_CELL_BYTES = 100_000
MAX_SQL_CHARACTERS = 10_000
MAX_MEMORY_BYTES = 64 << 20

_MAX_KEPT_CHARACTERS = 2_000_000
WALL_FACTOR = 10
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
_READING_PRAGMAS = ("table_info", "table_xinfo", "foreign_key_list", "data_version")
_BARRED_FUNCTIONS: tuple[str, ...] = (
    "load_extension",
    "fts3_tokenizer",
    "random",
    "randomblob",
)  # Episodes must replay.
_BARRED_FUNCTIONS += ("current_date", "current_time", "current_timestamp")
_DATE_FUNCTIONS = ("date", "time", "datetime", "julianday", "strftime", "unixepoch", "timediff")
_CLOCK_WORDS = ("now", "localtime", "utc")
_MAY_READ_CLOCK = re.compile(r"now|localtime|utc|subsec|\|\||\(\s*\)|strftime\s*\([^,]*\)", re.IGNORECASE)


class QueryError(Exception):
    """The query did not run to its end. The model reads the message."""


class TooSlow(QueryError):
    pass


@dataclass(frozen=True, kw_only=True)
class Result:
    """`rows` are the first of `total`. `tables` were read, and are named in lower case."""

    columns: tuple[str, ...]
    rows: tuple[Row, ...]
    total: int
    tables: tuple[str, ...] = ()


class Database:
    """`source` is a file, or a script that builds the database in memory. `seconds` is each query's processor time."""

    def __init__(self, source: Path | str, seconds: float) -> None:
        self._seconds = seconds
        self._read: list[str] = []
        self._refusal = ""
        self._calendar: sqlite3.Connection | None = None
        self._deadlines = (0.0, 0.0)
        try:
            # A cached statement would not meet the authorizer again, which is what records the tables read.
            self._connection = sqlite3.connect(
                _address(source), uri=True, isolation_level=None, cached_statements=0, check_same_thread=False
            )
        except sqlite3.Error as error:
            raise QueryError(str(error)) from error
        if isinstance(source, str):
            self._connection.executescript(source)
        self._connection.execute("PRAGMA query_only = ON")
        self._connection.execute("PRAGMA temp_store = MEMORY")
        self._connection.text_factory = lambda data: data.decode(errors="replace")
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_CELL_BYTES)
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, 500)
        self._connection.set_authorizer(self._authorize)
        self._connection.set_progress_handler(self._late, 20_000)  # Seldom, because each call waits for the GIL.

    def run(self, sql: str, keep: int = MAX_ROWS, *, count: bool = True) -> Result:
        """The first `keep` rows. Without `count`, `total` stops at one more than that."""
        if len(sql) > MAX_SQL_CHARACTERS:
            raise QueryError(f"the query is over {MAX_SQL_CHARACTERS} characters")
        self._read, self._refusal = [], ""
        for name in _DATE_FUNCTIONS if _MAY_READ_CLOCK.search(sql) else ():  # Ours are several times slower.
            self._connection.create_function(name, -1, partial(self._dated, name), deterministic=True)
        # Processor time, so that a busy machine does not fail a query. The clock is for one that waits on a disk.
        self._deadlines = (time.thread_time() + self._seconds, time.monotonic() + WALL_FACTOR * self._seconds)
        rows: list[Row] = []
        total = size = 0
        try:
            with closing(self._connection.execute(sql)) as cursor:
                if cursor.description is None:
                    raise QueryError("write one SELECT statement")
                columns = tuple(column[0] for column in cursor.description)
                for row in islice(cursor, (MAX_ROWS if count else keep) + 1):
                    total += 1
                    if total <= keep and size < _MAX_KEPT_CHARACTERS:
                        rows.append(tuple(f"x'{cell.hex()}'" if isinstance(cell, bytes) else cell for cell in row))
                        size += sum(len(cell) for cell in rows[-1] if isinstance(cell, str))
        except (sqlite3.Error, ValueError, MemoryError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
                raise TooSlow(f"the query took over {self._seconds:g} s") from error
            raise QueryError(
                self._refusal or str(error)[:200] or f"the query needs over {MAX_MEMORY_BYTES >> 20} MB"
            ) from error
        if total > MAX_ROWS:
            raise QueryError(f"over {MAX_ROWS} rows; add a LIMIT")
        return Result(columns=columns, rows=tuple(rows), total=total, tables=tuple(dict.fromkeys(self._read)))

    def tables(self) -> list[str]:
        listed = self.run(
            "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND substr(name, 1, 7) != 'sqlite_'"
        )
        return [str(name) for (name,) in listed.rows]

    def column_names(self, table: str) -> list[str]:
        return [str(row[1]) for row in self.run(f"PRAGMA table_xinfo({quoted(table)})").rows]

    def columns(self, table: str, *, types: bool = True) -> list[str]:
        """Each column's name and type, and the column that it refers to."""
        links = {
            str(source).lower(): f"-> {parent}.{target}" if target else f"-> {parent}"
            for _, _, parent, source, target, *_ in self.run(f"PRAGMA foreign_key_list({quoted(table)})").rows
        }
        return [
            " ".join(filter(None, (name if name.isidentifier() else quoted(name), kind, links.get(name.lower()))))
            for row in self.run(f"PRAGMA table_xinfo({quoted(table)})").rows
            for name, kind in [(str(row[1]), str(row[2]).lower() * types)]
        ]

    def close(self) -> None:
        self._connection.close()
        if self._calendar:
            self._calendar.close()

    def _dated(self, name: str, *arguments: Cell) -> Cell:
        """SQLite's own function, unless it would read the clock or the time zone."""
        words = [str(argument).strip().lower() for argument in arguments[name == "strftime" :]]
        if not words or words[0].startswith("subsec") or any(word in _CLOCK_WORDS for word in words):
            self._refusal = f"{name}() of the present or local time is not allowed"
            raise ValueError(self._refusal)
        if self._calendar is None:
            self._calendar = sqlite3.connect(":memory:", check_same_thread=False)
        return self._calendar.execute(f"SELECT {name}({', '.join('?' * len(arguments))})", arguments).fetchone()[0]

    def _late(self) -> bool:
        return time.thread_time() > self._deadlines[0] or time.monotonic() > self._deadlines[1]

    def _authorize(self, action: int, first: str | None, second: str | None, *_: str | None) -> int:
        if action == sqlite3.SQLITE_READ and first:
            self._read.append(first.lower())
        if (
            action in _READING
            or (action == sqlite3.SQLITE_FUNCTION and second not in _BARRED_FUNCTIONS)
            or (action == sqlite3.SQLITE_PRAGMA and str(first).lower() in _READING_PRAGMAS)
        ):
            return sqlite3.SQLITE_OK
        if action == sqlite3.SQLITE_UPDATE and first == "sqlite_master":
            return sqlite3.SQLITE_IGNORE  # SQLite asks this on first opening a virtual table, such as json_each.
        barred = action == sqlite3.SQLITE_FUNCTION
        self._refusal = f"{second}() is not allowed" if barred else "the database is read-only; use SELECT"
        return sqlite3.SQLITE_DENY


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def log_of(file: Path) -> Path:
    """Where SQLite keeps changes that it has not yet moved into the file."""
    return file.with_name(f"{file.name}-wal")


def _address(source: Path | str) -> str:
    if isinstance(source, str):
        return ":memory:"
    # Without `immutable`, even reading a database in WAL mode leaves files beside it. With it, a log goes unread.
    return f"{source.as_uri()}?mode=ro{'' if log_of(source).exists() else '&immutable=1'}"


def _answer_queries() -> None:
    """A request is (source, seconds, sql, keep). An answer is a `Result`'s fields or an error's name and text."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sqlite3.connect(":memory:").execute(f"PRAGMA hard_heap_limit = {MAX_MEMORY_BYTES}")
    while True:
        source, seconds, sql, keep = pickle.load(sys.stdin.buffer)
        answer: object
        try:
            with closing(Database(source, seconds)) as database:
                if sys.platform != "win32":  # SQLite cannot stop inside a function. This ends the process.
                    signal.setitimer(signal.ITIMER_PROF, 1.1 * seconds + 0.1)
                answer = vars(database.run(sql, keep))
        except QueryError as error:
            answer = type(error).__name__, str(error)
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        _answer_queries()
