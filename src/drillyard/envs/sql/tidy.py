"""A gold query as the oracle writes it. People spell a query in many ways, and a model learns one way sooner."""

from collections.abc import Iterable

import sqlglot
from sqlglot import exp
from sqlglot.optimizer.scope import traverse_scope


def tidied(sql: str, names: Iterable[str]) -> str:
    """With tables and columns spelled as in `names`, text in single quotes, and no alias that is not needed.

    So every name in the query can be copied from the schema. The caller checks that it still gives the same rows.
    """
    spelling = {name.lower(): name for name in reversed(list(names))}
    try:
        query = sqlglot.parse_one(sql, read="sqlite")
        for scope in traverse_scope(query):
            _drop_aliases(scope.tables, scope.columns)
    except (sqlglot.errors.SqlglotError, RecursionError):
        return sql
    for column in list(query.find_all(exp.Column)):
        if column.this.args.get("quoted") and not column.table and column.name.lower() not in spelling:
            column.replace(exp.Literal.string(column.name))  # SQLite takes "text" so, where no column has that name.
    for identifier in query.find_all(exp.Identifier):
        identifier.set("this", spelling.get(identifier.name.lower(), identifier.name))
    return query.sql("sqlite", normalize_functions="lower")


def _drop_aliases(tables: list[exp.Table], columns: list[exp.Column]) -> None:
    """A table that is joined with itself keeps them."""
    names = [table.name.lower() for table in tables]
    for table in tables:
        if table.alias and names.count(table.name.lower()) == 1:
            for column in columns:
                if column.table.lower() == table.alias.lower():
                    column.set("table", table.this.copy())
            table.set("alias", None)
