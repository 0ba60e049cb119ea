"""What makes two recipes the same run, so that one may resume or extend the other."""

import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from drillyard.pipeline.digests import recipe_digests
from drillyard.pipeline.recipe import Recipe
from drillyard.pipeline.tables import with_rows_named

# Keys that change how a run is computed or stored, not what it is. A resumed run may change them.
_FREE_KEYS: tuple[str, ...] = (
    "check",
    "checkpoint.",
    "compute.device",
    "compute.fsdp",
    "compute.gradient_checkpointing",
    "compute.head_chunk",
    "compute.path",
    "compute.token_budget",
    "concurrency",
    "eval.also",
    "eval.by",
    "grpo.stop_early",
    "publish_env_args",
    "report_to",
    "vllm.",
    "waive",
    "warmup.stop_early",
)


def changes(earlier: Recipe, digests: Mapping[str, str], recipe: Recipe, *, finished: bool = False) -> list[str]:
    """`changed_settings`, and each change to the code, data or weights of which `earlier` had these `digests`."""
    settings, values, now = changed_settings(earlier, recipe, finished=finished), by_key(recipe), recipe_digests(recipe)
    # A digest that only one side has says nothing.
    edited = [key for key, was in digests.items() if now.get(key, was) != was and key not in settings]
    contents = (f"the content of {key}{f' ({values[key]})' if key in values else ''} changed" for key in edited)
    return [*settings.values(), *contents]


def changed_settings(earlier: Recipe, recipe: Recipe, *, finished: bool = False) -> dict[str, str]:
    """By key, each setting that would make `recipe` another run. One that is `finished` may be extended."""
    old, new, free = by_key(earlier), by_key(recipe), _FREE_KEYS
    if finished and extends(earlier, recipe):
        free += ("warmup.steps", "grpo.steps", "distill.", "dpo.", "phases.")
    keys = (key for key in old | new if old.get(key) != new.get(key) and not key.startswith(free))
    return {key: f"{key}: {old.get(key)!r} -> {new.get(key)!r}" for key in keys}


def extends(earlier: Recipe, recipe: Recipe) -> bool:
    """Whether `recipe`'s stages are `earlier`'s, with more steps in the last or more stages after it."""
    old, new = (
        [with_rows_named(table) | {"stop_early": False} for table in each.stages().values()]
        for each in (earlier, recipe)
    )
    if not old or len(new) < len(old) or new == old:
        return False
    last = new[len(old) - 1]
    return last["steps"] >= old[-1]["steps"] and [*new[: len(old) - 1], last | {"steps": old[-1]["steps"]}] == old


def by_key(recipe: Recipe) -> dict[str, Any]:
    """Its settings as they are stored, by dotted key."""
    return dict(flatten(tomllib.loads(recipe.to_toml())))


def flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value
