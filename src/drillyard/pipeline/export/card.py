"""The model card: what was trained, how, and what was measured."""

import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w
from huggingface_hub import ModelCardData

from drillyard.pipeline.recipe import Recipe
from drillyard.report.wording import results_heading, reward_text, solved_text, verdicts
from drillyard.runs.folder import RunFolder

_SECRET = re.compile(r"(^|_)(token|key|secret|password)$", re.IGNORECASE)

_FOUR_BITS = """from transformers import BitsAndBytesConfig

four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
"""
_USE = """from {library} import {loader}
from transformers import AutoTokenizer
{set_up}
tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = {loader}.from_pretrained(FOLDER{options})
prompt = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=256)[0]))"""


def model_card(run: RunFolder, recipe: Recipe, checkpoint: str, *, merged: bool, sees: bool = False) -> str:
    public = _public(tomllib.loads(recipe.to_toml()))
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
        _results(run, checkpoint),
        "## Use",
        "The tokenizer holds the chat template that the model was trained in, tool format included.",
        _fenced("python", _USE.format(library=library, loader=loader, set_up=set_up, options=options)),
        "## Recipe",
        _fenced("toml", tomli_w.dumps(public).strip()),
    ]
    return "\n\n".join(sections) + "\n"


def _results(run: RunFolder, checkpoint: str) -> str:
    stages = [stage for stage in run.stages() if stage["reward"]]
    interim = [row | {"name": f"{row['stage']}, step {row['step']}"} for row in run.interim()]
    rows = stages + [row for row in interim if row["checkpoint"] == checkpoint]
    lines = ["| Stage | Episodes | Reward | Solved |", "|---|---|---|---|"] + [
        f"| {row['name']}{' (this model)' if row['checkpoint'] == checkpoint else ''} | {row['episodes']} "
        f"| {reward_text(row['reward'])} | {solved_text(row['solved'])} |"
        for row in rows
    ]
    paragraphs = [results_heading(stages), "\n".join(lines), *verdicts(stages)] if rows else []
    if not any(row["checkpoint"] == checkpoint for row in rows):
        paragraphs.append("This checkpoint itself was not evaluated.")
    return "\n\n".join(paragraphs)


def _public(value: Any) -> Any:
    """The recipe without this machine's folders, or anything that looks like a credential."""
    if isinstance(value, dict):
        return {key: "(removed)" if _SECRET.search(key) else _public(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_public(item) for item in value]
    if isinstance(value, str):
        return Path(value).name if Path(value).is_absolute() else re.sub(r"(?<=://)[^/@\s]*@", "", value)
    return value


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
