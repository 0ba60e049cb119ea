"""The model that a run folder holds."""

from pathlib import Path

from drillyard.core.errors import InputError
from drillyard.engine.agent import Agent
from drillyard.engine.model.settings import ComputeSettings
from drillyard.pipeline.digests import weights_digest
from drillyard.pipeline.load import stored_recipe
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.provenance import stored_digests
from drillyard.runs.folder import RunFolder
from drillyard.training.checkpoint import read_weights


def trained_agent(run: RunFolder, checkpoint: Path | None = None, compute: ComputeSettings | None = None) -> Agent:
    """At a checkpoint, by default the newest, without vLLM. Under any `compute` it keeps its own `load_in_4bit`."""
    weights = read_weights(checkpoint or run.checkpoint())
    recipe = stored_recipe(run, {"compute.device": "auto", "vllm.mode": "off"})
    if compute:  # An adapter fits the weights that it was trained on, rounded or not.
        compute = compute.model_copy(update={"load_in_4bit": recipe.compute.load_in_4bit})
        recipe = recipe.model_copy(update={"compute": compute})
    agent = Agent.load(resolve(recipe, run).agent)
    now = weights_digest(recipe.model) if recipe.lora.rank and not run.start.exists() else None
    if now and now != stored_digests(run).get("model", now):
        raise InputError(f"The weights of {recipe.model} have changed since {run.path} trained its adapter on them.")
    agent.model.restore(weights)
    return agent
