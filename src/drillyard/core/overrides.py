"""`KEY=VALUE` arguments, and laying one table of settings over another."""

import json
import os
import tomllib
from collections.abc import Iterable, Mapping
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


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `base` with tables merged key by key. A number in a dotted key indexes a list: `phases.0.steps`."""
    merged = dict(base)
    for key, value in overrides.items():
        head, dot, rest = str(key).partition(".")
        merged[head] = _lay_over(merged.get(head), {rest: value} if dot else value, head)
    return merged


def _lay_over(old: Any, new: Any, name: str) -> Any:
    if not isinstance(new, Mapping):
        return os.fspath(new) if isinstance(new, os.PathLike) else new
    if isinstance(old, list):
        items = merge({str(index): item for index, item in enumerate(old)}, new)
        if len(items) > len(old):
            raise InputError(f"{name} is a list of {len(old)}: address an item by its number from 0, as {name}.0")
        return list(items.values())
    return merge(old if isinstance(old, Mapping) else {}, new)


def _parse_value(text: str) -> Any:
    if text in ("True", "False"):
        return text == "True"
    for parse in (lambda: tomllib.loads(f"value = {text}")["value"], lambda: json.loads(text)):
        try:
            value = parse()
        except ValueError:
            continue
        if value is None or isinstance(value, str | int | float | list | dict):
            return value
    return text
