"""Small random models."""

from contextlib import contextmanager

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from drillyard.engine.model.load import load_model
from drillyard.engine.model.settings import ComputeSettings, LoraSettings
from tests.engine.chat.kit import source, tokenizer_for

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
}
_LOCAL = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
FAMILIES = {
    "llama": _SHAPE,
    "qwen2": _SHAPE,
    "qwen3": _SHAPE | {"head_dim": 16, "tie_word_embeddings": True},
    "mistral": _SHAPE | {"sliding_window": 5},
    "gemma2": _SHAPE | _LOCAL | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _SHAPE | _LOCAL | {"final_logit_softcapping": 2.0},
    "granite": _SHAPE | {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0},
    "cohere": _SHAPE | {"logit_scale": 0.4},
    "phi3": _SHAPE | {"sliding_window": 5},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.15},
    "lfm2": _SHAPE | {"layer_types": ["conv", "full_attention"]},
}


def save_tiny(folder, family="llama", template="smollm2", **config):
    tokenizer = tokenizer_for(source(template) if template else None)
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **{"vocab_size": len(tokenizer)} | ids | FAMILIES[family] | config)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def load(folder, rank=4, target_modules=None, **compute):
    """With an adapter that already does something: a new one adds zero."""
    model = load_model(
        folder,
        lora=LoraSettings(rank=rank, target_modules=target_modules),
        compute=ComputeSettings(**{"device": "cpu"} | compute),
    )
    if rank:
        generator = torch.Generator().manual_seed(1)
        model.restore({name: 0.1 * torch.randn(w.shape, generator=generator) for name, w in model.snapshot().items()})
    return model


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def flat(weights):
    return torch.cat([weight.detach().flatten() for weight in weights])


def take_gradient(model):
    gradient = flat(weight.grad for weight in model.trainable().values())
    model.module.zero_grad()
    return gradient


def relative(first, second):
    return ((first - second).norm() / second.norm()).item()
