"""Reward functions of TRL's signature, called with a whole group."""

import math
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

from drillyard.core.errors import InputError, RunError, describe, suggest
from drillyard.envs.worker import off_the_clock
from drillyard.interop.trl.calls import accepted, lacking, settled

_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
NOT_PASSED = ("prompt", "completion")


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


@dataclass(kw_only=True)
class Graded:
    """One episode's `keywords` for the functions, and what they made of it: the `parts` with a verdict, or an error."""

    keywords: Mapping[str, Any]
    parts: dict[str, float] = field(default_factory=dict)
    logged: dict[str, Any] = field(default_factory=dict)
    error: RunError | None = None


class Rewards:
    """Weighted functions, each a named part of the reward."""

    def __init__(self, functions: Sequence[Callable[..., Any]], weights: Sequence[float], state: TrainerState) -> None:
        self.functions: dict[str, tuple[Callable[..., Any], float]] = {}
        for function, weight in zip(functions, weights, strict=True):
            self.functions[unused(function_name(function), self.functions)] = function, weight
        self._state = state
        self._lock = CallLock(patience=60)  # TRL never overlaps sync functions, so they need not be thread-safe.

    def check(self, key: str, columns: Collection[str]) -> None:
        offered = [*_GIVEN, *(column for column in columns if column not in NOT_PASSED)]
        for name, (function, _) in self.functions.items():
            if argument := lacking(function, offered):
                raise InputError(
                    f"Reward function {name} needs the argument {argument!r}, which is not a column of {key}. "
                    + suggest(argument, offered)
                )

    def grade(self, group: Sequence[Graded]) -> None:
        """A function that fails is tried on each episode, so that one bad completion does not cost the whole group."""
        for name in self.functions:
            if error := self._try(name, sound := [member for member in group if not member.error]):
                for member in sound:
                    member.error = self._try(name, [member]) if sound[1:] else error
                left = [member for member in sound if not member.error]
                if sound[1:] and (len(left) in (1, len(sound)) or self._try(name, left)):
                    warnings.warn(
                        f"Reward function {name} fails on a group, so it gets one episode at a time.", stacklevel=1
                    )

    def _try(self, name: str, group: Sequence[Graded]) -> RunError | None:
        if not group:
            return None

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for member, value in zip(group, values, strict=False):
                member.logged[str(column)] = value.tolist() if hasattr(value, "tolist") else value

        def log_metric(name: str, value: Any) -> None:
            log_extra(name, [value] * len(group))

        function, weight = self.functions[name]
        keywords: dict[str, Any] = {key: [member.keywords[key] for member in group] for key in group[0].keywords}
        keywords |= {"trainer_state": self._state, "log_extra": log_extra, "log_metric": log_metric}
        try:
            try:
                with self._lock.held():
                    result = function(**accepted(function, keywords))
                result = settled(result)
            except Exception as error:
                raise RunError(f"reward function {name} failed. {describe(error)}") from error
            values = _verdicts(name, result, len(group))
        except RunError as error:
            return error
        for member, value in zip(group, values, strict=True):
            member.parts.pop(name, None)
            member.parts |= {} if value is None else {name: weight * value}
        return None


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


def _verdicts(name: str, result: Any, count: int) -> list[float | None]:
    with suppress(TypeError):
        if not isinstance(result, Mapping) and len(values := list(result)) == count:
            return [verdict(f"reward function {name}", value) for value in values]
    raise RunError(f"reward function {name} must return a list with one reward for each completion, not {result!r:.60}")
