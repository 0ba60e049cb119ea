"""A row of a user's data as a problem: our own layout, MBPP's two, HumanEvalPack's, or a conversation."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from drillyard.core.errors import InputError
from drillyard.envs.code.conversations import from_conversation, turns_of
from drillyard.envs.code.problems import LEVELS, MAX_CODE, Problem, Unusable, called, level_of, parse, tidy
from drillyard.envs.code.sandbox.pool import Sandbox
from drillyard.envs.rows import SPLITS, field

Row = Mapping[str, Any]

_SETUP = ("test_imports", "test_setup_code")
_TESTS = ("tests", "test", "test_list", "challenge_test_list")


def read_problem(sandbox: Sandbox, origin: str, row: Row) -> Problem:
    """Raises `Unusable` for a row to skip, and `InputError` for a value that is surely a slip."""
    name = field(row, "id", "task_id")
    name = "" if name is None else "".join(filter(str.isprintable, str(name).strip()))[:80]
    if field(row, *_TESTS) is None and (turns := turns_of(row)):
        return replace(from_conversation(sandbox, name, turns), split=SPLITS.get(_text(row, "split").strip().lower()))
    split, level = _choice(origin, row, "split", tuple(SPLITS)), _choice(origin, row, "difficulty", LEVELS)
    # HumanEvalPack's solutions are bodies, to follow a head.
    head = _text(row, "declaration", "prompt") if field(row, "canonical_solution") else ""
    body, buggy = _text(row, "solution", "canonical_solution", "code"), _text(row, "buggy", "buggy_solution")
    description = _text(row, "description", "docstring", "text", "prompt").strip()
    try:
        setup, tests = ([s for key in keys for s in _statements(field(row, key))] for keys in (_SETUP, _TESTS))
    except (RecursionError, ValueError):
        raise Unusable("the tests are not Python") from None
    for what, value in (("solution", body), ("description", description), ("tests", tests)):
        if not value:
            raise Unusable(f"no {what}")
    if max(len(head + body), len(head + buggy), len(description)) > MAX_CODE:
        raise Unusable(f"longer than {MAX_CODE} characters")
    if (tree := parse(head + body)) is None:
        raise Unusable("the solution is not Python")
    if not (function := _text(row, "function", "entry_point").strip() or called(tree.body, tests)):
        raise Unusable("no test calls the function")
    return Problem(
        id=name or function,
        description=description,
        function=function,
        solution=head + body,
        tests=tuple(source for statement in (*setup, *tests) for source in _unwrapped(statement, tests, function)),
        buggy=head + buggy if buggy else None,
        workload=_text(row, "workload").strip() or None,
        difficulty=level or level_of(head + body),
        split=SPLITS.get(split),
    )


def _text(row: Row, *names: str) -> str:
    value = field(row, *names)
    return tidy(value) if isinstance(value, str) else ""


def _choice(origin: str, row: Row, key: str, known: tuple[str, ...]) -> str:
    value = field(row, key)
    chosen = "" if value is None else str(value).strip().lower()
    if chosen and chosen not in known:
        raise InputError(f"{origin}: {key} is {value!r:.40}. Write one of {', '.join(known)}, or leave it out.")
    return chosen


def _statements(value: Any) -> list[ast.stmt]:
    """From Python source, or a list of sources. A CSV holds such a list as its text."""
    if value is None:
        return []
    if isinstance(value, list):
        return [statement for item in value for statement in _statements(item)]
    if not isinstance(value, str) or (tree := parse(tidy(value).strip())) is None:
        raise ValueError
    match tree.body:
        case [ast.Expr(value=ast.List() as items)]:
            return _statements(ast.literal_eval(items))
    return tree.body


def _unwrapped(statement: ast.stmt, tests: list[ast.stmt], function: str) -> Iterator[str]:
    """The body of `check(candidate)` or of a `test_...()` stands in its place, so that each assertion counts."""
    match statement:
        case ast.FunctionDef(args=ast.arguments(args=parameters), body=body) if _is_wrapper(statement):
            # The function is looked up at each call, because each test is given its own stand-in.
            yield from (f"{p.arg} = lambda *a, **k: {function}(*a, **k)" for p in parameters if p.arg != function)
            yield from map(_asserted, body)
        case ast.Expr(value=ast.Call(func=ast.Name(id=name))) if any(_is_wrapper(other, name) for other in tests):
            return
        case _:
            yield _asserted(statement)


def _asserted(statement: ast.stmt) -> str:
    """The source, with `assert` before a bare comparison, which any result would otherwise pass."""
    bare = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare)
    return ("assert " if bare else "") + ast.unparse(statement)


def _is_wrapper(statement: ast.stmt, name: str | None = None) -> bool:
    if not isinstance(statement, ast.FunctionDef) or name not in (None, statement.name):
        return False
    parameters = len(statement.args.args)
    return parameters == 1 if statement.name == "check" else statement.name.startswith("test") and not parameters
