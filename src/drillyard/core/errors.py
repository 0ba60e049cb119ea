"""The two failures that reach a user as a message and not as a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something the user gave is wrong. The message names it and says what to do. Exit status 2."""


class RunError(RuntimeError):
    """Work that began cannot go on. The message gives the cause. Exit status 1."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them all."""
    choices = sorted(known)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices)}." if choices else "It takes none."


def describe(error: BaseException) -> str:
    """An exception on one line. Ours already read as sentences; others need their type."""
    text = " ".join(str(error).split())
    if isinstance(error, InputError | RunError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
