"""The model that a run folder holds."""

from pathlib import Path

from drillyard.core.errors import InputError
from drillyard.engine.agent import Agent
from drillyard.pipeline.digests import weights_digest
from drillyard.pipeline.load import stored_recipe
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.provenance import stored_digests
from drillyard.runs.folder import RunFolder
from drillyard.training.checkpoint import read_weights


def trained_agent(run: RunFolder, checkpoint: Path | None = None, device: str = "auto") -> Agent:
    """At a checkpoint, by default the newest, without vLLM."""
    weights = read_weights(checkpoint or run.checkpoint())
    recipe = stored_recipe(run, {"compute.device": device, "vllm.mode": "off"})
    agent = Agent.load(resolve(recipe, run).agent)
    now = weights_digest(recipe.model) if recipe.lora.rank and not run.start.exists() else None
    if now and now != stored_digests(run).get("model", now):
        raise InputError(f"The weights of {recipe.model} have changed since {run.path} trained its adapter on them.")
    agent.model.restore(weights)
    return agent
