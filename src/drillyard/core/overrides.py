"""`KEY=VALUE` arguments, and laying one table of settings over another."""

import json
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from drillyard.core.errors import InputError


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` strings. A value is read as TOML or JSON where it is that, and is otherwise text."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not (equals and key.strip()):
            raise InputError(f"Expected KEY=VALUE, got {assignment!r}.")
        values[key.strip()] = _parse_value(text.strip())
    return values


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any], *, arguments: bool = False) -> dict[str, Any]:
    """A copy of `base` with tables merged key by key. A number in a dotted key indexes a list: `phases.0.steps`.

    Within the value of one of an environment's `arguments`, keys are the user's own and stay as they are.
    """
    merged = dict(base)
    for key, value in overrides.items():
        head, *rest = str(key).split(".")
        merged[head] = _lay_over(merged.get(head), rest, value, head, literal=arguments)
    return merged


def _lay_over(old: Any, path: Sequence[str], new: Any, name: str, *, literal: bool) -> Any:
    if not (path or isinstance(new, Mapping)):
        return os.fspath(new) if isinstance(new, os.PathLike) else new
    if isinstance(old, list) and (path or not literal):
        numbered = {str(index): item for index, item in enumerate(old)}
        if len(items := _lay_over(numbered, path, new, name, literal=literal)) > len(old):
            raise InputError(f"{name} is a list of {len(old)}: address an item by its number from 0, as {name}.0")
        return list(items.values())
    table = dict(old) if isinstance(old, Mapping) else {}
    if path or not literal:
        return merge(table, {".".join(path): new} if path else new, arguments=literal or name == "env_args")
    laid = {key: _lay_over(table.get(key), (), value, str(key), literal=True) for key, value in new.items()}
    return table | laid if table or type(new) is dict else new


def env_arguments(given: Mapping[str, Any] | Sequence[str] | None) -> dict[str, Any]:
    """From a table, or from the `-e KEY=VALUE` of a command."""
    return merge({}, given if isinstance(given, Mapping) else parse_assignments(given or ()), arguments=True)


def _parse_value(text: str) -> Any:
    if text in ("True", "False"):
        return text == "True"
    for parse in (lambda: tomllib.loads(f"value = {text}")["value"], lambda: json.loads(text)):
        try:
            value = parse()
        except ValueError:
            continue
        except RecursionError:
            raise InputError(f"The value {text:.40} is nested too deeply.") from None
        if value is None or isinstance(value, str | int | float | list | dict):
            return value
    return text
