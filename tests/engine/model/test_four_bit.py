import torch
from bitsandbytes.functional import dequantize_4bit

from drillyard.engine.model.passes import joined_logprobs, plain_logprobs
from tests.engine.model.test_passes import loss_and_gradient, random_tree
from tests.tiny import load, relative, save_tiny


def test_the_gradient_is_the_dequantised_models_after_sampling_on_a_cpu_with_avx512_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model = load(save_tiny(tmp_path, hidden_size=64, intermediate_size=128), load_in_4bit=True)
    samples = random_tree(0)
    assert model.backend.name == "fused" and model.backend.backward
    with torch.no_grad():
        joined_logprobs(model, samples, 1.0)
    found = loss_and_gradient(model, joined_logprobs, samples, 1.0)

    dequantised = load(str(tmp_path), path="plain")
    with torch.no_grad():
        for name, layer in model.module.named_modules():
            if state := getattr(getattr(layer, "weight", None), "quant_state", None):
                dequantised.module.get_submodule(name).weight.copy_(dequantize_4bit(layer.weight.data, state))
    wanted = loss_and_gradient(dequantised, plain_logprobs, samples, 1.0)
    assert (found[0] - wanted[0]).abs().max() < 1e-3 and relative(found[2], wanted[2]) < 1e-3
