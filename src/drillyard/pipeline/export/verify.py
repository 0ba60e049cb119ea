"""An export is loaded again, and must give the trained model's log-probs."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from drillyard.core.errors import RunError
from drillyard.engine.agent import Agent
from drillyard.engine.chat.messages import assistant, user
from drillyard.engine.model.load import load_model
from drillyard.engine.model.passes import plain_logprobs
from drillyard.engine.model.sample import Sample
from drillyard.engine.model.settings import ComputeSettings
from drillyard.pipeline.export.gguf import FILE

# In mean log-prob, where either side was rounded to 16 bits and where neither was.
_ROUNDED, _EXACT = 0.25, 1e-3


@dataclass(frozen=True, kw_only=True)
class Probe:
    sample: Sample
    logprobs: Tensor
    exact: bool


@torch.no_grad()
def probe(agent: Agent) -> Probe:
    tokens, _ = agent.chat.dialogue([]).demonstration([user("What is 2 + 3?"), assistant("It is 5, I think.")])
    tokens = tokens[-agent.policy().max_episode_tokens :]
    sample = Sample(tokens=tuple(tokens), targets=tuple(range(1, len(tokens))))
    return Probe(
        sample=sample,
        logprobs=plain_logprobs(agent.model, [sample], 1.0).cpu(),
        exact=agent.model.dtype == torch.float32,
    )


@torch.no_grad()
def verify(folder: Path, wanted: Probe) -> None:
    model = load_model(str(folder), lora=None, compute=ComputeSettings(path="plain"))
    config = folder / "config.json"
    exact = (
        wanted.exact and model.dtype == torch.float32 and not (config.exists() and b"float16" in config.read_bytes())
    )
    _compare(plain_logprobs(model, [wanted.sample], 1.0).cpu(), wanted, _EXACT if exact else _ROUNDED)
    del model
    if (folder / FILE).exists():  # transformers' reader owes nothing to our writer.
        stored = AutoConfig.from_pretrained(folder)
        module = AutoModelForCausalLM.from_pretrained(folder, gguf_file=FILE, config=stored, dtype=torch.float32)
        tokens = torch.tensor(wanted.sample.tokens)
        logprobs = module(tokens[None, :-1]).logits[0].log_softmax(-1)
        _compare(logprobs.gather(1, tokens[1:, None])[:, 0], wanted, _EXACT if exact else _ROUNDED)


def _compare(found: Tensor, wanted: Probe, tolerance: float) -> None:
    if not (gap := (found - wanted.logprobs).abs().mean().item()) < tolerance:
        raise RunError(f"The export's log-probs differ from the trained model's by {gap:.2g}, so it was not kept.")
