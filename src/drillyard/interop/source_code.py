"""The text of users' classes and functions: to notice an edit, and to see what they use."""

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from textwrap import dedent
from typing import Any

from drillyard.core.textfile import stamp

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def code_of(item: Any) -> str:
    """Without comments and layout. Empty for Drillyard's own code, and where the text cannot be had.

    It is the item's definition, those in its file that it names, and all of the files near it that it imports.
    """
    while isinstance(item, partial):
        item = item.func
    item = item if inspect.isroutine(item) or isinstance(item, type) else type(item)
    found: dict[object, str] = {}
    for part in item.__mro__ if isinstance(item, type) else [item]:
        module = getattr(part, "__module__", None) or "builtins"
        if module.partition(".")[0] not in ("drillyard", *sys.stdlib_module_names):
            file, before = getattr(sys.modules.get(module), "__file__", None), len(found)
            if file and "<" not in part.__qualname__:
                _add_named(Path(file), part.__qualname__.partition(".")[0], found)
            if len(found) == before:  # It was made in a notebook, or inside a function.
                _add_objects({part.__name__: part}, module, found)
    return "\n".join(found.values())


def needs_main_thread(*items: Any) -> bool:
    """Whether the code sets an alarm, itself or through a library that is known to."""
    code = "".join(map(code_of, items))
    return any(sign in code for sign in ("SIGALRM", "math_verify", "timeout_decorator"))


@lru_cache(maxsize=64)
def _statements(path: Path, _: object) -> list[ast.stmt]:
    try:
        return ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []


def _add_named(path: Path, name: str | None, found: dict[object, str]) -> None:
    """The statements at the top of a file that set `name`, or with None all, and whatever they read."""
    for number, statement in enumerate(_statements(path, stamp(path))):
        if (path, number) not in found and (name is None or {name, "*"} & set(_names_set(statement))):
            found[path, number] = ast.unparse(statement)
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and name is not None:
                    _add_named(path, node.id, found)
                for file in _imported_files(path, node):
                    _add_named(file, None, found)


def _names_set(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield from (part.id for part in ast.walk(node) if isinstance(part, ast.Name))
    elif not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)):
        for child in ast.iter_child_nodes(node):
            yield from _names_set(child)


def _imported_files(path: Path, node: ast.AST) -> Iterator[Path]:
    """Those under the file's own folder or, in a package that is not installed, under the folder above that."""
    if not isinstance(node, ast.Import | ast.ImportFrom) or "site-packages" in path.parts:
        return
    module = getattr(node, "module", None) or ""
    for name in (module, *(f"{module}.{alias.name}" for alias in node.names)):
        parts = [part for part in name.split(".") if part]
        for root in path.parents[:3] if parts and parts[0] != "drillyard" else ():
            place = root.joinpath(*parts)
            yield from filter(Path.is_file, (place.with_name(f"{place.name}.py"), place / "__init__.py"))


def _add_objects(named: Mapping[str, Any], module: str, found: dict[object, str], *, constants: bool = False) -> None:
    """Of other values, only those that a run is unlikely to change: a class's `constants`, and names in capitals."""
    for name, value in named.items():
        value = getattr(value, "fget", getattr(value, "__func__", value))
        if not (inspect.isfunction(value) or isinstance(value, type) or inspect.ismodule(value)):
            steady = isinstance(value, str | int | float) and constants and not name.startswith("__")
            if steady or (
                name.isupper() and isinstance(value, str | int | float | tuple | dict) and " at 0x" not in repr(value)
            ):
                found[name] = f"{name} = {value!r}"
        elif value not in found:
            found[value] = home = getattr(value, "__module__", None) or value.__name__
            if home == module and isinstance(value, type):
                _add_objects(vars(value), module, found, constants=True)
            elif home == module and inspect.isfunction(value):
                with suppress(OSError, SyntaxError, ValueError):
                    found[value] = ast.unparse(tree := ast.parse(dedent(inspect.getsource(value))))
                    read = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
                    _add_objects({key: value.__globals__.get(key) for key in read}, module, found)
