"""Users' classes and functions, named as `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from drillyard.core.errors import InputError, describe, suggest
from drillyard.core.seeds import derive
from drillyard.envs.base import Env


def load_named(name: str, label: str) -> Any:
    """`label` begins each error message."""
    place, _, attribute = name.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"{label}: the file {place} does not exist.")
    try:
        module = _run_file(Path(place).resolve()) if place.endswith(".py") else _import(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"{label}: importing {place} failed. {describe(error)}") from error
    if not hasattr(module, attribute):
        known = [key for key, value in vars(module).items() if callable(value) and value is not Env]
        raise InputError(f"{label}: {place} has no {attribute!r}. {suggest(attribute, known)}")
    return getattr(module, attribute)


def _import(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def _run_file(path: Path) -> ModuleType:
    """Import a file once for each version of its text. It may import its neighbours."""
    name = f"drillyard_env_{derive(str(path), path.read_bytes().hex()):x}"
    if name not in sys.modules:
        _search(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Not from cached bytecode, which misses an edit that keeps the file's size and its second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
