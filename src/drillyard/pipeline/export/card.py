"""The model card: what was trained, how, and what was measured."""

import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w
from huggingface_hub import ModelCardData

from drillyard.pipeline.recipe import Recipe
from drillyard.report.wording import other_modes, results_heading, reward_text, solved_text, stage_line, verdicts
from drillyard.runs.folder import RunFolder
from drillyard.runs.public import public_recipe

_FOUR_BITS = """from transformers import BitsAndBytesConfig

four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
"""
_USE = """from {library} import {loader}
from transformers import AutoTokenizer, GenerationConfig
{set_up}
tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = {loader}.from_pretrained(FOLDER{options})
prompt = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
model.generation_config = GenerationConfig.from_pretrained(FOLDER)
tokens = model.generate(**prompt.to(model.device), generation_config=model.generation_config)
reply = tokens[0, prompt["input_ids"].shape[1] :]
print(tokenizer.decode(reply))"""


def model_card(
    run: RunFolder, recipe: Recipe, checkpoint: str, *, merged: bool, sees: bool = False, best: bool = False
) -> str:
    """`best` says that the checkpoint was chosen for its held-out reward."""
    public = _without_folders(public_recipe(tomllib.loads(recipe.to_toml())))
    library, loader = ("transformers", "AutoModelForCausalLM") if merged else ("peft", "AutoPeftModelForCausalLM")
    if sees:  # With peft installed, this also loads an adapter.
        library, loader = "transformers", "AutoModelForImageTextToText"
    quantized = recipe.compute.load_in_4bit and not merged
    set_up, options = (_FOUR_BITS, ", quantization_config=four_bits") if quantized else ("", "")
    metadata = ModelCardData(
        base_model=None if Path(recipe.model).is_absolute() else recipe.model,
        library_name="transformers" if merged else "peft",
        pipeline_tag="text-generation",
        tags=["drillyard", *dict.fromkeys(phase.kind for phase in recipe.training_phases())],
    )
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {'A model' if merged else 'A LoRA adapter'} trained with Drillyard",
        f"This is checkpoint `{checkpoint}` of the recipe below. The base model's licence applies to it.",
        "## Results",
        _chosen(run, checkpoint) if best else _results(run, checkpoint),
        "## Use",
        "The tokenizer holds the chat template that the model was trained in, tool format included.",
        _fenced("python", _USE.format(library=library, loader=loader, set_up=set_up, options=options)),
        "## Recipe",
        _fenced("toml", tomli_w.dumps(public).strip()),
    ]
    return "\n\n".join(sections) + "\n"


def _results(run: RunFolder, checkpoint: str) -> str:
    stages = run.stages()
    interim = [row | {"name": f"{row['stage']}, step {row['step']}"} for row in run.interim()]
    rows = stages + [row for row in interim if row["checkpoint"] == checkpoint]
    named = [(row["name"] + " (this model)" * (row["checkpoint"] == checkpoint), row) for row in rows]
    played = [(name, row) for name, row in named if row.get("episodes")]
    losses = [f"- {stage_line(row | {'name': name})}" for name, row in named if "held_out_loss" in row]
    others = [(f"{name}, {mode}", found) for name, row in named for mode, found in other_modes(row)]
    paragraphs = [results_heading(stages), _table(played) if played else "\n".join(losses)] if played or losses else []
    paragraphs += verdicts(stages)
    if not any(row["checkpoint"] == checkpoint and (row.get("episodes") or "held_out_loss" in row) for row in rows):
        paragraphs.append("This checkpoint itself was not evaluated as it is exported.")
    if others:
        paragraphs += ["Played in other ways than the exported model is:", _table(others)]
    return "\n\n".join(paragraphs)


def _chosen(run: RunFolder, checkpoint: str) -> str:
    """Only figures from tasks that had no part in the choice."""
    stages = run.stages()
    row = next((row for row in (*stages, *run.interim()) if row["checkpoint"] == checkpoint), {})
    if not row.get("confirmation"):
        return (
            "This checkpoint was chosen for its reward on all of the held-out tasks, so its figure there would be too "
            "high. Measure it on other tasks with `drillyard eval`."
        )
    rows = [
        (stage["name"], stage["confirmation"])
        for stage in stages[:1]
        if stage["kind"] == "baseline" and stage.get("confirmation")
    ]
    why = "This checkpoint was chosen for its reward on half of the tasks. These figures are from the other half."
    return "\n\n".join(
        [why, results_heading([*stages, row]), _table([*rows, (f"{checkpoint} (this model)", row["confirmation"])])]
    )


def _table(rows: list[tuple[str, Any]]) -> str:
    lines = [
        f"| {name} | {row['episodes']} | {row['errors']} excluded | {reward_text(row['reward'])} "
        f"| {solved_text(row['solved']) if row['reward'] else '-'} |"
        for name, row in rows
    ]
    return "\n".join(["| Stage | Episodes | Of those | Reward | Solved |", "|---|---|---|---|---|", *lines])


def _without_folders(value: Any) -> Any:
    """This machine's paths are of no use to a reader."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
