"""Short hashes of what a recipe only names, so that a run never goes on across a change to one of them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from drillyard.core.errors import InputError
from drillyard.core.textfile import read_text, user_path
from drillyard.interop.source_code import code_of
from drillyard.interop.trl.inputs import digest

_BLOCKS, _BLOCK_BYTES = 256, 4096


def code_digest(*items: Any) -> str | None:
    code = "".join(map(code_of, items))
    return digest(code.encode(errors="replace")) if code else None


def text_digest(name: Any) -> str | None:
    """None unless it names a text file."""
    with suppress(InputError, OSError, TypeError, ValueError):
        if (path := user_path(name)).is_file():
            return digest(read_text(path).encode(errors="replace"))
    return None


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


def changed(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """A digest that only one side has says nothing."""
    return [key for key in old if key in new and old[key] != new[key]]
