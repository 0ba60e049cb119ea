"""A function with its tests, as every source of tasks gives it."""

import ast
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from drillyard.core.episode import Split

LEVELS = ("easy", "medium", "hard")
MAX_CODE = 20_000

_FILE = "drillyard-task"
_parsing = threading.Lock()  # Some releases of Python 3.11 keep the parser's depth in shared state.
warnings.filterwarnings("ignore", module=_FILE)


class Unusable(Exception):
    """Why a problem cannot become a task. The reasons are counted, so one holds nothing particular to its row."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """`tests` run in order and share their names. With no `buggy` code, bugs are made by mutation.

    `workload` is an expression in `n` and `rng` that gives the arguments of a call of size `n`.
    """

    id: str
    description: str
    function: str
    solution: str
    tests: tuple[str, ...]
    buggy: str | None = None
    workload: str | None = None
    difficulty: str = ""
    split: Split | None = None


def parse(source: str) -> ast.Module | None:
    """Nothing is run. None if this is not Python."""
    try:
        with _parsing:
            return ast.parse(source, _FILE)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def tidy(text: str) -> str:
    """Plain line ends, and no lone surrogates."""
    return text.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace").decode()


def called(solution: Sequence[ast.stmt], tests: Sequence[ast.stmt]) -> str:
    """The solution's function that the tests name most often, the outermost on a tie; or ""."""
    defined = {node.name for node in solution if isinstance(node, ast.FunctionDef)}
    names = [node.id for test in tests for node in ast.walk(test) if isinstance(node, ast.Name) and node.id in defined]
    return max(dict.fromkeys(names), key=names.count, default="")


def level_of(solution: str) -> str:
    """A difficulty for a row that states none, by the number of statements."""
    tree = parse(solution)
    statements = sum(isinstance(node, ast.stmt) for node in ast.walk(tree)) if tree else 0
    return LEVELS[(statements > 4) + (statements > 10)]
