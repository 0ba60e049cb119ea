import torch
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from drillyard.engine.model.passes import joined_logprobs, plain_logprobs
from drillyard.engine.model.save import save_model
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


def test_a_bf16_checkpoint_is_rounded_as_transformers_rounds_it_and_exports_those_values(tmp_path, monkeypatch):
    folder = save_tiny(tmp_path / "model", hidden_size=64, intermediate_size=128)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    samples, found, exported = random_tree(0), [], []
    for own in (True, False):
        monkeypatch.setattr("drillyard.engine.model.load.saved_in_bf16", lambda _, own=own: own)
        model = load(folder, load_in_4bit=True)
        assert model.backend.name == "fused" and getattr(model.module, "is_quantized", False) != own
        found.append(loss_and_gradient(model, joined_logprobs, samples, 1.0))
        save_model(model, tmp_path / str(own), merge=True, dtype=None, stop_ids={0}, embeddings=False)
        exported.append(load_file(tmp_path / str(own) / "model.safetensors"))
    assert torch.allclose(found[0][0], found[1][0], atol=1e-5) and relative(found[0][2], found[1][2]) < 1e-5
    torch.testing.assert_close(*exported)
