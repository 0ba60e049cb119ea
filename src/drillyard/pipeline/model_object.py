"""A model that the user has loaded, perhaps in 4 bits and with LoRA, as the start of a run. It is never changed."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from drillyard.core.errors import InputError
from drillyard.engine.model.adapters import merged
from drillyard.engine.model.language_model import LanguageModel
from drillyard.pipeline.recipe import Recipe

_FIRST_ADAPTER = "first_adapter.pt"


def settings_of(model: Any, recipe: Recipe) -> dict[str, Any]:
    """By dotted key, how it was loaded, where the recipe does not say otherwise."""
    found = _lora_of(model) if recipe.lora.rank else {}
    if recipe.lora.model_fields_set & {"rank"}:
        found.pop("lora.alpha", None)  # It suits the adapter's own rank.
    if getattr(model, "is_loaded_in_4bit", False) and recipe.lora.rank:
        found["compute.load_in_4bit"] = True
    given = {f"{table}.{key}" for table in ("lora", "compute") for key in getattr(recipe, table).model_fields_set}
    return {key: value for key, value in found.items() if key not in given}


def loaded_writer(model: Any, tokenizer: Any, recipe: Recipe) -> Callable[[Path], None]:
    """What writes it to a folder as whole weights.

    Its adapter is merged in. In a 4-bit run, rounding the sum would undo it, so it is kept apart and trained further.
    """
    adapted, quantized = hasattr(model, "merge_and_unload"), getattr(model, "is_quantized", False)
    config = getattr(model, "active_peft_config", None)
    if unsupported := next(
        (key for key in ("use_dora", "rank_pattern", "modules_to_save") if getattr(config, key, 0)), 0
    ):
        warnings.warn(f"The adapter's {unsupported} has no counterpart. The run trains plain LoRA.", stacklevel=1)
    if quantized and getattr(model.config.quantization_config, "bnb_4bit_quant_type", None) != "nf4":
        how = "rounded again to NF4" if recipe.compute.load_in_4bit else "trained with its weights unpacked"
        warnings.warn(f"Drillyard's only quantization is NF4, so this model is {how}.", stacklevel=1)
    first = _trained_adapter(model) if adapted and recipe.compute.load_in_4bit else {}
    if first and (unsupported or _lora_of(model) != _lora_in(recipe)):
        raise InputError(
            "A trained adapter can go on in 4 bits only as plain LoRA with its own rank, alpha and layers. "
            "Remove [lora] from the recipe, or set compute.load_in_4bit to false, which merges the adapter."
        )

    def write(folder: Path) -> None:
        own = deepcopy(model) if adapted or quantized else model
        own = own.unload() if first else own
        if quantized:
            own.dequantize()
        (merged(own) if adapted and not first else own).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if first:
            torch.save(first, folder / _FIRST_ADAPTER)

    return write


def continue_adapter(model: LanguageModel, start: Path) -> None:
    """Give `model` the adapter that was kept apart from the weights in `start`, if one was."""
    if (start / _FIRST_ADAPTER).exists():
        model.assign(torch.load(start / _FIRST_ADAPTER, weights_only=True))


def _lora_of(model: Any) -> dict[str, Any]:
    config = getattr(model, "active_peft_config", None)
    if config is None or config.peft_type != "LORA":
        return {}
    layers = {name: isinstance(part, LoraLayer) for name, part in model.get_base_model().named_modules()}
    adapted = [name for name, is_adapted in layers.items() if is_adapted]
    endings = {name.rpartition(".")[2] for name in adapted}
    everywhere = all(is_adapted for name, is_adapted in layers.items() if name.rpartition(".")[2] in endings)
    return {
        "lora.rank": config.r,
        "lora.alpha": config.lora_alpha * (config.r**0.5 if config.use_rslora else 1),
        "lora.target_modules": tuple(sorted(endings if everywhere else adapted)),
    }


def _lora_in(recipe: Recipe) -> dict[str, Any]:
    lora = recipe.lora
    return {
        "lora.rank": lora.rank,
        "lora.alpha": lora.alpha or 2 * lora.rank,
        "lora.target_modules": tuple(sorted(lora.target_modules or ())),
    }


def _trained_adapter(model: Any) -> dict[str, torch.Tensor]:
    """Its weights under the names that a run gives them, or none while it adds nothing to the model."""
    active = f".{model.active_adapter}."
    named = model.get_base_model().named_parameters()
    weights = {
        name.replace(active, ".default."): w.detach().cpu() for name, w in named if "lora_" in name and active in name
    }
    return weights if any(weight.any() for name, weight in weights.items() if "lora_B" in name) else {}
