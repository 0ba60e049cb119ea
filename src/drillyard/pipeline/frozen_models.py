"""Loading a model that a run consults and does not train: a teacher, a judge or a simulated user."""

from dataclasses import replace

import torch

from drillyard.engine.agent import Agent
from drillyard.engine.model.settings import ComputeSettings
from drillyard.engine.spec import AgentSpec
from drillyard.pipeline.stored_model import trained_agent
from drillyard.runs.folder import RunFolder


def load_frozen(model: AgentSpec | RunFolder, compute: ComputeSettings, device: torch.device | None = None) -> Agent:
    """Under the run's `compute`, but whole in each process. `device` is the student's, where that is loaded."""
    own = {"device": str(device or compute.device), "fsdp": False, "gradient_checkpointing": False}
    compute = compute.model_copy(update=own)
    if isinstance(model, RunFolder):
        agent = trained_agent(model, compute=compute)
    else:
        agent = Agent.load(replace(model, compute=compute))
    agent.model.keeps_graphs = False  # An update that lacks memory could not take them back.
    return agent
