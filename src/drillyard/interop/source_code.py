"""The text of users' classes and functions: to notice an edit, and to see what they use."""

import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from textwrap import dedent
from typing import Any


def code_of(item: Any, *, whole_files: bool = True) -> str:
    """Without comments and layout. Empty for Drillyard's own code, and where the text cannot be had.

    Code in a module is all of that file, and of the files beside it that it imports. Code in a script or a notebook, or
    without `whole_files`, is its own functions, those that they call, and the constants in capitals that they read.
    """
    while isinstance(item, partial):
        item = item.func
    item = item if inspect.isroutine(item) or isinstance(item, type) else type(item)
    found: dict[object, str] = {}
    for part in item.__mro__ if isinstance(item, type) else [item]:
        module = getattr(part, "__module__", None) or "builtins"
        if module.partition(".")[0] in ("drillyard", *sys.stdlib_module_names):
            continue
        if whole_files and module != "__main__" and (file := getattr(sys.modules.get(module), "__file__", None)):
            _add_file(Path(file), found)
        else:
            _add_members(vars(part) if isinstance(part, type) else {"": part}, module, found)
    return "\n".join(found.values())


def needs_main_thread(*items: Any) -> bool:
    """Whether the code sets an alarm, itself or through a library that is known to."""
    signs, code = ("SIGALRM", "math_verify", "timeout_decorator"), "".join(map(code_of, items))
    return bool(code) and any(sign in code or sign in sys.modules for sign in signs)


def _add_file(path: Path, found: dict[object, str]) -> None:
    with suppress(OSError, SyntaxError, ValueError):
        if path not in found:
            tree = ast.parse(path.read_bytes())
            found[path] = "\n".join(ast.unparse(node) for node in tree.body if not _is_plain_import(node))
            for name in _imports(tree):
                _add_file(path.with_name(f"{name.rpartition('.')[2]}.py"), found)


def _is_plain_import(node: ast.AST) -> bool:
    """It does nothing until a name of it is used, which shows."""
    return isinstance(node, ast.Import) and not any(alias.asname for alias in node.names)


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.name for alias in node.names)


def _add_members(members: Any, module: str, found: dict[object, str], *, own: bool = True) -> None:
    for name, member in members.items():
        member = getattr(member, "fget", getattr(member, "__func__", member))
        if inspect.isfunction(member) and member.__module__ == module and member not in found:
            with suppress(OSError, SyntaxError, ValueError):
                found[member] = ast.unparse(ast.parse(dedent(inspect.getsource(member))))
                read = (node.id for node in ast.walk(ast.parse(found[member])) if isinstance(node, ast.Name))
                _add_members({key: member.__globals__.get(key) for key in read}, module, found, own=False)
        elif isinstance(member, str | int | float) and (name.isupper() or (own and name in ("system", "max_turns"))):
            found[name] = f"{name} = {member!r}"
