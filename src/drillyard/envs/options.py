"""Reading the options that environments have in common."""

from collections.abc import Sequence

from drillyard.core.errors import InputError, suggest


def choices(key: str, value: object, known: Sequence[str]) -> tuple[str, ...]:
    """The names that option `key` selects: one, several with commas between, a list, or "all".

    They come back once each and in the order of `known`, so every spelling of a selection gives the same tasks.
    """
    items = value.split(",") if isinstance(value, str) else value
    if not (items and isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)):
        raise InputError(f"{key} must be one or more of {', '.join(known)}, or all; not {value!r:.60}.")
    names = [item.strip() for item in items]
    for name in names:
        if name != "all" and name not in known:
            raise InputError(f"Unknown {key} {name!r}. {suggest(name, [*known, 'all'])}")
    return tuple(name for name in known if name in names or "all" in names)


def whole(key: str, value: object, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise InputError(f"{key} must be a whole number from {least} to {most}, not {value!r:.60}.")
    return value
