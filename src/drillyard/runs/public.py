"""The recipe as it may leave the run folder: in a page, a model card or a tracker."""

import re
from collections.abc import Collection, Mapping
from typing import Any

HIDDEN = "(not shown)"

# A URL's user and password, and everything after its path.
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|[?#].*", re.DOTALL)


def public_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """An environment's argument may be a secret under any name, so only numbers and those the user lists are kept."""
    listed = recipe.get("publish_env_args", ())
    return {key: _public(key, value, listed) for key, value in recipe.items() if key != "digests"}


def _public(key: str, value: Any, listed: Collection[str]) -> Any:
    if key == "env_args":
        return {
            name: item if name in listed or isinstance(item, int | float) else HIDDEN for name, item in value.items()
        }
    if isinstance(value, Mapping):
        return {name: _public(name, item, listed) for name, item in value.items()}
    if isinstance(value, list):
        return [_public(key, item, listed) for item in value]
    return _CREDENTIALS.sub("", value) if isinstance(value, str) and re.match(r"\w+://", value) else value
