"""Reading a recipe: from TOML or a dict, with overrides, and with its paths made absolute."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from drillyard.core.errors import InputError, suggest
from drillyard.core.overrides import merge
from drillyard.core.settings import explain
from drillyard.core.textfile import read_text, user_path
from drillyard.interop.sources import is_url
from drillyard.pipeline.recipe import Recipe
from drillyard.pipeline.tables import ROW_KEYS
from drillyard.rollout.scripted import SCRIPTED
from drillyard.runs.folder import RunFolder
from drillyard.runs.migration import removed_keys_note, without_removed_keys
from drillyard.training.settings import AUTO, SEARCH, SELF, OptimizerSettings


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in Path(str(files("drillyard.pipeline") / "recipes")).glob("*.toml")}


def stored_recipe(run: RunFolder, overrides: Mapping[str, Any] = {}) -> Recipe:
    return load_recipe(run.recipe_file, overrides, run)


def load_recipe(
    source: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] = {},
    run: RunFolder | None = None,
    on_note: Callable[[str], None] = lambda _: None,
) -> Recipe:
    """`source` is a built-in's name, a TOML file or its content. An override's key may be dotted, `grpo.steps`.

    Keys that neither gives have the defaults with which `run` began. `on_note` is told of keys that no longer exist.
    """
    if isinstance(source, Mapping):
        values, label = merge({}, source), "Recipe"
    else:
        values, label = _read(os.fspath(source)), f"Recipe {os.fspath(source)}"
    values = _with_lengths(merge(values, overrides), values, label)
    if note := removed_keys_note(values, run.summary() if run and run.has_begun() else {}):
        on_note(note)
    if run and run.exists():
        values = run.as_begun(values)
        _name_first_phase(values, run)
        _keep_argument_paths(values, run)
    values = without_removed_keys(values)
    _anchor_paths(values, Path.cwd())
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{label}: {explain(error)}") from None


def _with_lengths(values: dict[str, Any], beneath: Mapping[str, Any], label: str) -> dict[str, Any]:
    """A stage's length is its `steps` or its `epochs`. An override of one replaces the other in the recipe `beneath`.

    A stage with `epochs` has one step until its data has been counted, in `defaults.with_epochs`.
    """

    def one_length(name: str, table: Any, under: Any) -> Any:
        if not isinstance(table, dict):
            return table
        given = [key for key in ("steps", "epochs") if table.get(key) is not None]
        if len(given) == 2:
            given = [key for key in given if not isinstance(under, dict) or under.get(key) != table[key]]
            if len(given) != 1:
                raise InputError(f"{label}: {name} has both steps and epochs. Give one of them.")
        # A phase would otherwise inherit `epochs`.
        return table | ({"epochs": None} if given == ["steps"] else {"steps": 1} if given else {})

    stages = [
        key for key in values if isinstance(getattr(Recipe.model_fields.get(key), "default", 0), OptimizerSettings)
    ]
    values = values | {key: one_length(key, values[key], beneath.get(key)) for key in stages}
    if isinstance(phases := values.get("phases"), list | tuple):
        under = dict(enumerate(old)) if isinstance(old := beneath.get("phases"), list) else {}
        values["phases"] = [one_length(f"phases.{n}", phase, under.get(n)) for n, phase in enumerate(phases)]
    return values


def _name_first_phase(values: dict[str, Any], run: RunFolder) -> None:
    """When a run that had no phases gains some, the first is the stage that it had."""
    phases = values.get("phases")
    if isinstance(phases, list) and phases and isinstance(phases[0], dict):
        kind, stored = phases[0].get("kind", "grpo"), _read(str(run.recipe_file)).get("phases")
        if any(stage["name"] == kind for stage in (stored[:1] if stored else run.stages())):
            values["phases"] = [{"name": kind} | phases[0], *phases[1:]]


def _keep_argument_paths(values: dict[str, Any], run: RunFolder) -> None:
    """The same command, given in another directory, still means the files that the run began with."""
    given, stored = values.get("env_args"), run.recipe().get("env_args", {}) if run.recipe_file.exists() else {}
    for key, value in given.items() if isinstance(given, dict) else ():
        if _spelled_as_path(key, value) and not _existing(value, Path.cwd()) and isinstance(stored.get(key), str):
            tail = tuple(part for part in Path(value).parts if part != "..")
            if Path(stored[key]).is_absolute() and Path(stored[key]).parts[-len(tail) :] == tail:
                values["env_args"] = values["env_args"] | {key: stored[key]}


def _spelled_as_path(key: str, value: Any) -> bool:
    """Whether an environment's argument may be a relative path: it is its data, or has a folder or a suffix."""
    if not isinstance(value, str) or Path(value).is_absolute():
        return False
    return key in ("data", "eval_data") or bool(re.search(r"\w[/\\]|[./\\]\w", value))


def _existing(name: Any, folder: Path) -> str | None:
    with suppress(TypeError, ValueError, OSError):  # Not a path at all, which validation will say.
        if name and (path := folder / user_path(name)).exists():
            # A virtual environment's Python is a link, and finds its packages only when it is run by that name.
            is_python = re.fullmatch(r"python[\d.]*", path.name)
            return str(path.parent.resolve() / path.name if is_python else path.resolve())
    return None


def _read(name: str) -> dict[str, Any]:
    known = built_in_recipes()
    path = known.get(name) or user_path(name)
    if not path.is_file():
        raise InputError(f"No recipe {name!r}: it is neither a file nor a built-in. {suggest(name, known)}")
    try:
        values = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        deep = isinstance(error, RecursionError)
        raise InputError(f"Recipe {name} is not valid TOML: {'it is nested too deeply' if deep else error}") from None
    _anchor_paths(values, path.parent)
    return values


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """Make absolute the paths that exist under `folder`, so that the stored recipe works from anywhere."""

    def anchored(name: Any) -> Any:
        return _existing(name, folder) or name

    def anchored_code(name: Any, key: str) -> Any:
        if isinstance(name, list | tuple):
            return [anchored_code(item, key) for item in name]
        file, _, attribute = name.rpartition(":") if isinstance(name, str) else ("", "", "")
        if file.endswith(".py"):
            return f"{anchored(file)}:{attribute}"
        return anchored(name) if key == "reward_funcs" and attribute else name  # A reward model's folder.

    def anchored_argument(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [anchored_argument(key, item) for item in value]
        return _existing(value, Path.cwd()) or anchored(value) if _spelled_as_path(key, value) else value

    def tables(key: str) -> list[dict[str, Any]]:
        found = values.get(key)
        return [table for table in (found if isinstance(found, list) else [found]) if isinstance(table, dict)]

    sources = [values, *tables("envs")]
    paths: list[tuple[Any, str]] = [(table, "model") for table in (values, *tables("judges"), *tables("user"))]
    paths += [(table, key) for table in sources for key in ("chat_template", "train_dataset", "eval_dataset")]
    paths += [(table, key) for table in (*tables("dpo"), *tables("phases")) for key in ROW_KEYS]
    paths += [(table, "teacher") for table in (*tables("distill"), *tables("phases"))]
    warmup = values.get("warmup")
    if isinstance(warmup, dict) and warmup.get("teacher") not in (*SCRIPTED, SELF, SEARCH, AUTO):
        paths.append((warmup, "teacher"))
    for table, key in (*paths, (warmup, "data")):
        if isinstance(table, dict) and key in table:
            table[key] = anchored(table[key])
    for table in (*sources, *tables("phases")):
        if isinstance(table.get("env_args"), dict) and not is_url(str(table.get("env", values.get("env")))):
            table["env_args"] = {key: anchored_argument(key, value) for key, value in table["env_args"].items()}
    for table in sources:
        table.update({key: anchored_code(table[key], key) for key in ("env", "reward_funcs") if key in table})
