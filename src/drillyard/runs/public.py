"""The recipe as it may leave the run folder: in a page, a model card or a tracker."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "(not shown)"

_URL = re.compile(r"(\w+://)(?:[^/\s]*@)?([^?#\s]*)\S*")  # What its groups leave out may be a credential.
# What may be quoted without the rest of its value: what follows `=`, a URL's password or long segment, a bearer token.
_PIECE = re.compile(r"=([^&;\s]+)|:([^:@/\s]+)@|/([\w-]{16,})|^\S+ (\S+)$")
# Replacing shorter values would garble an error, and an episode, where a word such as "medium" means something else.
_SHORTEST_IN_ERRORS, _SHORTEST_IN_EPISODES = 6, 8
# As it is, in a URL, in JSON, as Python quotes it, and in an error that was put on one line.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    quote,
    quote_plus,
    unquote,
    lambda text: json.dumps(text)[1:-1],
    lambda text: repr(text)[1:-1],
    lambda text: " ".join(text.split()) or text,
)


def public_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """An environment's argument may be a secret under any name, so only numbers and those the user lists are kept."""
    listed = recipe.get("publish_env_args", ())
    return {key: _public(key, value, listed) for key, value in recipe.items()}


def public_error(text: str, recipe: Mapping[str, Any]) -> str:
    """An environment's error often quotes its arguments, such as the URL or the key that a server refused."""
    return _URL.sub(r"\1\2", hider(recipe, _SHORTEST_IN_ERRORS)(text))


def hider(recipe: Mapping[str, Any], shortest: int = _SHORTEST_IN_EPISODES) -> Callable[[str], str]:
    """A function that takes out of a text whatever `public_recipe` leaves out. A tool's result may quote a key."""
    values = set(_texts(recipe)) - set(_texts(public_recipe(recipe)))
    pieces = {piece for value in values for found in _PIECE.findall(value) for piece in found}
    spellings = {spell(text) for text in values | pieces if len(text) >= shortest for spell in _SPELLINGS}
    pattern = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return partial(re.compile(pattern).sub, HIDDEN) if spellings else str


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def _public(key: str, value: Any, listed: Collection[str]) -> Any:
    if key in ("env_args", "engine_args"):  # vLLM takes `hf_token`.
        return {
            name: item if name in listed or isinstance(item, int | float) else HIDDEN for name, item in value.items()
        }
    if isinstance(value, Mapping):
        return {name: _public(name, item, listed) for name, item in value.items()}
    if isinstance(value, list):
        return [_public(key, item, listed) for item in value]
    return _URL.sub(r"\1\2", value) if isinstance(value, str) else value
