"""The mistakes that a small model makes, for the oracle to make on purpose and then put right."""

import re
from collections.abc import Iterator, Mapping, Sequence
from random import Random

import sqlglot
from sqlglot import exp

from drillyard.envs.sql.players import Mistake

# A table's name -> its columns' names.
Schema = Mapping[str, Sequence[str]]


def mistakes(sql: str, needed: Sequence[str], schema: Schema, rng: Random) -> Iterator[Mistake]:
    """Candidates, in the order in which to try them. The caller checks that a wrong query does fail."""
    try:
        query = sqlglot.parse_one(sql, read="sqlite")
    except (sqlglot.errors.SqlglotError, RecursionError):
        return
    kinds = [*[_forgotten_join, _wrong_column] * 3, _wrong_owner, _wrong_table, _needless_look]
    for kind in rng.sample(kinds, len(kinds)):
        yield from kind(query.copy(), needed, schema, rng)


def _forgotten_join(query: exp.Expr, needed: Sequence[str], schema: Schema, rng: Random) -> Iterator[Mistake]:
    """Having seen the first table, it asks that one for every column."""
    if len(needed) > 1 and isinstance(query, exp.Select) and query.args.get("joins"):
        query.set("joins", None)
        for column in query.find_all(exp.Column):
            column.set("table", None)
        yield _query(query.from_(exp.table_(needed[0])), after=1)


def _wrong_owner(query: exp.Expr, needed: Sequence[str], schema: Schema, rng: Random) -> Iterator[Mistake]:
    """It joins the right tables, and takes a column from the wrong one."""
    if len(needed) > 1 and (columns := [column for column in query.find_all(exp.Column) if column.table]):
        column = rng.choice(columns)
        column.set("table", exp.to_identifier(rng.choice([table for table in needed if table != column.table])))
        yield _query(query, after=len(needed))


def _wrong_column(query: exp.Expr, needed: Sequence[str], schema: Schema, rng: Random) -> Iterator[Mistake]:
    """It guesses a name: a part of the true one, that with the table's before it, or a column of some table."""
    if columns := list(query.find_all(exp.Column)):
        column = rng.choice(columns)
        table, name = column.table or needed[0], column.name
        guesses = [*re.findall("[A-Z]?[a-z]+", name), f"{table}_{name}", rng.choice(rng.choice(list(schema.values())))]
        guess = rng.choice(guesses)
        for same in (other for other in columns if other.name == name):
            same.set("this", exp.to_identifier(guess, quoted=False))
        yield _query(query, after=len(needed))


def _wrong_table(query: exp.Expr, needed: Sequence[str], schema: Schema, rng: Random) -> Iterator[Mistake]:
    """It writes a table's name as a plural, or as a singular."""
    if len(needed) == 1:
        guess = needed[0].removesuffix("s") if needed[0].endswith("s") else needed[0] + "s"
        for table in query.find_all(exp.Table):
            table.set("this", exp.to_identifier(guess))
        yield _query(query, after=1)


def _needless_look(query: exp.Expr, needed: Sequence[str], schema: Schema, rng: Random) -> Iterator[Mistake]:
    if others := [table for table in schema if table not in needed]:
        yield Mistake(call=("describe", {"table": rng.choice(others)}), after=0)


def _query(query: exp.Expr, after: int) -> Mistake:
    return Mistake(call=("query", {"sql": query.sql("sqlite", normalize_functions="lower")}), after=after)
