"""Scripted players. The oracle knows the gold query and the novice half knows it; neither knows its result."""

from collections.abc import Sequence
from random import Random

from drillyard.envs.base import Script
from drillyard.envs.sql.database import quoted


def oracle(sql: str, needed: Sequence[str]) -> Script:
    """Describe the `needed` tables, run the query, and answer with the rows as they were shown."""
    for table in needed:
        yield "describe", {"table": table}
    shown = yield "query", {"sql": sql}
    yield "answer", {"value": "\n".join(_rows(shown))}


def novice(sql: str, needed: Sequence[str], tables: Sequence[str], rng: Random) -> Script:
    """One time in three it only counts a table's rows, whatever was asked. One time in six it skips `describe`."""
    if rng.random() < 1 / 3 and tables:
        table = needed[0] if needed else tables[0]
        sql = f"SELECT count(*) FROM {table if table.isidentifier() else quoted(table)}"
    return oracle(sql, () if rng.random() < 1 / 6 else needed)


def random(tables: Sequence[str], rng: Random) -> Script:
    """Call any tool on any table. The answer is a digit, or a value that was shown."""
    seen = [str(rng.randrange(10))]
    while True:
        move, table = rng.choice(("describe", "sample", "query", "answer")), rng.choice(tables or [""])
        if move == "answer":
            yield move, {"value": rng.choice(seen)}
        else:
            shown = yield (
                move,
                {"sql": f"SELECT * FROM {quoted(table)} LIMIT 1"} if move == "query" else {"table": table},
            )
            seen += [cell for row in _rows(shown) for cell in row.split(" | ")]


def _rows(shown: str) -> list[str]:
    return shown.split("\n")[1:]
