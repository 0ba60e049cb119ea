"""Writing an export. It appears whole or not at all, and never replaces other files."""

import json
from pathlib import Path

from drillyard.core.errors import InputError, RunError
from drillyard.core.seeds import derive
from drillyard.pipeline.export.card import model_card
from drillyard.pipeline.export.gguf import check_installed, check_model, write_gguf
from drillyard.pipeline.load import stored_recipe
from drillyard.report.terminal import Terminal
from drillyard.runs.files import new_folder, to_json
from drillyard.runs.folder import RunFolder

_ORIGIN = "drillyard.json"


def export_run(run: RunFolder, out: Path, *, merge: bool, dtype: str | None, best: bool, gguf: bool = False) -> None:
    """If `out` already holds this very export it is left as it is, so that a failed upload can be tried again."""
    checkpoint = run.checkpoint(best=best)
    recipe = stored_recipe(run)
    merge = merge or gguf or recipe.lora.rank == 0
    if dtype and not merge:
        raise InputError("--dtype is for merged weights. Add --merge; an adapter stays in float32.")
    if not merge and run.start.exists():
        raise InputError(f"{run.path} began from a model of your own, so its adapter fits no public one. Add --merge.")
    origin = {"checkpoint": checkpoint.name, "merged": merge, "dtype": dtype, "weights": _fingerprint(checkpoint)}
    if gguf:
        check_installed()
        origin["gguf"] = True
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        if (out / _ORIGIN).is_file() and json.loads((out / _ORIGIN).read_bytes()) == origin:
            return
        raise InputError(f"{out} is not empty. Give a new or empty folder as --out.")
    from drillyard.pipeline.export.verify import probe, verify
    from drillyard.pipeline.trained import trained_agent

    agent = trained_agent(run, checkpoint)
    if gguf:
        check_model(agent.model.module.config, agent.tokenizer)
        if "compact" in agent.chat.description:
            warning = (
                'llama-server and Ollama cannot parse compact tool calls. For those, train with tool_format = "hermes".'
            )
            Terminal().warn_once("compact", warning)
    wanted, sees = probe(agent), hasattr(agent.model.module.config, "vision_config")
    try:
        with new_folder(out) as folder:
            agent.save(folder, merge=merge, dtype=dtype)
            if gguf:
                stored = str(agent.model.module.dtype).removeprefix("torch.")
                write_gguf(folder, agent.model.module, agent.tokenizer, agent.chat.stop_ids, agent.chat.end_id, stored)
            del agent  # One model in memory at a time.
            if merge or not recipe.compute.load_in_4bit:
                verify(folder, wanted)
            card = model_card(run, recipe, checkpoint.name, merged=merge, sees=sees)
            (folder / "README.md").write_text(card, encoding="utf-8")
            (folder / _ORIGIN).write_text(to_json(origin, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise RunError(f"Cannot write to {out}: {error}") from error


def _fingerprint(checkpoint: Path) -> str:
    """Tells one run's checkpoint from another's of the same name: it holds the time the run had taken."""
    return f"{derive((checkpoint / 'position.json').read_text(encoding='utf-8')):x}"
