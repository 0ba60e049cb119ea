"""Small bugs to put into correct code. Each is an edit of the text, so the rest of the code stays as it was written."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from random import Random
from typing import Any

from drillyard.envs.code.problems import parse

KINDS = ("syntax", "operator", "boundary", "variable", "type", "missing case")

_ARITHMETIC = {"+": "-", "-": "+", "*": "+", "/": "*", "//": "%", "%": "//", "**": "*", "&": "|", "|": "&", "^": "&"}
_OTHERS = {"+=": "-=", "-=": "+=", "*=": "+=", "<<": ">>", ">>": "<<", "and": "or", "or": "and"}
_COMPARISONS = {"==": "!=", "!=": "==", "<": ">", ">": "<", "<=": ">=", ">=": "<=", "in": "not in", "not in": "in"}
_SWAPS = {
    "operator": _ARITHMETIC | _OTHERS | _COMPARISONS,
    "boundary": {"<": "<=", "<=": "<", ">": ">=", ">=": ">"},
    "type": {"//": "/", "/": "//", "//=": "/="},
    "syntax": {"==": "="},
}
_OPPOSITES = {"min": "max", "any": "all", "lower": "upper", "startswith": "endswith", "True": "False"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
_CONVERSIONS = ("int", "str", "float", "list", "tuple", "set", "len")


@dataclass(frozen=True)
class Edit:
    """Replace the UTF-8 bytes from `start` to `end`."""

    kind: str
    start: int
    end: int
    text: str


def apply(source: str, *edits: Edit) -> str:
    """The edits must not overlap."""
    data = source.encode()
    for edit in sorted(edits, key=lambda edit: -edit.start):
        data = data[: edit.start] + edit.text.encode() + data[edit.end :]
    return data.decode()


def mutations(source: str, seed: int) -> list[Edit]:
    """Edits of the functions in `source`, in a seeded order that goes round the kinds. Not all change its behaviour."""
    tree, rng, finder = parse(source), Random(seed), _Finder(source)
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)] if tree else []
    edits = list(dict.fromkeys(edit for function in functions for edit in finder.edits(function)))
    edits.sort(key=lambda edit: (edit.start, edit.end, edit.text))
    rng.shuffle(edits)
    by_kind = [[edit for edit in edits if edit.kind == kind] for kind in rng.sample(KINDS, len(KINDS))]
    return [edit for lap in zip_longest(*by_kind) for edit in lap if edit]


class _Finder:
    def __init__(self, source: str) -> None:
        self._data = source.encode()
        self._lines = [0, *accumulate(len(line) + 1 for line in self._data.split(b"\n"))]

    def edits(self, function: ast.FunctionDef) -> Iterator[Edit]:
        nodes = list(_walk(function))
        stored = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        names = list(dict.fromkeys([argument.arg for argument in function.args.args] + stored))
        for node in nodes:
            yield from self._operators(node)
            yield from self._expressions(node)
            yield from self._statements(node)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names:
                others = [name for name in names if name != node.id][:4] or [node.id + "s"]
                yield from (self._replace("variable", node, other) for other in others)

    def _operators(self, node: ast.AST) -> Iterator[Edit]:
        match node:
            case (
                ast.BinOp(left=left, right=right)
                | ast.AugAssign(target=left, value=right)
                | ast.Compare(left=left, comparators=[right, *_])
                | ast.BoolOp(values=[left, right, *_])
            ):
                if found := re.compile(rb"not in|[^\s()\\]+").search(self._data, self._end(left), self._start(right)):
                    for kind, swaps in _SWAPS.items():
                        if other := swaps.get(found[0].decode()):
                            yield Edit(kind, found.start(), found.end(), other)

    def _expressions(self, node: ast.AST) -> Iterator[Edit]:
        if isinstance(node, ast.Call | ast.Subscript):
            yield Edit("syntax", self._end(node) - 1, self._end(node), "")
        match node:
            case ast.Constant(value=bool()) | ast.Name() if self._text(node) in _OPPOSITES:
                yield self._replace("operator", node, _OPPOSITES[self._text(node)])
            case ast.Attribute(attr=name) if name in _OPPOSITES:
                yield Edit("operator", self._end(node) - len(name), self._end(node), _OPPOSITES[name])
            case ast.UnaryOp(op=ast.Not() | ast.USub(), operand=operand):
                yield self._replace("operator", node, self._text(operand))
            case ast.Constant(value=int(number)) if number < 1 << 64:
                yield from (self._replace("boundary", node, str(number + step)) for step in (1, -1))
                yield self._replace("type", node, f'"{number}"')
            case ast.Call(func=ast.Name(id="range"), args=[only] | [_, only]):
                yield self._replace("boundary", only, f"{self._text(only)} - 1")
            case ast.Call(func=ast.Name(id=name), args=[only], keywords=[]) if name in (*_CONVERSIONS, "abs", "sorted"):
                if not isinstance(only, ast.GeneratorExp):
                    yield self._replace("type" if name in _CONVERSIONS else "missing case", node, self._text(only))
            case ast.IfExp(body=kept) | ast.BoolOp(values=[kept, _]):
                yield self._replace("missing case", node, self._text(kept))
            case ast.comprehension(iter=items, ifs=[condition]):
                if self._data[self._end(items) : self._start(condition)].strip() == b"if":
                    yield Edit("missing case", self._end(items), self._end(condition), "")

    def _statements(self, node: ast.AST) -> Iterator[Edit]:
        if isinstance(node, ast.Return) and node.value is not None:
            yield self._replace("type", node.value, f"str({self._text(node.value)})")
            yield Edit("missing case", self._start(node), self._start(node) + len("return "), "")
        if isinstance(node, ast.FunctionDef | ast.If | ast.For | ast.While):
            header = self._data[self._start(node) : self._lines[node.lineno]].rstrip()
            if header.endswith(b":"):
                yield Edit("syntax", self._start(node) + len(header) - 1, self._start(node) + len(header), "")
            for case in node.body if len(node.body) > 1 else ():
                if isinstance(case, ast.If) and not case.orelse and case.end_lineno:
                    yield Edit("missing case", self._lines[case.lineno - 1], self._lines[case.end_lineno], "")

    def _replace(self, kind: str, node: ast.AST, text: str) -> Edit:
        return Edit(kind, self._start(node), self._end(node), text)

    def _text(self, node: ast.AST) -> str:
        return self._data[self._start(node) : self._end(node)].decode()

    def _start(self, node: Any) -> int:
        return int(self._lines[node.lineno - 1] + node.col_offset)

    def _end(self, node: Any) -> int:
        return int(self._lines[node.end_lineno - 1] + node.end_col_offset)


def _walk(function: ast.AST) -> Iterator[ast.AST]:
    """Every node outside f-strings, whose positions differ between versions of Python."""
    pending = [function]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, ast.JoinedStr):
            pending += reversed(list(ast.iter_child_nodes(node)))
