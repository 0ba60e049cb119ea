"""Load a tiny random model of every causal family in transformers, then sample from it and take a gradient.

A family is tried if its default config can be shrunk and its own forward pass then runs.
Arguments name the only families to try.
"""

import sys
import warnings
from collections import defaultdict
from tempfile import TemporaryDirectory

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from drillyard.core.background import wait_for
from drillyard.core.errors import InputError, describe
from drillyard.engine.model.load import load_model
from drillyard.engine.model.passes import passes
from drillyard.engine.model.sample import Sample
from drillyard.engine.model.settings import ComputeSettings, LoraSettings
from drillyard.engine.samplers.base import Request, Sampling
from drillyard.engine.samplers.local import LocalSampler

SIZES = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "head_dim": 8, "vocab_size": 128}
SIZES |= {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0}
SIZES |= {"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size_per_layer_input": 128}
PROMPT = tuple(range(5, 13))


def save_tiny(family: str, folder: str) -> None:
    default = AutoConfig.for_model(family)
    config = AutoConfig.for_model(
        family, **{key: n for key, n in SIZES.items() if key in default.to_dict() or key in default.attribute_map}
    )
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() < 2e7
    model = AutoModelForCausalLM.from_config(config).eval()
    model.generate(torch.tensor([PROMPT]), max_new_tokens=2)
    model.save_pretrained(folder)


def outcome(folder: str) -> str:
    model = load_model(folder, lora=LoraSettings(rank=2), compute=ComputeSettings(device="cpu"))
    request = Request(tokens=PROMPT, max_tokens=4, stop_ids=frozenset(), seed=0, sampling=Sampling())
    sampled = wait_for(LocalSampler(model).sample(request))
    (scored,) = passes(model, [Sample(tokens=PROMPT + sampled.tokens, targets=tuple(range(8, 12)))])
    scored[0].logprobs.sum().backward()
    if (gap := (scored[0].logprobs - torch.tensor(sampled.logprobs)).abs().max()) > 1e-3:
        return f"FAILED: sampler and trainer differ by {gap:.1g}"
    return "plain path" if model.backend.name == "plain" else "token tree"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    found = defaultdict(list)
    for family in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with TemporaryDirectory() as folder:
            try:
                save_tiny(family, folder)
            except Exception:
                found["no tiny config"].append(family)
                continue
            try:
                found[outcome(folder)].append(family)
            except InputError as error:
                found[f"refused: {str(error).replace(folder, 'MODEL'):.150}"].append(family)
            except Exception as error:
                found[f"FAILED: {describe(error):.150}"].append(family)
    for result, families in sorted(found.items()):
        print(f"{result} ({len(families)}): {' '.join(families)}")
    sys.exit(any(result.startswith("FAILED") for result in found))
