"""Calling code that was written for TRL, from an episode's own thread."""

import asyncio
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from drillyard.core.background import wait_for
from drillyard.envs.main_thread import awaited_without_alarms

# For each call. TRL has no limit, so code written for it may be slow.
SECONDS = 300.0


def settled(result: Any) -> Any:
    """The value of a sync or async call. Async code runs on the loop that all episodes share."""
    if not inspect.isawaitable(result):
        return result
    return wait_for(asyncio.wait_for(awaited_without_alarms(result), SECONDS))


def accepted(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that `function` can take."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in offered.items() if takes_all or key in parameters}


def lacking(function: Callable[..., Any], offered: Collection[str]) -> str | None:
    """An argument that `function` requires and that is not among those offered."""
    for name, parameter in inspect.signature(function).parameters.items():
        gathers = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not gathers and name not in offered:
            return name
    return None
