"""What the text of a gold query says: Spider's hardness, and whether its rows are ordered.

The rules are those of Spider's evaluator (Yu et al., 2018). They look at the outermost SELECT only.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import sqlglot
from sqlglot import exp


@lru_cache(maxsize=16_384)
def analyse(sql: str) -> tuple[str, bool] | None:
    """The hardness, and whether order counts. None if this is not a query that sqlglot can read."""
    try:
        statements = sqlglot.parse(sql, read="sqlite")
    except (sqlglot.errors.SqlglotError, RecursionError):
        return None
    query = next(filter(None, statements), None)
    if isinstance(query, exp.Values):
        return "easy", False
    if not isinstance(query, exp.Query):
        return None
    return _hardness(query), bool(query.args.get("order"))


def _hardness(query: exp.Query) -> str:
    select = query
    while isinstance(select, exp.SetOperation | exp.Subquery):
        select = select.this
    where, group, having, order, limit = map(select.args.get, ("where", "group", "having", "order", "limit"))
    joins = select.args.get("joins") or []
    conditions = [part for part in (where, having, *(join.args.get("on") for join in joins)) if part]

    clauses = sum(map(bool, (where, group, order, limit))) + len(joins) + _count(conditions, exp.Or, exp.Like)
    nested = _count(conditions, exp.Query) + isinstance(query, exp.SetOperation) + len(query.ctes)
    # The evaluator takes a negated condition, and a connective in HAVING, for an aggregate; and no aggregate there.
    aggregates = (
        _count([*select.expressions, group, order], exp.AggFunc)
        + sum(isinstance(node, exp.Not) or bool(node.args.get("negate")) for node in _nodes([where, having]))
        + _count([having], exp.Connector)
    )
    others = (
        (aggregates > 1)
        + (len(select.expressions) > 1)
        + (_count([where], exp.Connector) > 0)
        + (group is not None and len(group.expressions) > 1)
    )

    if clauses <= 1 and others == 0 and nested <= 1:
        return "hard" if nested else "easy"
    if nested or clauses > 3:
        return "extra"
    if others <= (2 if clauses <= 1 else 1) and clauses <= 2:
        return "medium"
    if clauses <= 2:
        return "hard" if others > 2 else "extra"
    return "hard" if others <= 2 else "extra"


def _count(roots: list[exp.Expression | None], *kinds: type) -> int:
    return sum(isinstance(node, kinds) for node in _nodes(roots))


def _nodes(roots: list[exp.Expression | None]) -> Iterator[Any]:
    """Every node under `roots`. A nested query is one node. The nodes' base class varies with sqlglot's version."""
    for root in filter(None, roots):
        yield from root.walk(prune=lambda node: isinstance(node, exp.Query))
