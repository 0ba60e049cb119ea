"""The recipe as it may leave the run folder: in a page, a model card or a tracker."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

HIDDEN = "(not shown)"

_URL = re.compile(r"(\w+://)(?:[^/\s]*@)?([^?#\s]*)\S*")  # What its groups leave out may be a credential.
_SHORTEST_SECRET = 6  # Replacing shorter values would garble a message.


def public_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """An environment's argument may be a secret under any name, so only numbers and those the user lists are kept."""
    listed = recipe.get("publish_env_args", ())
    return {key: _public(key, value, listed) for key, value in recipe.items() if key != "digests"}


def public_error(text: str, recipe: Mapping[str, Any]) -> str:
    """An environment's error often quotes its arguments, such as the URL or the key that a server refused."""
    hidden = set(_texts(recipe)) - set(_texts(public_recipe(recipe)))
    for value in sorted((value for value in hidden if len(value) >= _SHORTEST_SECRET), key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return _URL.sub(r"\1\2", text)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _public(key: str, value: Any, listed: Collection[str]) -> Any:
    if key == "env_args":
        return {
            name: item if name in listed or isinstance(item, int | float) else HIDDEN for name, item in value.items()
        }
    if isinstance(value, Mapping):
        return {name: _public(name, item, listed) for name, item in value.items()}
    if isinstance(value, list):
        return [_public(key, item, listed) for item in value]
    return _URL.sub(r"\1\2", value) if isinstance(value, str) else value
