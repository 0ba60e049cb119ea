"""The model that a run folder holds."""

from pathlib import Path

from drillyard.engine.agent import Agent
from drillyard.pipeline.parts import resolve
from drillyard.pipeline.recipe import stored_recipe
from drillyard.runs.folder import RunFolder
from drillyard.training.checkpoint import read_weights


def trained_agent(run: RunFolder, checkpoint: Path | None = None) -> Agent:
    """At a checkpoint, by default the newest, on whatever device this machine has, without vLLM."""
    weights = read_weights(checkpoint or run.checkpoint())
    agent = Agent.load(resolve(stored_recipe(run, {"compute.device": "auto", "vllm.mode": "off"}), run).agent)
    agent.model.restore(weights)
    return agent
