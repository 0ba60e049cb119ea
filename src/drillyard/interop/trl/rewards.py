"""Reward functions of TRL's signature, called for one episode at a time."""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from drillyard.core.errors import InputError, RunError, describe, suggest
from drillyard.envs.worker import off_the_clock
from drillyard.interop.trl.calls import accepted, lacking, settled

_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_NOT_PASSED = ("prompt", "completion")


@dataclass(kw_only=True)
class TrainerState:
    """The part of transformers' `TrainerState` that a run has: GRPO steps taken and planned, over all phases."""

    global_step: int = 0
    max_steps: int = 0


class CallLock:
    """One caller at a time. One that stays longer than `patience` seconds no longer holds up the rest."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._changed = threading.Condition()
        self._held_until = -math.inf

    @contextmanager
    def held(self) -> Iterator[None]:
        with off_the_clock(), self._changed:
            while (left := self._held_until - monotonic()) > 0:
                self._changed.wait(left)
            mine = self._held_until = monotonic() + self._patience
        try:
            yield
        finally:
            with self._changed:
                if self._held_until == mine:
                    self._held_until = -math.inf
                    self._changed.notify()


class Rewards:
    """Weighted functions, each a named part of the reward."""

    def __init__(self, functions: Sequence[Callable[..., Any]], weights: Sequence[float], state: TrainerState) -> None:
        self.functions: dict[str, tuple[Callable[..., Any], float]] = {}
        for function, weight in zip(functions, weights, strict=True):
            self.functions[unused(function_name(function), self.functions)] = function, weight
        self._state = state
        self._lock = CallLock(patience=60)  # TRL never overlaps sync functions, so they need not be thread-safe.

    def check(self, key: str, columns: Collection[str]) -> None:
        offered = [*_GIVEN, *(column for column in columns if column not in _NOT_PASSED)]
        for name, (function, _) in self.functions.items():
            if argument := lacking(function, offered):
                raise InputError(
                    f"Reward function {name} needs the argument {argument!r}, which is not a column of {key}. "
                    + suggest(argument, offered)
                )

    def parts(self, row: Mapping[str, Any], episode: Mapping[str, Any], environment: object) -> dict[str, float]:
        """The parts that have a verdict. `episode` has the values of `prompts`, `completions` and `completion_ids`."""
        values = {column: value for column, value in row.items() if column not in _NOT_PASSED} | dict(episode)
        keywords: dict[str, Any] = {key: [value] for key, value in deepcopy(values).items()}
        keywords |= {"trainer_state": self._state, "log_extra": _ignore, "log_metric": _ignore}
        if environment is not None:
            keywords["environments"] = [environment]
        parts = {}
        for name, (function, weight) in self.functions.items():
            try:
                with self._lock.held():
                    result = function(**accepted(function, keywords))
                result = settled(result)
            except Exception as error:
                raise RunError(f"reward function {name} failed. {describe(error)}") from error
            if (value := _only_verdict(name, result)) is not None:
                parts[name] = weight * value
        return parts


def function_name(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def unused(name: str, taken: Collection[str]) -> str:
    return next(free for free in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 2))) if free not in taken)


def verdict(name: str, value: Any) -> float | None:
    """As in TRL, NaN is no verdict, like None."""
    if value is not None and not hasattr(value, "__float__"):
        raise RunError(f"{name} gave the reward {value!r:.60}, which is not a number or None")
    return None if value is None or math.isnan(value) else float(value)


def _only_verdict(name: str, result: Any) -> float | None:
    try:
        (value,) = [] if isinstance(result, Mapping) else result
    except (TypeError, ValueError):
        raise RunError(
            f"reward function {name} must return a list with one reward for each completion, not {result!r:.60}"
        ) from None
    return verdict(f"reward function {name}", value)


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Stands for TRL's logging hooks. A run records each function's reward and every episode without them."""
