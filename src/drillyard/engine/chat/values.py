"""Argument values as a model writes them. Reading gives plain JSON values or a `ValueError`, whatever the text."""

import ast
import json
import math
import warnings
from typing import Any

# Beyond these, printing or storing the value would raise somewhere far from here.
_MAX_DEPTH = 32
_MAX_INTEGER_BITS = 2048

_JSON_WORDS = {"true": True, "false": False, "null": None}


def from_json(text: str) -> Any:
    """JSON, where a string may hold real line breaks."""
    try:
        return _plain(json.loads(text, strict=False))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def from_literal(text: str) -> Any:
    """JSON or a Python literal, or a mix of the two. Nothing is evaluated."""
    try:
        return from_json(text)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # The compiler warns about escapes such as "\d".
            tree = ast.parse(text.strip(), mode="eval")
        return _plain(ast.literal_eval(_JsonWords().visit(tree)))
    except (SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        raise ValueError("not a literal") from None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _plain(value: Any, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError("nested too deeply")
    match value:
        case None:
            return value
        case int() if value.bit_length() <= _MAX_INTEGER_BITS:
            return value
        case float() if math.isfinite(value):
            return value
        case str():
            value.encode()  # A lone surrogate raises a ValueError here, and not later in the tokenizer.
            return value
        case list() | tuple():
            return [_plain(item, depth + 1) for item in value]
        case dict() if all(isinstance(key, str | int) for key in value):
            return {_plain(key): _plain(item, depth + 1) for key, item in value.items()}
    raise ValueError("not a JSON value")
