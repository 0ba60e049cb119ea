"""What counts as saying that a task was solved."""

from typing import Any

from drillyard.core.errors import RunError


def as_solved(value: Any) -> bool:
    """True or false, or a number that equals 1 or 0. Anything else raises: `bool` reads NaN and "False" as true."""
    try:
        if hasattr(value, "__float__") and not isinstance(value, str | bytes) and float(value) in (0, 1):
            return bool(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # An array or a tensor of several values.
        pass
    raise RunError(f"solved is {value!r:.60}, not true or false")
