"""Short hashes of what a recipe only names, so that a run never goes on across a change to one of them."""

import ast
import hashlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from textwrap import dedent
from typing import Any

from drillyard.core.errors import InputError
from drillyard.core.textfile import read_text, user_path
from drillyard.interop.sources import BUILT_IN, class_of
from drillyard.interop.trl.inputs import digest, rows_digest
from drillyard.pipeline.recipe import Recipe
from drillyard.pipeline.tables import ROW_KEYS
from drillyard.runs.folder import RunFolder
from drillyard.training.settings import DistillSettings

_BLOCKS, _BLOCK_BYTES = 256, 4096
_MOST_FILES = 10_000
_OWN_FOLDERS = (f"{Path(inspect.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")  # Python's, ours.
_PACKAGE_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def recipe_digests(recipe: Recipe) -> dict[str, str]:
    """Of the code, data and weights that it names, as they are now."""
    trl = recipe.trl_inputs()
    found = trl.digests() | {
        **code_digests(class_of(recipe.env), *trl.functions()),
        "warmup.data": (data := recipe.warmup.data) and (text_digest(data) or rows_digest("warmup.data", data)),
        "model": weights_digest(recipe.model),
    }
    phases = {f"phases.{number}": phase for number, phase in enumerate(recipe.phases)}
    for prefix, table in {"distill": recipe.distill, "dpo": recipe.dpo, **phases}.items():
        if isinstance(table, DistillSettings) and table.steps and table.teacher:
            found[f"{prefix}.teacher"] = _teacher_digest(table.teacher)
        found |= {
            f"{prefix}.{key}": rows_digest(key, rows) for key, rows in table if key in ROW_KEYS and rows is not None
        }
    helpers = [*(table.model for table in (*recipe.judges, recipe.user) if table), *recipe.reward_funcs]
    found |= {f"the model {name}": weights_digest(name) for name in helpers if isinstance(name, str)}
    for name, member in recipe.members().items():
        found |= {f"{name}'s {key}": value for key, value in recipe_digests(member).items() if key != "model"}
    if recipe.env in BUILT_IN:  # Another may write to the files that it is given: see `provenance`.
        found |= {f"env_args.{key}": text_digest(value) for key, value in recipe.env_args.items()}
    return {key: value for key, value in found.items() if value}


def code_digests(*items: Any) -> dict[str, str]:
    """By file: of the files that define these classes and functions, and of the loaded modules in their folders.

    Of a script or notebook that calls `train`, only the definitions count, since it also holds the number of steps.
    """
    found: dict[str, str] = {}
    files: dict[str, str] = {}
    for part in (part for item in items for part in _definitions(item)):
        name = getattr(part, "__module__", None) or "builtins"
        if name.partition(".")[0] in ("drillyard", *sys.stdlib_module_names):
            continue
        if file := getattr(sys.modules.get(name), "__file__", None):
            files[name] = file
        if name == "__main__" or not file:  # In a notebook, a class's text cannot be had, but its methods' can.
            for each in (part, *filter(inspect.isfunction, vars(part).values())):
                with suppress(OSError, TypeError):
                    found[f"the code of {each.__qualname__}"] = _code_digest(dedent(inspect.getsource(each)))
    for name, file in files.items():
        found |= _modules_near(Path(file), name)
    return found


def _definitions(item: Any) -> tuple[Any, ...]:
    while isinstance(item, partial):
        item = item.func
    item = inspect.unwrap(item) if inspect.isroutine(item) else item if isinstance(item, type) else type(item)
    return item.__mro__ if isinstance(item, type) else (item,)


def _modules_near(file: Path, name: str) -> dict[str, str]:
    """An installed library's other modules are left out, but for the one named."""
    folder = file.parents[min(name.count("."), len(file.parents) - 1)]
    script = getattr(sys.modules["__main__"], "__file__", None)
    near = {Path(path) for path in _loaded_files(folder) if path != script and not _is_library(path)}
    found = {}
    for path in sorted(near if str(file) == script else near | {file}):
        if path.suffix == ".py":
            with suppress(OSError):
                found[f"the file {path.relative_to(folder).as_posix()}"] = _code_digest(path.read_bytes())
    return found


def _loaded_files(folder: Path) -> Iterator[str]:
    """As text, since there are thousands of modules and making a `Path` of each is slow."""
    prefix = str(folder).rstrip(os.sep) + os.sep
    for module in list(sys.modules.values()):
        with suppress(AttributeError):
            file = object.__getattribute__(module, "__file__")  # `getattr` would make a lazy module load.
            if isinstance(file, str) and file.startswith(prefix):
                yield file


def _is_library(file: str) -> bool:
    return file.startswith(_OWN_FOLDERS) or any(name in file for name in _PACKAGE_FOLDERS)


@lru_cache(maxsize=256)
def _code_digest(code: str | bytes) -> str:
    """Comments and layout do not count."""
    with suppress(SyntaxError, ValueError, RecursionError):
        code = ast.unparse(ast.parse(code))
    return digest(code if isinstance(code, bytes) else code.encode(errors="replace"))


def text_digest(name: Any) -> str | None:
    """None unless it names a text file."""
    with suppress(InputError, OSError, TypeError, ValueError):
        if (path := user_path(name)).is_file():
            return digest(read_text(path).encode(errors="replace"))
    return None


def named_files(value: Any) -> Iterator[Path]:
    """The files that a value names, at any depth, and those in a folder that it names, but for hidden ones."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from named_files(item)
        return
    with suppress(OSError, TypeError, ValueError):
        if value and (path := user_path(value).absolute()).is_file():
            yield path
        elif value and path.is_dir() and not Path.cwd().is_relative_to(path.resolve()):
            inside = list(islice(path.rglob("*"), _MOST_FILES + 1))
            seen = (file for file in inside if not any(part[0] == "." for part in file.relative_to(path).parts))
            yield from sorted(filter(Path.is_file, seen)) if len(inside) <= _MOST_FILES else ()


def file_digest(path: Path) -> str:
    """Empty if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]
    return ""


def _teacher_digest(name: str) -> str | None:
    if not ((run := RunFolder(Path(name))).exists() and (paths := run.checkpoints.all())):
        return weights_digest(name) or file_digest(Path(name, "adapter_model.safetensors"))
    return "".join(map(file_digest, sorted(paths[-1].glob("*.safetensors"))))


def weights_digest(model: str) -> str | None:
    """Of blocks from all over a model's files, which any training changes. None if it is not on this machine."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(model)
    with suppress(OSError, ValueError):
        if not folder.is_dir() and isinstance(config := try_to_load_from_cache(model, "config.json"), str):
            folder = Path(config).parent
        blocks = []
        for path in sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")):
            with path.open("rb") as file:
                for number in range(1, _BLOCKS):
                    file.seek(path.stat().st_size * number // _BLOCKS)
                    blocks.append(file.read(_BLOCK_BYTES))
        return digest(b"".join(blocks)) if blocks else None
    return None
