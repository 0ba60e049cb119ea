"""Writing an export. It appears whole or not at all, and never replaces a file."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drillyard.core.episode import ToolSchema
from drillyard.core.errors import InputError, RunError
from drillyard.core.seeds import derive
from drillyard.pipeline.export.card import model_card
from drillyard.pipeline.export.gguf import FILE, check_model, write_gguf
from drillyard.pipeline.load import stored_recipe
from drillyard.report.terminal import Terminal
from drillyard.runs.files import move, new_folder, sync, to_json
from drillyard.runs.folder import RunFolder

if TYPE_CHECKING:
    from drillyard.engine.agent import Agent

# Says which export a folder holds, and lists its files with their sizes.
_ORIGIN = "drillyard.json"
_PARTIAL = ".drillyard.partial"
# A killed export, a new disk and a file manager leave these in a folder.
_AS_GOOD_AS_EMPTY = (_PARTIAL, "lost+found", ".DS_Store")


def export_run(run: RunFolder, out: Path, *, merge: bool, dtype: str | None, best: bool, gguf: bool = False) -> None:
    """If `out` already holds this very export, only the files that it has lost are written."""
    checkpoint = run.checkpoint(best=best)
    recipe = stored_recipe(run)
    merge = merge or gguf or recipe.lora.rank == 0
    if dtype and not merge:
        raise InputError("--dtype is for merged weights. Add --merge; an adapter stays in float32.")
    if not merge and run.start.exists():
        raise InputError(f"{run.path} began from a model of your own, so its adapter fits no public one. Add --merge.")
    origin = {"checkpoint": checkpoint.name, "merged": merge, "dtype": dtype, "weights": _fingerprint(checkpoint)}
    if gguf:
        origin["gguf"] = True
    if _holds_all(out, origin):
        return
    from drillyard.pipeline.export.verify import probe, verify
    from drillyard.pipeline.stored_model import trained_agent

    agent = trained_agent(run, checkpoint)
    if gguf:
        check_model(agent.model.module.config, agent.tokenizer)
    wanted, sees = probe(agent), hasattr(agent.model.module.config, "vision_config")
    try:
        with _adding_to(out) as folder:
            agent.save(folder, merge=merge, dtype=dtype)
            if gguf:
                _write_for_servers(folder, agent, _some_tools(run))
            del agent  # One model in memory at a time.
            if merge or not recipe.compute.load_in_4bit:
                verify(folder, wanted)
            card = model_card(run, recipe, checkpoint.name, merged=merge, sees=sees, best=best)
            (folder / "README.md").write_text(card, encoding="utf-8")
            written = sorted(filter(Path.is_file, folder.iterdir()))
            for file in written:  # safetensors writes files that only their owner can read.
                shutil.copymode(folder / "README.md", file)
            sizes = {file.name: file.stat().st_size for file in written}
            (folder / _ORIGIN).write_text(to_json(origin | {"files": sizes}, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise RunError(f"The export to {out} failed: {error}") from error


def exported_files(out: Path) -> list[str]:
    return [_ORIGIN, *json.loads((out / _ORIGIN).read_bytes())["files"]]


def _holds_all(out: Path, origin: dict[str, Any]) -> bool:
    """False if `out` is empty or has lost files of this export. Anything else in its place is refused."""
    if not out.exists() or (out.is_dir() and all(path.name in _AS_GOOD_AS_EMPTY for path in out.iterdir())):
        return False
    stored = None
    with suppress(OSError, ValueError):
        stored = json.loads((out / _ORIGIN).read_bytes())
    if not isinstance(stored, dict) or not (sizes := stored.pop("files", None)) or stored != origin:
        raise InputError(f"{out} is not empty. Give a new or empty folder as --out.")
    for name, size in sizes.items():  # The card and the settings are the user's to edit.
        if (file := out / name).suffix in (".safetensors", ".gguf") and file.exists() and file.stat().st_size != size:
            raise InputError(f"{file} has changed since it was exported. Delete it to have it written again.")
    return all((out / name).exists() for name in sizes)


@contextmanager
def _adding_to(out: Path) -> Iterator[Path]:
    """Yield a folder to fill. When the block ends well, `out` gains those of its files that it lacks."""
    if not out.exists():
        with new_folder(out) as folder:
            yield folder
        return
    partial = out / _PARTIAL  # Inside, since `out` may be a mount point, which cannot be replaced.
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        yield partial
        # The list of files goes first, so that the same command can finish after a kill.
        for path in sorted(partial.iterdir(), key=lambda path: path.name != _ORIGIN):
            if not (out / path.name).exists():
                if path.is_file():
                    sync(path)
                move(path, out / path.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_for_servers(folder: Path, agent: "Agent", tools: list[ToolSchema]) -> None:
    """The GGUF file and Ollama's Modelfile, from an agent that has been merged and saved."""
    from drillyard.engine.chat.templates import fallback_in
    from drillyard.pipeline.export.modelfile import modelfile

    if fallback_in(agent.chat.template) == "compact":
        warning = 'llama-server and Ollama cannot parse compact tool calls. For those, train with tool_format = "auto".'
        Terminal().warn_once("compact", warning)
    write_gguf(folder, agent.model.module, agent.tokenizer, agent.chat.end_id, agent.reported())
    text = modelfile(FILE, agent.chat, agent.tokenizer, agent.reported(), tools)
    (folder / "Modelfile").write_text(text, encoding="utf-8", newline="\n")


def _some_tools(run: RunFolder) -> list[ToolSchema]:
    """Those of the first stored episode that has any."""
    logs = (run.episodes(stage["name"], split) for split in ("eval", "train") for stage in run.stages())
    return next((tools for log in logs for record in islice(log, 16) if (tools := record.get("tools"))), [])


def _fingerprint(checkpoint: Path) -> str:
    """Tells one run's checkpoint from another's of the same name: it holds the time the run had taken."""
    return f"{derive((checkpoint / 'position.json').read_text(encoding='utf-8')):x}"
