"""The model that a run starts from, where that is more than a checkpoint's name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from drillyard.core.errors import InputError
from drillyard.engine.agent import Agent
from drillyard.engine.model.adapters import base_of
from drillyard.engine.model.load import load_tokenizer
from drillyard.engine.model.settings import ComputeSettings
from drillyard.engine.samplers.vllm.settings import VllmSettings
from drillyard.pipeline.model_object import loaded_writer
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.recipe import Recipe
from drillyard.pipeline.stored_model import trained_agent
from drillyard.runs.folder import RunFolder


def start_writer(recipe: Recipe, loaded: Any) -> Callable[[Path], None] | None:
    """What writes it to a folder as whole weights. `loaded` is the user's own object, if they gave one."""
    if loaded is not None:
        return loaded_writer(loaded, load_tokenizer(recipe.model), recipe)
    earlier = RunFolder(Path(recipe.model))
    if not (earlier.exists() or (earlier.path.is_dir() and base_of(recipe.model))):
        return None
    if recipe.compute.load_in_4bit:
        raise InputError(
            f"Rounding {earlier.path}'s model to 4 bits would undo much of its training. "
            "Set compute.load_in_4bit to false."
        )
    if earlier.exists():
        agent = trained_agent(earlier)
    else:
        compute = ComputeSettings(device="cpu", path="plain")
        agent = Agent.load(replace(resolve(recipe).agent, lora=None, compute=compute, vllm=VllmSettings()))
    return partial(agent.save, merge=True, dtype="float32")
